"""One half-written answer under two prompts: as it was written, and with an instruction added."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from emdash_guard.files.prompts import with_last_user_turn
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript
from emdash_guard.model.exchange import Request
from emdash_guard.model.rendering import render


@dataclass(frozen=True)
class Twins:
    """Both end at a decision for the mark. Their lengths differ, so they align from the end."""

    plain: Sequence[int]
    instructed: Sequence[int]
    shared: int
    """How many final tokens correspond: the template after the user's words, then the answer."""


def twins_of(subject: Subject, written: Sequence[Transcript], instruction: str) -> list[Twins]:
    """Each prompt's first decision for the mark, so that no two share a prompt."""
    found: dict[str, Twins] = {}
    for transcript in written:
        positions, request = transcript.for_mark().positions, transcript.request
        if request.prompt in found or not positions:
            continue
        plain = _tokens(subject, request, request.prompt)
        # Added as a compliance test adds it.
        instructed = _tokens(subject, request, f"{request.prompt}\n\n{instruction}")
        # A prompt and an instruction may both end in a full stop. Those two do not correspond,
        # and a prompt that ends otherwise shows where the template's own tokens begin.
        others = [_tokens(subject, request, text) for text in "a1"]
        template = _common_ending(plain, instructed, *others)
        answer = list(transcript.tokens[len(plain) : positions[0] + 1])
        if shared := template + len(answer):
            found[request.prompt] = Twins(plain + answer, instructed + answer, shared)
    return list(found.values())


def _common_ending(*sequences: Sequence[int]) -> int:
    backwards = zip(*map(reversed, sequences), strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, backwards))


def _tokens(subject: Subject, request: Request, prompt: str) -> list[int]:
    reworded = replace(request, messages=with_last_user_turn(request.messages, prompt))
    return list(render(subject.loaded.tokenizer, reworded, subject.loaded.context).tokens)
