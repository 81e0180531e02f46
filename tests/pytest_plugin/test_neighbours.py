"""A project that has nothing to do with the gate sees no change."""

import pytest

OWN_OPTION = """
def pytest_addoption(parser):
    parser.addoption("--model", default="none")
"""
READS_IT = "def test_it(request): assert request.config.getoption('model') == '{}'"


def test_nothing_is_imported_printed_or_written(pytester):
    pytester.makefile(".yaml", test_settings="tests:\n  - rate: 5")
    pytester.makepyfile("""
        import sys

        def test_imports():
            heavy = {"torch", "transformers", "emdash_guard", "pydantic", "numpy", "fugashi"}
            assert not heavy & set(sys.modules)
    """)
    run = pytester.runpytest_subprocess("-q", "-p", "no:hypothesispytest")
    run.assert_outcomes(passed=1)
    assert "emdash" not in run.stdout.str() + run.stderr.str()
    assert not list(pytester.path.glob("emdash*"))


@pytest.mark.parametrize("args", [["--model", "theirs"], ["--model=theirs"]])
def test_a_project_keeps_its_own_model_option(pytester, args):
    pytester.makeconftest(OWN_OPTION)
    pytester.makepyfile(READS_IT.format("theirs"))
    run = pytester.runpytest(*args)
    assert run.ret == 0
    run.stdout.no_fnmatch_line("*emdash-guard:*")


def test_so_does_a_conftest_that_loads_late(pytester):
    pytester.makepyfile(**{"a/b/conftest": OWN_OPTION, "a/b/test_it": READS_IT.format("none")})
    pytester.runpytest().assert_outcomes(passed=1)


def test_there_the_gate_asks_for_its_prefixed_option(project):
    project.makeconftest(OWN_OPTION)
    project.runpytest("suites", "--model=clean.jsonl").stderr.fnmatch_lines(
        ["*--emdash-model=NAME*"]
    )
    project.runpytest("suites", "--emdash-model=clean.jsonl").assert_outcomes(passed=4)


def test_a_models_name_may_hold_a_space(pytester):
    assert pytester.parseconfig("--model=a b.jsonl").option.emdash_model == "a b.jsonl"
