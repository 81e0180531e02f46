"""`StoredResponse`, and reading the replies that one field of a record holds."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import Any

from emdash_guard.markers.reasoning import Split, split_reasoning, split_reply
from emdash_guard.records.conversations import (
    ROLES,
    Turn,
    UnreadableError,
    as_message,
    calls_in,
    read_content,
    read_pairs,
    read_turns,
    reasoning_in,
    role_of,
    without_reply,
)
from emdash_guard.records.fields import (
    AMBIGUOUS,
    CONVERSATIONS,
    HISTORIES,
    NAME_THE_REPLY,
    QUESTIONS,
    SAMPLES,
    VAGUE,
    Shape,
    holds_a_dialogue,
    names_a_reply,
    names_no_reply,
    snake,
)
from emdash_guard.records.prompt_fields import StoredPrompt, prompt_before, read_stored_prompt
from emdash_guard.records.record import (
    MISSING,
    Record,
    field_key,
    first_of,
    is_blank,
    lookup,
    named,
    parse_cell,
    parse_json,
)

# How a reply ended: whether it was cut short, blocked or failed.

FINISHED = frozenset(
    {"stop", "end_turn", "stop_sequence", "eos", "eos_token", "end", "complete", "completed"}
    | {"tool_calls", "tool_use", "function_call"}
)
CUT_SHORT = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
)
"""An endpoint's response holds an answer if its finish reason is here or in `FINISHED`."""

_FINISH_FIELDS = (
    "finish_reason",
    "stop_reason",
    "done_reason",
    "incomplete_details.reason",
    "finish_details.type",
    "response_metadata.finish_reason",
    "details.finish_reason",
    "meta_info.finish_reason.type",
)
_ERROR_FIELDS = (
    "fault",
    "error",
    "error_message",
    "exception",
    "is_error",
    "is_api_error_message",
    "prompt_feedback.block_reason",
)
_STATUS_FIELDS = ("status_code", "http_status", "status", "level")
_DESCRIBES_THE_END = named((*_FINISH_FIELDS, *_ERROR_FIELDS, *_STATUS_FIELDS, "truncated"))

# These are matched without case, spaces, `_` or `-`, and so also in `FinishReason.MAX_TOKENS`.
_NOTHING = re.compile(
    r"none|null|nil|nan|n/?a|<na>|#n/a|undefined|false|f|no|noerror|ok|success|0(\.\d+)?|\[\]|\{\}|"
)
_FAILED = re.compile(
    r"[45]\d\d(\.0)?|(\w+\.)?(error(ed)?|fail(ed|ure)|expired|cancell?ed|timeout|filtered|blocked)"
)
_CUT_SHORT = re.compile("length|max.*token|contextwindow|tokenlimit")
_ABNORMAL = re.compile(
    "filter|safety|block|refus|recitation|prohibit|spii|guardrail|moderat|malformed|error|fail"
    "|abort|cancel|timeout|interrupt|insufficient"
)


def how_it_ended(parents: Iterable[Any], absent: bool = False) -> tuple[bool, str | None]:
    """Whether the reply was cut short, and why it failed, read from the objects that contain it.

    `absent` says that there is no reply, so that weaker signs of a failure count too.
    """
    truncated = False
    for parent in parents:
        if absent and _FAILED.fullmatch(kind := _word(lookup(parent, "type"))):
            return False, _cause(first_of(parent, _ERROR_FIELDS) or kind)
        if not (isinstance(parent, dict) and any(map(_DESCRIBES_THE_END, parent))):
            continue
        if error := next(filter(_is_error, (lookup(parent, n) for n in _ERROR_FIELDS)), None):
            return False, _cause(error)
        # An eval's `status: failed` beside a reply is its grade.
        status = _word(first_of(parent, _STATUS_FIELDS))
        if _FAILED.fullmatch(status) and (absent or not status.startswith("fail")):
            return False, f"its status is {status}"
        reason = first_of(parent, _FINISH_FIELDS)
        if _ABNORMAL.search(_word(reason)) or (absent and _word(reason) == "other"):
            return False, f"its finish reason is {str(reason)[:60]!r}"
        truncated |= bool(_CUT_SHORT.search(_word(reason)))
        truncated |= _word(lookup(parent, "truncated")) in ("true", "t", "1", "1.0", "yes")
    return truncated, None


def ends_in_a_call(parent: Any) -> bool:
    return bool(re.search("tool|function", _word(first_of(parent, _FINISH_FIELDS))))


def _is_error(value: Any) -> bool:
    if isinstance(value, dict):  # A table gives every row the columns of an error.
        return any(map(_is_error, value.values()))
    return not _NOTHING.fullmatch(_word(value))


def _word(value: Any) -> str:
    return field_key(str(value)[:80])


def _cause(error: Any) -> str:
    if error is True:
        return "it is marked as an error"
    cause = first_of(parse_cell(error), ("error.message", "message", "code", "type"))
    return str(cause or error)[:200]


# The replies in a field, which may hold text, messages or the whole body of an API's response.

CALLS_A_TOOL = "it only calls a tool"
_FAILED_CALL = "$ERROR$"
"""What MT-Bench and Arena-Hard store as the answer when the API fails."""
_MAX_DEPTH = 10
_UNKNOWN_SHAPE = Shape()
_WRAPPERS = (*SAMPLES, "generations", "output", "body", "message", "turns", "result", "value")
"""The fields in which an API wraps a reply's text, in the order in which they are tried."""
_PLURAL = re.compile(r"(\w+_)?(response|answer|output|completion|generation|prediction|replie)s")
_ABOUT = re.compile("source|citation|metadata|kwargs|usage", re.IGNORECASE)
_BROKEN_WRAPPER = re.compile(
    r"""\s*+\{.*?["'](?:role["']:\s*+["']assistant|(?:choices|candidates)["']:\s*+\[\{)"""
    r"|(?:ChatCompletion|ModelResponse|AIMessage|Message)\w*\((?:id|content)="
    r"""|content=["'].*additional_kwargs=""",
    re.DOTALL,
)
_UP_TO_A_BREAK = re.compile(r".*[\s。！？]", re.DOTALL)
_CONTROL = r"(?:\s|<[^<>\s]{1,30}>|\[/?INST\])"
_BEFORE_AN_ECHO = re.compile(rf"{_CONTROL}*+(?:(?:system|user)\b.*)?", re.DOTALL)
_AFTER_AN_ECHO = re.compile(
    rf"(?:{_CONTROL}*?(?:assistant|model)(?:<\|end_header_id\|>)?\n|\s*\[/INST\])?\s*"
)


@dataclass(frozen=True, slots=True)
class TurnPosition:
    """The position of a reply in the conversation that it was stored in."""

    field: str
    turns: list[Turn]
    at: int

    @property
    def includes_prompt(self) -> bool:
        """Whether the conversation starts with its prompt, and not with the model's turn."""
        return self.turns[0].role in ("system", "user")


@dataclass(frozen=True, slots=True)
class LogRecord(Record):
    """A row of a log that is one turn of a conversation, or that is skipped for a reason."""

    place: TurnPosition | None = None
    skipped: str | None = None


@dataclass
class StoredResponse:
    """One response of a model, as it was read from a file."""

    answer: str
    """The text without its reasoning. It is blank if there is none, or if the request failed."""
    reasoning: str
    record: Record
    """The row that it came from, with every field and its line in the file."""
    truncated: bool = False
    fault: str | None = None
    """Why the request failed, such as an error or a content filter."""
    read_from: str = ""
    """The field that held the answer, for reports. It is blank for a failed row or a text file."""
    shape: Shape = _UNKNOWN_SHAPE
    prompt_field: str | None = None
    skipped: str | None = None
    """Why the row was never meant to hold a reply, such as that it only calls a tool."""
    place: TurnPosition | None = None
    is_repeat: bool = False
    """An earlier row held it too. A reader gives such a reply only if it is asked to."""

    @classmethod
    def blank(
        cls, record: Record, fault: str | None = None, skipped: str | None = None
    ) -> "StoredResponse":
        return cls("", "", record, fault=fault, skipped=skipped)

    @cached_property
    def asked(self) -> StoredPrompt:
        """The whole prompt. It is read on first use, so an unclear one does not stop counting."""
        record, place = self.record, self.place
        if place is None:
            return read_stored_prompt(record, self.shape, self.prompt_field)
        before = place.turns[: place.at]
        if isinstance(record, LogRecord):
            return prompt_before(Record({}, record.path, record.line), place.field, before)
        if place.includes_prompt:
            if self.prompt_field and place.at == len(place.turns) - 1:
                return read_stored_prompt(record, self.shape, self.prompt_field)
            return prompt_before(record, place.field, before)
        others = {name: value for name, value in record.fields.items() if name != place.field}
        asked = read_stored_prompt(replace(record, fields=others), self.shape, self.prompt_field)
        if not (before := without_reply(before)):
            return (
                asked if asked.fields else StoredPrompt([], [place.field] * (len(place.turns) > 1))
            )
        return StoredPrompt([*asked.turns, *before], [*asked.fields, place.field])

    @property
    def prompt(self) -> str | None:
        """The last user turn, or None if the record has no prompt."""
        return self.asked.text


@dataclass(frozen=True, slots=True)
class FieldValue:
    """A value that was found inside a record."""

    field: str
    value: Any
    """Text, a list of turns, None or MISSING."""
    parents: list[Any]
    """The objects that contain it, the outermost first."""
    is_message: bool = False
    """Whether its form, and not only its name, shows that a model wrote it."""

    @property
    def is_conversation(self) -> bool:
        return isinstance(self.value, list) and any(t.role == "user" for t in self.value)


def read_replies(record: Record, shape: Shape, *, last_only: bool = False) -> list[StoredResponse]:
    """Every reply in the field `shape.reply`. The list is empty if the record lacks that field.

    `last_only` reads only the last turn of a conversation.
    """
    assert shape.reply
    try:
        return [
            reply
            for found in find(record.fields, shape.reply, verbatim=shape.verbatim)
            for reply in _replies(record, shape, found, last_only)
        ]
    except UnreadableError as problem:
        raise record.error(f"the field {shape.reply!r} {problem}") from None


def find(fields: Any, field: str, *, verbatim: bool = False) -> Iterator[FieldValue]:
    """Each value of a field, taken out of any objects that an API wrapped it in."""
    if len(paths := paths_in(fields, field)) > 1:
        # A table with a column for each turn leaves the later ones blank.
        every = [found for path in paths for found in find(fields, path, verbatim=verbatim)]
        yield from [f for f in every if f.value not in (None, MISSING)] or every[:1]
        return
    steps = [field] if field in fields else field.split(".")
    for value, parents in _walk(fields, steps, []):
        if verbatim and isinstance(value, str):
            yield FieldValue(field, value, parents)
        elif steps[-1] == "*" and isinstance(value, list) and not isinstance(value[0], dict):
            raise UnreadableError("holds a list, such as of log-likelihoods, and not a reply.")
        else:
            yield from _unwrap(FieldValue(field, value, parents))


def paths_in(fields: Any, names: str) -> list[str]:
    """The fields that a user names, as one or as `a,b`."""
    is_one = "," not in names or lookup(fields, names, MISSING) is not MISSING
    return [names] if is_one else [name.strip() for name in names.split(",")]


def reply_in(
    record: Record, turn: Turn, parents: list[Any], split: Callable[[str], Split] = split_reply
) -> StoredResponse:
    """The response in one assistant turn. The objects that contain it say how it ended."""
    truncated, fault = how_it_ended([*parents, turn.message], absent=not turn.text.strip())
    if turn.refusal:
        fault = fault or f"the provider refused: {turn.refusal[:200]}"
    if fault or turn.text == _FAILED_CALL:
        return StoredResponse.blank(record, fault=fault or "the call failed")
    parts = split(turn.text)
    if not (parts.answer.strip() or truncated):
        beside = parents[-1] if parents else None
        if turn.calls or parts.calls_a_tool or calls_in(beside) or ends_in_a_call(beside):
            return StoredResponse.blank(record, skipped=CALLS_A_TOOL)
        if turn.attachments:
            return StoredResponse.blank(
                record, skipped=f"it holds no text, only {turn.attachments[0][:40]}"
            )
    apart = turn.reasoning or (reasoning_in(parents[-1]) if parents else "")
    return StoredResponse(parts.answer, apart or parts.reasoning, record, truncated)


def without_echo(text: str, record: Record) -> str:
    """The text without its prompt, if the two were decoded together."""
    for name in (*QUESTIONS, "instruction", "input", "inputs", "input_text", "prompt_text"):
        if isinstance(prompt := record.get(name), str) and (prompt := prompt.strip()):
            before, found, after = text.partition(prompt)
            if found and _BEFORE_AN_ECHO.fullmatch(before):
                return _AFTER_AN_ECHO.sub("", after, count=1)
    return text


def without_shared_prompt(
    side: list[StoredResponse], other: list[StoredResponse]
) -> list[StoredResponse]:
    """One side of a preference pair, without the words that both sides start with.

    Where a pair has no field for its prompt, those words are the prompt.
    """
    match side, other:
        case [a], [b] if not (a.place or b.place) and a.answer != b.answer:
            shared = _UP_TO_A_BREAK.match(commonprefix([a.answer, b.answer]))  # noqa: RUF071
            return [replace(a, answer=a.answer[shared.end() :])] if shared else side
    return side


def is_api_list(value: Any) -> bool:
    """Whether `choices` or `candidates` holds an API's replies."""
    api_fields = ("message", "content", "turns", "finish_reason", "logprobs", "index", "delta")
    items = parse_cell(value)
    first = items[0] if isinstance(items, list) and items else None
    return isinstance(first, dict) and any(
        lookup(first, s, MISSING) is not MISSING for s in api_fields
    )


def is_label(text: str) -> bool:
    """Whether it is a grade, a letter or a number, and so cannot be prose."""
    return bool(re.fullmatch(r"[!-~]{1,20}", text))


def is_prose(text: str) -> bool:
    """Whether it has four words, or as much in a script with no spaces."""
    return len(text[:500].split()) > 3 or bool(re.search(r"[^\x00-\u2e7f]{8}", text[:500]))


def _replies(
    record: Record, shape: Shape, found: FieldValue, last_only: bool
) -> list[StoredResponse]:
    absent = found.value is MISSING or found.value is None
    parents = found.parents[1:] if shape.graded and not absent else found.parents
    if found.value is MISSING or (absent and _name(found) in CONVERSATIONS):
        fault = how_it_ended(parents, absent=True)[1]
        return [StoredResponse.blank(record, fault=fault)] if fault else []
    if not isinstance(found.value, list):
        text = without_echo(found.value or "", record) if shape.echoes else found.value or ""
        split = split_reasoning if shape.verbatim else split_reply
        replies, source = [reply_in(record, Turn("assistant", text), parents, split)], found.field
    else:
        replies = conversation_replies(record, found.field, found.value, parents, last_only)
        which = "the last" if last_only else "every"
        source = f"{which} reply in {found.field}" if found.is_conversation else found.field
    source = shape.describe(source)
    return [r if r.fault or r.skipped else replace(r, read_from=source) for r in replies]


def conversation_replies(
    record: Record, field: str, turns: list[Turn], parents: list[Any], last_only: bool = False
) -> list[StoredResponse]:
    """A response for each assistant turn. A finish reason outside the turns is the last one's."""
    spoken = [at for at, turn in enumerate(turns) if turn.role == "assistant"]
    unknown = [turn.role for turn in turns if turn.role not in ROLES and turn.text.strip()]
    if unknown and not spoken:
        raise UnreadableError(unknown_speaker(unknown[0]))
    last = len(turns) - 1
    replies = [
        replace(
            reply_in(record, turns[at], parents if at == last else []),
            place=TurnPosition(field, turns, at),
        )
        for at in spoken
        if at == last or not last_only
    ]
    replies = [reply for reply in replies if not reply.skipped] or replies[-1:]
    if last not in spoken and ((fault := how_it_ended(parents, absent=True)[1]) or not replies):
        after_the_end = TurnPosition(field, turns, len(turns))
        replies.append(replace(StoredResponse.blank(record, fault), place=after_the_end))
    if unknown and not last_only:
        replies.append(StoredResponse.blank(record, skipped=f"it {unknown_speaker(unknown[0])}"))
    return replies


def unknown_speaker(name: str) -> str:
    return f"has a turn by {name[:40]!r}. Call each speaker user, assistant, system or tool."


def _walk(value: Any, steps: list[str], parents: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    if not steps or value is None or value is MISSING:
        yield (value if value != [] else None), parents
        return
    value = parse_cell(value)
    if steps[0] != "*":
        around = [*parents, value] if isinstance(value, dict) else parents
        yield from _walk(lookup(value, steps[0], MISSING), steps[1:], around)
    else:
        for item in (value or [None]) if isinstance(value, list) else [value]:
            yield from _walk(item, steps[1:], parents)


def _unwrap(found: FieldValue) -> list[FieldValue]:
    value = found.value
    if len(found.parents) > _MAX_DEPTH:
        raise UnreadableError("is nested too deeply.")
    if value is MISSING:
        return [found]
    if is_blank(value):
        return [replace(found, value=None)]
    if isinstance(value, dict):
        return _unwrap_object(found)
    if isinstance(value, list):
        return _unwrap_list(found)
    return _unwrap_text(found) if isinstance(value, str) else [replace(found, value=str(value))]


def _unwrap_text(found: FieldValue) -> list[FieldValue]:
    """A cell may hold messages as JSON. Other JSON is what the model itself wrote."""
    text, name = found.value, _name(found)
    if (data := parse_cell(text)) is not text:
        try:
            inside = _unwrap(replace(found, value=data))
        except UnreadableError:
            inside = []
        if inside and (all(one.is_message for one in inside) or _only_wraps(data, name, inside)):
            return inside
    elif _BROKEN_WRAPPER.match(text):
        raise UnreadableError("starts like a message, but is not valid JSON. Export it as JSON.")
    elif text.startswith('"') and "\\" in text and isinstance(inner := parse_json(text), str):
        return _unwrap(replace(found, value=inner))
    elif turns := read_turns(text, transcripts=_may_be_a_transcript(name) or text[0] == "<"):
        return [replace(found, value=turns, is_message=True)]
    return [found]


def _only_wraps(data: Any, name: str, inside: list[FieldValue]) -> bool:
    """Whether this JSON only wraps the reply, so that unwrapping it loses no prose."""
    if isinstance(data, list):
        return bool(_PLURAL.fullmatch(name)) or "generated_text" in inside[0].field
    key = _name(inside[0])
    others = {other: value for other, value in data.items() if snake(other) != key}
    if names_a_reply(key):
        others = {n: v for n, v in others.items() if not names_no_reply(n)}
    is_text = isinstance(inside[0].value, str) and not is_label(inside[0].value)
    return is_text and all(" " not in str(v) or _ABOUT.search(n) for n, v in others.items())


def _unwrap_object(found: FieldValue) -> list[FieldValue]:
    value, parents = found.value, [*found.parents, found.value]
    message = as_message(value)
    if message and role_of(message) in ROLES:
        return [FieldValue(found.field, read_turns(message), parents, is_message=True)]
    if how_it_ended([value])[1]:
        return [FieldValue(found.field, None, parents, is_message=True)]
    wrappers, texts = _inner_fields(value)
    for name in wrappers:
        is_message = found.is_message or snake(name) in SAMPLES
        try:
            return _unwrap(FieldValue(f"{found.field}.{name}", value[name], parents, is_message))
        except UnreadableError:
            if name == wrappers[-1] and not texts:
                raise
    filled = [name for name in texts if not is_blank(value[name])]
    filled = [name for name in filled if not is_label(str(value[name]))] or filled
    if texts and len({str(value[name]) for name in filled}) <= 1:
        name = (filled or texts)[0]
        return _unwrap(FieldValue(f"{found.field}.{name}", value[name], parents, found.is_message))
    if calls_in(value) or how_it_ended([value], absent=True) != (False, None):
        return [FieldValue(found.field, None, parents, is_message=True)]
    names = ", ".join(repr(f"{found.field}.{name}") for name in filled or list(value)[:10])
    raise UnreadableError(
        f"could hold the reply in any of: {names}. Name it with {NAME_THE_REPLY}."
    )


def _inner_fields(value: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The fields that may hold further objects on the way to a reply, and those with its text."""
    wrappers, texts = [], []
    for name, item in value.items():
        word = snake(name)
        is_text = names_a_reply(name) or word in (*AMBIGUOUS, *VAGUE, "value", "parts", "body")
        if not (is_text or word in _WRAPPERS or word in CONVERSATIONS):
            continue
        if word in SAMPLES:
            wrappers += [name] if item == [] or is_api_list(item) else []
        elif isinstance(item, dict | list) and item:
            wrappers.append(name)
        elif not isinstance(item, int | float) and (is_text or parse_cell(item) is not item):
            texts.append(name)

    def order(name: str) -> tuple[bool, int]:
        word = snake(name)
        return word in CONVERSATIONS, _WRAPPERS.index(word) if word in _WRAPPERS else 99

    # Beside a reply, a conversation is its prompt.
    if any(names_a_reply(name) and not is_blank(value[name]) for name in texts):
        wrappers = [name for name in wrappers if snake(name) not in CONVERSATIONS]
    return sorted(wrappers, key=order), texts


def _unwrap_list(found: FieldValue) -> list[FieldValue]:
    items, name = found.value, _name(found)
    is_dialogue = holds_a_dialogue(name) or name in HISTORIES
    if name not in (*SAMPLES, "generations") and not (
        _PLURAL.fullmatch(name) and _are_samples(items)
    ):
        turns = (read_pairs(items) if is_dialogue else None) or read_turns(items)
        if turns:
            return [replace(found, value=turns, is_message=True)]
    if all(isinstance(item, dict) for item in items):
        is_typed = all(isinstance(item.get("type"), str) for item in items)
        if name in ("content", "parts") or (is_typed and name != "generations"):
            turn = read_content(items)
            is_message = found.is_message or bool(turn.text or turn.calls or turn.reasoning)
            return [replace(found, value=[turn], is_message=is_message)]
    if is_dialogue and any(isinstance(item, str) for item in items):
        raise UnreadableError("holds turns with no speakers. Give each turn a `role`.")
    if any(isinstance(item, int | float) for item in items):
        raise UnreadableError("holds a list, such as of log-likelihoods, and not a reply.")
    inside = replace(found, is_message=found.is_message or (name in SAMPLES and is_api_list(items)))
    # An empty parent is added for each level of lists, so that the limit on depth applies.
    around = [*found.parents, {}] if isinstance(items[0], list) else found.parents
    return [one for item in items for one in _unwrap(replace(inside, value=item, parents=around))]


def _are_samples(items: list[Any]) -> bool:
    """Whether no item is a message. The list then holds several samples, not a conversation."""
    return not any(map(as_message, items))


def _name(found: FieldValue) -> str:
    return snake(found.field.replace(".*", "").rpartition(".")[2])


def _may_be_a_transcript(name: str) -> bool:
    """In a field with any other name, `User: ...` is part of a script that the model wrote."""
    return holds_a_dialogue(name) or name in ("text", "transcript", "generated_text")
