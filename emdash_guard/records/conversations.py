"""Reading the turns of a conversation, in the forms that providers and data sets use."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from emdash_guard.records.record import (
    MISSING,
    field_key,
    first_of,
    lookup,
    parse_cell,
    parse_json,
    unflatten,
)

_SPEAKERS = {
    "system": "system developer",
    "user": "user human customer prompter client visitor inbound incoming",
    "assistant": "assistant gpt chatgpt model ai bot chatbot agent llm bard bing claude gemini "
    "copilot outbound outgoing functioncall toolcall",
    "tool": "tool function observation environment ipython functionresponse functionresult "
    "toolresponse toolresult",
}
ROLES = {name: role for role, names in _SPEAKERS.items() for name in names.split()}
ROLE_FIELDS = ("role", "from", "speaker", "sender", "author.role", "author")
# These often hold something else, so they count only where they hold a role.
_MAYBE_ROLE_FIELDS = ("type", "sender_type", "author_type", "message_type", "source")
_IS_USER_FIELDS = ("is_user", "is_created_by_user", "is_human")
CONTENT_FIELDS = ("content", "text", "value", "parts", "answer", "message", "mes", "utterance")
_WRAPPERS = ("message", "payload", "data", "kwargs")
_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking", "thought")
_ASKS = ("user", "human", "prompt", "question", "query", "input", "user_message")
_ANSWERS = ("assistant", "bot", "ai", "gpt", "response", "answer", "reply", "output")

# The kinds of part in a message. Some APIs give the kind as `type`, and others as the only key.
_TEXT = (None, "text", "input_text", "output_text", "multimodal_text", "message", "user-prompt")
_STORED_KINDS = (
    *("text", "input_text", "output_text", "thinking", "reasoning", "image", "image_url"),
    *("tool_use", "tool_result", "tool-call", "tool-result", "step-start"),
)
_REASONING = re.compile("think|thought|reasoning")
_RESULT = re.compile("(tool|function|call).*(result|response|output|return)")
_CALL = re.compile("tool|call$")

_OPENS_TRANSCRIPT = re.compile(
    r"\s*+(?:System:(.*?)\s)?(?:### )?(Human|User):", re.IGNORECASE | re.DOTALL
)
# What may stand before "Assistant:", widest first. The first that is found separates the turns, so
# that a dialogue quoted inside a turn is not split.
_GAPS = ("### ", r"\n\r?\n", r"\n", r"\s")
_TEMPLATE_SPEAKER = re.compile(
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|(?=(?:system|user|assistant)\|>))"
    r"(\w+)(?:<\|end_header_id\|>|\|>|\n)"
)
_TEMPLATE_FILLER = re.compile(
    r"<\|(?:im_end|eot_id|begin_of_text|end|endoftext)\|>|<end_of_turn>|<bos>|\A<s>|</s>"
)
_MESSAGES_AS_TEXT = re.compile(
    r"""\s*+\[\s*+\{(?=.*?["'](?:role|from)["']\s*+:\s*+["'](?:user|human|assistant|system))"""
    r"""|\s*+\[\s*+\{\s*+["'](?:content|value)["']""",
    re.IGNORECASE | re.DOTALL,
)


class UnreadableError(ValueError):
    """A field's value cannot be read. The message ends a sentence that starts with its name."""


@dataclass(frozen=True)
class Function:
    name: str
    arguments: str = "{}"
    """As JSON."""


@dataclass(frozen=True)
class ToolCall:
    """A call in an assistant's turn, as OpenAI's chat API writes it."""

    id: str
    function: Function
    type: Literal["function"] = "function"


@dataclass(slots=True)
class Turn:
    role: str
    """`system`, `user`, `assistant` or `tool`, or else as the file spells it."""
    text: str = ""
    reasoning: str = ""
    refusal: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None
    """The call that a tool's turn answers."""
    attachments: list[str] = field(default_factory=list)
    """The kinds of its parts that are not text, such as `image_url`."""
    message: Any = field(default=None, compare=False, repr=False)
    """The object that it was read from, which may say how it ended."""


def read_turns(value: Any, *, transcripts: bool = False) -> list[Turn] | None:
    """The conversation in a value, or None if it holds none.

    `transcripts` also reads text such as `Human: ... Assistant: ...`.
    """
    value = parse_cell(value)
    if isinstance(value, str):
        if _MESSAGES_AS_TEXT.match(value):
            raise UnreadableError("starts like a list of messages, but cannot be read as one.")
        return _transcript(value) if transcripts else None
    items = value if isinstance(value, list) else [value]
    if len(items) == 1 and isinstance(items[0], list):  # A batch of one conversation.
        items = items[0]
    if items and isinstance(items[0], Turn):
        return list(items)
    items = [parse_cell(item) for item in items if item is not None]
    if not all(isinstance(item, dict) for item in items):
        return None
    messages = [as_message(item) for item in items]
    if not any(messages):
        return _question_answer_turns(items) if isinstance(value, list) else None
    turns: list[Turn] = []
    for message, item in zip(messages, items, strict=True):
        for turn in _turns_in(message or item):
            _append(turns, turn)
    return turns


def read_pairs(value: Any) -> list[Turn] | None:
    """The conversation in a list of [question, answer] pairs, as chat widgets keep it."""
    pairs = parse_cell(value)
    if not (isinstance(pairs, list) and pairs and all(map(_is_pair, pairs))):
        return None
    roles = ("user", "assistant")
    return [read_content(t, r) for pair in pairs for t, r in zip(pair, roles, strict=True)]


def as_message(item: Any, depth: int = 3) -> dict[str, Any] | None:
    """The object as a message, or None if it has no speaker. It unwraps `{"message": {...}}`."""
    if not isinstance(item, dict):
        return None
    role = role_of(item := unflatten(item, 1))
    for name in _WRAPPERS if depth and first_of(item, _WRAPPERS) else ():
        if isinstance(inner := parse_cell(lookup(item, name)), dict):
            outer = {key: value for key, value in item.items() if field_key(key) != name}
            if message := as_message(inner, depth - 1):
                return {k: v for k, v in outer.items() if k not in CONTENT_FIELDS} | message
            if role and _content(outer) is MISSING:
                return outer | inner | {"role": role}
    return item if role else None


def read_content(value: Any, role: str = "assistant") -> Turn:
    """One turn, from its text or its list of parts."""
    turn = Turn(role)
    _add(turn, value, [])
    return turn


def role_of(item: Any) -> str | None:
    speaker = first_of(item, ROLE_FIELDS)
    if isinstance(speaker, str) and field_key(speaker) in ROLES:
        return ROLES[field_key(speaker)]
    if isinstance(is_user := first_of(item, _IS_USER_FIELDS), bool):
        return "user" if is_user else "assistant"
    if isinstance(lookup(item, "parts"), list) and lookup(item, "kind") in ("request", "response"):
        return "user" if lookup(item, "kind") == "request" else "assistant"
    # LangChain names the class of a message, such as AIMessage, last in its `id`.
    classes = ids[-1:] if isinstance(ids := lookup(item, "id"), list) else []
    for kind in (*(lookup(item, name) for name in _MAYBE_ROLE_FIELDS), *classes):
        key = field_key(kind).removesuffix("message") if isinstance(kind, str) else ""
        # `agent_message` is an event that repeats a message, and `function_call` is a part.
        if key in ("user", "human", "assistant", "ai", "bot", "gemini", "system", "tool"):
            return ROLES[key]
    return speaker if isinstance(speaker, str) else None


def without_reply(turns: list[Turn]) -> list[Turn]:
    """The conversation without the assistant turns at its end."""
    end = len(turns)
    while end and turns[end - 1].role == "assistant":
        end -= 1
    return turns[:end]


def reasoning_in(parent: Any) -> str:
    """The reasoning that is stored beside a reply."""
    found = first_of(parent, _REASONING_FIELDS)
    return found if isinstance(found, str) else ""


def calls_in(parent: Any) -> list[ToolCall]:
    """The calls of tools that are stored beside a reply."""
    calls = parse_cell(first_of(parent, ("tool_calls", "function_call")))
    calls = calls if isinstance(calls, list) else [calls]
    return [_call(call) for call in calls if isinstance(call, dict)]


def _is_pair(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(type(t) is str or not t for t in pair)


def _question_answer_turns(items: list[dict[str, Any]]) -> list[Turn] | None:
    """A conversation in which each item holds both a question and its answer."""
    pairs = [[first_of(item, _ASKS), first_of(item, _ANSWERS)] for item in items]
    is_whole = all(asked for asked, _ in pairs) and any(answer for _, answer in pairs)
    return read_pairs(pairs) if is_whole else None


def _turns_in(item: dict[str, Any]) -> Iterator[Turn]:
    """The turns in one message: any tool results that it holds as parts, and then its own."""
    role = role_of(item)
    turn, results = Turn(role or "assistant", reasoning=reasoning_in(item)), list[Turn]()
    turn.message = item
    content = _stored_parts(_content(item)) if role else item
    turn.calls += calls_in(item)
    refusal = first_of(item, ["refusal"])
    turn.refusal = refusal if isinstance(refusal, str) else ""
    turn.call_id = _call_id(item)
    if content is MISSING and len(item) > 1 and not (turn.calls or turn.refusal or turn.reasoning):
        raise UnreadableError(f"has a turn with no 'content' among {list(item)[:10]}.")
    _add(turn, None if content is MISSING else content, results)
    # ChatGPT's export addresses a call to its tool, and ShareGPT gives it a speaker of its own.
    recipient = lookup(item, "recipient")
    if role == "assistant" and recipient not in (None, "", "all"):
        turn = Turn(role, calls=[_call({"name": recipient, "input": {"input": turn.text}})])
    elif first_of(item, ("role", "from")) in ("function_call", "tool_call"):
        turn = Turn("assistant", calls=turn.calls or [_call(parse_json(turn.text))])
    elif role == "assistant" and lookup(item, "channel") == "analysis":
        turn = Turn(role, reasoning=turn.text)
    yield from results
    if turn.text or turn.attachments or not results:
        yield turn


def _stored_parts(content: Any) -> Any:
    """A table of turns may keep a turn's parts, or its whole message, as JSON in a cell."""
    if (data := parse_cell(content)) is content:
        return content
    if isinstance(data, dict):
        return data if lookup(data, "role") in ("user", "assistant") else content
    kinds = [lookup(part, "type") for part in data]
    return data if all(kind in _STORED_KINDS for kind in kinds) else content


def _append(turns: list[Turn], turn: Turn) -> None:
    """Add a turn, or merge it into the last: some APIs list reasoning, calls and text apart."""
    last = turns[-1] if turns else None
    if last and last.role == turn.role == "assistant" and not (last.text and turn.text):
        last.text += turn.text
        last.reasoning += turn.reasoning
        last.refusal += turn.refusal
        last.calls += turn.calls
        last.attachments += turn.attachments
        last.message = turn.message
    else:
        turns.append(turn)


def _content(parent: dict[str, Any]) -> Any:
    if (found := first_of(parent, CONTENT_FIELDS)) is not None:
        return found
    is_stated = any(lookup(parent, name, MISSING) is not MISSING for name in CONTENT_FIELDS)
    return None if is_stated else lookup(parent, "prompt", MISSING)


def _add(turn: Turn, content: Any, results: list[Turn], depth: int = 0) -> None:
    if depth > 8:
        raise UnreadableError("is nested too deeply.")
    if isinstance(content, list):
        calls = 0
        for part in content:
            # A model's text is cut into parts at each citation, so they are joined as they are. A
            # user's parts are separate texts, and each starts a new line.
            before = turn.text
            _add(turn, part, results, depth + 1)
            if turn.text != before:
                if before and (turn.role != "assistant" or len(turn.calls) > calls):
                    turn.text = f"{before}\n{turn.text[len(before) :]}"
                calls = len(turn.calls)
    elif isinstance(content, dict):
        _add_part(turn, content, results, depth)
    elif content is not None and content == content:  # pandas writes a missing value as NaN.
        turn.text += str(content)


def _add_part(turn: Turn, content: dict[str, Any], results: list[Turn], depth: int) -> None:
    kind = first_of(content, ("type", "content_type", "part_kind"))
    if kind is None and _content(content) is MISSING:
        keys = (key for key, value in content.items() if isinstance(value, dict))
        if (kind := next(keys, None)) and depth:
            content = content[kind]
    word = field_key(str(kind))
    if _REASONING.search(word) or content.get("thought") in (True, "true", "True", "TRUE"):
        said = first_of(content, ("thinking", "reasoning", "text", "summary.0.text"))
        inner = Turn(turn.role)
        _add(inner, said, results, depth + 1)  # Mistral's is a list of parts.
        turn.reasoning += inner.text
    elif _RESULT.search(word):
        result = first_of(content, ("content", "output", "response", "result"))
        results.append(Turn("tool", call_id=_call_id(content)))
        _add(results[-1], json.dumps(result) if type(result) is dict else result, [], depth + 1)
    elif _CALL.search(word):
        turn.calls.append(_call(content))
    elif kind == "refusal":
        turn.refusal = str(lookup(content, "refusal") or kind)
    elif kind not in _TEXT and not isinstance(lookup(content, "text"), str):
        turn.attachments.append(str(kind))
    elif (inner := _content(content)) is not MISSING:
        turn.reasoning += reasoning_in(content)
        _add(turn, inner, results, depth + 1)
    elif kind is None and depth:
        turn.attachments.append(", ".join(map(str, content)))
    else:
        raise UnreadableError(f"has no text among {list(content)[:10]}.")


def _call(call: Any) -> ToolCall:
    name = first_of(call, ("function.name", "name", "function"))
    given = first_of(call, ("function.arguments", "arguments", "input", "args")) or {}
    arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return ToolCall(str(first_of(call, ("call_id", "id")) or ""), Function(str(name), arguments))


def _call_id(parent: dict[str, Any]) -> str | None:
    found = first_of(parent, ("tool_call_id", "tool_use_id", "call_id"))
    return None if found is None else str(found)


def _transcript(text: str) -> list[Turn] | None:
    text, system = text.lstrip(), []
    if text.startswith("<") and _TEMPLATE_SPEAKER.match(bare := _TEMPLATE_FILLER.sub("", text)):
        speakers, text = [_TEMPLATE_SPEAKER], bare
    elif opening := _OPENS_TRANSCRIPT.match(text):
        speakers = [re.compile(rf"(?i)(?:\A|{gap})({opening[2]}|Assistant):") for gap in _GAPS]
        system = [Turn("system", opening[1].strip())] if opening[1] else []
        text = text[opening.start(2) :]
    else:
        return None
    for speaker in speakers:
        _, *parts = speaker.split(text)
        turns = [
            Turn(ROLES.get(field_key(who), who), said.strip())
            for who, said in zip(parts[::2], parts[1::2], strict=True)
        ]
        if any(turn.role == "assistant" for turn in turns):
            return system + turns
    return None
