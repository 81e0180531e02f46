import subprocess
import sys

import pytest
from transformers import AutoConfig

from emdash_guard.errors import InputError, SteeringError
from emdash_guard.model.shape import ModelShape, Neuron
from emdash_guard.steering.circuit import (
    Circuit,
    check_readable,
    check_steerable,
    load_circuit,
    save_circuit,
)
from emdash_guard.steering.edit import Edit

MINIMAL = "format: 1\nmodel: org/small\nneurons:\n  - {layer: 1, index: 7}\n"
SHAPE = ModelShape(architecture="llama", layers=2, hidden=64, neurons=96)
WIDER = SHAPE.model_copy(update={"neurons": 128})


def circuit(**fields):
    return Circuit(**{"model": "org/small", "neurons": [{"layer": 1, "index": 7}]} | fields)


def load(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    return load_circuit(tmp_path / "c.yaml")


def test_the_minimal_file_is_complete(tmp_path):
    assert load(tmp_path, MINIMAL).edit.clamps == {Neuron(1, 7): 0}


def test_a_full_circuit_survives_saving_and_reads_a_neuron_a_line(tmp_path):
    entry = {"layer": 20, "expert": 0, "index": 115, "clamp": 1e-7, "at_mark": 2, "at_contrast": 0}
    full = circuit(
        neurons=[entry],
        shape=SHAPE,
        fingerprint="1234e5",
        marker=";",
        dial={"low": 0.55, "high": 0.95, "auc": 0.98},
        evidence={"note": "no", "on": "—", "ladder": [{"size": 5, "removed": 0.89}]},
    )
    save_circuit(full, tmp_path / "c.yaml")
    assert load_circuit(tmp_path / "c.yaml") == full
    assert "}  # L20 E0 N115\n" in (tmp_path / "c.yaml").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format: 1", "format: 3\nnovelty: 1", "format 3.*Upgrade"),
        ("index: 7", "index: 7, clamp: 1, scale: 2", "a clamp or a scale"),
        ("format: 1", "markers: {pets: {words_file: a.txt}}", "cannot have a `words_file`"),
        ("format: 1", "markers: {pets: {pattern: '('}}", "pets"),
        ("index: 7", "indx: 7", r"c\.yaml:4.*index"),
        ("index: 7", "index: -1", r"c\.yaml:4"),
        ("index: 7", "index: true", r"c\.yaml:4"),
        ("index: 7", "index: 7, clamp: .nan", r"c\.yaml:4"),
        ("index: 7", "index: 7, at_mark: 1", "both"),
        ("7}\n", "7}\n  - {layer: 1, index: 7}\n", "L1 N7 is listed 2 times"),
        ("\n  - {layer: 1, index: 7}", " []", "neurons"),
    ],
)
def test_mistakes_are_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, MINIMAL.replace(old, new))


def test_the_digest_follows_what_steers():
    assert circuit().digest() == circuit(model="renamed", evidence={"a": 1}).digest()
    assert circuit().digest() != circuit(neurons=[{"layer": 1, "index": 7, "clamp": 1}]).digest()


def test_reading_a_circuit_needs_no_torch():
    code = "import sys, emdash_guard.steering.circuit; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_another_shape_is_refused_even_with_consent():
    with pytest.raises(SteeringError, match="another shape"):
        check_steerable(circuit(shape=SHAPE), WIDER, ["org/small"], "f", other_weights=True)


@pytest.mark.parametrize("change", [{"layer": 2}, {"index": 96}, {"expert": 0}])
def test_a_neuron_that_the_model_lacks_is_refused(change):
    with pytest.raises(SteeringError, match="Neuron L"):
        check_readable(circuit(neurons=[{"layer": 1, "index": 7} | change]), SHAPE, ["small"])


def test_other_weights_are_read_but_steer_only_with_consent():
    mined = circuit(shape=SHAPE, fingerprint="mined")
    check_readable(mined, SHAPE, [])
    check_steerable(mined, SHAPE, [], "mined")
    check_steerable(mined, SHAPE, [], "other", other_weights=True)
    with pytest.raises(SteeringError, match="other weights"):
        check_steerable(mined, SHAPE, [], "other")


def test_a_typed_circuit_takes_its_shape_from_the_model_it_names(tmp_path):
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96}
    AutoConfig.for_model("llama", **sizes).save_pretrained(tmp_path)
    check_steerable(circuit(model=str(tmp_path)), SHAPE, ["a-fine-tune"], "f")
    with pytest.raises(SteeringError, match="another shape"):
        check_steerable(circuit(model=str(tmp_path)), WIDER, ["larger"], "f")


def test_a_typed_circuit_for_an_unknown_model_steers_only_its_namesake():
    typed = circuit(model="/gone/away/Small")
    check_steerable(typed, SHAPE, ["/models/small"], "f")
    with pytest.raises(SteeringError, match="cannot be found"):
        check_steerable(typed, SHAPE, ["another"], "f")


def test_scales_and_several_markers_survive_saving(tmp_path):
    text = MINIMAL.replace("7}", "7, scale: 0}") + "marker: pets\nother_markers: [bold, ';']\n"
    new = load(tmp_path, text + "markers: {pets: {words: [vibrant, 'no'], inflect: true}}")
    assert new.edit == Edit(scales={Neuron(1, 7): 0})
    assert [marker.name for marker in new.find_markers()] == ["pets", "bold", ";"]
    assert new.dial_marker().name == "pets"
    save_circuit(new, tmp_path / "saved.yaml")
    assert load_circuit(tmp_path / "saved.yaml") == new


def test_an_edits_digest_follows_what_it_does_to_the_model():
    a, b = Neuron(1, 7), Neuron(0, 2)
    same = [Edit({a: 0, b: 0}), Edit({b: 0.0, a: 0.0}), Edit({a: 0}, {b: 0})]
    others = [Edit(), Edit({a: 0}), Edit({b: 0}), Edit({a: 2}), Edit(scales={a: 2})]
    assert len({edit.digest() for edit in same}) == 1
    assert len({edit.digest() for edit in same + others}) == 1 + len(others)
    with pytest.raises(SteeringError, match="L1 N7 cannot be both"):
        Edit({a: 0}, {a: 2})


def test_a_scale_is_part_of_the_digest(tmp_path):
    changes = ("7}", "7, scale: 2}", "7, scale: 3}", "7, clamp: 2}")
    assert len({load(tmp_path, MINIMAL.replace("7}", new)).digest() for new in changes}) == 4
