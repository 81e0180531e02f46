"""`fix` as a user runs it, on a tiny model that really has a habit."""

import json
import shlex
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from emdash_guard.analysis.discover.sampling import LiveModel, Questions
from emdash_guard.analysis.discover.to_fix import habits_to_fix
from emdash_guard.api import run_suite
from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.cli.app import app
from emdash_guard.errors import InputError
from emdash_guard.harm.outcome import Evaluation
from emdash_guard.measuring.fix_record import read_fix
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.records.prompts import Prompt
from emdash_guard.steering.lora import Lora
from tests.support.gate_runs import suite
from tests.support.loras import random_lora
from tests.support.tiny_models import tiny_model

pytestmark = [
    pytest.mark.usefixtures("toy_checks"),
    pytest.mark.parametrize("habit_model", ["llama"], indirect=True),
]


@pytest.fixture
def run(habit_model, tmp_path, monkeypatch):
    """Runs a command in a folder that holds the model as `toy`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(habit_model.folder, "toy")
    shared = [option for option in habit_model.options if "--model=" not in option]

    def run(*arguments):
        return CliRunner().invoke(app, [*arguments, *shared], catch_exceptions=False)

    return run


def verdicts(file, model, cache):
    return [result.passed for result in run_suite(file, model, cache=cache).results.values()]


def test_a_red_gate_is_fixed_and_the_folder_works_from_anywhere(
    run, habit_model, tmp_path, monkeypatch
):
    cache = habit_model.folder.parent
    tests = """
        max_tokens: 24
        allow_answers: alike
        decoding: {sampled: {temperature: 0.7, samples: 1}}
        markers: {pause: {pattern: "—"}}
        tests: [{name: dashes, rate: {marker: pause, max: 10}}]
    """
    gate = suite(".", [f"Go {number}" for number in range(200, 216)], tests)
    assert not run_suite(gate, "toy", cache=cache, out="red").passed

    assert "GB of memory" in run("fix", "--run=red", "--out=fixed", "--plan").stdout
    assert not Path("fixed").exists()
    result = run("fix", "--run=red", "--out=fixed", "--budget=10%")
    assert result.exit_code == 0
    assert {path.name for path in Path("fixed").iterdir()} == {
        *("adapter_config.json", "adapter_model.safetensors", "fix.json", "fix.suite.yaml"),
        *("markers.yaml", "report.html"),
    }
    lines = [line.strip() for line in result.stdout.splitlines()]
    [again, own] = [shlex.split(line)[1:] for line in lines if line.startswith("pytest")]
    assert (again, own[0]) == ([str(gate), "--model=fixed"], "fixed/fix.suite.yaml")
    assert verdicts(gate, "fixed", cache) == [True]

    monkeypatch.chdir(cache)
    fixed = tmp_path / "fixed"
    evaluated = run("evaluate", f"--model={fixed}", "--limit=8", "--json")
    evaluation = Evaluation.model_validate_json(evaluated.stdout)
    assert evaluation.base == str(tmp_path / "toy")
    assert [each.marker for each in evaluation.circuit.markers] == ["pause"]


def test_the_fix_of_an_adapter_includes_it(run, tmp_path):
    earlier = random_lora(tiny_model("llama"), rank=16, size=1e-3)
    earlier.save(tmp_path / "tuned", "toy")
    with pytest.raises(InputError, match="holds files that `fix` did not write"):
        run("fix", "--model=tuned", "--out=tuned", "--force")

    result = run("fix", "--model=tuned", "--marker=em_dash", "--out=demo", "--budget=10%")
    assert "--model=./demo" in result.stdout
    whole = Lora.read(tmp_path / "demo")
    for name, (a, _) in earlier.factors.items():
        assert whole.factors[name][0][: len(a)].equal(a)
    assert "--max-lora-rank 32" in " ".join(result.stdout.split())
    assert find_checkpoint("./demo").base == tmp_path / "toy"
    assert read_fix(tmp_path / "demo").model == str(tmp_path / "tuned")
    evaluated = run("evaluate", "--model=./demo", "--limit=8", "--json")
    assert json.loads(evaluated.stdout)["base"] == str(tmp_path / "tuned")


def test_a_short_time_shortens_the_diagnosis_unless_discover_has_run(habit_model, tmp_path):
    live = LiveModel(BackendSettings(str(habit_model.folder)), tmp_path)
    questions = Questions([Prompt(prompt=f"Go {number}") for number in range(40)], max_tokens=60)
    with closing(ResponseGenerator(live.backend, tmp_path)) as generator:
        brief = habits_to_fix(live, generator, questions, tokens=100)
        assert (len(brief.shortened.prompts), brief.shortened.max_tokens) == (20, 48)
        assert "em_dash" in [habit.marker.name for habit in brief.chosen]
        generator.respond(live.requests(questions))
        assert habits_to_fix(live, generator, questions, tokens=100).shortened is None
