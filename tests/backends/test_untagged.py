"""Reasoning with only a closing tag."""

import pytest

from emdash_guard.backends.local import tokenizer_text
from emdash_guard.backends.untagged import UntaggedReasoning
from emdash_guard.model.phases import ControlTokens
from emdash_guard.model.sequence import DecodingSequence, render
from tests.support.asking import ask, responses
from tests.support.loopback import LoopbackServer, completion, refusal
from tests.support.tiny_models import tiny_tokenizer

THOUGHT = "Let me see. " * 5


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (f"{THOUGHT}</think>Rain.", ""),
        (f"<think>{THOUGHT}</think>Rain.", "Rain."),
        (THOUGHT, "Let me see."),
    ],
)
def test_reasoning_that_is_cut_short_is_no_answer(text, answer):
    tokenizer, asked = tiny_tokenizer("qwen3"), []

    def generate(requests):
        asked.extend(request.prompt for request in requests)
        for index, request in enumerate(requests):
            row = DecodingSequence(
                index, request, render(tokenizer, request), ControlTokens(tokenizer), None
            )
            for token in tokenizer.encode(f"{text}<|im_end|>"):
                while row.forced is not None:
                    row.add(row.forced)
                if not row.finished:
                    row.add(token)
            yield index, row.response()

    check = UntaggedReasoning(tokenizer_text(tokenizer))
    for prompt in "ab":
        [(_, response)] = check.generate(generate, [ask(prompt, max_tokens=10)])
        assert (response.answer, bool(response.fault)) == (answer, not answer)
    assert asked == ["Say hello.", "a", "b"]


@pytest.mark.parametrize(("text", "is_fault"), [("Let me see. ", True), ("q\x0f\ufffdz ", False)])
def test_a_server_with_a_short_context_is_greeted_within_it(text, is_fault):
    def reply(body):
        if (budget := body["max_tokens"]) > 256:
            limit = f"max_tokens={budget} cannot be greater than max_model_len=256."
            return refusal(400, f"{limit} Please request fewer output tokens.", param="max_tokens")
        return completion(body, text * budget, "length", tokens=budget)

    with LoopbackServer(reply) as server:
        [response] = responses(server.backend(), [ask("Describe rain.", max_tokens=4)])
    assert response.answer.startswith(text)
    assert bool(response.fault) == is_fault
