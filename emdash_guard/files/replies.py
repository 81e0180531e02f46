"""The replies in a record's field, and how each of them ended."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from emdash_guard.files.conversations import (
    ROLES,
    Turn,
    UnreadableError,
    parse_json,
    read_content,
    read_turns,
    reasoning_in,
)
from emdash_guard.files.record import MISSING, Record, first_of, is_blank, lookup, named
from emdash_guard.files.shapes import API_REPLIES, NAME_THE_REPLY, UNFOLDED, Shape, holds_a_dialogue
from emdash_guard.markers.reasoning import split_reasoning

FINISHED = frozenset(
    {"stop", "end_turn", "stop_sequence", "eos", "eos_token", "end", "complete", "completed"}
    | {"tool_calls", "tool_use", "function_call"}
)
CUT_SHORT = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
)
"""With `FINISHED`, the finish reasons of an answer. Any other is a fault."""

_FINISH_FIELDS = (
    "finish_reason",
    "stop_reason",
    "done_reason",
    "incomplete_details.reason",
    "finish_details.type",
)
_ERROR_FIELDS = ("fault", "error", "error_message", "exception")
_STATUS_FIELDS = ("status_code", "http_status", "status")
_NO_ERROR = ("none", "null", "nan", "n/a", "na", "false", "no", "0", "0.0", "-")
_FAILED = re.compile(
    r"[45]\d\d(\.0)?|error(ed)?|fail(ed|ure)|expired|cancell?ed|time_?out|filtered"
)
_ENDS = named((*_FINISH_FIELDS, *_ERROR_FIELDS, *_STATUS_FIELDS, "truncated"))
_FAILED_CALL = "$ERROR$"
"""What MT-Bench and Arena-Hard store as the answer when the API fails."""
_API_REPLY_AS_TEXT = re.compile(r'\s*+\{.*?"(?:finish|stop)_reason"', re.DOTALL)


@dataclass(frozen=True, slots=True)
class StoredReply:
    answer: str = ""
    reasoning: str = ""
    truncated: bool = False
    fault: str | None = None
    read_from: str = ""
    """Where it was found, in words."""


def read_replies(
    record: Record, shape: Shape, *, transcripts: bool = False, every_turn: bool = False
) -> Iterator[StoredReply]:
    """Of a conversation, the last reply, or with `every_turn` all of them as one.

    Text is read as a transcript in a field that is named for one, or with `transcripts` in any.
    """
    assert shape.reply
    transcripts = transcripts or holds_a_dialogue(shape.reply)
    for field, value, holders in _find(record, shape.reply):
        absent = value is MISSING or is_blank(value)
        truncated, fault = _ending(holders[1:] if shape.graded and not absent else holders, absent)
        if fault or value == _FAILED_CALL:
            yield StoredReply(fault=fault or "the call failed")
            continue
        if value is MISSING:
            raise record.missing(shape.reply)
        try:
            is_prose = isinstance(value, str) and not transcripts
            turns = None if is_prose else read_turns(value, transcripts=transcripts)
            said = _spoken(turns, every_turn) if turns else [_content(value)]
        except UnreadableError as problem:
            inner = ".".join([shape.reply, *_longest_text(value)[1]]).replace("*", "0")
            fix = f" Name the text with {NAME_THE_REPLY}, such as --text-field {inner}"
            hint = fix if isinstance(value, dict) else ""
            raise record.error(f"the field {field!r} {problem}{hint}") from None
        if refusal := next((turn.refusal for turn in said if turn.refusal), None):
            yield StoredReply(fault=f"the provider refused: {refusal[:200]}")
            continue
        if UNFOLDED in shape.signs:
            read_from = f"every reply in {shape.name}"
        elif turns and (len(turns) > 1 or holds_a_dialogue(field)):
            read_from = shape.describe(f"{'every' if every_turn else 'the last'} reply in {field}")
        else:
            read_from = shape.describe(field)
        splits = [split_reasoning(turn.text) for turn in said]
        apart = "".join(turn.reasoning for turn in said) or reasoning_in(holders[-1])
        yield StoredReply(
            "\n\n".join(split.answer for split in splits),
            apart or "".join(split.reasoning for split in splits),
            truncated,
            read_from=read_from,
        )


def _find(record: Record, field: str) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each value of the field, with its full path and the objects that lie around it."""
    steps = field.split(".")
    if len(steps) > 1 and not record.has(steps[0]):
        steps = [field]  # A flattened table has dots in its names.
    for value, holders in _walk(record.fields, steps, []):
        if isinstance(value, str) and _API_REPLY_AS_TEXT.match(value):
            value = parse_json(value) or value
        if not isinstance(value, dict):
            yield field, value, holders
            continue
        inner = next((path for path in API_REPLIES if _holds(value, path)), None)
        if inner is None or lookup(value, "role"):
            failed = _ending([value], absent=False)[1]
            yield field, None if failed else value, [*holders, value]
        else:
            found = _walk(value, inner.split("."), holders)
            yield from ((f"{field}.{inner}", item, around) for item, around in found)


def _holds(value: dict[str, Any], path: str) -> bool:
    first, _, rest = path.partition(".*.")
    found = lookup(value, first, MISSING)
    if not rest:
        return found is not MISSING
    return isinstance(found, list) and (not found or lookup(found[0], rest, MISSING) is not MISSING)


def _walk(value: Any, steps: list[str], holders: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    if not steps or value is None or value is MISSING:
        yield value, holders
    elif steps[0] != "*":
        around = [*holders, value] if isinstance(value, dict) else holders
        yield from _walk(lookup(value, steps[0], MISSING), steps[1:], around)
    else:
        for item in (value or [None]) if isinstance(value, list) else [value]:
            yield from _walk(item, steps[1:], holders)


def _ending(holders: list[Any], absent: bool) -> tuple[bool, str | None]:
    """Whether the reply was cut short, and its fault, as the objects around it say."""
    truncated = False
    for holder in holders:
        if absent and _FAILED.fullmatch(kind := str(lookup(holder, "type"))):
            return False, _cause(first_of(holder, _ERROR_FIELDS) or kind)
        if not any(map(_ENDS, map(str, holder))):
            continue
        error = first_of(holder, _ERROR_FIELDS)
        if error is not None and str(error).strip().casefold() not in _NO_ERROR:
            return False, _cause(error)
        if _FAILED.fullmatch(status := _word(first_of(holder, _STATUS_FIELDS))):
            return False, f"its status is {status}"
        reason = first_of(holder, _FINISH_FIELDS)
        # A number is the token that ended it, and inspect-ai writes "unknown" when it is not told.
        if isinstance(reason, str) and lookup(holder, "stop_reason") != "unknown":
            if _word(reason) not in FINISHED | CUT_SHORT:
                return False, f"its finish reason is {reason[:60]!r}"
            truncated |= _word(reason) in CUT_SHORT
        truncated |= _word(lookup(holder, "truncated")) in ("true", "1", "1.0", "yes")
    return truncated, None


def _word(value: Any) -> str:
    return str(value).strip().casefold()


def _cause(error: Any) -> str:
    return str(first_of(error, ("error.message", "message", "code", "type")) or error)[:200]


def _spoken(turns: list[Turn], every_turn: bool) -> list[Turn]:
    said = turns if every_turn else turns[-1:]
    if unknown := [turn.role for turn in said if turn.role not in ROLES]:
        raise UnreadableError(
            f"has a turn by {unknown[0][:40]!r}. Call each speaker user, assistant, system or tool."
        )
    return [turn for turn in said if turn.role == "assistant"]


def _content(value: Any) -> Turn:
    if isinstance(value, list) and not all(isinstance(part, dict) for part in value):
        raise UnreadableError("holds a list, such as of log-likelihoods, and not a reply.")
    turn = read_content(value)
    if isinstance(value, list) and not turn.text and not all(lookup(p, "type") for p in value):
        raise UnreadableError("holds a list with no text in it.")
    return turn


def _longest_text(value: Any, depth: int = 6) -> tuple[int, list[str]]:
    """Its length and its path."""
    if not (depth and isinstance(value, dict | list)):
        return len(value) if isinstance(value, str) else 0, []
    items = value.items() if isinstance(value, dict) else enumerate(value)
    inside = ((key, _longest_text(item, depth - 1)) for key, item in items)
    return max(((size, [str(key), *path]) for key, (size, path) in inside), default=(0, []))
