"""Reading a record's whole prompt: the system prompt, earlier turns, question and context."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from emdash_guard.errors import InputError
from emdash_guard.records.conversations import (
    Turn,
    UnreadableError,
    as_message,
    read_content,
    read_pairs,
    read_turns,
    without_reply,
)
from emdash_guard.records.fields import (
    CONTEXTS,
    DIALOGUES,
    HISTORIES,
    NAME_THE_PROMPT,
    QUESTIONS,
    REQUESTS,
    SYSTEMS,
    Shape,
    holds_a_dialogue,
    names_a_question,
    names_no_reply,
)
from emdash_guard.records.record import Record, field_key, is_blank, named, parse_cell

_IN_A_REQUEST = named(("messages", "input", "prompt", "contents"))
_BESIDE_A_CONVERSATION = named((*SYSTEMS, *HISTORIES, *CONTEXTS))
_MAY_HOLD_A_PROMPT = re.compile("request|input|prompt|doc|instance", re.IGNORECASE)


@dataclass(frozen=True)
class StoredPrompt:
    turns: list[Turn]
    fields: list[str]
    """The fields that were read. It is empty if the record has no field for a prompt."""
    question: str | None = None
    """The main field's own text, in a record that holds no conversation."""

    @property
    def text(self) -> str | None:
        """The last user turn."""
        return next((turn.text for turn in reversed(self.turns) if turn.role == "user"), None)


def read_stored_prompt(
    record: Record, shape: Shape, prompt_field: str | None = None
) -> StoredPrompt:
    """The record's prompt. `prompt_field` names the question, or its parts as `a,b`.

    Any system prompt, history and context are read from the other fields all the same.
    """
    given = _given(record, prompt_field or shape.prompt)
    for name in given or _present(record, REQUESTS):
        if _is_request(record.require(name)):
            return _prompt_inside(record, name, shape)
        if not given and _is_request(record.get(f"{name}.value")):  # A span's attribute.
            return _prompt_inside(record, f"{name}.value", shape)
    asked = _prompt_here(record, shape, given)
    # An `input` that is an object is the prompt only if no field inside it is.
    if given or not all(isinstance(parse_cell(record.get(name)), dict) for name in asked.fields):
        return asked
    return _prompt_deeper(record, shape) or asked


def prompt_before(record: Record, field: str, turns: list[Turn]) -> StoredPrompt:
    """The prompt of a reply that follows these turns of the conversation in `field`."""
    others = {name: value for name, value in record.fields.items() if name != field}
    if not any(turn.role == "user" for turn in turns):
        return StoredPrompt(without_reply(turns), [field])
    beside = {name: value for name, value in others.items() if _BESIDE_A_CONVERSATION(name)}
    asked = _prompt_here(replace(record, fields=beside | {"messages": turns}), Shape(), [])
    return replace(asked, fields=[field if name == "messages" else name for name in asked.fields])


def _is_request(value: object) -> bool:
    body = parse_cell(value)
    # JSON in a cell may be what the prompt is about, unless it holds a conversation.
    is_field = _IN_A_REQUEST if body is value else holds_a_dialogue
    return isinstance(body, dict) and any(map(is_field, body))


def _prompt_inside(record: Record, name: str, shape: Shape) -> StoredPrompt:
    first, _, rest = (shape.reply or "").partition(".")
    inside = replace(record, fields=parse_cell(record.get(name)))
    asked = read_stored_prompt(inside, Shape(reply=rest if first == name else None))
    return replace(asked, fields=[f"{name}.{part}" for part in asked.fields])


def _prompt_deeper(record: Record, shape: Shape) -> StoredPrompt | None:
    """Traces keep the prompt inside other objects, beside the reply or in one named for it."""
    for name, value in record.fields.items():
        may_hold = _MAY_HOLD_A_PROMPT.search(name) or not names_no_reply(name)
        is_object = isinstance(inner := parse_cell(value), dict) and not as_message(inner)
        if may_hold and is_object and name != shape.reply:
            with suppress(InputError, RecursionError):
                asked = _prompt_inside(record, name, shape)
                if asked.text and not asked.text.isdecimal():
                    return asked
    return None


def _prompt_here(record: Record, shape: Shape, given: list[str]) -> StoredPrompt:
    if shape.prompt:
        # For a tool in SHAPES, this field holds the whole prompt as it was sent.
        record, shape = replace(record, fields={n: record.get(n) for n in given}), Shape()
    reply = _present(record, [shape.reply or ""])
    chat, turns = _conversation(record, [*given, *_present(record, DIALOGUES), *reply], reply)
    questions = [name for name in given or _questions(record, reply, chat) if name not in chat]
    if not turns:
        chat, turns = _conversation(record, questions, [])
        questions = [name for name in questions if name not in chat]

    question = _joined(record, questions)
    if turns and (not question.text or _repeats(question.text, turns)):
        turns, questions = without_reply(turns), []
    elif turns and turns[-1].role != "system" and (chat == reply or turns[-1].role != "assistant"):
        if not given:
            raise _unclear_prompt(record, [*questions, *chat])
        turns = [*(turn for turn in turns if turn.role == "system"), question]
    elif questions:
        turns = [*turns, question]
    if not turns:
        return StoredPrompt([], chat)

    taken = named([*chat, *questions, *given, *reply])
    history, earlier = _conversation(
        record, [name for name in _present(record, HISTORIES) if not taken(name)], []
    )
    turns = earlier + turns if earlier != turns[: len(earlier)] else turns
    others = [name for name in record.fields if not (taken(name) or name in history)]
    contexts = _add_contexts(record, turns, [n for n in _present(record, CONTEXTS) if n in others])
    systems = _add_systems(record, turns, [n for n in _present(record, SYSTEMS) if n in others])
    bare = None if chat or history else _part(record, questions[-1]).text
    return StoredPrompt(turns, [*systems, *history, *chat, *questions, *contexts], bare)


def squeezed(text: str) -> str:
    return " ".join(text.split())


def _given(record: Record, names: str | None) -> list[str]:
    if not names:
        return []
    return [names] if record.has(names) else [name.strip() for name in names.split(",")]


def _present(record: Record, names: Iterable[str]) -> list[str]:
    """The names that the record has, spelled as it spells them."""
    own = {field_key(name): name for name in record.fields}
    return [own[key] for key in map(field_key, names) if key in own]


def _questions(record: Record, reply: list[str], chat: list[str]) -> list[str]:
    """The fields with the instruction and the question. Two different questions are an error."""
    names = [name for name in _present(record, QUESTIONS) if name not in reply]
    if lists := [name for name in names if _turns(record, name)]:
        return [] if chat else lists[:1]
    texts = {name: _part(record, name).text.strip() for name in names}
    # The longest may be a template that was filled in with the others.
    longest = sorted(names, key=lambda name: -len(texts[name]))[:1]
    if any(text not in texts[longest[0]] for text in texts.values()):
        raise _unclear_prompt(record, [name for name in names if texts[name]])
    if (found := [*_present(record, ["instruction"]), *longest]) or chat:
        return found
    others = [name for name in record.fields if name not in reply]
    likely = _present(record, ["input"]) or list(filter(names_a_question, others))
    if len(likely) > 1:
        raise _unclear_prompt(record, likely)
    speakers = ("user", "human") if record.has("assistant") else ()
    last = ["problem", "inputs", "text", *speakers]
    return likely or [n for n in _present(record, last) if n in others][:1]


def _conversation(
    record: Record, names: Sequence[str], reply: list[str]
) -> tuple[list[str], list[Turn]]:
    """The name of the first field that holds a conversation, in a list, and its turns."""
    for name in names:
        # A model may write a conversation. That is its reply, and no part of the prompt.
        if name in reply and not holds_a_dialogue(name) and isinstance(record.get(name), str):
            continue
        turns = _turns(record, name)
        if turns and any(turn.role in ("user", "system") for turn in turns):
            return [name], turns
    return [], []


def _turns(record: Record, name: str) -> list[Turn] | None:
    value = record.get(name)
    match value:
        case [str() as only]:
            value = only
    try:
        if pairs := read_pairs(value):
            return pairs
        return read_turns(value, transcripts=holds_a_dialogue(name))
    except UnreadableError as problem:
        raise record.error(f"the field {name!r} {problem}") from None


def _part(record: Record, name: str, role: str = "user") -> Turn:
    value = record.require(name)
    if name == "turns" and isinstance(value, list) and len(value) > 1:
        raise record.error(
            "this question has later turns, which follow answers that the file does not hold. "
            f"To ask only the first, give turns.0 to {NAME_THE_PROMPT}."
        )
    try:
        return read_content(value, role)
    except UnreadableError as problem:
        if isinstance(value, dict):  # The variables of a template.
            return Turn(role, _as_text(value))
        fix = f"Name the prompt's text with {NAME_THE_PROMPT}."
        raise record.error(f"the field {name!r} {problem} {fix}") from None


def _joined(record: Record, names: list[str]) -> Turn:
    parts = [_part(record, name) for name in names]
    texts = dict.fromkeys(part.text for part in parts if part.text.strip())
    whole = [text for text in texts if not any(text in other for other in texts if other != text)]
    return Turn("user", "\n\n".join(whole), attachments=[a for p in parts for a in p.attachments])


def _repeats(text: str, turns: list[Turn]) -> bool:
    """Whether the conversation already asks this. Data sets copy out its first or last turn."""
    text, asked = squeezed(text), [squeezed(turn.text) for turn in turns if turn.role == "user"]
    return text in asked or any(text in last for last in asked[-1:])


def _add_contexts(record: Record, turns: list[Turn], names: list[str]) -> list[str]:
    at = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=None)
    added = []
    for name in names:
        value = record.get(name)
        is_tokens = isinstance(value, list) and any(isinstance(v, int) for v in value)  # ollama's
        if at is None or is_tokens or is_blank(value) or _turns(record, name):
            continue
        text = _as_text(value)
        if not any(squeezed(text) in squeezed(turn.text) for turn in turns):
            turns[at] = replace(turns[at], text=f"{turns[at].text}\n\n{text}")
            added.append(name)
    return added


def _add_systems(record: Record, turns: list[Turn], names: list[str]) -> list[str]:
    added: list[str] = []
    for name in reversed(names):
        text = _part(record, name, "system").text
        if text.strip() and not any(squeezed(text) == squeezed(turn.text) for turn in turns):
            turns.insert(0, Turn("system", text))
            added.insert(0, name)
    return added


def _as_text(value: object) -> str:
    """Each item of a list becomes a paragraph, and an object becomes JSON."""
    if isinstance(value, list):
        return "\n\n".join(map(_as_text, value))
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)


def _unclear_prompt(record: Record, names: list[str]) -> InputError:
    return record.error(
        f"cannot tell which field holds the prompt, among: {', '.join(map(repr, names))}. "
        f"Name it, or its parts as a,b, with {NAME_THE_PROMPT}."
    )
