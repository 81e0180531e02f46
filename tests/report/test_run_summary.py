"""The before-and-after summary of a gate run that has a baseline."""

import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from emdash_guard.api import run_suite
from emdash_guard.cli.app import app
from emdash_guard.gate.run_folder import read_run
from emdash_guard.report.run.edit import model_and_steering
from emdash_guard.report.run.page import run_page
from tests.report.test_evaluation import assert_in_order, forms
from tests.report.test_run_report import as_run
from tests.support.gate_runs import CLEAN, DASHED, prompts, recording, suite

ASKED = prompts(50)
MENDED = DASHED.replace("—", ", ")
TESTS = """
tests:
  - {name: rate, rate: {max: 5}}
  - {name: share, share: {max: 99%}}
  - {name: semicolons, share: {marker: semicolon, max: 99%}}
"""
LOCAL = {"backend": "transformers", "fingerprint": "f" * 64, "circuit": None}
STEERED = {
    "model": "demo",
    "backend": LOCAL | {"circuit": "c" * 64},
    "model_options": ["--emdash-circuit=my circuit.yaml"],
}


def compare(folder, before, after, tests=TESTS, asked=ASKED):
    """The second run. Each side lists its answers, of which the last is repeated."""
    path = suite(folder, asked, tests)
    for name, answers, baseline in (("old", before, None), ("new", after, folder / "old")):
        given = dict(zip(ASKED, answers + answers[-1:] * len(ASKED), strict=False))
        model = recording(folder, given, f"{name}.jsonl")
        result = run_suite(path, model, out=folder / name, baseline=baseline)
    return read_run(folder / "new"), result.summary


@pytest.fixture(scope="module")
def mended(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mended")
    return folder, *compare(folder, [DASHED], [MENDED] * 48 + [DASHED])


def test_an_edited_run_opens_with_the_summary(mended):
    folder, run, printed = mended
    assert printed.splitlines()[1] == "It removes 96% of the em dashes."
    assert_in_order(
        run_page(run, folder),
        "PASS",
        "It removes 96% of the em dashes.",
        "old.jsonl",
        "new.jsonl",
        "50 before and 2 after, in 50 answers",
        "Right answers: not compared",
        "characters in an answer before",
        "emdash-guard evaluate --model WEIGHTS --against OLD_WEIGHTS",
        "What is left",
        "Uses per 1,000 characters",
        "claim—and",
        "claim, and",
        "Verdicts",
    )


def test_its_markdown_folds_the_table_of_verdicts(mended):
    shown, _, folded = (mended[0] / "new/report.md").read_text("utf-8").partition("<details>")
    assert ("What is left" in shown, "| interval |" in shown) == (True, False)
    assert "| interval |" in folded


def test_the_report_is_rebuilt_the_same_without_its_baseline(mended, tmp_path):
    folder = mended[0]
    shutil.move(folder / "old", tmp_path)
    reports = [folder / "new" / name for name in ("report.html", "report.md")]
    written = [path.read_bytes() for path in reports]
    assert CliRunner().invoke(app, ["report", str(folder / "new")]).exit_code == 0
    assert [path.read_bytes() for path in reports] == written


def test_a_few_marks_prove_nothing_and_a_rise_is_a_cost(tmp_path):
    run, _ = compare(tmp_path, [DASHED] * 7 + [CLEAN], [f"Yes; no. {CLEAN}"])
    assert_in_order(
        run_page(run),
        "FAIL",
        "not shown to remove any habit, and the model writes more semicolons.",
        "What failed",
        "7 before and 0 after: too few to be sure",
        "Semicolons (failed): up from 0.0% to 100.0%",
    )


def test_lost_answers_are_a_cost(tmp_path):
    asked = [{"prompt": prompt, "expected": "Paris"} for prompt in ASKED]
    tests = "tests: [{name: facts, answers: {min: 50%}}]"
    run, _ = compare(tmp_path, ["Paris."], ["Rome."] * 15 + ["Paris."], tests, asked)
    assert_in_order(
        run_page(run),
        "gets fewer answers right",
        "100% before and 70% after, with 15 questions lost",
    )


def test_a_steered_run_names_its_circuit_and_the_command_that_measures_it(mended):
    run = mended[1]
    baseline = run.baseline.model_copy(update={"model": "demo", "backend": LOCAL})
    assert_in_order(
        run_page(run.model_copy(update=STEERED | {"baseline": baseline})),
        "After: demo, with the circuit my circuit.yaml",
        "emdash-guard evaluate --model demo --circuit 'my circuit.yaml'",
    )
    alone = run.model_copy(update=STEERED | {"baseline": None})
    assert_in_order(run_page(alone), "PASS", "was steered with the circuit my circuit.yaml.")
    same = run.model_copy(update={"model": "demo", "backend": LOCAL, "baseline": baseline})
    assert not any("What improved" in text or "steered" in text for text in forms(run_page(same)))


SERVER = {
    "circuit": {"digest": "c" * 64},
    "guard": {"default": "ban"},
    "words": {"markers": ["jargon"]},
}


@pytest.mark.parametrize(
    ("backend", "options", "name"),
    [
        ({"adapter": True}, [], "the adapter m"),
        ({"guard": "ban"}, [], "m, with the guard on dashes (ban)"),
        ({"words": "d" * 64}, ["--emdash-words=delve"], 'm, with the guard on "delve"'),
        (
            {"server_status": SERVER},
            [],
            "m, with the server's circuit, the guard on dashes (ban) and the guard on jargon",
        ),
        (
            {
                "server_status": SERVER,
                "steering_asked": {"emdash_circuit": 0, "emdash_guard": "off"},
            },
            ["--emdash-circuit=off"],
            "m",
        ),
    ],
)
def test_an_edit_is_named_in_words(backend, options, name):
    run = as_run([], model="m", backend=backend, model_options=options)
    assert model_and_steering(run) == name


def test_an_old_steered_record_says_that_it_was_steered():
    run = read_run(Path(__file__).parents[1] / "released/4e998bd/circuits/run.json")
    assert_in_order(run_page(run), "This run was steered with")


def test_every_failed_habit_has_its_figure_and_all_are_sent_to_fix(tmp_path):
    markers = ("em_dash", "semicolon", "colon", "bold", "triad")
    listed = ", ".join(f"{{name: {m}, share: {{marker: {m}, max: 1%}}}}" for m in markers[:-1])
    tests = f"tests: [{listed}, {{name: triad, rate: {{marker: triad, max: 1}}}}]"
    triad = f"It is quick, cheap, and safe. {CLEAN}"
    answers = [f"So—yes; no: **well**. {triad}"] * 10 + [triad] * 40
    model = recording(tmp_path, dict(zip(ASKED, answers, strict=True)))
    said = run_suite(suite(tmp_path, ASKED, tests), model, out=tmp_path / "red").summary
    findings = said.partition("What failed\n")[2].partition("What to do next")[0]
    assert "lists of three" in findings.splitlines()[0]
    assert findings.count("20% of replies have") == 4
    [fix] = [line.strip() for line in said.splitlines() if "emdash-guard fix" in line]
    assert fix == f"emdash-guard fix --run {tmp_path / 'red'} --model WEIGHTS --out fixed"
