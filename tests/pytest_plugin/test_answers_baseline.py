"""An `answers` test against a baseline, question by question."""

import json
from contextlib import closing

import pytest

from emdash_guard.gate.cases import load_suite
from emdash_guard.gate.run_folder import read_run
from emdash_guard.gate.runner import Runner, RunSettings
from tests.support.gate_runs import write_rows
from tests.support.loopback import LoopbackServer, prompt_of

TEST = "tests: [{name: it, answers: {min: 10%}}]\n"
SAMPLED = "decoding: {sampled: {temperature: 0.7, samples: 1, max_samples: 4}}\n"


def log(pytester, name, is_right, questions, samples):
    rows = [
        {"prompt": f"Q{n:04}", "expected": "red", "response": "red" if is_right(n, s) else "blue"}
        for n in range(questions)
        for s in range(samples)
    ]
    return f"--model={write_rows(pytester.path / name, rows).name}"


def gate(pytester, old, new, setting="", questions=100, samples=1):
    (pytester.path / "it.suite.yaml").write_text(setting + TEST)
    pytester.runpytest(log(pytester, "old.jsonl", old, questions, samples), "--emdash-out=old")
    model = log(pytester, "new.jsonl", new, questions, samples)
    run = pytester.runpytest(model, "--emdash-out=new", "--emdash-baseline=old")
    [result] = read_run(pytester.path / "new").results.values()
    return run, result


def test_equal_scores_show_their_flips(pytester):
    run, result = gate(pytester, lambda n, _: n < 80, lambda n, _: 6 <= n < 86)
    flips = result.baseline.rises[0].flips
    assert (run.ret, flips.lost, flips.gained, flips.loss.value) == (0, 6, 6, 0)
    assert 0.06 < flips.loss.high < 0.08
    sentence = "right answers stayed at 80.0%, with 6 questions lost and 6 gained; any loss is at"
    assert sentence in run.stdout.str()
    assert sentence in (pytester.path / "new/report.md").read_text("utf-8")


@pytest.mark.parametrize(("setting", "code"), [("", 1), ("baseline_tolerance: 20%\n", 0)])
def test_a_weak_model_that_loses_a_third_of_its_answers_fails(pytester, setting, code):
    run, result = gate(pytester, lambda n, _: n >= 70, lambda n, _: n >= 80, setting)
    assert run.ret == code
    assert result.worst[0].prompt == "Q0070"  # lost, where Q0000 was always wrong
    if code:
        run.stdout.fnmatch_lines(
            ["*the last release had 30%, with 10 questions lost and 0 gained*"]
        )
        run.stdout.fnmatch_lines(["*a real loss (p = 0.00098, *"])


def test_a_clear_but_trivial_loss_passes_unless_the_suite_tolerates_none(pytester):
    run, _ = gate(pytester, lambda n, _: True, lambda n, _: n >= 5, questions=510)
    assert run.ret == 0
    (pytester.path / "it.suite.yaml").write_text(f"baseline_tolerance: 0\n{TEST}")
    assert pytester.runpytest("--model=new.jsonl", "--emdash-baseline=old").ret == 1


def test_several_samples_of_a_question_are_compared_together(pytester):
    old, new = (lambda n, sample: True), (lambda n, sample: n >= 3 or sample == 0)
    run, result = gate(pytester, old, new, questions=20, samples=4)
    [rise] = result.baseline.rises
    assert (run.ret, rise.flips.lost, rise.flips.loss.value) == (1, 3, 3 * 0.75 / 20)
    assert rise.p == pytest.approx((4 / 56) ** 3)
    assert "3 questions right less often and 0 more often" in run.stdout.str()


def test_a_record_without_flips_opens_and_serves_as_a_baseline(pytester):
    gate(pytester, lambda n, _: n < 90, lambda n, _: n < 90)
    file = pytester.path / "new/run.json"
    stored = json.loads(file.read_text("utf-8"))
    del next(iter(stored["results"].values()))["baseline"]["rises"][0]["flips"]
    file.write_text(json.dumps(stored))
    model = log(pytester, "worse.jsonl", lambda n, _: n < 80, 100, 1)
    run = pytester.runpytest(model, "--emdash-out=newer", "--emdash-baseline=new")
    assert (run.ret, "10 questions lost and 0 gained" in run.stdout.str()) == (1, True)


def test_a_live_model_is_sampled_until_a_loss_shows(pytester):
    questions = [{"prompt": f"Q{n}", "expected": "red"} for n in range(12)]
    suite = pytester.path / "it.suite.yaml"
    suite.write_text(f"prompts: {json.dumps(questions)}\n{SAMPLED}{TEST}")
    with LoopbackServer(lambda body: "red") as server:
        served = ["--model=m", f"--emdash-endpoint={server.url}"]
        pytester.runpytest(*served, "--emdash-out=old", "--emdash-all-samples")
    cases, baseline = load_suite(suite), read_run(pytester.path / "old")
    with LoopbackServer(
        lambda body: "blue" if prompt_of(body) in ("Q1", "Q2") else "red"
    ) as server:
        settings = RunSettings(cache=pytester.path / "cache")
        with closing(Runner(server.backend(), cases, settings, baseline)) as runner:
            result = runner.run(cases[0])
    assert (result.passed, result.checks[0].holds, result.samples) == (False, True, 4)
    assert [example.prompt for example in result.worst] == ["Q1", "Q2"]
