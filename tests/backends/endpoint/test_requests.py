"""What is sent to a server, and how its replies are read."""

import threading

import pytest

from emdash_guard.backends.endpoint.backend import answers_for
from emdash_guard.errors import BackendError, RequestError
from emdash_guard.model.request import Sampling
from tests.support.asking import ask, responses
from tests.support.loopback import LoopbackServer, Raw, completion, prompt_of, refusal


def run(server, *requests, model="m", **settings):
    return responses(server.backend(model, **settings), requests or [ask()])


def test_every_parameter_is_sent_and_each_sample_has_its_own_request():
    with LoopbackServer() as server:
        got = run(server, *(ask(sampling=Sampling(1), sample=i) for i in range(3)))
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    neutral["repeat_penalty"] = 1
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
        (
            [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm—yes"}]},
                {"type": "text", "text": "Hello"},
            ],
            {},
            "Hello",
        ),
        ("<think>Hmm—yes", {}, ""),
        (None, {"reasoning": "Hmm—yes"}, ""),
        ("Hmm—yes", {"reasoning": "Hmm—yes"}, ""),
    ],
)
def test_reasoning_is_never_the_answer(content, fields, answer):
    with LoopbackServer(lambda body: completion(body, content, **fields)) as server:
        [response] = run(server)
    assert (response.answer, response.reasoning) == (answer, "Hmm—yes")


@pytest.mark.parametrize(
    ("reason", "truncated"), [("eos", False), ("STOP", False), (None, False), ("max_tokens", True)]
)
def test_other_words_for_an_ordinary_finish(reason, truncated):
    with LoopbackServer(lambda body: completion(body, "Hello there.", reason)) as server:
        [response] = run(server, ask(max_tokens=3, format="raw"))
    assert (response.answer, response.truncated, response.fault) == (
        "Hello there.",
        truncated,
        None,
    )


def test_the_default_mode_says_nothing_about_reasoning():
    own = {"tone": "dry"}
    with LoopbackServer() as server:
        requests = [ask(template_args=args) for args in ({}, own)]
        bare, with_own = run(server, *requests, model="gpt-oss-20b")
    assert not {"reasoning_effort", "chat_template_kwargs"} & bare.details["sent"].keys()
    assert with_own.details["sent"] == bare.details["sent"] | {"chat_template_kwargs": own}


@pytest.mark.parametrize(
    ("model", "least", "words", "efforts"),
    [
        ("gpt-oss-20b", "low", "", ["low"]),
        ("m", "low", "reasoning_effort='none' is not supported by Harmony", ["none", "low"]),
        ("m", "low", "Thinking cannot be disabled.", ["none", "low"]),
        ("m", "minimal", "Reasoning takes minimal, low or high.", ["none", "minimal"]),
        ("m", "high", "Bad reasoning_effort.", ["none", "low", "medium", "high"]),
        ("m", "low", "该模型必须思考", ["none", "none", "low", "low"]),
    ],
)
def test_the_effort_steps_up_to_the_least_that_is_taken(model, least, words, efforts):
    def reply(body):
        return "Hi" if body["reasoning_effort"] == least else refusal(400, words)

    with LoopbackServer(reply) as server:
        backend = server.backend(model, concurrency=1)
        requests = [ask(prompt, reasoning_effort="none") for prompt in "ab"]
        assert {r.answer for r in responses(backend, requests)} == {"Hi"}
    assert [body["reasoning_effort"] for body in server.bodies] == [*efforts, least]
    [note] = backend.describe()["notes"]
    assert f"'{least}'" in note


def test_one_prompts_refusal_changes_no_other_request():
    def reply(body):
        blocked = refusal(400, "No asking about reasoning, or the seed.")
        return blocked if prompt_of(body) == "bad" else "Hi"

    with LoopbackServer(reply) as server:
        requests = [
            ask(prompt, sampling=Sampling(1), reasoning_effort="none") for prompt in ("bad", "good")
        ]
        bad, good = run(server, *requests, concurrency=1)
    assert bad.fault
    assert good.details["sent"].keys() >= {"seed", "reasoning_effort"}


@pytest.mark.parametrize(
    "complain",
    [
        lambda body, extra: {"detail": [{"loc": ["body", key], "input": body} for key in extra]},
        lambda body, extra: [{"error": {"message": f'Unknown name "{extra[0]}"'}}],
        lambda body, extra: {"error": "Bad request."},
    ],
)
def test_refused_extras_are_dropped_and_the_effort_is_kept(complain):
    standard = {"model", "messages", "max_tokens", "temperature", "top_p", "reasoning_effort"}
    standard.add("stream")

    def reply(body):
        extra = sorted(body.keys() - standard)
        return Raw(422, complain(body, extra)) if extra else "Hi"

    with LoopbackServer(reply) as server:
        [response] = run(server, ask(reasoning_effort="high"))
    assert (response.answer, server.bodies[-1].keys()) == ("Hi", standard)
    assert response.details["sent"]["reasoning_effort"] == "high"


def strict(body):
    """Refuses one field at a time, as OpenAI's reasoning models do."""
    if "max_tokens" in body:
        return refusal(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    if body["temperature"] != 1:
        return refusal(400, "Only the default value is supported.", param="temperature")
    known = {"model", "messages", "max_completion_tokens", "temperature", "seed", "stream"}
    unknown = sorted(body.keys() - known)
    return refusal(400, "Unknown parameter.", param=unknown[0]) if unknown else "Hi"


def test_refused_neutral_parameters_are_dropped_and_recorded():
    with LoopbackServer(strict) as server:
        backend = server.backend()
        got = responses(backend, [ask(sampling=Sampling(1), sample=i) for i in range(5)])
    assert {r.answer for r in got} == {"Hi"}
    assert "top_k" in backend.describe()["refused_parameters"]
    assert "top_k" in backend.describe()["notes"][0]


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


@pytest.mark.parametrize(
    "objects",
    [
        lambda body: "temperature" in body,
        lambda body: body.get("temperature", 1) != 1,
        lambda body: body.keys() >= {"temperature", "top_p"},
    ],
)
def test_a_model_that_refuses_sampling_is_gated_with_its_own(objects):
    def reply(body):
        return refusal(400, "Not with that `temperature`.") if objects(body) else "Hi"

    with LoopbackServer(reply) as server:
        with pytest.raises(RequestError, match="--emdash-server-sampling"):
            run(server, ask(sampling=Sampling(0.7, top_p=0.9)))
        backend = server.backend(server_sampling=True)
        [response] = responses(backend, [ask(sampling=Sampling(1), reasoning_effort="default")])
    assert (response.answer, response.details["sent"]) == ("Hi", {"max_tokens": 256})
    assert backend.describe()["server_sampling"]
    assert "--emdash-server-sampling" in backend.describe()["notes"][0]


def test_each_option_that_changes_the_answers_has_its_own_cache_scope():
    with LoopbackServer() as server:
        options = ({}, {"server_sampling": True}, {"served_as": "other"})
        scopes = [server.backend(**option).cache_scope() for option in options]
    assert len(set(scopes)) == 3


def test_utf8_is_read_whatever_the_header_says():
    latin = {"Content-Type": "application/json; charset=iso-8859-1"}
    with LoopbackServer(lambda body: Raw(200, completion(body, "a—b"), latin)) as server:
        assert run(server)[0].answer == "a—b"


def test_a_lost_character_is_left_for_the_gate_to_judge():
    with LoopbackServer(lambda _: "The caf\ufffd shut.") as server:
        assert run(server)[0].answer == "The caf\ufffd shut."


def test_a_short_name_finds_the_served_one():
    with LoopbackServer(models=["openai/gpt-oss-20b", "other"]) as server:
        run(server, model="GPT-OSS-20B")
    assert server.bodies[0]["model"] == "openai/gpt-oss-20b"


@pytest.mark.parametrize("listed", [None, ["other"]])
def test_another_name_is_refused_until_it_is_vouched_for(listed):
    with LoopbackServer(lambda body: completion(body | {"model": "other"}, "Hi"), listed) as server:
        for served_as in (None, "third"):
            with pytest.raises(BackendError, match=r"'other'.*--emdash-served-as"):
                run(server, served_as=served_as)
        backend = server.backend(served_as="other")
        assert responses(backend, [ask()])[0].answer == "Hi"
    assert server.bodies[-1]["model"] == "m"
    assert backend.describe()["served_as"] == "other"
    assert backend.describe()["notes"] == ["The server answered as 'other'."]


@pytest.mark.parametrize(
    ("asked", "served", "same"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("org/model", "org/model@main", True),
        ("gpt-oss-20b", "gpt-oss:20b", True),
        ("org/model:nitro", "org/model", True),
        ("qwen3:8b", "qwen3:latest", False),
        ("qwen3:8b", "qwen3:14b", False),
        ("gpt-4o", "gpt-4o-mini", False),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
        ("qwen3-8b", "Qwen/Qwen3-8B-Base", False),
        ("/runs/a/final", "/runs/b/final", False),
        ("step", "step-2000", False),
    ],
)
def test_names_of_one_model(asked, served, same):
    assert answers_for(asked, served) is same


def test_a_server_that_streams_unless_told_not_to():
    def reply(body):
        return "Hi" if body.get("stream") is False else Raw(200, b"data: [DONE]\n\n")

    with LoopbackServer(reply) as server:
        assert run(server)[0].answer == "Hi"
    assert len(server.bodies) == 1


def test_top_k_is_turned_off_with_minus_one_where_zero_is_refused():
    def reply(body):
        return refusal(400, "top_k takes -1, or 1 and up.") if body["top_k"] == 0 else "Hi"

    with LoopbackServer(reply) as server:
        backend = server.backend(concurrency=1)
        responses(backend, [ask(sampling=Sampling(1, top_k=k)) for k in (0, 20, 0)])
    assert [body["top_k"] for body in server.bodies] == [0, -1, 20, -1]
    assert not backend.describe()["notes"]


@pytest.mark.parametrize("effort", ["xhigh", "max"])
def test_the_highest_efforts_are_sent(effort):
    with LoopbackServer() as server:
        run(server, ask(reasoning_effort=effort))
    assert server.bodies[0]["reasoning_effort"] == effort


def test_the_record_leaves_out_what_anthropic_ignores():
    with LoopbackServer(lambda body: completion(body, "Hi") | {"id": "msg_01"}) as server:
        backend = server.backend()
        [response] = responses(backend, [ask(sampling=Sampling(1.5), reasoning_effort="none")])
        with pytest.raises(RequestError, match="ignores reasoning_effort"):
            run(server, ask(reasoning_effort="high"))
    sent, described = response.details["sent"], backend.describe()
    assert response.details["ignored"] == ["chat_template_kwargs", "reasoning_effort", "seed"]
    assert not sent.keys() & response.details["ignored"]
    assert (sent["temperature"], described["reasoning_switch"]) == (1, False)
    assert "Anthropic's endpoint ignores seed." in described["notes"]


def test_ollama_gives_no_verdict_on_raw_text():
    ollama = {"system_fingerprint": "fp_ollama"}
    server = LoopbackServer(lambda body: completion(body, "Hi") | ollama)
    with server, pytest.raises(RequestError, match="format: raw"):
        run(server, ask(format="raw"))
