"""The separation test in real pytest runs, against what `probe` measures."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from scipy import stats
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import InputError
from emdash_guard.gate.cases import load_suite
from emdash_guard.gate.run_folder import read_run
from tests.support.gate_runs import CLEAN, recording


@pytest.fixture(scope="module")
def saved(habit_model, habit_circuit, tmp_path_factory):
    """A folder with contexts, a circuit and a model with weaker MLPs, and both models' probes."""
    folder = tmp_path_factory.mktemp("saved")
    shutil.copy(habit_circuit, folder)
    weights = shutil.copytree(habit_model.folder, folder / "weaker") / "model.safetensors"
    scaled = {k: v * 0.5 if "up_proj" in k else v for k, v in load_file(weights).items()}
    save_file(scaled, weights, {"format": "pt"})
    (folder / "prompts.txt").write_text("\n".join(f"Go {number}" for number in range(200, 240)))
    models = [str(habit_model.folder), str(weights.parent)]
    files = [f"--prompts={folder}/prompts.txt", f"--save-contexts={folder}/contexts.json"]
    arguments = ["probe", *models, f"--circuit={habit_circuit}", *files, "--max-tokens=24"]
    shown = CliRunner().invoke(app, [*arguments, "--json"], catch_exceptions=False).stdout
    return folder, json.loads(shown)["models"]


@pytest.fixture
def gate(pytester, saved):
    for name in ("circuit.yaml", "contexts.json"):
        shutil.copy(saved[0] / name, pytester.path)

    def gate(bound, model, out, *options):
        write_suite(pytester.path, f"separation: {{contexts: contexts.json, {bound}}}")
        folders = [f"--emdash-out={out}", "--emdash-cache=cache"]
        run = pytester.runpytest(f"--model={model}", *folders, *options)
        return run, read_run(pytester.path / out)

    return gate


def write_suite(folder, test):
    path = folder / "inside.suite.yaml"
    decoding = "decoding: {greedy: {temperature: 0}, warm: {temperature: 1}}"
    path.write_text(f"{decoding}\ntests: [{{name: quiet, {test}}}]")
    return path


def test_it_gates_on_the_figure_of_the_probe_and_against_a_baseline(gate, saved, pytester):
    strong, weak = saved[1]
    between = (strong["separation"]["low"] + weak["separation"]["high"]) / 2
    bound = f"circuit: circuit.yaml, max: {between}"
    records = {}
    for name, probed, outcome in (("weak", weak, "passed"), ("strong", strong, "failed")):
        run, record = gate(bound, probed["model"], name)
        run.assert_outcomes(**{outcome: 1})
        [records[name]] = record.results.values()
        [check] = records[name].checks
        expected = [probed["separation"][key] for key in ("value", "low", "high")]
        assert [check.estimate, check.low, check.high] == pytest.approx(expected, abs=0.01)
        assert check.settled
    assert "em_dash separation" in (pytester.path / "strong/report.html").read_text()
    assert not (pytester.path / "strong/responses.jsonl").exists()

    loose = "circuit: circuit.yaml, max: 9"
    run, record = gate(loose, strong["model"], "rose", "--emdash-baseline=weak")
    run.assert_outcomes(failed=1)
    run.stdout.fnmatch_lines(["*separation went from the baseline's*"])
    assert record.generated == 0
    [rise] = next(iter(record.results.values())).baseline.rises
    now, then = (np.array(records[name].separations) for name in ("strong", "weak"))
    test = stats.ttest_1samp(now - then, 0.2 * max(then.mean(), 0.25), alternative="greater")
    assert np.log(rise.p) == pytest.approx(np.log(test.pvalue))
    gate(loose, weak["model"], "same", "--emdash-baseline=weak")[0].assert_outcomes(passed=1)


def test_what_cannot_be_read_gives_no_verdict(gate, saved, pytester):
    def error(bound, model):
        run, record = gate(bound, model, "run")
        run.assert_outcomes(failed=1)
        return next(iter(record.errors.values()))

    bound, model = "circuit: circuit.yaml, max: 9", saved[1][0]["model"]
    assert "transformers backend has" in error(bound, recording(pytester.path, {"Hi": CLEAN}))
    assert "add --emdash-circuit" in error("max: 9", model)
    path = pytester.path / "contexts.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"vocabulary": "other"}))
    assert "another vocabulary" in error(bound, model)


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("separation: {contexts: contexts.json}", "could never fail"),
        ("separation: {contexts: absent.json, max: 1}", "no such file"),
        ("separation: {contexts: contexts.json, marker: colon, max: 1}", "not of colon"),
        ("prompts: [Hi], separation: {contexts: contexts.json, max: 1}", "Remove `prompts`"),
    ],
)
def test_mistakes_show_before_a_model_loads(saved, test, message):
    with pytest.raises(InputError, match=message):
        load_suite(write_suite(saved[0], test))
