"""The turns of a conversation, however a provider or a data set spells them."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from emdash_guard.files.record import MISSING, field_key, first_of, lookup

_SPEAKERS = {
    "system": "system developer",
    "user": "user human customer prompter",
    "assistant": "assistant gpt chatgpt model ai bot chatbot agent bard bing functioncall",
    "tool": "tool function observation ipython functionresponse toolresponse",
}
ROLES = {name: role for role, names in _SPEAKERS.items() for name in names.split()}
ROLE_FIELDS = ("role", "from", "speaker", "sender", "author.role", "author")
CONTENT_FIELDS = ("content", "text", "value", "parts", "answer", "message")
_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking", "thought")

# The kinds of part, in OpenAI's, Anthropic's and inspect-ai's words.
_TEXT = (None, "text", "input_text", "output_text", "multimodal_text", "message")
_REASONING = ("thinking", "redacted_thinking", "reasoning", "thoughts", "reasoning_recap")
_CALLS = ("tool_use", "function_call", "tool_call")
_RESULTS = ("tool_result", "function_call_output")

_OPENS_TRANSCRIPT = re.compile(r"\s*+(?:System:(.*?)\s)?(Human|User):", re.IGNORECASE | re.DOTALL)
# The widest gap that sets off an assistant turn is the transcript's own. Others lie in its text.
_GAPS = (r"\n\r?\n", r"\n", r"\s")
_CHATML_SPEAKER = re.compile(r"<\|im_start\|>(\w+)\n")
_LIST_AS_TEXT = re.compile(
    r"""\s*+\[\s*+\{(?=.*?["'](?:role|from)["']\s*+:)|\s*+\[\s*+\{\s*+["'](?:content|value)["']""",
    re.IGNORECASE | re.DOTALL,
)


class UnreadableError(ValueError):
    """What is wrong with a field's value, as the end of a sentence that names the field."""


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


def read_turns(value: Any, *, transcripts: bool = False) -> list[Turn] | None:
    """The conversation in a value, or None if it holds none.

    `transcripts` also reads text such as `Human: ... Assistant: ...`.
    """
    if isinstance(value, str):
        if not _LIST_AS_TEXT.match(value):
            return _transcript(value) if transcripts else None
        value = _parse_list(value)
    items = value if isinstance(value, list) else [value]
    if items and isinstance(items[0], Turn):
        return list(items)
    if not all(isinstance(item, dict) for item in items) or not any(map(role_of, items)):
        return None
    turns: list[Turn] = []
    for turn in (turn for item in items for turn in _turns_in(item)):
        _append(turns, turn)
    return turns


def read_content(value: Any, role: str = "assistant") -> Turn:
    """One turn, from its text or its list of parts."""
    turn = Turn(role)
    _add(turn, value, [])
    return turn


def role_of(item: Any) -> str | None:
    speaker = first_of(item, ROLE_FIELDS)
    if isinstance(speaker, str):
        return ROLES.get(field_key(speaker), speaker)
    # LangChain's word for the role.
    return ROLES[kind] if (kind := lookup(item, "type")) in ("human", "ai", "system") else None


def without_reply(turns: list[Turn]) -> list[Turn]:
    """What a conversation's last reply answers."""
    end = len(turns)
    while end and turns[end - 1].role == "assistant":
        end -= 1
    return turns[:end]


def reasoning_in(holder: Any) -> str:
    """The reasoning that is stored beside a reply."""
    found = first_of(holder, _REASONING_FIELDS)
    return found if isinstance(found, str) else ""


def _turns_in(item: dict[str, Any]) -> Iterator[Turn]:
    """One turn, after any results of tools that it holds as parts."""
    role = role_of(item)
    turn, results = Turn(role or "assistant", reasoning=reasoning_in(item)), list[Turn]()
    content = _content(item) if role else item
    calls = lookup(item, "tool_calls") or lookup(item, "function_call") or []
    turn.calls += map(_call, calls if isinstance(calls, list) else [calls])
    turn.refusal = str(lookup(item, "refusal") or "")
    turn.call_id = _call_id(item)
    if content is MISSING and len(item) > 1 and not (turn.calls or turn.refusal or turn.reasoning):
        raise UnreadableError(f"has a turn with no 'content' among {list(item)[:10]}.")
    _add(turn, None if content is MISSING else content, results)
    # ChatGPT's export addresses a call to its tool, and ShareGPT gives it a speaker of its own.
    recipient = lookup(item, "recipient")
    if role == "assistant" and recipient not in (None, "", "all"):
        turn = Turn(role, calls=[_call({"name": recipient, "input": {"input": turn.text}})])
    elif lookup(item, "from") == "function_call":
        turn = Turn("assistant", calls=[_call(parse_json(turn.text))])
    yield from results
    if turn.text or turn.attachments or not results:
        yield turn


def _append(turns: list[Turn], turn: Turn) -> None:
    """Some APIs list one turn's reasoning, calls and text as items of their own."""
    last = turns[-1] if turns else None
    if last and last.role == turn.role == "assistant" and not (last.text and turn.text):
        last.text += turn.text
        last.reasoning += turn.reasoning
        last.refusal += turn.refusal
        last.calls += turn.calls
        last.attachments += turn.attachments
    else:
        turns.append(turn)


def _content(holder: dict[str, Any]) -> Any:
    found = first_of(holder, CONTENT_FIELDS)
    if found is None and all(lookup(holder, name, MISSING) is MISSING for name in CONTENT_FIELDS):
        return MISSING
    return found


def _add(turn: Turn, content: Any, results: list[Turn], depth: int = 0) -> None:
    if depth > 8:
        raise UnreadableError("is nested too deeply.")
    if isinstance(content, list):
        for part in content:
            # A model's parts are pieces of one text, cut where it cites. A user's stand apart.
            before = turn.text
            _add(turn, part, results, depth + 1)
            if turn.role != "assistant" and before and turn.text != before:
                turn.text = f"{before}\n{turn.text[len(before) :]}"
    elif isinstance(content, dict):
        _add_part(turn, content, results, depth)
    elif content is not None and content == content:  # pandas writes a missing value as NaN.
        turn.text += str(content)


def _add_part(turn: Turn, content: dict[str, Any], results: list[Turn], depth: int) -> None:
    kind = first_of(content, ("type", "content_type"))
    if kind in _REASONING or content.get("thought") is True:
        said = first_of(content, ("thinking", "reasoning", "text", "summary.0.text"))
        inner = Turn(turn.role)
        _add(inner, said, results, depth + 1)  # Mistral's is a list of parts.
        turn.reasoning += inner.text
    elif kind in _CALLS:
        turn.calls.append(_call(content))
    elif kind in _RESULTS:
        results.append(Turn("tool", call_id=_call_id(content)))
        _add(results[-1], first_of(content, ("content", "output")), results, depth + 1)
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


def _call_id(holder: dict[str, Any]) -> str | None:
    found = first_of(holder, ("tool_call_id", "tool_use_id", "call_id"))
    return None if found is None else str(found)


def _transcript(text: str) -> list[Turn] | None:
    text, system = text.lstrip(), []
    if text.startswith("<|im_start|>"):
        speakers = [_CHATML_SPEAKER]
        text = text.replace("<|im_end|>", "")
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


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _parse_list(text: str) -> Any:
    """A table's cell holds a list of messages as JSON, or as pandas prints it."""
    try:
        # An array's items are printed a line each, with no commas.
        return parse_json(text) or ast.literal_eval(text.strip().replace("}\n {", "}, {"))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UnreadableError("opens as a list of messages, but cannot be read as one.") from None
