"""Circuits that release 0.1.0 wrote."""

import json
from pathlib import Path

import pytest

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
