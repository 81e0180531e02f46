"""Suites, runs, a cache and a command's JSON, all written by release 0.1.0.

`house` was a scripted model on loopback, and `serve-model` is a tiny random Qwen3.
"""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from emdash_guard.api import run_suite
from emdash_guard.backends.endpoint.backend import EndpointBackend
from emdash_guard.backends.local import TransformersBackend
from emdash_guard.cli.app import app
from emdash_guard.gate.run_folder import read_run
from tests.pytest_plugin.conftest import pytester as pytester

HERE = Path(__file__).parent
HOUSE = ["house.suite.yaml", "--model=house", "--emdash-reuse-endpoint"]


def stored(name):
    return json.loads((HERE / name).read_text("utf-8"))


def within(old, new):
    """Whether all that was stored is there, unchanged. New keys may stand beside it."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


@pytest.fixture
def gate(pytester, monkeypatch):
    """Runs beside copies of the files, and may take responses only from their cache."""

    def generate(_, requests):
        assert not requests, "the cache's keys have changed"
        yield from ()

    shutil.copytree(HERE, pytester.path, dirs_exist_ok=True)
    # The upgrade step for a suite that is to keep the first release's least reasoning.
    for suite in pytester.path.glob("*.suite.yaml"):
        suite.write_text(suite.read_text("utf-8") + "reasoning_effort: none\n", "utf-8")
    for backend in (EndpointBackend, TransformersBackend):
        monkeypatch.setattr(backend, "generate", generate)
    # The libraries' versions are part of a key.
    versions = stored("local-run.json")["backend"]["versions"]
    del versions["emdash-guard"]
    monkeypatch.setattr(TransformersBackend, "_versions", versions)
    return lambda *arguments: pytester.runpytest(*arguments, "--emdash-cache=cache")


@pytest.mark.parametrize("name", ["run/run.json", "local-run.json"])
def test_a_run_opens_whole(name):
    assert within(stored(name), json.loads(read_run(HERE / name).model_dump_json()))


@pytest.mark.parametrize("source", ["the cache", "the run"])
def test_a_suite_gives_its_old_verdicts_and_is_comparable_with_its_old_run(gate, source):
    old = read_run(Path("run"))
    cached = [*HOUSE, f"--emdash-endpoint={old.backend['endpoint']}"]
    model = cached if source == "the cache" else ["house.suite.yaml", "--model=run"]
    gate(*model, "--emdash-baseline=run", "--emdash-out=new").assert_outcomes(failed=1, passed=5)
    new = read_run(Path("new"))
    # Two of its markers have names that are now built in, and the suite's own win.
    for now, then in zip(new.results.values(), old.results.values(), strict=True):
        assert [vars(check) for check in now.checks] == [
            pytest.approx(vars(c)) for c in then.checks
        ]
    assert not any(result.baseline.obstacle for result in new.results.values())


def test_a_local_models_responses_are_found_in_the_cache(gate):
    run = gate("local.suite.yaml", "--model=./serve-model", "--emdash-device=cpu")
    run.assert_outcomes(passed=1)
    run.stdout.fnmatch_lines(["0 responses generated, 2 reused."])


def test_an_old_run_folder_can_be_written_in_again_and_is_kept(gate):
    endpoint = stored("run/run.json")["backend"]["endpoint"]
    gate(*HOUSE, f"--emdash-endpoint={endpoint}", "--emdash-out=run").assert_outcomes(5, 0, 1)
    [kept] = Path("run/earlier").iterdir()
    assert (kept / "responses.jsonl").read_bytes() == (HERE / "run/responses.jsonl").read_bytes()


def test_score_prints_every_key_and_figure_that_it_did():
    printed = CliRunner().invoke(app, ["score", str(HERE / "run/responses.jsonl"), "--json"])
    assert within(stored("score.json"), json.loads(printed.stdout))


SECOND = "4e998bd/gate"


@pytest.mark.parametrize(
    ("suite", "model", "run"), [("house", "run", "run"), ("log", "log.jsonl", "log-run")]
)
def test_the_second_releases_runs_open_whole_and_are_baselines(suite, model, run, monkeypatch):
    monkeypatch.chdir(HERE / SECOND)
    old = read_run(Path(run))
    assert within(stored(f"{SECOND}/{run}/run.json"), json.loads(old.model_dump_json()))
    new = run_suite(f"{suite}.suite.yaml", model, baseline=run).results
    for now, then in zip(new.values(), old.results.values(), strict=True):
        assert (now.passed, now.baseline.obstacle) == (then.passed, None)
        assert now.groups[0].figures == then.groups[0].figures
