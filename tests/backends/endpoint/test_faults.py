"""Servers that fail: for a moment, for one prompt, or for every prompt."""

import gzip
import itertools
import re
import threading
from types import SimpleNamespace

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.endpoint import connection
from emdash_guard.backends.endpoint.backend import STREAK
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import BackendError, RequestError
from tests.support.asking import ask, responses
from tests.support.loopback import (
    HANG,
    RESET,
    LoopbackServer,
    Raw,
    completion,
    dead_url,
    in_turn,
    prompt_of,
    refusal,
)

CHAT = {"model": "m", "messages": []}
MANY = [ask(f"Question {number}?") for number in range(500)]
PASSING = [
    (RESET, "dropped the connection"),
    (refusal(500, "boom"), "HTTP 500"),
    (refusal(408, "slow"), "HTTP 408"),
    (refusal(429, "INSUFFICIENT QUOTA"), "throttling"),
    (refusal(200, "upstream died", code=503), "HTTP 503"),
    (refusal(200, "upstream is busy", code="429"), "throttling"),
    (Raw(200, {"error": "overloaded"}), "overloaded"),
    (Raw(200, b"<html>\x1b[31mSign in</html>"), r"not a completion.*\\x1b"),
    (Raw(200, b'{"choices": [{"text": "a\x97b"}]}'), "not a completion"),
    (Raw(200, b'{"choices": [{"text": "a'), "not a completion"),
    (Raw(200, {"choices": []}), "not a completion"),
]
INTERRUPTIONS = [
    (completion(CHAT, "Half a", "abort"), "interrupted.*abort"),
    (completion(CHAT, "Half a.", "out_of_gpus"), "interrupted.*out_of_gpus"),
    (completion(CHAT, "Half a", None), "interrupted.*null"),
    (Raw(200, {"choices": [{"text": "Half.", "error": {"code": 502}}]}), "interrupted"),
    (Raw(200, {"choices": [{}]}), "interrupted"),
]
LASTING = [
    (HANG, "no answer within 0.5 seconds"),
    (refusal(429, "later", {"Retry-After": "3600"}), "throttling"),
    (refusal(429, "later", {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}), "throttling"),
    (refusal(400, "Unsafe.", code="content_filter"), "HTTP 400.*Unsafe"),
    (refusal(403, "Non."), "HTTP 403"),
    (refusal(451, "Not here."), "HTTP 451"),
    (refusal(200, "Flagged.", code=403), "HTTP 403"),
    (Raw(200, {"choices": [{"message": {"content": "Hi"}}], "usage": 3}), "not a completion"),
    (Raw(200, itertools.repeat(b" " * 2**16)), "over the size limit"),
    (Raw(400, itertools.repeat(b"a " * 2**15)), "HTTP 400"),
    (Raw(200, gzip.compress(b" " * 2**23), {"Content-Encoding": "gzip"}), "over the size limit"),
]
NO_ANSWERS = [
    (completion(CHAT, "It was a", "content_filter"), "filter"),
    (completion(CHAT, "It was a", "SAFETY"), "filter"),
    (completion(CHAT, None, refusal="I will not."), "refused.*I will not"),
    (completion(CHAT, [{"type": "refusal", "refusal": "No."}]), "refused"),
    (completion(CHAT, "word " * 20_000, tokens=9), "over the size limit"),
]


def only_for(bad, fault):
    return lambda body: fault if prompt_of(body).startswith(bad) else "Hi"


def patience(fault):
    return 0.5 if fault is HANG else 60


@pytest.mark.parametrize("fault", [fault for fault, _ in PASSING + INTERRUPTIONS])
def test_a_passing_fault_is_retried(fault):
    with LoopbackServer(in_turn(fault, fault, "Hi")) as server:
        [response] = responses(server.backend(), [ask("a")])
    assert (response.answer, response.fault) == ("Hi", None)
    assert list(map(prompt_of, server.bodies)) == ["a"] * 3


@pytest.mark.parametrize(("fault", "cause"), PASSING + INTERRUPTIONS + LASTING + NO_ANSWERS)
def test_one_prompts_trouble_costs_that_prompt(fault, cause):
    with LoopbackServer(only_for("bad", fault)) as server:
        backend = server.backend(timeout=patience(fault), concurrency=1)
        bad, good = responses(backend, [ask("bad"), ask("good")])
    assert re.search(cause, bad.fault)
    assert (good.answer, good.fault) == ("Hi", None)


@pytest.mark.parametrize(("fault", "cause"), PASSING + LASTING)
def test_every_prompts_trouble_is_one_error(fault, cause):
    with LoopbackServer(lambda _: fault) as server:
        backend = server.backend(timeout=patience(fault), concurrency=2)
        with pytest.raises(BackendError, match=cause):
            responses(backend, MANY)
        asked = len(server.bodies)
        with pytest.raises(BackendError, match=cause):
            responses(backend, MANY[::-1])
    assert asked == len(server.bodies) < 40


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        (refusal(401, "who?"), "Check the key in OPENAI_API_KEY"),
        (refusal(402, "pay"), "credit"),
        (refusal(404, "no such model"), "model's name"),
        (refusal(429, "pay", code="insufficient_quota"), "quota"),
    ],
)
def test_what_no_prompt_could_escape_stops_at_once_and_loses_nothing(fault, advice):
    finished = {}
    with LoopbackServer(only_for("bad", fault)) as server:
        stream = server.backend(concurrency=1).generate([ask("a"), ask("bad"), ask("b")])
        with pytest.raises(BackendError, match=advice):
            finished.update(stream)
    assert (list(finished), len(server.bodies)) == ([0], 2)


@pytest.mark.parametrize(
    "fault", [refusal(400, "No credit."), refusal(502, "Gone."), NO_ANSWERS[0][0]]
)
def test_a_server_that_breaks_midway_is_not_asked_to_the_end(fault):
    server = LoopbackServer(in_turn("Hi", fault))
    with server, pytest.raises(BackendError, match=r"No credit|Gone|filter"):
        responses(server.backend(concurrency=1), MANY)
    assert len(server.bodies) < STREAK + 10


def test_many_blocked_prompts_together_cost_only_themselves():
    with LoopbackServer(only_for("Question", refusal(403, "Blocked."))) as server:
        *blocked, last = responses(server.backend(), [*MANY[: 2 * STREAK], ask("a")])
    assert all(response.fault for response in blocked)
    assert last.answer == "Hi"


def test_a_refused_system_prompt_ends_its_own_test():
    def reply(body):
        return refusal(400, "No system role.") if len(body["messages"]) > 1 else "Hi"

    with LoopbackServer(reply) as server:
        backend = server.backend(concurrency=1)
        with pytest.raises(RequestError, match="No system role"):
            responses(backend, [ask(request.prompt, system="Be brief.") for request in MANY])
        assert len(server.bodies) < STREAK + 10
        assert responses(backend, [ask()])[0].answer == "Hi"


def test_a_dead_server():
    with pytest.raises(BackendError, match="cannot be reached"):
        responses(open_backend(BackendSettings("m", endpoint=dead_url())), [ask()])


@pytest.fixture
def clock(monkeypatch):
    """Gives the connection its real waits back, and makes them take no time."""
    monkeypatch.undo()
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)

    async def sleep(seconds):
        clock.now += seconds

    monkeypatch.setattr(connection, "time", clock)
    monkeypatch.setattr(connection.asyncio, "sleep", sleep)
    return clock


@pytest.mark.parametrize(("seconds", "headers"), [(70, {}), (200, {"Retry-After": "200"})])
def test_a_rate_limit_is_outlasted(clock, seconds, headers):
    busy = refusal(429, "Slow down.", headers)
    with LoopbackServer(lambda _: busy if clock.now < seconds else "Hi") as server:
        assert responses(server.backend(), [ask()])[0].answer == "Hi"
    assert len(server.bodies) <= (2 if headers else 15)


def test_a_caller_that_stops_does_not_wait_for_the_server():
    with LoopbackServer(lambda body: "Hi" if prompt_of(body) == "a" else HANG) as server:
        stream = server.backend(concurrency=2).generate([ask(p) for p in "abcde"])
        assert next(stream)[0] == 0
        stream.close()
        assert len(server.bodies) <= 3


def test_one_request_at_a_time_waits_out_a_rate_limit(monkeypatch):
    monkeypatch.setattr(connection, "THROTTLE_PATIENCE", 60)
    busy = in_turn(*[refusal(429, "Slow down.")] * 14, "Hi")
    together = threading.Barrier(8, timeout=10)

    def reply(body):
        if len(server.bodies) <= 8:
            together.wait()
        return busy(body)

    with LoopbackServer(reply) as server:
        assert {r.answer for r in responses(server.backend(), MANY[:8])} == {"Hi"}
    assert len(set(map(prompt_of, server.bodies[8:15]))) == 1
