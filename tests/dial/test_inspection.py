"""What is worked out from an inspection without the model, and the files that hold one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from emdash_guard.dial import editing
from emdash_guard.dial.inspection import Contribution, load_inspection, save_inspection
from emdash_guard.dial.opening import open_path
from emdash_guard.errors import InputError
from emdash_guard.steering.circuit import CircuitNeuron
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.steering import Steering

SAVED = Path(__file__).parents[1] / "tui" / "demo-inspection.json"


@pytest.mark.parametrize(
    ("constants", "activation", "value", "brake"),
    [
        ({"at_mark": 0.7, "at_contrast": 27.0, "push": -1.05}, 0.7, 27.615, True),  # let go
        ({"at_mark": -20.0, "at_contrast": -2.0, "push": -1.0}, -12.0, 10.0, False),
        ({"at_mark": 5.0, "at_contrast": 1.0, "push": 2.0}, 0.0, -2.0, False),
        ({"push": 2.0}, -3.0, -6.0, True),
    ],
)
def test_contributions_are_signed_and_brakes_are_told_apart(constants, activation, value, brake):
    found = Contribution(CircuitNeuron(layer=0, index=0, **constants), activation)
    assert (found.value, found.is_brake) == (pytest.approx(value), brake)


def test_a_neuron_is_muted_or_scaled_but_never_both():
    a, b = CircuitNeuron(layer=0, index=1), CircuitNeuron(layer=0, index=2, clamp=0.5)
    edits = editing.scale(editing.mute(Steering(guard="ban"), [a, b]), a.neuron, 2)
    assert (edits.edit.clamps, edits.edit.scales, edits.guard) == (
        {b.neuron: 0.5},
        {a.neuron: 2},
        "ban",
    )
    assert editing.mute(edits, [a]) == Steering.of(Edit({b.neuron: 0.5, a.neuron: 0}), "ban")
    assert editing.scale(edits, a.neuron, 1) == Steering.of(Edit({b.neuron: 0.5}), "ban")


def test_an_edited_circuit_keeps_only_the_measurements_that_still_hold():
    setup = load_inspection(SAVED).setup.adding(CircuitNeuron(layer=0, index=1, push=0.5))
    original = setup.circuit
    assert original.dial
    assert original.evidence
    assert editing.edited_circuit(setup, [str(n) for n in original.edit.clamps]) == original
    larger = editing.edited_circuit(setup, setup.neurons)
    assert (larger.dial, larger.evidence) == (original.dial, {})
    smaller = editing.edited_circuit(setup, ["L0 N1"])
    assert (len(smaller.neurons), smaller.dial) == (1, None)
    assert smaller.fingerprint == original.fingerprint


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_inspection_survives_saving(tmp_path, encoding):
    inspection, path = load_inspection(SAVED), tmp_path / "new" / "i.json"
    save_inspection(inspection, path)
    path.write_text(path.read_text(), encoding=encoding)
    assert open_path(path) == inspection


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data | {"format": 4, "novel": 1}, "format 4. Upgrade"),
        (lambda data: data | {"edits": {"muted": ["L0 N0"]}}, "L0 N0 is edited"),
        (lambda data: data | {"passage": {"request": {"messages": []}}}, "has no prompt"),
        (lambda data: data | {"passage": {"tokens": 3}}, "damaged at passage.request"),
        (lambda data: {"setup": data["setup"] | {"marker": "bald"}}, "damaged at setup.*'bald'"),
        (lambda data: [data], "not a saved inspection"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, message):
    path = tmp_path / "i.json"
    path.write_text(json.dumps(change(json.loads(SAVED.read_text()))))
    with pytest.raises(InputError, match=message):
        open_path(path)


def test_a_saved_inspection_opens_in_the_app_without_torch():
    script = f"""
import sys
from pathlib import Path
from emdash_guard.dial.opening import open_path
from emdash_tui.app import InspectApp

async def visit(pilot):
    await pilot.press("n", "l")
    pilot.app.exit()

app = InspectApp(None, open_path(Path({str(SAVED)!r})))
app.run(headless=True, auto_pilot=visit)
assert app.session.view.highlighted and not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
