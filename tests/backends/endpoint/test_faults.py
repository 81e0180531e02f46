"""Servers that fail, and secrets that must not leak when they do."""

import logging
import traceback

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.endpoint import connection
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import BackendError, InputError
from tests.support.asking import ask, responses
from tests.support.loopback import (
    HANG,
    RESET,
    LoopbackServer,
    Raw,
    completion,
    dead_url,
    prompt_of,
    refusal,
)


@pytest.fixture(autouse=True)
def one_retry(monkeypatch):
    monkeypatch.setattr(connection, "RETRIES", 1)


def backend_at(url, **settings):
    return open_backend(BackendSettings("m", endpoint=url, **settings))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (HANG, "no answer within 2 seconds"),
        (RESET, "dropped the connection"),
        (refusal(500, "boom"), "HTTP 500"),
        (refusal(429, "slow down"), "throttling"),
        (refusal(429, "later", {"Retry-After": "3600"}), "throttling|no answer"),
        (refusal(429, "later", {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}), "throttling"),
        (refusal(404, "no such model"), "model's name"),
        (refusal(400, "the prompt is too long"), "too long.*'bad'"),
        (Raw(200, b"<html>\x1b[31mSign in</html>"), r"not a completion.*\\x1b"),
        (Raw(200, b'{"choices": [{"text": "a\x97b"}]}'), "not a completion"),
        (Raw(200, {"choices": []}), "not a completion"),
        (Raw(200, {"choices": [{}]}), "not a completion"),
        (completion({"model": "m"}, "Half a", "abort"), "not a completion"),
    ],
)
def test_a_fault_is_an_error_and_loses_nothing_finished(fault, message):
    finished = {}
    with LoopbackServer(lambda body: fault if prompt_of(body) == "bad" else "Hi") as server:
        stream = backend_at(server.url, timeout=2).generate([ask("a"), ask("bad"), ask("b")])
        with pytest.raises(BackendError, match=message):
            finished.update(stream)
    assert sorted(finished) == [0, 2]


def test_a_dead_server():
    with pytest.raises(BackendError, match="cannot be reached"):
        responses(backend_at(dead_url()), [ask()])


def test_a_passing_rate_limit_is_waited_out_whatever_its_words():
    replies = iter([refusal(429, "INSUFFICIENT QUOTA", {"Retry-After": "0.01"}), "Hi"])
    with LoopbackServer(lambda _: next(replies)) as server:
        assert responses(backend_at(server.url), [ask()])[0].answer == "Hi"


def test_a_spent_quota_stops_everything():
    with LoopbackServer(lambda _: refusal(429, "pay", code="insufficient_quota")) as server:
        with pytest.raises(BackendError, match="quota"):
            responses(backend_at(server.url, concurrency=1), [ask("a"), ask("b")])
        assert len(server.bodies) == 1


def test_a_caller_that_stops_does_not_wait_for_the_server():
    with LoopbackServer(lambda body: "Hi" if prompt_of(body) == "a" else HANG) as server:
        stream = backend_at(server.url, concurrency=2).generate([ask(p) for p in "abcde"])
        assert next(stream)[0] == 0
        stream.close()
        assert len(server.bodies) <= 3


@pytest.mark.parametrize("login", ["", "me:hunter2@"])
def test_secrets_reach_the_server_and_nothing_else(login, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hunter2\n")
    caplog.set_level(logging.DEBUG)
    with LoopbackServer(lambda _: refusal(401, f"Wrong: {server.authorizations}")) as server:
        backend = backend_at(server.url.replace("//", f"//{login}"))
        with pytest.raises(BackendError, match="OPENAI_API_KEY") as caught:
            responses(backend, [ask()])
    assert server.authorizations == ["Basic bWU6aHVudGVyMg==" if login else "Bearer sk-hunter2"]
    shown = f"{traceback.format_exception(caught.value)} {backend.describe()} {caplog.text}"
    assert "hunter2" not in shown
    assert "bWU6aHVudGVyMg" not in shown


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:8000/v1",
        "http://me:hunter2@127.0.0.1:port/v1",
        "http://127.0.0.1/v1?key=hunter2",
        "http://127.0.0.1/v1/chat/completions",
    ],
)
def test_a_mistyped_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError, match="/v1") as caught:
        backend_at(url)
    assert "hunter2" not in str(caught.value)
