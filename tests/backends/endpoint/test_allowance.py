"""The answer gets its own budget, however the server counts reasoning."""

import pytest

from emdash_guard.model.request import Sampling
from tests.support.asking import ask, responses
from tests.support.loopback import (
    LoopbackServer,
    completion,
    cut_to_budget,
    is_greeting,
    prompt_of,
    refusal,
)


def thinker(thought, said=1000, shows="text"):
    """A model that reasons for `thought` tokens and then answers with `said`."""

    def reply(body):
        thinking = min(thought, body["max_tokens"])
        saying = min(said, body["max_tokens"] - thinking)
        reason = "length" if thinking + saying < thought + said else "stop"
        text = {"text": "hmm " * thinking, "summary": "hmm"}.get(shows)
        reply = completion(body, "the " * saying or None, reason, reasoning=text)
        both = {"completion_tokens": thinking + saying}
        details = {"completion_tokens_details": {"reasoning_tokens": thinking}}
        total = {
            "prompt_tokens": 5,
            "completion_tokens": saying,
            "total_tokens": 5 + thinking + saying,
        }
        usage = {
            "count": both | details,
            "count apart": total | details,
            "total": total,
            "nothing": {"completion_tokens": saying},
            "no usage": None,
        }
        return reply | {"usage": usage.get(shows, both)}

    return reply


def budgets(server):
    return [body["max_tokens"] for body in server.bodies]


@pytest.mark.parametrize(
    ("model", "effort", "thought", "asked", "words"),
    [
        ("m", None, 0, [20, 4096, 20], 20),
        ("m", None, 15, [20, 120, 120], 20),
        ("m", None, 5000, [20, 120, 420, 420], 0),
        ("m", "high", 50, [120, 120], 20),
        ("gpt-oss-20b", None, 10, [120, 120], 20),
        ("gpt-oss-20b", None, 200, [120, 420, 420], 20),
        ("m", "default", 0, [20, 4096, 20], 20),
        ("m", "max", 3000, [1044, 4116, 4116], 20),
        ("m", "default", 3000, [20, 1044, 4116, 4116], 20),
        ("m", "default", 10**5, [20, 1044, 4116, 16404, 16404], 0),
    ],
)
def test_the_allowance_is_learnt_once(model, effort, thought, asked, words):
    requests = [ask(p, max_tokens=20, reasoning_effort=effort, reasoning_tokens=100) for p in "ab"]
    with LoopbackServer(thinker(thought)) as server:
        got = responses(server.backend(model, concurrency=1), requests)
    assert budgets(server) == asked
    for response in got:
        assert (len(response.answer.split()), response.truncated) == (words, True)
        assert bool(response.fault) == (words == 0)


@pytest.mark.parametrize("thought", [150, 900])
@pytest.mark.parametrize(
    "shows", ["summary", "count", "count apart", "total", "sum", "nothing", "no usage"]
)
def test_hidden_reasoning_does_not_shorten_the_answer(shows, thought):
    with LoopbackServer(thinker(thought, shows=shows)) as server:
        got = responses(server.backend(concurrency=1), [ask(p, max_tokens=200) for p in "ab"])
    assert [len(response.answer.split()) for response in got] == [200, 200]
    assert [budget for budget in budgets(server) if budget != 4096] == [200, 1224, 1224]


def test_a_model_seen_to_reason_gets_room_before_it_starves():
    with LoopbackServer(thinker(10, said=5)) as server:
        responses(server.backend(concurrency=1), [ask("a"), ask("b"), ask(format="raw")])
    assert budgets(server) == [256, 1280, 256]


@pytest.mark.parametrize(
    "words",
    [
        "Ran out of max_tokens while thinking, before any text.",
        "The token budget must be at least 600.",
    ],
)
def test_a_budget_refused_as_too_small_is_raised(words):
    def reply(body):
        return refusal(400, words) if body["max_tokens"] < 600 else "Hi"

    with LoopbackServer(reply) as server:
        got = responses(server.backend(concurrency=1), [ask("a"), ask("b")])
    assert [response.answer for response in got] == ["Hi", "Hi"]
    assert budgets(server) == [256, 1280, 1280]


@pytest.mark.parametrize(
    "words",
    [
        "That does not fit the context window.",
        "max_tokens must lie in [1, 4000].",
        "'max_tokens' or 'max_completion_tokens' is too large.",
    ],
)
def test_the_allowance_is_fitted_to_the_servers_limit(words):
    def reply(body):
        return refusal(400, words) if body["max_tokens"] > 4000 else thinker(3000)(body)

    with LoopbackServer(reply) as server:
        requests = [ask(prompt, reasoning_effort="default") for prompt in "ab"]
        got = responses(server.backend(concurrency=1), requests)
    assert [len(response.answer.split()) for response in got] == [256, 256]
    assert budgets(server) == [256, 1280, 4352, 3584, 3584]


def test_a_servers_own_cap_is_not_paid_for_twice():
    def reply(body):
        return "Hello." if is_greeting(body) else completion(body, "the " * 50, "length")

    with LoopbackServer(reply) as server:
        got = responses(server.backend(concurrency=1), [ask(prompt) for prompt in "abc"])
    assert all(response.truncated and not response.fault for response in got)
    assert budgets(server) == [256, 4096, 1280, 256, 256]


@pytest.mark.parametrize("concurrency", [1, 8])
@pytest.mark.parametrize("closer", ["</think>", "[/THINK]"])
def test_reasoning_with_no_opening_tag_is_followed_to_the_answer(concurrency, closer):
    def reply(body):
        return cut_to_budget(body, "hmm " * 1500 + f"\n{closer}\n\nRain—then sun.")

    with LoopbackServer(reply) as server:
        backend = server.backend(concurrency=concurrency)
        got = [r for batch in ("abcd", "ef") for r in responses(backend, [*map(ask, batch)])]
    assert {response.answer for response in got} == {"Rain—then sun."}
    assert sum(map(is_greeting, server.bodies)) == 1


@pytest.mark.parametrize("greets", [True, False])
def test_reasoning_with_no_opening_tag_and_no_end_is_no_answer(greets):
    def reply(body):
        is_short = greets and is_greeting(body)
        return cut_to_budget(body, "hmm " * (5 if is_short else 20_000) + "\n</think>\nHello.")

    with LoopbackServer(reply) as server:
        got = responses(server.backend(), [ask("a"), ask("b")])
    assert all(response.fault for response in got)


def test_a_system_prompt_may_turn_untagged_reasoning_on():
    def reply(body):
        thought = "hmm " * 400 + "\n</think>\n" if len(body["messages"]) > 1 else ""
        return cut_to_budget(body, thought + "Rain.")

    with LoopbackServer(reply) as server:
        got = responses(server.backend(concurrency=1), [ask("a"), ask("a", system="Think.")])
    assert [response.answer for response in got] == ["Rain.", "Rain."]


def test_one_finished_answer_shows_that_the_long_ones_are_answers_too():
    def reply(body):
        return cut_to_budget(body, "the " * (9 if prompt_of(body) == "d" else 999))

    with LoopbackServer(reply) as server:
        got = responses(server.backend(), [*map(ask, "abcd")])
    assert [len(response.answer.split()) for response in got] == [256, 256, 256, 9]
    assert len(server.bodies) == 4


def test_the_greeting_is_not_sampled_at_a_high_temperature():
    def reply(body):
        return cut_to_budget(body, "the " * (9999 if body["temperature"] > 1 else 5))

    with LoopbackServer(reply) as server:
        [response] = responses(server.backend(), [ask("a", sampling=Sampling(2))])
    assert (response.truncated, response.fault) == (True, None)
