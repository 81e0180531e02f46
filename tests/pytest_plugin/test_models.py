"""Real pytest runs against real (tiny) models and servers: steering, readings, cache, workers."""

import json

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.local import TransformersBackend
from emdash_guard.backends.select import open_backend
from emdash_guard.gate.run_folder import read_run
from emdash_guard.model.request import Sampling
from emdash_guard.steering.circuit import load_circuit
from emdash_guard.steering.export import export
from tests.support.asking import ask, responses
from tests.support.gate_runs import CLEAN, prompts, suite, varied
from tests.support.loopback import LoopbackServer, dead_url, refusal
from tests.support.tiny_models import save_tiny_model

ASKED = [f"Go {number}" for number in range(200, 230)]
# The tiny models know a few sentences.
HEAD = "allow_answers: [alike, loop]\nmax_tokens: 24\n"
HEAD += "decoding: {sampled: {temperature: 0.7, top_p: 0.9, samples: 1}}\ntests:\n"


@pytest.fixture
def gate(pytester):
    """Runs one suite, and gives pytest's result with the run's record."""

    def gate(tests, *options):
        suite(pytester.path, ASKED, HEAD + "".join(f"  - {test}\n" for test in tests))
        run = pytester.runpytest("--emdash-out=run", "--emdash-cache=cache", *options)
        return run, read_run(pytester.path / "run")

    return gate


def estimates(record):
    return [result.checks[0].estimate for result in record.results.values()]


@pytest.mark.parametrize("habit_model", ["llama"], indirect=True)
def test_steering_turns_a_red_gate_green_and_never_shares_its_cache(
    gate, habit_model, habit_circuit, tmp_path
):
    tests, model = ["{name: a, rate: {max: 20}}"], f"--model={habit_model.folder}"
    unsteered, first = gate(tests, model)
    steered, second = gate(tests, model, f"--emdash-circuit={habit_circuit}")
    guarded, third = gate(["{name: a, rate: {marker: any_dash, max: 0}}"], model, "--emdash-guard")
    assert (unsteered.ret, steered.ret, guarded.ret) == (1, 0, 0)
    assert (first.generated, second.generated, third.generated) == (30, 30, 30)
    assert second.backend["circuit"] == load_circuit(habit_circuit).digest()
    again = gate(tests, model)[1]
    assert (again.generated, again.reused, estimates(again)) == (0, 30, estimates(first))

    export(str(habit_model.folder), load_circuit(habit_circuit), tmp_path / "muted")
    exported = gate(tests, f"--model={tmp_path / 'muted'}")[1]
    assert estimates(exported) == pytest.approx(estimates(second), abs=3)


def test_small_tests_share_a_batch_and_keep_their_own_responses(gate, habit_model, monkeypatch):
    sizes, generate = [], TransformersBackend.generate

    def counting(backend, requests):
        sizes.append(len(requests))
        return generate(backend, requests)

    monkeypatch.setattr(TransformersBackend, "generate", counting)
    tests = [
        "{name: first, rate: {max: 1}}",
        "{name: longer, rate: {max: 1}, max_tokens: 25}",
        "{name: reseeded, rate: {max: 1}, seed: 1}",
        "{name: deselected, rate: {max: 1}, seed: 2}",
    ]
    options = f"--model={habit_model.folder}", "-k", "not deselected"
    together = gate(tests, *options)[1]
    assert sizes == [60, 30]
    apart = gate(tests, *options, "--emdash-cache=other", "--emdash-batch-size=30")[1]
    assert sizes[2:] == [30, 30, 30]
    assert estimates(together) == estimates(apart)


def test_a_later_tests_bad_prompt_fails_only_that_test(gate, habit_model):
    tests = [
        "{name: fine, rate: {max: 1000}}",
        f"{{name: too long, rate: {{max: 1000}}, prompts: [{'rain ' * 5000}]}}",
    ]
    run, record = gate(tests, f"--model={habit_model.folder}")
    run.assert_outcomes(passed=1, failed=1)
    assert [name.partition("::")[2] for name in record.errors] == ["too long[sampled]"]


def test_the_expected_rate_follows_the_count(gate, habit_model):
    tests = ["{name: a, rate: {max: 1}}", "{name: b, rate: {max: 1, expected: true}}"]
    run, record = gate(tests, f"--model={habit_model.folder}")
    counted, expected = estimates(record)
    assert expected == pytest.approx(counted, rel=0.1)
    run.assert_outcomes(failed=2)


def test_the_expected_rate_sees_a_habit_too_rare_to_count(tmp_path):
    backend = open_backend(BackendSettings(str(save_tiny_model("llama", tmp_path))))
    asked = [ask(sampling=Sampling(temperature=1), max_tokens=1, sample=n) for n in range(3)]
    drawn = responses(backend, asked)
    assert not any("—" in response.answer for response in drawn)
    assert all(0 < response.expected["em_dash"] < 0.5 for response in drawn)


def test_the_dial_is_read_without_steering(gate, habit_model, habit_circuit, pytester):
    tests = [
        f"{{name: a, dial: {{circuit: {json.dumps(str(habit_circuit))}, max: 0.5}}}}",
        "{name: b, dial: {max: 0.5}}",
    ]
    run, record = gate(tests, f"--model={habit_model.folder}")
    run.assert_outcomes(failed=2)
    assert estimates(record)[0] > 0.8
    assert "add --emdash-circuit" in record.errors["release.suite.yaml::b[sampled]"]
    rows = (pytester.path / "run/responses.jsonl").read_text(encoding="utf-8").splitlines()
    assert sum("—" in json.loads(row)["response"] for row in rows) > 20


def test_each_dial_reading_belongs_to_its_own_row_and_token(habit_model, habit_circuit):
    backend = open_backend(BackendSettings(str(habit_model.folder), dtype="float32"))
    dial, warm = load_circuit(habit_circuit), Sampling(temperature=0.5)
    asked = [
        ask(prompt, sampling=warm, sample=sample, max_tokens=length, dial=dial)
        for prompt, length in (("Go 1", 3), ("Go 22", 20), ("Go 333", 9))
        for sample in range(2)
    ]
    for request, batched in zip(asked, responses(backend, asked), strict=True):
        [alone] = responses(backend, [request])
        assert batched.dial == pytest.approx(alone.dial, abs=0.01)
        assert 0 < len(batched.dial) <= request.max_tokens


def test_a_circuit_from_other_weights_steers_only_when_asked(gate, habit_circuit, tmp_path):
    other = save_tiny_model(load_circuit(habit_circuit).shape.architecture, tmp_path / "other")
    options = [f"--model={other}", f"--emdash-circuit={habit_circuit}"]
    tests = ["{name: a, reasoning_tokens: 2, max_tokens: 4, rate: {max: 999}}"]
    assert gate(tests, *options, "--emdash-other-weights")[1].generated == 30
    run, record = gate(tests, *options)
    assert run.ret == 1
    assert "mined on other weights" in next(iter(record.errors.values()))


def test_a_reading_that_the_backend_lacks_names_the_one_that_has_it(project):
    suite(project.path / "suites", prompts(5), "tests: [{name: a, rate: {max: 1, expected: true}}]")
    run = project.runpytest("suites", "--model=clean.jsonl")
    run.stdout.fnmatch_lines(["*which the transformers backend has*"])
    assert run.ret == 1


def test_steering_that_cannot_be_applied_is_never_ignored(project):
    project.runpytest("suites", "--model=clean.jsonl", "--emdash-guard=ban").assert_outcomes(
        failed=4
    )


def served(project, url, *options):
    return project.runpytest(
        "suites", "--model=m", f"--emdash-endpoint={url}", "--emdash-cache=cache", *options
    )


@pytest.mark.parametrize(
    "reply", ["", refusal(429, "slow down", {"Retry-After": "0"}), refusal(404, "no such model")]
)
def test_a_server_that_gives_nothing_is_never_green(project, reply):
    with LoopbackServer(lambda body: reply) as server:
        served(project, server.url, "--emdash-timeout=1").assert_outcomes(failed=4)


def test_a_dead_server_is_never_green(project):
    served(project, dead_url(), "--emdash-timeout=1").assert_outcomes(failed=4)


def test_the_key_is_sent_and_never_stored_or_shown(project, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret-value")
    with LoopbackServer(lambda body: varied(CLEAN, body)) as server:
        run = served(project, server.url, "--junitxml=out.xml")
    assert (run.ret, set(server.authorizations)) == (0, {"Bearer sk-secret-value"})
    written = [path.read_bytes() for path in project.path.rglob("*") if path.is_file()]
    assert not any(b"sk-secret" in data for data in [*written, run.stdout.str().encode()])


def test_four_workers_load_the_model_once_and_generate_nothing_twice(pytester, tmp_path):
    folder = save_tiny_model("llama", tmp_path / "model")
    for name in "abc":
        tests = "".join(
            f"  - {{name: t{n}, max_tokens: 8, rate: {{max: 999}}}}\n" for n in range(3)
        )
        suite(pytester.path, ASKED, f"max_unanswered: 90%\n{HEAD}{tests}", f"{name}.suite.yaml")
    pytester.makepyfile("def test_fixture(emdash): assert emdash.generate('Go', max_tokens=8)")
    pytester.makeconftest("""
        import os, sys

        def pytest_sessionfinish():
            if "torch" in sys.modules:
                open(f"loaded-{os.getpid()}", "w").close()
    """)
    run = pytester.runpytest_subprocess(
        "-n4", f"--model={folder}", "--emdash-out=run", "--emdash-cache=cache"
    )
    run.assert_outcomes(passed=10)
    record = read_run(pytester.path / "run")
    assert (len(record.results), record.generated, record.reused) == (9, 31, 0)
    assert len(list(pytester.path.glob("loaded-*"))) == 1


def test_under_workers_a_mistyped_suite_still_comes_before_the_model(project):
    suite(project.path / "suites", ["Hi"], "tests: []", "z.suite.yaml")
    run = project.runpytest_subprocess("suites", "-n1", "--model=clean.jsonl")
    assert run.ret != 0
    assert "passed" not in run.parseoutcomes()


def test_a_worker_that_dies_loses_no_result_and_is_not_green(project):
    project.makeconftest("""
        import os

        def pytest_runtest_call(item):
            if item.name == "few colons[greedy]" and not os.path.exists("died"):
                open("died", "w").close()
                os._exit(1)
    """)
    run = project.runpytest_subprocess("suites", "-n1", "--model=clean.jsonl", "--emdash-out=run")
    record = read_run(project.path / "run")
    assert (run.ret, record.passed) == (1, False)
    assert len(record.results) >= 3
