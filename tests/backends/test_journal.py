"""Going on from a stopped run against a server, and never from another model's answers."""

import signal
import subprocess
import sys
import uuid
from contextlib import closing

import pytest

from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.errors import BackendError
from tests.support.asking import ask
from tests.support.loopback import LoopbackServer, completion, prompt_of

ASKED = [ask(f"Question {number}?") for number in range(20)]


def model(name):
    return lambda body: f"{name} answers {prompt_of(body)} " * 8


def never_the_same(body):
    return completion(body | {"model": "m-2025-01-31"}, f"{uuid.uuid4()} " * 4)


@pytest.fixture
def server():
    with LoopbackServer(model("old")) as running:
        yield running


@pytest.fixture
def run(server, tmp_path):
    """Gives a run's answers, and how many requests it sent."""

    def run(requests=ASKED, stopped=False, **settings):
        before = len(server.bodies)
        with closing(ResponseGenerator(server.backend(**settings), tmp_path)) as generator:
            answers = [response.answer for response in generator.respond(requests)]
            if stopped:
                generator.stop()
        return answers, len(server.bodies) - before

    return run


def test_a_killed_run_goes_on_and_a_finished_one_is_asked_anew(run, server, tmp_path):
    code = f"""
import os, pathlib
from emdash_guard.backends.select import BackendSettings, open_backend
from emdash_guard.backends.generate import ResponseGenerator
from tests.support.asking import ask
backend = open_backend(BackendSettings("m", endpoint={server.url!r}))
ResponseGenerator(backend, pathlib.Path({str(tmp_path)!r})).respond(
    [ask(f"Question {{n}}?") for n in range(10)],
    lambda done, total: done == 10 and os.kill(os.getpid(), 9),
)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    resumed, whole = run(), run()
    assert (resumed[0], resumed[1], whole[1]) == (whole[0], 10 + 2, 20)
    assert [path.name for path in tmp_path.iterdir()] == ["responses.sqlite"]


def test_a_changed_model_gives_every_answer_itself(run, server):
    run(ASKED[:10], stopped=True)
    server.reply = model("new")
    answers, sent = run()
    assert all(answer.startswith("new") for answer in answers)
    assert sent == 20 + 1


def test_a_server_that_steers_otherwise_is_another_model(run, server):
    server.status = {"format": 1, "workers": [], "guard": {"default": "ban"}}
    run(ASKED[:10], stopped=True)
    server.status["guard"] = {"default": "off"}
    assert run()[1] == 20


def test_short_answers_do_not_show_that_a_model_is_the_same(run, server):
    server.reply = lambda _: "Yes."
    run(ASKED[:10], stopped=True)
    assert run()[1] == 20


def test_each_stopped_run_is_checked_by_itself(run, server):
    run(ASKED[:10], stopped=True)
    server.reply = model("new")
    run(ASKED[10:], stopped=True)
    answers, sent = run()
    assert all(answer.startswith("new") for answer in answers)
    assert sent == 10 + 1 + 2


def test_another_run_in_between_loses_nothing(run):
    run(ASKED[:10], stopped=True)
    run([ask("Something else?")])
    assert run()[1] == 10 + 2


def test_a_run_that_is_still_going_is_left_alone(run, server, tmp_path):
    server.reply = never_the_same
    with closing(ResponseGenerator(server.backend(), tmp_path)) as other:
        other.respond(ASKED[:10])
        assert run()[1] == 20


@pytest.mark.parametrize(("vouched", "sent"), [(True, 10), (False, 20)])
def test_a_server_that_never_repeats_itself_leaves_the_choice_to_the_user(
    run, server, vouched, sent
):
    server.reply = never_the_same
    run(ASKED[:10], stopped=True)
    with pytest.raises(BackendError, match=r"left 10 answers.*--emdash-reuse-endpoint"):
        run()
    assert run(reuse_endpoint=vouched)[1] == sent


def test_a_vendors_dated_release_is_the_same_model(run, server, monkeypatch):
    monkeypatch.setattr("emdash_guard.backends.endpoint.backend.VENDOR_HOSTS", ["127.0.0.1"])
    server.reply = never_the_same
    run(ASKED[:10], stopped=True)
    assert run()[1] == 10 + 2
