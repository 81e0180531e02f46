"""Logs in which a row is not one prompt with its reply.

A log may have one turn in each row, a tree of turns, or the steps of a trace. It may also store a
conversation again each time that it grows.
"""

import json
import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from emdash_guard.files import scratch
from emdash_guard.records.conversations import (
    CONTENT_FIELDS,
    ROLE_FIELDS,
    ROLES,
    Turn,
    UnreadableError,
    as_message,
    read_turns,
    role_of,
)
from emdash_guard.records.fields import CONVERSATIONS, NAME_THE_REPLY, names_a_reply, names_no_reply
from emdash_guard.records.record import (
    Record,
    field_key,
    first_of,
    is_blank,
    lookup,
    named,
    parse_cell,
    peek,
    unflatten,
)
from emdash_guard.records.replies import (
    LogRecord,
    StoredResponse,
    TurnPosition,
    is_prose,
    unknown_speaker,
)
from emdash_guard.records.selecting import Where, conditions

MAX_TURNS = 5_000
NOT_A_CHAT = "it holds no message"

_CONVERSATION_ID = re.compile(
    r"(conversation|conv|chat|dialog|dialogue|session|thread|ticket|case|messagetree)"
    r"(id|uuid|no|number)?"
)
_ORDERS = (
    *("turn", "turn_id", "turn_index", "turn_number", "index", "position", "seq", "sequence"),
    *("created_at", "timestamp"),
)
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d")
_TREES = {"mapping": "current_node", "chat.history.messages": "chat.history.current_id"}
"""Where an export keeps its tree of messages, and the last message that the user saw."""
_KIND_FIELDS = (
    "span_kind",
    "span_type",
    "run_type",
    "type",
    "event",
    "attributes.openinference.span.kind",
)
_SPEAKER_SUFFIX = re.compile(r"[ ._-]?(message|msg|turn|reply|response|input|output|prompt)$")
_CONVERSATIONS = tuple(map(field_key, CONVERSATIONS))
_MODELS_SIDE = ("assistant", "tool")
_CALLS_A_MODEL = ("llm", "generation", "chatmodel", "response")
_OTHER_STEPS = re.compile(
    "span|event|chain|agent|tool|retriever|reranker|embedding|guardrail|evaluator|parser|prompt"
    "|request"
)

_Thread = list[tuple[Record, Turn]]


def join_turns(
    records: Iterable[Record],
    text_field: str | None = None,
    where: Where = (),
    by: str | None = None,
    *,
    whole: bool = False,
) -> Iterator[Record]:
    """Join a log's turns into conversations. The records of any other file pass unchanged.

    A log gives one record for each assistant turn, or with `whole` one for each conversation.
    """
    head, records = peek(
        Record(fields, record.path, record.line, number=record.number)
        for record in records
        for fields in _spans(unflatten(record.fields))
    )
    if piece := next(filter(_is_streamed, head), None):
        raise piece.error("this is one piece of a streamed reply. Log each reply whole.")
    threads: Iterable[_Thread | Record]
    if not text_field and (tree := _tree(head)):
        threads = (_shown_branch(record, tree) for record in records)
        source = tree
    elif (rows := _turn_per_row(head, text_field)) and not _asks_for_speakers(rows, where, by):
        threads, source = rows.threads(records), f"{rows.content} (a turn a row)"
    elif head and head[0].has("resps"):
        # lm-eval writes every response again for each of a task's filters.
        return (record for record in records if record.get("filter") == head[0].get("filter"))
    elif any(_kind(record) in _CALLS_A_MODEL for record in head):
        return map(_skip_other_steps, records) if not _names(_KIND_FIELDS, where) else records
    elif whole or text_field or _names(ROLE_FIELDS, [*conditions(where), (by or "", "")]):
        return records
    else:
        return map(_skip_other_speakers, records)
    return (record for thread in threads for record in _thread_records(thread, source, whole))


def conversation_id(record: Record) -> str | None:
    """The field that names the record's conversation."""
    names = (name for name in record.fields if _CONVERSATION_ID.fullmatch(field_key(name)))
    return next((name for name in names if _is_id(record.fields[name])), None)


@dataclass(frozen=True)
class _TurnRows:
    """The layout of a log that has one turn in each row."""

    speaker: str | None
    """The field with the role, if it has an unusual name."""
    content: str
    is_named: bool
    """Whether `content` is an unusual name, so that it has to be looked up."""
    key: str | None
    """The field with the conversation's id."""
    has_assistant: bool

    def threads(self, records: Iterable[Record]) -> Iterator[_Thread | Record]:
        """The rows of a conversation may lie anywhere in the file, so they are sorted on disk."""
        with scratch("rows (thread, path, line, number, fields)") as database:
            for record in records:
                if not self._message(record):
                    is_own = _holds_an_exchange(record) and not _is_step(record)
                    yield record if is_own else _skipped(record, NOT_A_CHAT)
                    continue
                thread = ascii(record.get(self.key) if self.key else record.path)
                row = thread, json.dumps(str(record.path)), record.line, record.number
                fields = json.dumps(record.fields, default=str)
                database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?)", (*row, fields))
            database.execute("CREATE INDEX by_thread ON rows (thread)")
            ordered = database.execute(
                "SELECT rows.* FROM (SELECT thread, min(rowid) AS first FROM rows GROUP BY thread)"
                " JOIN rows USING (thread) ORDER BY first, rows.rowid"
            )
            for _, rows in groupby(ordered, key=lambda row: row[0]):
                stored = (
                    Record(json.loads(fields), Path(json.loads(path)), line, number=number)
                    for _, path, line, number, fields in rows
                )
                yield from self._conversations(stored)

    def _conversations(self, records: Iterable[Record]) -> Iterator[_Thread | LogRecord]:
        thread: _Thread = []
        for record in records:
            turns = _turns(record, self._message(record))
            if unknown := next((turn.role for turn in turns if turn.role not in ROLES), None):
                if not self.has_assistant:
                    raise record.error(f"this conversation {unknown_speaker(unknown)}")
                yield _skipped(record, f"it {unknown_speaker(unknown)}")
                continue
            # With no id to go by, a system prompt after a reply opens another conversation.
            is_new = not self.key and turns[0].role == "system" and _has_reply(thread[-1:])
            if is_new or len(thread) > MAX_TURNS:
                yield _in_order(thread) if self.key else thread
                thread = []
            thread += [(record, turn) for turn in turns]
        yield _in_order(thread) if self.key else thread

    def _message(self, record: Record) -> dict[str, Any] | None:
        fields = dict(record.fields)
        if self.speaker and not (role := _speaker(record, self.speaker)):
            return None
        message = as_message(fields | {"role": role} if self.speaker else fields)
        if message and self.is_named:
            return {n: v for n, v in message.items() if field_key(n) not in CONTENT_FIELDS} | {
                "content": record.get(self.content)
            }
        # A row such as `{"type": "system", "subtype": "init"}` has a role but is not a turn.
        said = (*CONTENT_FIELDS, "tool_calls", "function_call")
        return message if message and any(map(named(said), message)) else None


def _turn_per_row(head: list[Record], text_field: str | None) -> _TurnRows | None:
    speaker = None
    turns = [(r, message) for r in head if (message := as_message(dict(r.fields)))]
    roles = [role_of(message) for _, message in turns]
    if "user" not in roles and (speaker := _speaker_field(head)):
        turns = [(record, dict(record.fields)) for record in head if _speaker(record, speaker)]
        roles = [ROLES[field_key(_speaker(record, speaker))] for record, _ in turns]
    if "user" not in roles and not ("assistant" in roles and len(set(roles)) > 1):
        return None
    # If a row holds its own reply, its `role` or `author` describes an account, not a speaker.
    asking = [r for (r, _), role in zip(turns, roles, strict=True) if role not in _MODELS_SIDE]
    if any(map(_holds_an_exchange, asking)):
        return None
    first, message = turns[0]
    ids = [str(record.get("id")) for record, _ in turns]
    key = conversation_id(first) or ("id" if first.has("id") and _are_shared(ids, roles) else None)
    if not (key or "assistant" in roles or (first.has("role") and len(set(roles)) > 1)):
        return None
    usual = next((n for _, m in turns for n in CONTENT_FIELDS if n in map(field_key, m)), None)
    if text_field and usual and field_key(text_field.rpartition(".")[2]) not in CONTENT_FIELDS:
        return None  # The user names a reply that stands beside each row's own text.
    content = text_field or usual or _text_field([record for record, _ in turns])
    is_named = content != usual and any(record.has(content) for record, _ in turns)
    if content != usual and not is_named:
        return None
    return _TurnRows(speaker, content, is_named, key, "assistant" in roles)


def _speaker_field(head: list[Record]) -> str | None:
    """A field of any name whose values are mostly roles, with a user's turn before a reply."""
    for name in dict.fromkeys(name for record in head for name in record.fields):
        roles = [ROLES[field_key(who)] for record in head if (who := _speaker(record, name))]
        if 2 * len(roles) > len(head) and ("user", "assistant") in pairwise(roles):
            return name
    return None


def _speaker(record: Record, name: str) -> str:
    """The speaker that a value such as `Bot` or `user_message` names, or else nothing."""
    value = record.fields.get(name)
    who = _SPEAKER_SUFFIX.sub("", value[:30].casefold()) if isinstance(value, str) else ""
    return who if field_key(who) in ROLES else ""


def _holds_an_exchange(record: Record) -> bool:
    """Whether the row has a reply or a conversation in a field of its own."""
    has_question = first_of(record.fields, ("prompt", "question")) is not None
    for name, value in record.fields.items():
        key = field_key(name)
        if key in _CONVERSATIONS and isinstance(parse_cell(value), list) and value:
            return True
        is_reply = names_a_reply(name) and (key != "answer" or has_question)
        if is_reply and not (is_blank(value) or str(value).replace(".", "", 1).isdecimal()):
            return True
    return False


def _are_shared(ids: list[str], roles: list[str | None]) -> bool:
    """Whether a user's turn and a reply have one id, which is then their conversation's."""
    asked = {one for one, role in zip(ids, roles, strict=True) if role == "user"}
    return any(one in asked for one, role in zip(ids, roles, strict=True) if role != "user")


def _text_field(rows: list[Record]) -> str:
    """The only field that holds sentences, for a log that gives a turn's text an unusual name."""
    names = [
        name
        for name in dict.fromkeys(name for row in rows for name in row.fields)
        if not names_no_reply(name)
        if any(isinstance(text := row.get(name), str) and is_prose(text) for row in rows)
    ]
    if len(names) != 1:
        raise rows[0].error(
            "cannot tell which field holds each turn's text, among: "
            f"{', '.join(map(repr, names or list(rows[0].fields)[:30]))}. "
            f"Name it with {NAME_THE_REPLY}."
        )
    return names[0]


def _asks_for_speakers(rows: _TurnRows, where: Where, by: str | None) -> bool:
    """Whether the user wants a log's rows as they stand, and not only the model's replies."""
    is_role = named([rows.speaker] if rows.speaker else ROLE_FIELDS)
    wanted = {ROLES.get(field_key(value)) for name, value in conditions(where) if is_role(name)}
    return is_role(by or "") or bool(wanted - {"assistant"})


def _in_order(thread: _Thread) -> _Thread:
    """The turns sorted by their numbers or times, if they all have one."""
    places = [str(first_of(record.fields, _ORDERS)).strip() for record, _ in thread]
    order: list[Any] = places
    if all(place.replace(".", "", 1).isdecimal() for place in places):
        order = list(map(float, places))
    elif not all(map(_ISO_TIME.match, places)):
        return thread
    return [thread[at] for at in sorted(range(len(thread)), key=order.__getitem__)]


def _thread_records(thread: _Thread | Record, source: str, whole: bool) -> Iterator[Record]:
    if isinstance(thread, Record):
        yield thread
        return
    turns = [turn for _, turn in thread]
    ends = [at for at, turn in enumerate(turns) if turn.role == "assistant"]
    if turns and (whole or not ends):
        ends = [len(turns) - 1]
    for at in ends:
        record, place = thread[at][0], TurnPosition(source, turns, at)
        yield LogRecord(record.fields, record.path, record.line, place, number=record.number)


def _has_reply(thread: _Thread) -> bool:
    return any(turn.role == "assistant" for _, turn in thread)


def _tree(head: list[Record]) -> str | None:
    trees = (n for n, last in _TREES.items() if any(r.has(n) and r.has(last) for r in head))
    return next(trees, None)


def _shown_branch(record: Record, tree: str) -> _Thread | LogRecord:
    """The turns that the user last saw. Edited and regenerated ones are on other branches."""
    nodes = record.get(tree)
    if not (isinstance(nodes, dict) and nodes):
        return _skipped(record, NOT_A_CHAT)
    parents = {str(child): key for key, node in nodes.items() for child in _items(node, "children")}
    messages: list[Any] = []
    key = str(record.get(_TREES[tree]))
    key = key if key in nodes else next(reversed(nodes))
    while key in nodes and len(messages) < len(nodes):
        messages.append(lookup(nodes[key], "message", nodes[key]))
        key = str(first_of(nodes[key], ("parent", "parent_id")) or parents.get(key))
    about = {n: value for n, value in record.fields.items() if n != tree.partition(".")[0]}
    thread: _Thread = []
    for message in filter(as_message, reversed(messages)):
        # The user's custom instructions are a hidden message.
        told = [
            lookup(message, f"content.{name}") for name in ("user_profile", "user_instructions")
        ]
        if any(told):
            message = {"role": "system", "content": list(filter(None, told))}
        model = first_of(message, ("metadata.model_slug", "model"))
        stated = {
            "model": model or about.get("default_model_slug"),
            "finish_details": lookup(message, "metadata.finish_details"),
        }
        row = replace(record, fields=about | stated)
        thread += [
            (row, turn)
            for turn in _turns(record, message)
            if turn.text or turn.calls or turn.attachments or lookup(message, "error")
        ]
    return thread or _skipped(record, NOT_A_CHAT)


def _turns(record: Record, message: Any) -> list[Turn]:
    try:
        return read_turns(message) or []
    except UnreadableError as problem:
        raise record.error(f"this conversation {problem}") from None


def _spans(fields: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The row itself, or each span in a row of OpenTelemetry's own export."""
    if "resourceSpans" not in fields and "scopeSpans" not in fields:
        yield fields
        return
    for resource in _items(fields, "resourceSpans") or [fields]:
        for span in (s for scope in _items(resource, "scopeSpans") for s in _items(scope, "spans")):
            pairs = _items(span, "attributes")
            values = {str(lookup(p, "key")): lookup(p, "value.stringValue") for p in pairs}
            yield {"name": lookup(span, "name"), "attributes": unflatten(values)}


def _items(parent: Any, name: str) -> list[Any]:
    return items if isinstance(items := parse_cell(lookup(parent, name)), list) else []


def _is_streamed(record: Record) -> bool:
    is_unfinished = record.get("done") is False and record.has("model") and not record.has("prompt")
    is_delta = record.has("choices.0.delta") and not record.has("choices.0.message")
    return is_unfinished or is_delta or record.get("type") == "content_block_delta"


def _kind(record: Record) -> str:
    return field_key(str(first_of(record.fields, _KIND_FIELDS))[:20])


def _is_step(record: Record) -> bool:
    return bool(re.search("tool|function|call", _kind(record)))


def _skip_other_steps(record: Record) -> Record:
    """Skip a trace's rows for tools, and those for outer steps, which repeat the model's reply."""
    if _OTHER_STEPS.fullmatch(kind := _kind(record)):
        return _skipped(record, f"it is a step of the kind {kind!r}, and not a model's answer")
    return record


def _skip_other_speakers(record: Record) -> Record:
    """Skip a turn that is not the assistant's, in a file whose first rows had no such turn."""
    role = ROLES.get(field_key(str(first_of(record.fields, ["role", "message.role"]))[:20]))
    if role in (None, "assistant") or _holds_an_exchange(record):
        return record
    is_a_turn = first_of(record.fields, ("content", "text", "message.content")) is not None
    return _skipped(record, f"it is a turn by the {role}") if is_a_turn else record


def _names(fields: Iterable[str], where: Where) -> bool:
    return any(named(fields)(name) for name, _ in conditions(where))


def _is_id(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and 0 < len(value) < 200)


def _skipped(record: Record, why: str) -> LogRecord:
    return LogRecord(record.fields, record.path, record.line, skipped=why, number=record.number)


class Repeats:
    """Counts each reply once, in a log that stores a conversation again each time that it grows.

    It remembers each question with its reply, and how many turns came after them. A reply is a
    repeat only if one row continues another. Rows that are equal, or that only start in the same
    way, are separate conversations.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def new(self, replies: list[StoredResponse], conversation: object) -> list[StoredResponse]:
        """The replies of a row that no earlier row had. `conversation` is the row's id, if any."""
        placed = [(reply, reply.place) for reply in replies if reply.place and reply.answer]
        if not placed or any(place.turns is not placed[0][1].turns for _, place in placed):
            return replies
        turns = placed[0][1].turns
        questions = list(_questions(turns))
        keys = [hash((conversation, questions[p.at], r.answer.strip())) for r, p in placed]
        after = [len(turns) - 1 - place.at for _, place in placed]
        counted = -1
        for number, key in enumerate(keys):
            query = "SELECT most_after, after_as_last FROM seen WHERE key = ?"
            if not (seen := self._database.execute(query, (key,)).fetchone()):
                break
            continues_a_row = seen[1] is not None and after[number] > seen[1]
            opens_a_row = number == len(keys) - 1 and after[number] < seen[0]
            if continues_a_row or opens_a_row:
                counted = placed[number][1].at
        as_last = [*[None] * (len(keys) - 1), after[-1]]
        self._database.executemany(
            "INSERT INTO seen VALUES (?1, ?2, ?3) ON CONFLICT (key) DO UPDATE SET"
            " most_after = max(most_after, ?2), after_as_last = coalesce(after_as_last, ?3)",
            zip(keys, after, as_last, strict=True),
        )
        return [reply for reply in replies if not reply.place or reply.place.at > counted]


@contextmanager
def remembering_repeats() -> Iterator[Repeats]:
    with scratch("seen (key INTEGER PRIMARY KEY, most_after, after_as_last)") as database:
        yield Repeats(database)


def _questions(turns: list[Turn]) -> Iterator[str]:
    """For each turn, the user's turn that last came before it."""
    question = ""
    for turn in turns:
        question = turn.text.strip() if turn.role == "user" else question
        yield question
