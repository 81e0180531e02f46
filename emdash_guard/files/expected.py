"""The right answer that a prompt may carry, as it is typed in YAML or in a table."""

import ast
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

from emdash_guard.errors import InputError
from emdash_guard.files.record import Record, first_of, is_blank
from emdash_guard.markers.patterns import UserPattern

FINAL_ANSWER = "####"
"""GSM8K puts this between a worked solution and its answer."""
_FIELDS = (
    *("expected", "expected_answer", "expected_output", "correct_answer", "gold_answer"),
    *("reference_answer", "ground_truth", "target", "ideal"),
)
_SLASHED = re.compile(r"/(.+)/(i?)", re.DOTALL)
_BARRED = re.compile(r"[^|\n]{1,40}(\|[^|\n]{1,40})+")
_FORMS = "Write a word, a number, a choice's letter, a list of these, or {pattern: ...}."


@dataclass(frozen=True)
class Expected:
    """An answer is right if it gives any of the options, or matches any of the patterns."""

    options: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    problem: str | None = None
    """Why a file's value could not be read. That is an error only in a test that needs it."""

    def as_typed(self) -> list[Any]:
        return [*self.options, *({"pattern": pattern} for pattern in self.patterns)]


def parse_expected(typed: Any) -> Expected:
    if isinstance(typed, Expected):
        return typed
    options, patterns = [], []
    for item in _alternatives(typed):
        if isinstance(item, dict) and list(item) == ["pattern"]:
            patterns.append(_checked(item["pattern"]))
        elif isinstance(item, str) and (slashed := _SLASHED.fullmatch(item.strip())):
            patterns.append(_checked("(?i)" * bool(slashed[2]) + slashed[1]))
        elif isinstance(item, str | int | float) and not is_blank(item):
            options.append(str(item).rpartition(FINAL_ANSWER)[2].strip())
        else:
            raise ValueError(f"{str(item)[:40]!r} is not an expected answer. {_FORMS}")
    if not (options or patterns) or not all(options):
        raise ValueError(f"this is blank. {_FORMS}")
    return Expected(tuple(options), tuple(patterns))


def expected_in(record: Record, field: str | None = None, reply: str = "") -> Expected | None:
    """`answer` may be a model's `reply`, so it is taken only where it is one of GSM8K's."""
    typed = record.require(field) if field else first_of(record.fields, _FIELDS)
    if typed is None and not field:
        answer = record.get("answer")
        if isinstance(answer, str) and f"\n{FINAL_ANSWER} " in answer and answer.strip() != reply:
            typed = answer
    try:
        return None if is_blank(typed) else parse_expected(typed)
    except ValueError as error:
        return Expected(problem=f"{record.where}: {error}")


def _alternatives(typed: Any) -> list[Any]:
    """A table's cell holds a list as JSON, as pandas writes one, or as `a|b`."""
    if isinstance(typed, str) and typed.lstrip().startswith(('["', "['", '{"pattern"')):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            typed = ast.literal_eval(typed.strip())
    if isinstance(typed, str) and _BARRED.fullmatch(typed) and not _SLASHED.fullmatch(typed):
        return typed.split("|")
    return typed if isinstance(typed, list) else [typed]


def _checked(pattern: Any) -> str:
    if not isinstance(pattern, str):
        raise ValueError("a pattern is text. Put it in quotes.")
    try:
        UserPattern("expected", pattern).check()
    except InputError as error:
        raise ValueError(str(error)) from None
    return pattern


_ONE = {
    "anyOf": [
        {"type": ["string", "number", "boolean"]},
        {"type": "object", "properties": {"pattern": {"type": "string"}}, "required": ["pattern"]},
    ]
}
ExpectedKey = Annotated[
    Expected,
    PlainValidator(parse_expected),
    PlainSerializer(Expected.as_typed),
    WithJsonSchema({"anyOf": [_ONE, {"type": "array", "items": _ONE, "minItems": 1}]}),
]
