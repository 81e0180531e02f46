"""Working out which field of a file holds the model's replies, and refusing if that is unclear."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

from emdash_guard.errors import InputError
from emdash_guard.markers.reasoning import split_reply
from emdash_guard.records.conversations import UnreadableError, as_message, role_of
from emdash_guard.records.fields import (
    AMBIGUOUS,
    CONVERSATIONS,
    HISTORIES,
    NAME_THE_REPLY,
    SAMPLES,
    VAGUE,
    Shape,
    known_shape,
    names_a_question,
    names_a_reply,
    names_model_text,
    names_no_reply,
    snake,
)
from emdash_guard.records.record import Record, field_key, is_blank, lookup, named, parse_cell
from emdash_guard.records.replies import (
    FieldValue,
    find,
    is_api_list,
    is_label,
    is_prose,
    paths_in,
    without_echo,
)

_MAX_DEPTH = 5
_MOST_FIELDS = 200
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|true|false", re.IGNORECASE)
_SHORTEST_ECHO = 20


class UnclearFieldError(InputError):
    """The user has to say which field holds the replies."""


class NoReplyFieldError(UnclearFieldError):
    """Nothing in these records looks like a reply, though later records may have one."""


@dataclass(eq=False)
class _Candidate:
    """A field, and what it holds in each of the first records."""

    path: str
    last: list[str] = field(default_factory=list)
    """In each record, its text, or the reply with which its conversation ends."""
    every: list[list[str]] = field(default_factory=list)
    is_message: bool = False
    is_conversation: bool = False

    @property
    def name(self) -> str:
        return snake(self.path.rpartition(".")[2])

    @property
    def filled(self) -> list[str]:
        return list(filter(None, self.last))

    @property
    def is_clear(self) -> bool:
        """Whether its name or its form says that it is a reply."""
        is_named = names_a_reply(self.name) and self.name not in AMBIGUOUS
        return not self.is_conversation and (self.is_message or is_named)

    @property
    def is_labels(self) -> bool:
        return bool(self.filled) and all(map(is_label, self.filled))

    @property
    def is_numbers(self) -> bool:
        is_number = bool(self.filled) and all(map(_NUMBER.fullmatch, self.filled))
        return is_number and not self.is_message

    @property
    def is_prose(self) -> bool:
        return 2 * sum(map(is_prose, self.filled)) > len(self.filled)

    @property
    def size(self) -> float:
        return sum(map(len, self.last)) / max(len(self.filled), 1)

    def differs_from(self, other: "_Candidate") -> bool:
        if bool(self.filled) != bool(other.filled):
            return True
        return any(a and b and a != b for a, b in zip(self.last, other.last, strict=True))

    def is_within(self, other: "_Candidate") -> bool:
        """Whether, wherever both have text, this one's is part of one of the other's."""
        pairs = [(a, b) for a, b in zip(self.last, other.every, strict=True) if a and b]
        return bool(pairs) and all(any(text in whole for whole in wholes) for text, wholes in pairs)


def find_shape(
    records: Sequence[Record], text_field: str | None, prompt_field: str | None
) -> Shape:
    """A file's shape, from its first records. Several are needed, as some may have failed."""
    shape = next(filter(None, map(known_shape, records)), Shape())
    if text_field:
        for name in paths_in(records[0].fields, text_field):
            if not any(record.has(name.split(".*")[0]) for record in records):
                raise NoReplyFieldError(str(records[0].missing(name)))
        shape = replace(shape, reply=text_field, transcript=None)
    elif not shape.reply:
        shape = _choose(records, _candidates(records, prompt_field))
    return shape if shape.verbatim else replace(shape, echoes=_echoes(records, shape))


def fallback_shape(record: Record, shape: Shape, prompt_field: str | None) -> Shape | None:
    """The shape of a record that keeps its reply elsewhere than the rest of its file does."""
    if shape.not_the_reply is None:
        return None
    has_prompt, is_a_turn = _has_prompt(record), record.get("role") == "assistant"
    found = [
        one
        for one in _candidates([record], prompt_field)
        if one.filled and one.path != shape.reply and one.path not in shape.not_the_reply
        if one.is_message
        or (one.is_clear and has_prompt and not one.is_labels)
        or (is_a_turn and one.name in AMBIGUOUS)
    ]
    return _choose([record], found) if found else None


def _candidates(records: Sequence[Record], prompt_field: str | None) -> list[_Candidate]:
    is_prompt = named((prompt_field or "").split(","))
    paths: dict[str, str] = {}
    for record in records:
        for path in _paths(record.fields, ""):
            if not (is_prompt(path) or len(paths) > _MOST_FIELDS):
                paths.setdefault(field_key(path), path)
    # If an object is a candidate, the fields inside it are not candidates too.
    wholes = tuple(f"{path}." for path in paths.values() if snake(path) not in VAGUE)
    return [_read(records, path) for path in paths.values() if not path.startswith(wholes)]


def _paths(fields: Any, prefix: str) -> Iterator[str]:
    """Every field with text or messages, apart from those whose names rule them out."""
    for name, value in fields.items():
        path, data = f"{prefix}{name}", parse_cell(value)
        if names_no_reply(name) or (snake(name) in SAMPLES and not is_api_list(data)):
            continue
        if isinstance(value, int | float) and not is_blank(value):
            continue
        if not isinstance(data, dict | list):
            yield path
            continue
        is_named = names_a_reply(name) or snake(name) in (*AMBIGUOUS, *VAGUE, *CONVERSATIONS)
        # Any other object is searched field by field, since it may hold several replies.
        may_be_one = is_named or isinstance(data, list) or _is_a_message(data)
        found = _found({name: value}, name) if may_be_one else []
        if isinstance(data, dict) and snake(name) in VAGUE and not any(f.is_message for f in found):
            found = []  # A log's `message` may hold a whole record as JSON.
        if (is_named and (found or isinstance(data, list))) or any(f.is_message for f in found):
            yield path
        elif path.count(".") < _MAX_DEPTH and isinstance(data, dict):
            inner = list(_paths(data, f"{path}."))
            # If there is no reply inside this JSON, the model may have written the JSON itself.
            is_own = data is not value and is_named and not (inner and snake(name) in VAGUE)
            yield from [path] if is_own else inner
        elif path.count(".") < _MAX_DEPTH and data and isinstance(data[0], dict):
            yield from _paths(data[0], f"{path}.*.")
        elif data and isinstance(data[0], str):
            yield path


def _is_a_message(value: Any) -> bool:
    is_answer = any(is_api_list(lookup(value, name)) for name in SAMPLES)
    return is_answer or role_of(as_message(value)) == "assistant"


def _found(fields: Any, path: str) -> list[FieldValue]:
    try:
        return list(find(fields, path))
    except UnreadableError:
        return []


def _read(records: Sequence[Record], path: str) -> _Candidate:
    candidate = _Candidate(path)
    for record in records:
        texts, last = [], ""
        for found in _found(record.fields, path):
            candidate.is_message |= found.is_message
            candidate.is_conversation |= found.is_conversation
            if isinstance(found.value, list):
                texts += [_answer(turn.text) for turn in found.value if turn.role == "assistant"]
                last = texts[-1] if found.value[-1].role == "assistant" else ""
            elif isinstance(found.value, str):
                texts.append(last := _answer(found.value))
        candidate.every.append(texts)
        candidate.last.append(last)
    return candidate


def _answer(text: str) -> str:
    return split_reply(text).answer.strip()


def _choose(records: Sequence[Record], candidates: list[_Candidate]) -> Shape:
    chats = [one for one in candidates if one.is_conversation or one.name in CONVERSATIONS]
    chats = [one for one in chats if one.is_conversation or not one.filled]
    if any(one.name not in HISTORIES and any(one.every) for one in chats):
        chats = [one for one in chats if one.name not in HISTORIES]
    chats = [one for one in chats if any(one.every)] or chats
    others = [one for one in candidates if not (one.is_conversation or one in chats)]
    numbers = [one for one in others if one.is_numbers and one.name != "response"]
    others = [one for one in others if one not in numbers]
    found = _likeliest(others, chats)
    prose = [one.path for one in others if one.is_prose]
    # A math question may be answered with a number. With no question, numbers are counts or scores.
    if not (found or prose) and _has_prompt(records[0]):
        found = [one for one in numbers if one.is_clear and "." not in one.path]
    if not found:
        names = prose or [one.path for one in others if one.filled] or list(records[0].fields)
        raise NoReplyFieldError(_unclear_field(records[0], names[:30]))
    best = max(found, key=lambda one: (len(one.filled), sum(map(len, one.every))))
    found += _unusual(best, [one for one in others if one not in found], records[0])
    if any(a.differs_from(b) for a, b in combinations(found, 2)):
        names = [one.path for one in candidates if one in found]
        raise UnclearFieldError(_unclear_field(records[0], names))
    transcript = next((c.path for c in chats if c.filled and not c.differs_from(best)), None)
    return Shape(
        reply=best.path,
        transcript=None if best.is_conversation else transcript,
        not_the_reply=frozenset(one.path for one in candidates if one.differs_from(best)),
    )


def _likeliest(others: list[_Candidate], chats: list[_Candidate]) -> list[_Candidate]:
    """The fields that are most likely to hold the replies."""
    clear = [one for one in others if one.is_clear]
    ended = [chat for chat in chats if chat.filled and not (clear and chat.name in HISTORIES)]
    # Prefer prose to a grade or a choice's letter, and a top-level field to a nested one.
    prose = [one for one in clear if not one.is_labels]
    if prose or any(chat.is_prose for chat in ended):
        clear = prose or [one for one in clear if one.name == "response"]
    top = [one for one in clear if "." not in one.path]
    deeper = [one for one in clear if "." in one.path and one.filled]
    clear = top if any(one.filled for one in top) else top + deeper or clear
    # Ignore a field that only copies a part of a conversation.
    clear = [
        one
        for one in clear
        if not any(one.is_within(chat) and one.differs_from(chat) for chat in ended)
    ]
    if any(one.is_message or names_model_text(one.path) for one in clear):
        return clear
    # Also ignore a field that holds the whole conversation as one text.
    ambiguous = [
        one
        for one in others
        if one.name in AMBIGUOUS and "." not in one.path and not one.is_clear
        if not any(chat.is_within(one) or one.is_within(chat) for chat in ended)
        if not (one.is_labels and (prose or ended))
        if one.filled or not (clear or ended)
    ]
    if clear or ambiguous:
        return clear + ambiguous + ended
    vague = [one for one in others if one.name in (*VAGUE, *AMBIGUOUS) and one.filled]
    return chats or [one for one in vague if "." not in one.path] or vague


def _unusual(best: _Candidate, others: list[_Candidate], first: Record) -> list[_Candidate]:
    """Fields of prose with unusual names, which could be the reply if `best` is doubtful."""
    if best.is_conversation:
        in_doubt = not best.filled  # It may be a request, with examples.
    elif best.is_clear:
        is_short = bool(best.filled) and not (best.is_prose or best.is_message)
        in_doubt = is_short and _has_prompt(first) and best.name != "response"
        others = [one for one in others if one.name not in AMBIGUOUS]
    else:
        in_doubt = True
    return [
        one
        for one in others
        if in_doubt and 2 * one.size >= best.size
        if one.is_prose or (best.is_conversation and one.filled and one.name in VAGUE)
        if one.path.count(".") <= best.path.count(".") + (not best.is_prose and bool(best.filled))
    ]


def _has_prompt(record: Record) -> bool:
    names = [*filter(names_a_question, record.fields), "instruction", "problem"]
    return any(not _NUMBER.fullmatch(str(record.get(name) or 0)) for name in names)


def _unclear_field(record: Record, names: list[str]) -> str:
    return (
        f"{record.where}: cannot tell which field holds the model's response, among: "
        f"{', '.join(map(repr, names))}. Name it with {NAME_THE_REPLY}. "
        "If several hold replies, name them all, as a,b."
    )


def _echoes(records: Sequence[Record], shape: Shape) -> bool:
    """Whether each stored text starts with its prompt. One reply that quotes it is not enough."""
    assert shape.reply
    texts = [
        (found.value, without_echo(found.value, record), found.field)
        for record in records
        for found in _found(record.fields, shape.reply)
        if isinstance(found.value, str) and not found.is_message
    ]
    if any(snake(path).endswith("generated_text") for *_, path in texts):
        return True
    echoed = sum(len(whole) - len(rest) for whole, rest, _ in texts if rest)
    return echoed >= _SHORTEST_ECHO and all(whole != rest for whole, rest, _ in texts)
