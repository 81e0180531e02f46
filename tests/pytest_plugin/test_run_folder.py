"""Real pytest runs that must lose nothing, and must not pass for more than they are."""

import json

import pytest

from emdash_guard.gate.run_folder import read_run
from tests.support.gate_runs import CLEAN, prompts, suite, varied
from tests.support.loopback import LoopbackServer, refusal


def gate(project, model, *args, out="run"):
    return project.runpytest("suites", f"--model={model}", f"--emdash-out={out}", *args)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def everywhere(project, run, text):
    run.stdout.fnmatch_lines([f"*{text}*"])
    for name in ("report.md", "report.html"):
        assert text in (project.path / "run" / name).read_text("utf-8")


@pytest.mark.parametrize("name", ["responses.jsonl", "report.md", "report.html", "run.json"])
def test_a_users_own_file_is_never_replaced(project, name):
    (project.mkdir("run") / name).write_text('{"mine": 1}\n')
    before = files(project.path / "run")
    run = gate(project, "clean.jsonl")
    assert (run.ret, files(project.path / "run")) == (pytest.ExitCode.USAGE_ERROR, before)
    run.stderr.fnmatch_lines([f"*{name} exists, and emdash-guard did not write it*"])


@pytest.mark.parametrize("model", ["run", "run/responses.jsonl", "link.jsonl"])
def test_a_run_never_replaces_its_input(project, model):
    gate(project, "clean.jsonl")
    (project.path / "link.jsonl").symlink_to("run/responses.jsonl")
    before = files(project.path / "run")
    gate(project, model).stderr.fnmatch_lines(["*this run reads *responses.jsonl*"])
    assert files(project.path / "run") == before


def test_a_good_run_outlives_any_number_of_failed_ones(project):
    gate(project, "clean.jsonl")
    good = {path.name: data for path, data in files(project.path / "run").items()}
    with LoopbackServer(lambda body: refusal(401, "who?")) as server:
        for _ in range(2):
            gate(project, "m", f"--emdash-endpoint={server.url}", "--emdash-cache=cache")
    [earlier] = (project.path / "run/earlier").iterdir()
    assert {path.name: data for path, data in files(earlier).items()} == good
    assert not read_run(project.path / "run").passed


def test_an_unwritable_folder_is_found_before_any_request(project):
    with LoopbackServer() as server:
        run = gate(project, "m", f"--emdash-endpoint={server.url}", out="clean.jsonl/run")
        assert run.ret == pytest.ExitCode.USAGE_ERROR
        (project.path / "emdash-runs").touch()
        assert project.runpytest("suites", "--model=m", f"--emdash-endpoint={server.url}").ret == 1
    assert server.bodies == []


def test_a_killed_run_leaves_no_pass_behind(project):
    gate(project, "clean.jsonl")
    project.makeconftest("import os\ndef pytest_runtest_call(): os.kill(os.getpid(), 9)")
    project.runpytest_subprocess("suites", "--model=dashed.jsonl", "--emdash-out=run")
    record = read_run(project.path / "run")
    assert (record.model, record.passed, record.finished) == ("dashed.jsonl", False, False)
    assert "NO VERDICT" in (project.path / "run/report.md").read_text("utf-8")
    assert not (project.path / "run/responses.jsonl").exists()


def test_a_second_run_in_the_same_folder_is_refused_while_the_first_goes_on(project):
    project.makeconftest("""
        import subprocess, sys
        def pytest_collection_finish(session):
            if "dashed" in session.config.getoption("emdash_model"):
                second = ["pytest", "suites", "--model=clean.jsonl", "--emdash-out=run"]
                print("second:", subprocess.run([sys.executable, "-m", *second]).returncode)
    """)
    run = gate(project, "dashed.jsonl", "--capture=sys")
    run.stdout.fnmatch_lines(["second: 4"])
    assert read_run(project.path / "run").model == "dashed.jsonl"
    assert not (project.path / "run/earlier").exists()


def test_listing_tests_leaves_the_folder_alone(project):
    gate(project, "clean.jsonl")
    before = files(project.path / "run")
    assert gate(project, "dashed.jsonl", "--collect-only").ret == 0
    assert files(project.path / "run") == before


def test_a_whole_run_says_just_pass(project):
    project.makepyfile(**{"suites/test_own": "def test_it(emdash): assert emdash.count('a—b')"})
    everywhere(project, gate(project, "clean.jsonl"), "PASS: ")


@pytest.mark.parametrize(
    "selection", [("-k", "colons"), ("--deselect", "suites/release.suite.yaml::few dashes")]
)
def test_a_partial_run_says_so_beside_its_verdict(project, selection):
    everywhere(project, gate(project, "dashed.jsonl", *selection), "PASS (partial run)")
    assert read_run(project.path / "run").partial.startswith("2 of the 4 tests")


def test_last_failed_on_another_model_is_partial(project):
    suite(
        project.path / "suites", prompts(60), "tests: [{name: a, rate: {max: 9}}]", "z.suite.yaml"
    )
    gate(project, "dashed.jsonl")
    everywhere(project, gate(project, "clean.jsonl", "--lf"), "PASS (partial run)")


def test_an_expected_failure_is_no_pass(project):
    project.makeconftest("""
        def pytest_collection_modifyitems(items):
            for item in items:
                item.add_marker("xfail")
    """)
    everywhere(project, gate(project, "dashed.jsonl"), "FAIL: 2 failed")
    assert not read_run(project.path / "run").passed


def test_a_model_from_the_environment_needs_a_suite_too(project, monkeypatch):
    project.makepyfile(test_other="def test_other(): assert 1 + 1 == 2")
    project.makeini("[pytest]\nemdash_model = clean.jsonl")
    as_default = project.runpytest("test_other.py")
    as_default.stdout.fnmatch_lines(["No test used the model*"])
    monkeypatch.setenv("EMDASH_MODEL", "clean.jsonl")
    assert (as_default.ret, project.runpytest("test_other.py").ret) == (0, 5)


def served(project, keys, *args):
    tests = f"{keys}\ntests: [{{name: it, rate: {{max: 1}}}}]"
    suite(project.path / "suites", prompts(20), tests)
    with LoopbackServer(lambda body: varied(CLEAN, json.dumps(body))) as server:
        options = [f"--emdash-endpoint={server.url}", "--emdash-cache=cache"]
        return gate(project, "m", *options, *args), server.bodies


def test_a_run_that_turned_reasoning_off_says_so(project):
    run, bodies = served(project, "reasoning_effort: none", "--junitxml=out.xml")
    everywhere(project, run, "PASS (reasoning off)")
    assert 'name="emdash_caveat" value="reasoning off"' in (project.path / "out.xml").read_text()
    assert {body["chat_template_kwargs"]["enable_thinking"] for body in bodies} == {False}


def test_each_listed_mode_is_an_item_and_default_sets_nothing(project):
    _, bodies = served(project, "reasoning_effort: [default, none, high]")
    assert {
        r.decoding: r.reasoning_off for r in read_run(project.path / "run").results.values()
    } == {
        "greedy-default": False,
        "greedy-none": True,
        "greedy-high": False,
    }
    assert [body.get("reasoning_effort") for body in bodies[::20]] == [None, "none", "high"]
    assert "chat_template_kwargs" not in bodies[0]


def test_under_the_servers_sampling_nothing_is_judged_as_greedy(project):
    _, bodies = served(project, "", "--emdash-server-sampling")
    [result] = read_run(project.path / "run").results.values()
    assert (result.greedy, result.conditions["decoding"]) == (False, "the server's own")
    assert not {"temperature", "top_p"} & bodies[0].keys()
