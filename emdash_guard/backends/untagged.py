"""Local models whose reasoning has only a closing tag, with no opening tag in the prompt either.

Such reasoning looks like an answer when it is cut short. The reply to a greeting shows whether a
model writes it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from emdash_guard.markers.reasoning import FORMATS
from emdash_guard.model.digests import request_key
from emdash_guard.model.request import Request, Response, Sampling

Generate = Callable[[Sequence[Request]], Iterator[tuple[int, Response]]]

_GREETING_TOKENS = 512
_CUT_SHORT = "its reasoning has no opening tag and was cut short, so raise max_tokens"


def greetings(requests: Sequence[Request]) -> dict[str, Request]:
    """One for each reasoning mode and system prompt among these, by its key."""
    return {request_key(g): g for g in map(_greeting, filter(_is_chat, requests))}


class UntaggedReasoning:
    def __init__(self, tokenizer: Path) -> None:
        self._tokenizer = tokenizer
        self._found: dict[str, bool] = {}

    def generate(
        self, generate: Generate, requests: Sequence[Request]
    ) -> Iterator[tuple[int, Response]]:
        """What `generate` gives, with reasoning that was cut short never taken for an answer."""
        wanted = greetings(requests) if self._knows_a_closing_tag else {}
        if new := [greeting for key, greeting in wanted.items() if key not in self._found]:
            for position, reply in generate(new):
                # In a reply that never ends, a closing tag may be chance.
                is_whole = reply.reasoning and reply.answer.strip() and not reply.truncated
                untagged = bool(is_whole) and "reasoning_cut" not in reply.details
                self._found[request_key(new[position])] = untagged
        for position, response in generate(requests):
            request = requests[position]
            is_doubtful = wanted and response.truncated and not response.reasoning
            if is_doubtful and _is_chat(request) and self._found[request_key(_greeting(request))]:
                response = replace(response, answer="", reasoning=response.answer, fault=_CUT_SHORT)
            yield position, response

    @cached_property
    def _knows_a_closing_tag(self) -> bool:
        files = [*self._tokenizer.glob("tokenizer*.json"), *self._tokenizer.glob("chat_template.*")]
        texts = (file.read_bytes() for file in files)
        return any(form.closes.encode() in text for text in texts for form in FORMATS)


def _is_chat(request: Request) -> bool:
    return request.format == "chat" and not request.replay


def _greeting(request: Request) -> Request:
    """Reasoning that does have an opening tag is closed at once, which tells it from the rest."""
    budgets = replace(request.greeting(), max_tokens=_GREETING_TOKENS, reasoning_tokens=1)
    return replace(budgets, sampling=Sampling(), dial=None)
