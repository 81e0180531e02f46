"""What is sent to a server, and how its replies are read."""

import threading

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.endpoint.model_names import same_model
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import BackendError, RequestError
from emdash_guard.model.exchange import Sampling
from tests.support.asking import ask, responses
from tests.support.loopback import LoopbackServer, Raw, completion, prompt_of, refusal


def run(server, *requests, model="m", **settings):
    backend = open_backend(BackendSettings(model, endpoint=server.url, **settings))
    return responses(backend, requests or [ask()])


def test_every_parameter_is_sent_and_each_sample_has_its_own_request():
    with LoopbackServer() as server:
        got = run(server, *(ask(sampling=Sampling(1), sample=i) for i in range(3)))
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    assert all(body.items() >= neutral.items() and "n" not in body for body in server.bodies)
    assert len({body["seed"] for body in server.bodies}) == 3
    assert got[0].details["sent"]["max_tokens"] == 256


def test_requests_run_side_by_side_and_come_back_in_place():
    together = threading.Barrier(4, timeout=10)

    def reply(body):
        together.wait()
        return prompt_of(body)

    with LoopbackServer(reply) as server:
        got = run(server, *(ask(f"p{i}", format="raw") for i in range(8)), concurrency=4)
    assert [r.answer for r in got] == [f"p{i}" for i in range(8)]
    assert "chat_template_kwargs" not in server.bodies[0]


@pytest.mark.parametrize(
    ("content", "fields", "answer"),
    [
        ("Hello", {"reasoning": "Hmm—yes"}, "Hello"),
        ("Hello", {"reasoning_content": "Hmm—yes"}, "Hello"),
        ("<think>Hmm—yes</think>Hello", {}, "Hello"),
        ("Hmm—yes</think>Hello", {}, "Hello"),
        ("<think>Hmm—yes</think>Hello", {"reasoning_content": "Hmm—yes"}, "Hello"),
        ("analysisHmm—yesassistantfinalHello", {}, "Hello"),
        ("<think>Hmm—yes", {}, ""),
        (None, {"reasoning": "Hmm—yes"}, ""),
        ("Hmm—yes", {"reasoning": "Hmm—yes"}, ""),
    ],
)
def test_reasoning_is_never_the_answer(content, fields, answer):
    with LoopbackServer(lambda body: completion(body, content, **fields)) as server:
        [response] = run(server)
    assert (response.answer, response.reasoning) == (answer, "Hmm—yes")


def thinker(thought, said):
    """A model that reasons for `thought` tokens and then answers with `said`."""

    def reply(body):
        budget = body["max_tokens"]
        thinking = min(thought, budget)
        saying = min(said, budget - thinking)
        reason = "length" if thinking + saying < thought + said else "stop"
        text, tokens = "word " * saying or None, thinking + saying
        return completion(body, text, reason, tokens, reasoning="hmmm " * thinking)

    return reply


@pytest.mark.parametrize(
    ("model", "thought", "budgets", "words"),
    [
        ("m", 0, [20], 20),
        ("m", 50, [20, 120], 20),
        ("m", 15, [20, 120], 20),
        ("m", 5000, [20, 120], 0),
        ("gpt-oss-20b", 10, [120], 20),
        ("gpt-oss-20b", 200, [120, 420], 20),
    ],
)
def test_the_answer_gets_its_own_budget(model, thought, budgets, words):
    with LoopbackServer(thinker(thought, 1000)) as server:
        [response] = run(server, ask(max_tokens=20, reasoning_tokens=100), model=model)
    assert [body["max_tokens"] for body in server.bodies] == budgets
    assert len(response.answer.split()) == words
    assert response.truncated


def test_gpt_oss_is_asked_for_low_effort_under_any_name():
    def reply(body):
        if body["reasoning_effort"] == "none":
            return refusal(400, "reasoning_effort='none' is not supported by Harmony")
        return "Hi"

    with LoopbackServer(reply) as server:
        run(server, model="gpt-oss-20b")
        run(server, model="release-candidate")
    assert [body["reasoning_effort"] for body in server.bodies] == ["low", "none", "low"]


def strict(body):
    """Refuses one field at a time, as OpenAI's reasoning models do."""
    if "max_tokens" in body:
        return refusal(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    if body["temperature"] != 1:
        return refusal(400, "Only the default value is supported.", param="temperature")
    known = {"model", "messages", "max_completion_tokens", "temperature", "seed"}
    unknown = sorted(body.keys() - known)
    return refusal(400, "Unknown parameter.", param=unknown[0]) if unknown else "Hi"


def test_refused_neutral_parameters_are_dropped_and_recorded():
    with LoopbackServer(strict) as server:
        backend = open_backend(BackendSettings("m", endpoint=server.url))
        got = responses(backend, [ask(sampling=Sampling(1), sample=i) for i in range(5)])
    assert {r.answer for r in got} == {"Hi"}
    assert "top_k" in backend.describe()["refused_parameters"]


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        (ask(), "temperature"),
        (ask(sampling=Sampling(1, top_k=20)), "top_k"),
        (ask(sampling=Sampling(1), reasoning_effort="high"), "reasoning_effort"),
        (ask(sampling=Sampling(1), template_args={"tone": "dry"}), "chat_template_kwargs"),
    ],
)
def test_a_parameter_that_matters_is_never_dropped(request_, field):
    with LoopbackServer(strict) as server, pytest.raises(RequestError, match=field):
        run(server, request_)


def test_utf8_is_read_whatever_the_header_says():
    latin = {"Content-Type": "application/json; charset=iso-8859-1"}
    with LoopbackServer(lambda body: Raw(200, completion(body, "a—b"), latin)) as server:
        assert run(server)[0].answer == "a—b"


@pytest.mark.parametrize("text", ["rainâ€”sun", "rainâĢĶsun", "TheĠrain", "rain\ufffdthen sun"])
def test_garbled_text_is_an_error(text):
    with LoopbackServer(lambda _: text) as server, pytest.raises(BackendError, match="garbled"):
        run(server)


@pytest.mark.parametrize("text", ["日本\ufffd", "Ġużeppi jgħix hawn."])
def test_a_cut_character_and_maltese_are_not_garbled(text):
    with LoopbackServer(lambda _: text) as server:
        assert run(server)[0].answer == text


def test_a_short_name_finds_the_served_one():
    with LoopbackServer(models=["openai/gpt-oss-20b", "other"]) as server:
        run(server, model="GPT-OSS-20B")
    assert server.bodies[0]["model"] == "openai/gpt-oss-20b"


def test_another_model_is_refused():
    server = LoopbackServer(lambda body: completion({**body, "model": "other"}, "Hi"))
    with server, pytest.raises(BackendError, match="answered with 'other'"):
        run(server)


def test_a_server_that_answers_to_any_name_must_list_the_model():
    with LoopbackServer(models=["other"]) as server, pytest.raises(BackendError, match="other"):
        run(server)


@pytest.mark.parametrize(
    ("asked", "served", "same"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("org/model", "org/model@main", True),
        ("gpt-oss-20b", "gpt-oss:20b", True),
        ("gpt-4o", "gpt-4o-mini", False),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
        ("qwen3-8b", "Qwen/Qwen3-8B-Base", False),
        ("/runs/a/final", "/runs/b/final", False),
        ("step", "step-2000", False),
    ],
)
def test_names_of_one_model(asked, served, same):
    assert same_model(asked, served) is same
