"""Local models that end their reasoning with a closing tag, and never write an opening tag.

If such reasoning is cut short, it looks like an answer. So the model is first sent a greeting, and
its reply shows whether it reasons in this way.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from emdash_guard.markers.reasoning import FORMATS
from emdash_guard.model.digests import request_key
from emdash_guard.model.request import Request, Response, Sampling

Generate = Callable[[Sequence[Request]], Iterator[tuple[int, Response]]]

_CONTROL = re.compile("[\0-\x08\x0e-\x1f\x7f]")
_GREETING_TOKENS = 512
_CUT_SHORT = "its reasoning has no opening tag and was cut short, so raise max_tokens"


def greetings(requests: Sequence[Request]) -> dict[str, Request]:
    """One greeting for each reasoning mode and system prompt among these requests, by its key."""
    return {request_key(g): g for g in map(_greeting, filter(_is_chat, requests))}


class UntaggedReasoning:
    """`tokenizer_text` is the vocabulary and the chat template, which may hold a closing tag."""

    def __init__(self, tokenizer_text: bytes) -> None:
        self._knows_a_closing_tag = any(form.closes.encode() in tokenizer_text for form in FORMATS)
        self._found: dict[str, bool] = {}

    def generate(
        self, generate: Generate, requests: Sequence[Request]
    ) -> Iterator[tuple[int, Response]]:
        """Call `generate`, and mark as a fault any response that is only cut-off reasoning."""
        wanted = greetings(requests) if self._knows_a_closing_tag else {}
        if new := [greeting for key, greeting in wanted.items() if key not in self._found]:
            for position, reply in generate(new):
                self._found[request_key(new[position])] = _is_untagged(reply)
        for position, response in generate(requests):
            request = requests[position]
            is_doubtful = wanted and response.truncated and not response.reasoning
            if is_doubtful and _is_chat(request) and self._found[request_key(_greeting(request))]:
                response = replace(response, answer="", reasoning=response.answer, fault=_CUT_SHORT)
            yield position, response


def _is_untagged(greeting: Response) -> bool:
    """In a reply that never ends, or that is not even text, a closing tag may be chance."""
    is_whole = greeting.reasoning.strip() and greeting.answer.strip() and not greeting.truncated
    was_tagged = "reasoning_cut" in greeting.details
    return bool(is_whole) and not was_tagged and not is_noise(greeting.reasoning)


def is_noise(text: str) -> bool:
    """Whether it has control characters or broken bytes, which no model's reasoning does."""
    return "\ufffd" in text.rstrip("\ufffd") or bool(_CONTROL.search(text))


def _is_chat(request: Request) -> bool:
    return request.format == "chat" and not request.replay


def _greeting(request: Request) -> Request:
    """Its reasoning budget is one token, so reasoning that has an opening tag is cut at once."""
    budgets = replace(request.greeting(), max_tokens=_GREETING_TOKENS, reasoning_tokens=1)
    return replace(budgets, sampling=Sampling(), dial=None)
