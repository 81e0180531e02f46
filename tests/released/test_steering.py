"""Circuits, an inspection and a `vllm serve` command, all written by release 0.1.0.

They are for `serve-model`, a tiny random Qwen3. `make test-vllm` starts the command.
"""

import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from emdash_guard import __version__
from emdash_guard.cli.app import app
from emdash_guard.dial.inspection import InspectOptions, ReadPassage, as_json
from emdash_guard.dial.opening import load_inspector, open_path
from emdash_guard.model.layout import Layout
from emdash_guard.steering.circuit import check_readable, load_circuit, save_circuit
from tests.support.tiny_models import tiny_model

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _beside_the_files(monkeypatch):
    monkeypatch.chdir(HERE)


@pytest.mark.parametrize(
    "name", ["circuit-demo.yaml", "circuit-dense.yaml", "circuit-experts.yaml"]
)
def test_a_circuit_opens_whole_and_keeps_its_digest(name, tmp_path):
    circuit = load_circuit(name)
    assert circuit.digest() == json.loads(Path("circuit-digests.json").read_text())[name]
    save_circuit(circuit, tmp_path / name)
    assert (tmp_path / name).read_bytes() == Path(name).read_bytes()


def test_a_circuit_of_experts_has_the_shape_of_its_model():
    circuit, shape = load_circuit("circuit-experts.yaml"), Layout(tiny_model("gpt_oss")).shape
    check_readable(circuit, shape, [])
    assert circuit.shape == shape


def test_the_printed_command_keeps_all_that_it_had():
    arguments = "serve serve-model --circuit circuit-dense.yaml --guard ban --print"
    printed = CliRunner().invoke(app, arguments.split(), catch_exceptions=False).stdout
    released = Path("serve-command.txt").read_text().replace('"0.1.0"', f'"{__version__}"')
    now, then = (_options(shlex.split(command)) for command in (printed, released))
    config_now, config_then = (json.loads(o.pop("--additional-config")) for o in (now, then))
    assert then.items() <= now.items()
    assert config_then["emdash"].items() <= config_now["emdash"].items()


def _options(command):
    assert command[:3] == ["vllm", "serve", "serve-model"]
    return dict(zip(command[3::2], command[4::2], strict=True))


def test_an_inspection_opens_whole():
    stored = json.loads(Path("inspection.json").read_text())
    assert stored["passage"]["edits"]["muted"]
    assert json.loads(as_json(open_path(Path("inspection.json")))) == stored


def test_an_inspection_regenerates_under_its_saved_edits():
    saved, inspector = (
        open_path(Path("inspection.json")),
        load_inspector(InspectOptions("serve-model")),
    )
    assert (inspector.setup.fingerprint, inspector.setup.shape) == (
        saved.setup.fingerprint,
        saved.setup.shape,
    )
    again = ReadPassage(request=saved.passage.request, edits=saved.edits)
    inspector.generate(saved.setup, again, saved.passage.ids[:1], again.tokens.extend)
    assert again.ids == saved.passage.ids
    for now, then in zip(again.tokens, saved.passage.tokens, strict=True):
        assert (now.dial, now.probability) == pytest.approx((then.dial, then.probability), abs=1e-4)
