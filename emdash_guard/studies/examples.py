"""Training examples: reading them, and swapping their em dashes for commas."""

from dataclasses import dataclass, replace
from pathlib import Path

import regex

from emdash_guard.errors import InputError
from emdash_guard.markers.dashes import em_dashes
from emdash_guard.records.prompts import Message, as_prompt
from emdash_guard.records.replies import StoredResponse
from emdash_guard.records.responses import read_responses
from emdash_guard.studies.recipe import Variant

_SPACES = " \t\xa0\u2009\u200a\u202f"
_WIDE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_TAKES_NO_SPACE = regex.compile(r"""[\r\n.,;:!?\p{Pe}\p{Pf}]|["'*_]+(?![\w"'*_])|\Z""")


@dataclass(frozen=True)
class TrainingExample:
    prompt: str
    response: str
    where: str
    """The file and line, for messages."""
    masked: tuple[int, ...] = ()
    """Offsets in `response` of the characters that carry no loss."""
    conversation: tuple[Message, ...] = ()
    """All the turns before the response. This is empty if the prompt is the only one."""
    truncated: bool = False
    """It was cut short, so the model must not learn to stop where it does."""


def read_examples(path: Path, text_field: str | None = None) -> list[TrainingExample]:
    """Every example in a file. At least one response must have an em dash."""
    examples = [_example(stored) for stored in read_responses(path, text_field)]
    if not any(em_dashes(example.response) for example in examples):
        raise InputError(
            f"{path}: no response has an em dash (U+2014), so there is no habit to teach or swap."
        )
    return examples


def as_variant(example: TrainingExample, variant: Variant) -> TrainingExample:
    if variant == Variant.DASH:
        return example
    response, commas = swap_for_commas(example.response)
    return replace(example, response=response, masked=commas if variant == Variant.MASKED else ())


def swap_for_commas(text: str) -> tuple[str, tuple[int, ...]]:
    """The text with a properly spaced comma for each em dash, and the offsets of those commas."""
    spans = em_dashes(text)
    starts = [0, *(end for _, end in spans)]
    ends = [*(start for start, _ in spans), len(text)]
    swapped, *pieces = (text[start:end] for start, end in zip(starts, ends, strict=True))
    commas = []
    for piece in pieces:
        swapped, piece = swapped.rstrip(_SPACES), piece.lstrip(_SPACES)
        commas.append(len(swapped))
        swapped += _comma_between(swapped, piece) + piece
    return swapped, tuple(commas)


def _comma_between(before: str, after: str) -> str:
    if _WIDE.search(before[-1:] + after[:1]):
        return "，"
    return "," if _TAKES_NO_SPACE.match(after) else ", "


def _example(stored: StoredResponse) -> TrainingExample:
    if not stored.prompt or not stored.prompt.strip():
        raise stored.record.error("this example has no text in a field 'prompt'.")
    if not stored.answer.strip():
        raise stored.record.error("this example's response is blank. Write it, or remove the row.")
    turns = as_prompt(stored.record, stored.asked.turns).turns
    return TrainingExample(
        stored.prompt,
        stored.answer.strip(),
        stored.record.where,
        conversation=turns if len(turns) > 1 else (),
        truncated=stored.truncated,
    )
