"""The responder and its cache, over a loopback server that counts what it is asked."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.cache import CacheError, ResponseCache
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import BackendError, RequestError
from emdash_guard.model.request import Response, Sampling
from tests.support.asking import ask
from tests.support.loopback import LoopbackServer, prompt_of, refusal


@pytest.fixture
def server():
    with LoopbackServer() as running:
        yield running


@pytest.fixture
def generator(server, tmp_path):
    made = []

    def make(reuse=True):
        settings = BackendSettings("m", endpoint=server.url, reuse_endpoint=reuse, concurrency=1)
        made.append(ResponseGenerator(open_backend(settings), tmp_path))
        return made[-1]

    yield make
    for one in made:
        one.close()


def test_identical_requests_are_generated_once(generator, server):
    alike = [ask("a"), ask("a", seed=3, sample=2, sampling=Sampling(0, top_p=0.5, top_k=9))]
    unlike = [
        ask("a", sampling=Sampling(repetition_penalty=1.2)),
        ask("a", max_tokens=9),
        ask("a", template_args={"tone": "dry"}),
        ask("a", sampling=Sampling(1)),
        ask("a", sampling=Sampling(1), sample=1),
    ]
    run, heard = generator(reuse=False), []
    assert len(run.respond(alike + unlike, lambda *counts: heard.append(counts))) == 7
    run.respond([ask("a", sampling=Sampling(1.0))])
    assert (len(server.bodies), run.generated, run.reused) == (6, 6, 0)
    assert heard == [(done, 6) for done in range(7)]


def test_an_endpoint_is_reused_only_on_request_and_a_fresh_run_replaces_it(generator, server):
    generator(reuse=False).respond([ask("a"), ask("b")])
    server.reply = lambda _: "new"
    assert generator().respond([ask("a")])[0].answer == "a"
    assert generator(reuse=False).respond([ask("a")])[0].answer == "new"
    resumed = generator()
    assert [r.answer for r in resumed.respond([ask("a"), ask("b")])] == ["new", "new"]
    assert (resumed.reused, resumed.generated) == (1, 1)


def test_a_killed_runs_answers_can_be_vouched_for(generator, server, tmp_path):
    code = f"""
import os, pathlib
from emdash_guard.backends.select import BackendSettings, open_backend
from emdash_guard.backends.generate import ResponseGenerator
from tests.support.asking import ask
backend = open_backend(BackendSettings("m", endpoint={server.url!r}))
ResponseGenerator(backend, pathlib.Path({str(tmp_path)!r})).respond(
    [ask(p) for p in "abcde"], lambda done, total: done == 3 and os.kill(os.getpid(), 9)
)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    resumed = generator()
    assert [r.answer for r in resumed.respond([ask(p) for p in "abcde"])] == list("abcde")
    assert (resumed.reused, resumed.generated) == (3, 2)


def test_a_failure_of_the_backend_is_remembered(generator, server):
    server.reply = lambda body: refusal(401, "no") if prompt_of(body) == "bad" else "Hi"
    run = generator()
    with pytest.raises(BackendError, match="denied access"):
        run.respond([ask("a"), ask("bad")])
    assert run.respond([ask("a")])[0].answer == "Hi"
    with pytest.raises(BackendError, match="denied access"):
        run.respond([ask("b")])
    assert [prompt_of(body) for body in server.bodies] == ["a", "bad"]


def test_settings_that_the_server_refuses_cost_only_their_own_test(generator, server):
    server.reply = lambda body: refusal(400, "no") if body["temperature"] else "Hi"
    run = generator()
    with pytest.raises(RequestError):
        run.respond([ask("a", sampling=Sampling(1))])
    assert run.respond([ask("a")])[0].answer == "Hi"


def test_a_response_comes_back_whole(tmp_path):
    response = Response("a—b\x00\ud83d", "hm", True, 3, {"em_dash": 0.5}, (0.1,), {"seed": 1})
    with closing(ResponseCache(tmp_path)) as cache:
        cache.put("scope", "key", response)
        assert cache.get("scope", ["key", "other"]) == {"key": response}
        assert cache.get("other scope", ["key"]) == {}


def test_two_processes_share_a_new_cache(tmp_path):
    code = f"""
import pathlib, sys
from emdash_guard.backends.cache import Response, ResponseCache
cache = ResponseCache(pathlib.Path({str(tmp_path)!r}))
for i in range(50):
    cache.put("scope", sys.argv[1] + str(i), Response("Hi"))"""
    writers = [subprocess.Popen([sys.executable, "-c", code, name]) for name in "ab"]
    assert [writer.wait() for writer in writers] == [0, 0]
    with closing(ResponseCache(tmp_path)) as cache:
        assert len(cache.get("scope", [f"{n}{i}" for n in "ab" for i in range(50)])) == 100


def test_a_damaged_cache_never_gives_a_wrong_answer(generator, tmp_path):
    generator().respond([ask("rain")])
    path = tmp_path / "responses.sqlite"
    path.write_bytes(path.read_bytes().replace(b"rain", b"ruin"))
    again = generator()
    assert (again.respond([ask("rain")])[0].answer, again.generated) == ("rain", 1)
    path.write_bytes(b"not a database" * 100)
    with pytest.raises(CacheError, match="damaged: delete it"):
        generator().respond([ask("rain")])


def test_a_full_disk_is_an_error_that_keeps_what_was_stored(tmp_path):
    with closing(ResponseCache(tmp_path)) as cache:
        cache.put("scope", "first", Response("Hi"))
        cache._db.execute("PRAGMA max_page_count = 1")
        with pytest.raises(CacheError, match="disk is full"):
            cache.put("scope", "second", Response("x" * 100_000))
        assert list(cache.get("scope", ["first", "second"])) == ["first"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    with closing(sqlite3.connect(tmp_path / "responses.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(CacheError, match="format 99"):
        ResponseCache(tmp_path)
