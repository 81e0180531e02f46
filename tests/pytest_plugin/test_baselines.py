"""Real pytest runs against stored runs, on recorded responses."""

import json
import random
import shutil

import pytest

from emdash_guard.gate.run_folder import read_run
from tests.support.gate_runs import CLEAN, DASHED, prompts, recording, suite, varied
from tests.support.loopback import LoopbackServer

ASKED = prompts(30)
# No model here breaks these bounds, so only the baseline can fail a test.
TESTS = """
decoding:
  sampled: {temperature: 0.7, samples: 2, max_samples: 4}
tests:
  - {name: dashes, rate: {max: 50}}
  - {name: colons, share: {marker: colon, max: 90%}}
"""


def gate(project, model, *args, baseline="old"):
    against = [f"--emdash-baseline={baseline}"] if baseline is not None else []
    return project.runpytest(
        "suites", f"--model={model}.jsonl", "--emdash-out=new", *against, *args
    )


def stored(project, tests=TESTS, model="clean", *args):
    suite(project.path / "suites", ASKED, tests)
    gate(project, model, "--emdash-out=old", *args, baseline=None)
    return project


def first_rise(project):
    return next(iter(read_run(project.path / "new").results.values())).baseline.rises[0]


def test_a_rise_within_the_bounds_fails_against_run_json_alone(project):
    shutil.move(stored(project).path / "old/run.json", "baseline.json")
    run = gate(project, "dashed", baseline="baseline.json")
    run.assert_outcomes(passed=1, failed=1)
    run.stdout.fnmatch_lines(
        ["*from the baseline's 0.00 to 2.35: a real rise*", "*ROSE since the baseline*"]
    )
    for report in ("report.html", "report.md"):
        assert "a real rise" in (project.path / "new" / report).read_text(encoding="utf-8")


def test_an_unchanged_model_passes_and_says_what_it_could_see(project):
    suite(stored(project, model="dashed").path / "suites", ASKED[::-1], TESTS)
    run = gate(project, "dashed")
    assert run.ret == 0
    run.stdout.fnmatch_lines(["*rate is 2.35, as in the baseline*"])
    lower = gate(project, "clean")
    assert lower.ret == 0
    lower.stdout.fnmatch_lines(["*rate is down from 2.35 to 0.00"])


@pytest.mark.parametrize(("setting", "code"), [("", 1), ("baseline_tolerance: 100%", 0)])
def test_the_tolerance_holds_for_greedy_decoding_too(project, setting, code):
    stored(project, f"{setting}\ntests: [{{name: dashes, rate: {{max: 50}}}}]", "dashed")
    recording(project.path, dict.fromkeys(ASKED, f"So—{DASHED}"), "doubled.jsonl")
    assert gate(project, "doubled").ret == code


def live(project, share, *args, out="old", samples=32):
    """A run on a model that writes a dash in this share of its answers."""
    decoding = f"decoding: {{sampled: {{temperature: 0.7, max_samples: {samples}}}}}"
    suite(project.path / "suites", ASKED, f"{decoding}\ntests: [{{name: it, rate: {{max: 50}}}}]")

    def reply(body):
        seed = json.dumps([out, body])
        return varied(DASHED if random.Random(seed).random() < share else CLEAN, seed)

    with LoopbackServer(reply) as server:
        options = [f"--emdash-endpoint={server.url}", "--emdash-cache=cache", f"--emdash-out={out}"]
        run = project.runpytest("suites", "--model=m", *options, *args)
    [result] = read_run(project.path / out).results.values()
    return run, result


def test_a_plain_run_samples_on_until_it_could_show_a_doubling(project):
    _, first = live(project, 0.3)
    assert (first.passed, first.weak_baseline, first.samples) == (True, False, 8)
    run, _ = live(project, 0.6, "--emdash-baseline=old", out="doubled")
    run.stdout.fnmatch_lines(["*ROSE since the baseline*"])


def test_a_run_with_no_mark_or_under_a_cap_stops_at_once_unless_asked(project):
    assert live(project, 0)[1].samples == 1
    assert live(project, 0.3, "--emdash-max-requests=100")[1].samples == 1
    assert live(project, 0, "--emdash-all-samples", samples=4)[1].samples == 4


def test_both_runs_say_when_a_doubling_could_be_missed(project):
    run, _ = live(project, 0.05, samples=2)
    run.stdout.fnmatch_lines(["As a baseline, this run has too few marks*it?sampled?*"])
    run, _ = live(project, 0.1, "--emdash-baseline=old", out="new", samples=2)
    run.stdout.fnmatch_lines(["PASS (a doubling could be missed)*", "*could miss a doubling*"])


@pytest.mark.parametrize(
    ("backend", "setting", "code"),
    [
        ({"backend": "transformers", "reasoning_switch": False}, "", 0),
        ({"backend": "endpoint"}, "reasoning_effort: none", 0),
        ({"backend": "endpoint"}, "", 1),
    ],
)
def test_a_baseline_from_when_reasoning_was_off_by_default(project, backend, setting, code):
    file = stored(project).path / "old/run.json"
    record = json.loads(file.read_text().replace('"default, 1024', '"least, 1024'))
    file.write_text(json.dumps(record | {"backend": backend}))
    suite(project.path / "suites", ASKED, setting + TESTS)
    assert gate(project, "clean").ret == code


@pytest.mark.parametrize(
    ("args", "tests"), [((), 2), (("-k", "dashes"), 1), (("-n1", "--rootdir=suites"), 2)]
)
def test_the_correction_counts_the_selected_tests(project, args, tests):
    assert gate(stored(project), "dashed", *args).ret == 1
    assert first_rise(project).alpha == pytest.approx(0.05 / tests)


@pytest.mark.parametrize(
    ("asked", "tests", "named"),
    [
        (prompts(31)[1:], TESTS, "prompts (all: 30 #* then; all: 30 #* now)"),
        (ASKED, TESTS.replace("0.7", "1"), "decoding (temperature 0.7 then; temperature 1 now)"),
        (ASKED, f"counting: literal\n{TESTS}", "counting (prose then; literal now)"),
        (ASKED, f"max_tokens: 99\n{TESTS}", "max_tokens (256 then; 99 now)"),
        (ASKED, TESTS.replace("sampled", "warm"), "the baseline has no test dashes?warm?"),
    ],
    ids=["prompts", "decoding", "counting", "max_tokens", "new test"],
)
def test_runs_that_differ_are_not_comparable_and_fail(project, asked, tests, named):
    suite(stored(project).path / "suites", asked, tests)
    run = gate(project, "clean")
    run.assert_outcomes(failed=2)
    run.stdout.fnmatch_lines([f"Not comparable with the baseline: *{named}*"])


def test_quick_is_not_comparable_with_full(project):
    run = gate(stored(project), "clean", "--emdash-quick")
    run.assert_outcomes(failed=2)
    run.stdout.fnmatch_lines(["*run (full then; quick now)*"])


def test_a_redefined_marker_is_not_comparable(project):
    tests = "markers: {own: {words: calm}}\ntests: [{name: own, rate: {marker: own, max: 50}}]"
    suite(stored(project, tests).path / "suites", ASKED, tests.replace("calm", "odd"))
    gate(project, "clean").stdout.fnmatch_lines(["*differ in marker (*calm*odd*"])


def test_a_bad_baseline_stops_the_run_before_any_test(project):
    text = (stored(project).path / "old/run.json").read_text(encoding="utf-8")
    damaged = {
        "cut.json": text[:900],
        "short.json": text.replace('"marks": "0 ', '"marks": "'),
        "nan.json": text.replace('"marks": "0 ', '"marks": "nan '),
        "hollow.json": json.dumps(json.loads(text) | {"results": {}}),
    }
    for name, content in damaged.items():
        (project.path / name).write_text(content, encoding="utf-8")
    for baseline in ("", "nowhere", "suites", "clean.jsonl", *damaged):
        run = gate(project, "clean", baseline=baseline)
        assert run.ret == pytest.ExitCode.USAGE_ERROR, baseline
        run.stderr.fnmatch_lines(["ERROR: --emdash-baseline*"])


def test_a_run_written_over_its_baseline_is_judged_first_and_keeps_it(project):
    before = read_run(stored(project).path / "old")
    gate(project, "dashed", "--emdash-out=old").assert_outcomes(passed=1, failed=1)
    assert read_run(project.path / "old").model == "dashed.jsonl"
    assert read_run(project.path / "old/previous-run.json") == before
    gate(project, "dashed", "--emdash-out=old", "-n1").assert_outcomes(passed=1, failed=1)
    assert gate(project, "dashed", "--emdash-out=old", "-k", "colons").ret == 0
    gate(project, "dashed").assert_outcomes(passed=1, failed=1)
    assert read_run(project.path / "old/previous-run.json") == before


def test_a_whole_run_that_passes_over_its_baseline_becomes_the_baseline(project):
    assert gate(stored(project, model="dashed"), "clean", "--emdash-out=old").ret == 0
    gate(project, "dashed").assert_outcomes(passed=1, failed=1)


def test_a_model_that_loops_passes_no_baseline_and_makes_none(project):
    recording(stored(project).path, dict.fromkeys(ASKED, ["no " * 300] * 4), "no.jsonl")
    gate(project, "no").assert_outcomes(failed=2)
    gate(project, "clean", "--emdash-out=next", baseline="new").stderr.fnmatch_lines(
        ["*holds no test with answers*"]
    )


def test_python_checks_are_compared_and_a_run_without_any_is_not_green(project):
    project.makepyfile(
        **{
            "suites/test_style": f"""
            def test_checks(emdash):
                emdash.check(prompts={ASKED}, rate={{"marker": "colon", "max": 50}})
                emdash.check(prompts={ASKED}, rate={{"max": 50}})

            def test_by_hand(emdash):
                assert emdash.rate(emdash.generate({ASKED})) < 50
            """
        }
    )
    gate(stored(project), "dashed", "-k", "test_checks").assert_outcomes(failed=1)
    assert first_rise(project).alpha == pytest.approx(0.05 / 2)
    assert gate(project, "dashed", "-k", "by_hand").ret == pytest.ExitCode.NO_TESTS_COLLECTED


def test_a_run_ends_by_naming_new_habits_that_no_test_covers(project):
    stored(project)
    habits = {asked: [f"{DASHED}And so. Truth be told." for _ in range(4)] for asked in ASKED}
    recording(project.path, habits, "tic.jsonl")
    named = gate(project, "tic").stdout.str()
    assert 'New habit that no test covers: ending "truth be told", in 100% of answers' in named
    assert "emdash-guard discover new --against old --out habits.yaml" in named
    assert '"—"' not in named, "a test counts the dashes"
    assert "truth be told" in (project.path / "new/report.md").read_text("utf-8")

    own = "  - {name: tic, rate: {marker: tic, max: 50}}\nmarkers: {tic: {words: [truth be told]}}"
    suite(project.path / "suites", ASKED, TESTS + own)
    covered = gate(project, "tic").stdout.lines
    assert not [line for line in covered if "New habit" in line and "truth be told" in line]
    assert "No new habit stands out" in gate(project, "clean").stdout.str()


def test_new_habits_need_the_baselines_responses(project):
    shutil.move(stored(project).path / "old/run.json", "baseline.json")
    run = gate(project, "clean", baseline="baseline.json")
    run.stdout.fnmatch_lines(["New habits were not looked for: *whole run folder."])
