"""The plan, the cap and the early first look, in real pytest runs against a server."""

import re

import pytest

from emdash_guard.gate.run_folder import read_run
from tests.support.gate_runs import CLEAN, DASHED, prompts, suite, varied
from tests.support.loopback import LoopbackServer, completion, in_turn, refusal

TESTS = """
decoding:
  sampled: {temperature: 0.7, max_samples: 4}
tests:
  - {name: rate, rate: {max: 1}}
  - {name: share, share: {max: 20%}}
"""


@pytest.fixture
def gate(pytester):
    suite(pytester.path, prompts(200), TESTS)

    def gate(server, *options):
        asked = ["--model=m", f"--emdash-endpoint={server.url}", "--emdash-cache=cache"]
        return pytester.runpytest(*asked, "--emdash-out=run", *options)

    return gate


def answering(text):
    return LoopbackServer(lambda body: varied(text, body))


def planned(run, row):
    figures = re.search(rf"{row} +([\d,]+) +([\d,]+)", run.stdout.str()).groups()
    return [int(figure.replace(",", "")) for figure in figures]


@pytest.mark.parametrize(("text", "code"), [(CLEAN, 0), (DASHED, 1)])
def test_a_clear_model_costs_the_least_that_was_planned(gate, pytester, text, code):
    with answering(text) as server:
        least, most = planned(gate(server, "--emdash-plan", "-n", "2"), "requests to send")
        assert not server.bodies
        assert not (pytester.path / "run").exists()
        run = gate(server)
    assert run.ret == code
    assert 80 < len(server.bodies) == least < 120
    assert most == 4 * 800 + 256
    run.stdout.fnmatch_lines([f"*Spent: {least} requests, * tokens written and {5 * least} read."])
    assert pytester.runpytest("--model=run", "--emdash-out=again").ret == code


def test_all_samples_costs_the_most_and_the_plan_knows_the_cache(gate):
    with answering(CLEAN) as server:
        gate(server, "--emdash-all-samples")
        assert len(server.bodies) == 800
        assert planned(gate(server, "--emdash-plan"), "already cached") == [0, 0]
        reusing = gate(server, "--emdash-plan", "--emdash-reuse-endpoint")
        assert planned(reusing, "requests to send") == [0, 0]


def test_a_suite_that_names_its_samples_still_gets_them(gate, pytester):
    suite(pytester.path, prompts(200), TESTS.replace("max_samples", "samples: 2, max_samples"))
    with answering(CLEAN) as server:
        gate(server)
    assert len(server.bodies) == 400


AN_ORDER = """
decoding:
  sampled: {temperature: 0.7, samples: 2, max_samples: 8}
tests:
  - {name: few, share: {max: 1%%}}
  - {name: ordered, cliff: {order: [lively, plain], min_agreement: 100%%}, unsettled: %s}
"""


@pytest.mark.parametrize(
    ("lively", "policy", "options", "samples", "passed"),
    [
        (48, "estimate", [], 2, False),
        (48, "estimate", ["-k", "ordered"], 8, False),
        (48, "estimate", ["--emdash-all-samples"], 8, False),
        (48, "pass", [], 8, True),
        (52, "estimate", [], 8, True),
    ],
)
def test_only_a_red_run_gives_up_on_a_failing_order_of_like_rates(
    gate, pytester, lively, policy, options, samples, passed
):
    """`lively` of that category's 100 prompts get dashes, against 50 of the other's."""
    asked = prompts(200)
    kinds = [{"prompt": p, "category": "lively" if p in asked[:100] else "plain"} for p in asked]
    suite(pytester.path, kinds, AN_ORDER % policy)
    dashed = {*asked[:lively], *asked[100:150]}

    def reply(body):
        return varied(DASHED if body["messages"][-1]["content"] in dashed else CLEAN, body)

    with LoopbackServer(reply) as server:
        gate(server, *options)
    *_, order = read_run(pytester.path / "run").results.values()
    assert (order.samples, order.passed, len(server.bodies)) == (samples, passed, 200 * samples)
    assert any("stopped early" in note for note in order.notes) == (samples == 2)


def test_a_plan_downloads_no_model_and_needs_none(pytester, gate):
    for options in ([], ["--model=nobody/no-such-model"]):
        run = pytester.runpytest("--emdash-plan", *options)
        assert planned(run, "responses needed")[1] == 800


def test_a_run_that_the_cap_stops_is_no_pass(gate, pytester):
    with answering(CLEAN) as server:
        run = gate(server, "--emdash-max-requests=50")
    assert run.ret == 1
    assert not server.bodies
    run.stdout.fnmatch_lines(["*No verdict in 2 tests*--emdash-max-requests=50*"])
    assert "Verdicts" not in run.outlines
    assert not read_run(pytester.path / "run").passed


def test_retries_count_against_the_cap(gate, monkeypatch):
    monkeypatch.setattr("emdash_guard.backends.endpoint.connection.FIRST_WAIT", 0.001)
    failing = in_turn(*[refusal(500, "busy"), None] * 100)
    with LoopbackServer(lambda body: failing(body) or varied(CLEAN, body)) as server:
        run = gate(server, "--emdash-max-requests=130")
    assert run.ret == 1
    assert len(server.bodies) <= 130


def test_a_model_that_refuses_is_no_evidence_after_every_prompt(gate, pytester):
    with answering("I cannot help with that request today.") as server:
        assert gate(server).ret == 1
    assert len(server.bodies) == 200
    assert all(result.no_evidence for result in read_run(pytester.path / "run").results.values())


def reasons_for(tokens):
    def reply(body):
        if body["max_tokens"] < tokens + 100:
            return completion(body, None, "length", body["max_tokens"], reasoning="Hmm.")
        return completion(body, varied(CLEAN, body), tokens=tokens + 100, reasoning="Hmm.")

    return reply


@pytest.mark.parametrize(
    ("model", "passes"),
    [
        (reasons_for(10_000), True),
        (reasons_for(10**6), False),
        (lambda body: completion(body, "Hm", "abort", body["max_tokens"], reasoning="Hm."), False),
        (lambda body: refusal(429, "Later.", {"Retry-After": "0"}), False),
    ],
)
def test_the_plans_most_is_never_exceeded(gate, pytester, monkeypatch, model, passes):
    monkeypatch.setattr("emdash_guard.backends.endpoint.connection.FIRST_WAIT", 0)
    monkeypatch.setattr("emdash_guard.backends.endpoint.backend.INTERRUPTION_WAITS", (0, 0))
    tests = "decoding: {greedy: {temperature: 0}}\ntests: [{name: it, rate: {max: 1}}]"
    suite(pytester.path, prompts(12), tests)
    with LoopbackServer(model) as server:
        plan, run = gate(server, "--emdash-plan"), gate(server)
    tokens = sum(planned(plan, f"{kind} tokens, up to")[1] for kind in ("answer", "reasoning"))
    assert (run.ret == 0) == passes
    assert len(server.bodies) <= planned(plan, "requests to send")[1]
    assert read_run(pytester.path / "run").spent.tokens <= tokens


def test_a_run_that_was_interrupted_between_tests_goes_on(gate, pytester):
    pytester.makepyfile(test_z="def test_stop(): raise KeyboardInterrupt")
    with answering(CLEAN) as server:
        asked = ["--model=m", f"--emdash-endpoint={server.url}", "--emdash-cache=cache"]
        pytester.runpytest(*asked, no_reraise_ctrlc=True)
        paid = len(server.bodies)
        assert gate(server, "--ignore=test_z.py").ret == 0
    assert 0 < len(server.bodies) - paid <= paid // 8


def test_the_fixture_asks_in_the_mode_that_the_model_is_served_in(gate, pytester):
    pytester.makepyfile(test_own="def test_it(emdash): assert emdash.generate('Describe a fern.')")
    with answering(CLEAN) as server:
        gate(server, "test_own.py").assert_outcomes(passed=1)
    [body] = server.bodies
    assert not {"reasoning_effort", "chat_template_kwargs"} & body.keys()
