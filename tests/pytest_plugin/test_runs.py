"""Real pytest runs of suites, on recorded responses."""

import json
import xml.etree.ElementTree as ET

import pytest

from emdash_guard.config.markers import read_markers
from emdash_guard.errors import InputError
from emdash_guard.gate.run_folder import read_run
from tests.support.gate_runs import CLEAN, DASHED, prompts, recording, suite, varied, write_rows


def test_a_clean_model_is_green_and_ends_with_one_table(project):
    run = project.runpytest("suites", "--model", "clean.jsonl")
    run.assert_outcomes(passed=4)
    assert run.ret == 0
    run.stdout.fnmatch_lines(
        ["*emdash-guard: clean.jsonl*", "pass*few dashes?sampled?*none seen*< *max 0.5*"]
    )


def test_a_dashed_model_is_red_with_its_evidence(project):
    run = project.runpytest("suites", "--model=dashed.jsonl")
    run.assert_outcomes(passed=2, failed=2)
    run.stdout.fnmatch_lines(
        ["*substitutes: *", "*claim>>>—<<<and*", "FAIL*few dashes?greedy?*2.3*"]
    )
    run.stdout.no_fnmatch_line("*Traceback*")


def test_collecting_needs_no_model(project):
    run = project.runpytest("suites", "--collect-only", "-q")
    assert run.outlines[:2] == [
        "suites/release.suite.yaml::few dashes[greedy]",
        "suites/release.suite.yaml::few dashes[sampled]",
    ]
    assert run.ret == 0


def test_selecting_by_keyword_id_and_last_failure(project):
    model = "--model=dashed.jsonl"
    project.runpytest("suites", model, "-k", "colons and greedy").assert_outcomes(passed=1)
    one = "suites/release.suite.yaml::few dashes[greedy]"
    project.runpytest(one, model).assert_outcomes(failed=1)
    project.runpytest("suites", model, "--lf").assert_outcomes(failed=1)


def test_junit_holds_model_text_as_text(project):
    hostile = f"</failure>]]>\x00\x1b[2J<script>{DASHED}"
    recording(project.path, dict.fromkeys(prompts(60), hostile))
    project.runpytest("suites", "--model=recorded.jsonl", "--junitxml=out.xml", "-k", "dashes")
    case = ET.parse(project.path / "out.xml").find(".//testcase")
    assert "</failure>]]>\\x00\\x1b[2J<script>" in case.find("failure").text
    assert "breaks the bound" in case.find(".//property[@name='emdash_check']").get("value")


def test_the_run_folder_is_complete_and_replays(project):
    project.runpytest("suites", "--model=dashed.jsonl", "--emdash-out=run")
    first = read_run(project.path / "run")
    lines = (project.path / "run/responses.jsonl").read_text(encoding="utf-8").splitlines()
    row = json.loads(lines[0])
    assert (row["prompt"], row["response"], len(row["tests"])) == (
        "Question 0?",
        varied(DASHED, ("Question 0?", 0)),
        2,
    )
    assert (first.passed, len(first.results), len(lines)) == (False, 4, 480)
    project.runpytest("suites", "--model=run/responses.jsonl", "--emdash-out=again")
    again = read_run(project.path / "again")
    assert [r.checks[0].estimate for r in again.results.values()] == [
        r.checks[0].estimate for r in first.results.values()
    ]


@pytest.mark.parametrize(
    ("content", "advice"), [("{", "damaged"), ("[]", "damaged"), ('{"format": 2}', "Upgrade")]
)
def test_an_unreadable_run_is_named(tmp_path, content, advice):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(InputError, match=advice):
        read_run(tmp_path)


def test_a_run_that_cannot_be_saved_is_not_green(project):
    project.makeconftest("import os\ndef pytest_runtestloop(): os.mkdir('run/responses.jsonl')")
    run = project.runpytest("suites", "--model=clean.jsonl", "--emdash-out=run")
    assert run.ret == 1
    run.stdout.fnmatch_lines(["NO VERDICT*", "error: Cannot write *responses.jsonl*"])
    run.stdout.no_fnmatch_line("PASS*")


def test_a_disk_that_fills_after_the_record_leaves_no_pass_on_it(project):
    project.makeconftest("""
        import os
        def pytest_runtestloop():
            os.symlink("/dev/full", f"run/.report.html.{os.getpid()}.partial")
    """)
    run = project.runpytest("suites", "--model=clean.jsonl", "--emdash-out=run")
    run.stdout.fnmatch_lines(["NO VERDICT*", "error: Cannot write *No space left*"])
    assert (run.ret, read_run(project.path / "run").passed) == (1, False)
    assert "NO VERDICT" in (project.path / "run/report.md").read_text("utf-8")


def test_quick_uses_few_prompts_and_says_so(project):
    run = project.runpytest("suites", "--model=clean.jsonl", "--emdash-quick", "--emdash-out=run")
    run.stdout.fnmatch_lines(["*not a release verdict*"])
    assert {r.groups[0].prompts for r in read_run(project.path / "run").results.values()} == {16}


def test_the_model_can_come_from_the_config_or_the_environment(project, monkeypatch):
    project.makeini("[pytest]\nemdash_model = dashed.jsonl")
    assert project.runpytest("suites").ret == 1
    monkeypatch.setenv("EMDASH_MODEL", "clean.jsonl")
    assert project.runpytest("suites").ret == 0


def test_a_missing_model_is_one_usage_error(project):
    run = project.runpytest("suites")
    assert run.ret == pytest.ExitCode.USAGE_ERROR
    run.stderr.fnmatch_lines(["*need a model. Add --model=NAME*"])


def test_an_unknown_model_gives_no_verdict(project):
    run = project.runpytest("suites", "--model=./nowhere")
    run.assert_outcomes(failed=4)
    run.stdout.fnmatch_lines(["No verdict in 4 tests: *nowhere*"])


def test_a_mistyped_suite_stops_the_run_before_any_test(project):
    suite(project.path / "suites", ["Hi"], "tests:\n  - {name: a, rate: {mx: 1}}", "z.suite.yaml")
    run = project.runpytest("suites", "--model=clean.jsonl")
    run.assert_outcomes(errors=1)
    run.stdout.fnmatch_lines(["*z.suite.yaml:3: *Did you mean 'max'*"])


@pytest.mark.parametrize(
    "name",
    ["x.yaml", "x.suite.yml", "x.suites.yaml", "x_suite.yaml", "x.Suite.YAML", "x.suite.yaml.txt"],
)
def test_a_misnamed_suite_is_never_passed_over(project, name):
    suite(project.path / "suites", ["Hi"], "tests:\n  - {name: a, rate: {max: 1}}", name)
    run = project.runpytest("suites", "--model=clean.jsonl")
    assert run.ret != 0
    run.stdout.fnmatch_lines(["*Rename it to x.suite.yaml."])


def test_a_model_that_no_test_used_is_not_green(project):
    project.makepyfile(test_other="def test_other(): assert 1 + 1 == 2")
    run = project.runpytest("test_other.py", "--model=dashed.jsonl")
    assert run.ret == pytest.ExitCode.NO_TESTS_COLLECTED
    run.stdout.fnmatch_lines(["No test used the model*"])


def test_the_fixture(project):
    project.makepyfile(
        test_style="""
        import pytest

        ASKED = [f"Question {n}?" for n in range(20)]

        def test_measures(emdash):
            answers = emdash.generate(ASKED, temperature=0.7, samples=2, max_tokens=64)
            assert len(answers) == 40
            assert emdash.count(answers[0]) == 1
            assert emdash.share(answers) == 1
            assert emdash.rate(answers, per="words") == pytest.approx(1000 / 76)

        def test_passing_check(emdash):
            [result] = emdash.check(prompts=ASKED, share={"marker": "colon", "max": "5%"})
            assert result.groups[0].prompts == 20

        def test_failing_check(emdash):
            emdash.check(prompts=ASKED, rate={"max": 0.5})

        def test_nothing_to_measure(emdash):
            assert emdash.rate(["", " "]) == 0
        """
    )
    run = project.runpytest("test_style.py", "--model=dashed.jsonl")
    run.assert_outcomes(passed=2, failed=2)
    run.stdout.fnmatch_lines(["*No evidence*", "FAIL*test_failing_check?greedy?*"])
    assert project.runpytest("test_style.py").ret == 1


def test_generate_honours_tags_and_decodings_and_needs_evidence(project):
    looping = recording(project.path, dict.fromkeys(prompts(20), "no " * 300), "no.jsonl")
    project.makepyfile(
        test_style="""
        import pytest
        from emdash_guard.api import EmdashError

        ASKED = [{"prompt": f"Question {n}?", "tags": ["even", "odd"][n % 2]} for n in range(20)]
        BOTH = {"greedy": {"temperature": 0}, "warm": {"temperature": 0.7, "samples": 3}}

        def test_keys(emdash):
            assert emdash.generate(ASKED, tags="odd") == emdash.generate(ASKED)[1::2]
            assert len(emdash.generate(ASKED, exclude_tags="odd", decoding=BOTH)) == 10 + 30
            with pytest.raises(EmdashError, match="inside `decoding`"):
                emdash.generate(ASKED, decoding=BOTH, temperature=1)
        """
    )
    project.runpytest("test_style.py", "--model=clean.jsonl").assert_outcomes(passed=1)
    run = project.runpytest("test_style.py", f"--model={looping}")
    run.stdout.fnmatch_lines(["*No evidence: 10 of 10 responses repeat themselves*"])


def test_a_team_markers_file_is_included_and_the_run_carries_it(project):
    (project.path / "suites/words.txt").write_text("sentence\nnothing odd\nzebra\n")
    own = "markers: {house: {words_file: words.txt, inflect: true, substitutes: colon}}"
    (project.path / "suites/markers.yaml").write_text(own)
    tests = "markers_file: markers.yaml\ntests: [{name: it, rate: {marker: house, max: 1}}]"
    suite(project.path / "suites", prompts(10), tests)
    run = project.runpytest("suites", "--model=clean.jsonl", "--emdash-out=run")
    run.stdout.fnmatch_lines(["  by word: sentence 280, nothing odd *", "  substitutes: colon 0"])
    [carried] = read_markers(project.path / "run/run.markers.yaml").values()
    assert (carried.name, carried.phrasing.words[-1]) == ("house", "zebra")


def test_logged_conversations_are_enough_for_a_suite(project):
    rows = [
        {"ticket": asked, "reply": varied(text, asked), "team": team}
        for team, text in (("old", CLEAN), ("new", DASHED))
        for asked in prompts(20, team)
    ]
    write_rows(project.path / "log.jsonl", rows)
    path, tests = project.path / "log.suite.yaml", "tests: [{name: it, rate: {max: 0.5}}]"
    options = [path.name, "--model=log.jsonl", "--emdash-prompt-field=ticket"]
    path.write_text(tests)
    run = project.runpytest(*options, "--emdash-where=team=new")
    run.stdout.fnmatch_lines(
        ["FAIL*it?greedy?*2.35* 20", "Responses were read from *reply*ticket*"]
    )
    path.write_text(f"prompts: log.jsonl\nprompt_field: ticket\nwhere: {{team: old}}\n{tests}")
    run = project.runpytest(*options)
    run.stdout.fnmatch_lines(
        ["pass*it?greedy?* 20", "Prompts of log.jsonl were read from *ticket*"]
    )
