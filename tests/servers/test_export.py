"""The exported demo model, imported into real ollama and gated there."""

import json

import pytest

from emdash_guard import shipped
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.saving import new_folder, save_checkpoint
from emdash_guard.steering.circuit import load_circuit
from emdash_guard.steering.export import export

SUITE = f"""
prompts: {json.dumps(str(shipped.SUITES / "prompts" / "dash-prone.yaml"))}
tags: [aphorism]
max_tokens: 32
tests:
  - name: few dashes
    rate: {{marker: em_dash, max: 3}}
"""


@pytest.fixture
def gate(ollama, pytester):
    """Imports a folder, and gives pytest's outcome on it."""

    def run(folder):
        ollama.create(folder.name, f"FROM {folder}\nPARAMETER num_thread 1\n")
        suite = pytester.makefile(".suite.yaml", release=SUITE)
        where = [f"--emdash-{name}={pytester.path / name}" for name in ("out", "cache")]
        model = [f"--model={folder.name}", f"--emdash-endpoint={ollama.url}"]
        return pytester.runpytest(suite, *model, *where)

    return run


def test_the_export_passes_in_ollama(gate, ollama, tmp_path):
    export("demo", load_circuit("demo"), tmp_path / "muted")
    gate(tmp_path / "muted").assert_outcomes(passed=1)
    # ollama puts defaults of its own in the place of settings that it cannot read.
    shown = ollama.run("show", "muted", "--verbose").split()
    assert float(shown[shown.index("llama.rope.freq_base") + 1]) == 100_000
    assert "<|im_start|>" in ollama.run("show", "muted", "--template")


def test_the_same_model_without_the_circuit_fails_there(gate, tmp_path):
    with new_folder(tmp_path / "unedited") as folder:
        save_checkpoint(find_checkpoint("demo"), folder)
    result = gate(tmp_path / "unedited")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*em_dash*max 3*"])
