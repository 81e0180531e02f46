"""Circuits, an evaluation and a steered run, written by the two releases for tiny models."""

import json
from pathlib import Path

import pytest
import yaml

from emdash_guard.gate.run_folder import read_run
from emdash_guard.model.layout import Layout
from emdash_guard.steering.circuit import FORMAT, check_readable, load_circuit, save_circuit
from tests.support.tiny_models import tiny_model

FIRST = Path(__file__).parent
SECOND = FIRST / "4e998bd" / "circuits"
CIRCUITS = [
    *(FIRST / f"circuit-{name}.yaml" for name in ("demo", "dense", "experts")),
    *(SECOND / f"circuit-{name}.yaml" for name in ("muted", "scaled")),
]


@pytest.mark.parametrize("path", CIRCUITS, ids=lambda path: path.stem)
def test_a_circuit_opens_whole_and_keeps_its_digest(path, tmp_path):
    circuit, digests = load_circuit(path), path.with_name("circuit-digests.json")
    assert circuit.digest() == json.loads(digests.read_text())[path.name]
    save_circuit(circuit, tmp_path / "saved.yaml")
    stored, saved = (yaml.safe_load(p.read_text("utf-8")) for p in (path, tmp_path / "saved.yaml"))
    assert saved == stored | {"format": FORMAT}


def test_a_circuit_of_experts_has_the_shape_of_its_model():
    circuit = load_circuit(FIRST / "circuit-experts.yaml")
    shape = Layout(tiny_model("gpt_oss")).shape
    check_readable(circuit, shape, [])
    assert circuit.shape == shape


def test_a_run_still_names_the_circuit_that_steered_it_and_the_dial_that_it_read():
    run, circuit = read_run(SECOND / "run.json"), load_circuit(SECOND / "circuit-scaled.yaml")
    [result] = run.results.values()
    assert run.backend["circuit"] == circuit.digest()
    assert result.conditions["dial"] == circuit.digest()[:8]
