"""Logs in which a record is not one exchange, turned into records that are."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from emdash_guard.files.conversations import (
    CONTENT_FIELDS,
    ROLE_FIELDS,
    ROLES,
    Turn,
    UnreadableError,
    read_turns,
    role_of,
)
from emdash_guard.files.record import Record, field_key, first_of, lookup, named, peek
from emdash_guard.files.selecting import Where, conditions
from emdash_guard.files.shapes import UNFOLDED, names_a_reply

MAX_TURNS = 5_000

_CONVERSATION_ID = re.compile(
    r"(conversation|conv|chat|dialog|dialogue|session|thread|ticket|case)(id|uuid|no|number)?"
)
_ORDERS = ("turn", "turn_id", "turn_index", "turn_number", "index", "position", "seq", "sequence")

_Thread = list[tuple[Record, Turn]]


def exchanges(records: Iterable[Record], *, whole: bool = False) -> Iterator[Record]:
    """A record for each reply, with what led up to it, or with `whole` for each conversation."""
    head, records = peek(records)
    threads: Iterable[_Thread]
    if head and head[0].has("mapping") and head[0].has("current_node"):
        threads, source = map(_shown_branch, records), "mapping (ChatGPT export)"
    elif content := _turn_per_row(head):
        threads, source = _threads(records, _conversation_id(head)), f"{content} (a turn a row)"
    elif head and head[0].has("resps"):
        # lm-eval writes every response again for each of a task's filters.
        return (record for record in records if record.get("filter") == head[0].get("filter"))
    else:
        return records
    return (record for thread in threads for record in _unfold(thread, source, whole))


def asks_for_speakers(where: Where, by: str | None) -> bool:
    """Whether the user wants a log's rows as they stand, and not only the model's replies."""
    is_role = named(ROLE_FIELDS)
    wanted = {ROLES.get(field_key(value)) for name, value in conditions(where) if is_role(name)}
    return is_role(by or "") or bool(wanted - {"assistant"})


def _unfold(thread: _Thread, source: str, whole: bool) -> Iterator[Record]:
    if len(thread) > MAX_TURNS:
        raise thread[0][0].error(
            f"this conversation has over {MAX_TURNS:,} turns. If it is several, tell them apart "
            "with a field 'conversation_id'."
        )
    turns = [turn for _, turn in thread]
    for end, (record, turn) in enumerate(thread, 1):
        is_reply = turn.role == "assistant" and not turn.calls
        if end == len(thread) or (is_reply and not whole):
            yield replace(
                record, fields={**record.fields, "messages": turns[:end], UNFOLDED: source}
            )


def _turn_per_row(head: list[Record]) -> str | None:
    """The field with the text, if each record is one speaker's turn."""
    roles = {role_of(record.fields) for record in head}
    if "user" not in roles or None in roles:
        return None
    # `role` may be an account's, in a row that holds a whole exchange, and `author` a text's.
    if any(map(names_a_reply, head[0].fields)) or head[0].has("prompt"):
        return None
    if not (_conversation_id(head) or (head[0].has("role") and len(roles) > 1)):
        return None
    return next((name for name in CONTENT_FIELDS if head[0].has(name)), None)


def _conversation_id(head: list[Record]) -> str | None:
    names = [name for name in head[0].fields if _CONVERSATION_ID.fullmatch(field_key(name))]
    is_shared = head[0].has("id") and len({str(record.get("id")) for record in head}) < len(head)
    return names[0] if names else "id" if is_shared else None


def _threads(records: Iterable[Record], key: str | None) -> Iterator[_Thread]:
    """The rows of a log may come in any order, so all of them are held."""
    rows: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        rows[str(record.get(key)) if key else ""].append(record)
    for conversation in rows.values():
        places = [str(first_of(record.fields, _ORDERS)).strip() for record in conversation]
        if all(place.removesuffix(".0").isdecimal() for place in places):
            placed = sorted(zip(places, conversation, strict=True), key=lambda row: float(row[0]))
            conversation = [record for _, record in placed]
        yield [(record, turn) for record in conversation for turn in _turns(record, record.fields)]


def _shown_branch(record: Record) -> _Thread:
    """ChatGPT's export is a tree. Edited and regenerated turns are on its other branches."""
    nodes = record.require("mapping")
    if not isinstance(nodes, dict):
        raise record.error("the field 'mapping' is not a tree of messages.")
    parents = {
        child: key for key, node in nodes.items() for child in lookup(node, "children") or ()
    }
    messages: list[Any] = []
    key = record.get("current_node") or next(reversed(nodes), None)
    while key in nodes and len(messages) < len(nodes):
        messages.append(lookup(nodes[key], "message"))
        key = lookup(nodes[key], "parent") or parents.get(key)
    about = {name: value for name, value in record.fields.items() if name != "mapping"}
    thread: _Thread = []
    for message in filter(None, reversed(messages)):
        # The user's custom instructions are a hidden message.
        told = [
            lookup(message, f"content.{name}") for name in ("user_profile", "user_instructions")
        ]
        if any(told):
            message = {"role": "system", "content": list(filter(None, told))}
        stated = {
            "model": lookup(message, "metadata.model_slug") or about.get("default_model_slug"),
            "finish_details": lookup(message, "metadata.finish_details"),
        }
        row = replace(record, fields=about | stated)
        thread += [
            (row, turn)
            for turn in _turns(record, message)
            if turn.text or turn.calls or turn.attachments
        ]
    return thread


def _turns(record: Record, message: Any) -> list[Turn]:
    try:
        turns = read_turns(message)
    except UnreadableError as problem:
        raise record.error(f"this conversation {problem}") from None
    if not turns or any(turn.role not in ROLES for turn in turns):
        raise record.error("this turn's role is not user, assistant, system or tool.")
    return turns
