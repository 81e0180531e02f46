"""The assistant's words in a training example, however the data set spells a conversation."""

import ast
import json
import re
from typing import Any

from emdash_guard.files.record import Record
from emdash_guard.files.responses import StoredResponse, stored_response

Turn = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_OPENS_TRANSCRIPT = re.compile(r"\s*+(?:System:.*?\s)?(Human|User):", re.IGNORECASE | re.DOTALL)
# The widest gap that sets off an assistant turn is the transcript's own. Others lie in its text.
_GAPS = (r"\n\r?\n", r"\n", r"\s")
_CHATML_SPEAKER = re.compile(r"<\|im_start\|>(\w+)\n")
_LIST_AS_TEXT = re.compile(r"""\s*+\[\s*+\{\s*+["'](?:role|content|from|value)["']\s*+:""")


def read_answer(record: Record, field: str, *, every_turn: bool = False) -> tuple[str, str]:
    """The prompt, blank if unknown, and the final assistant turn (or all of them, joined)."""
    value = record.require(field)
    if isinstance(value, int):
        raise record.error(f"the field {field!r} holds a label, {value}, and not an answer.")
    turns = _turns(value, record, field)
    if turns is None:
        return _prompt(record), stored_response(record, field).answer
    counted = turns if every_turn else turns[-1:]
    answers = (_stored(turn, record, field) for turn in counted if turn["role"] == "assistant")
    asked = (_stored(turn, record, field) for turn in reversed(turns) if turn["role"] == "user")
    return next(asked, None) or _prompt(record), "\n\n".join(answers)


def _prompt(record: Record) -> str:
    return StoredResponse("", "", record).prompt or ""


def _stored(turn: Turn, record: Record, field: str) -> str:
    return stored_response(Record({field: turn}, record.path, record.line), field).answer


def _turns(value: Any, record: Record, field: str) -> list[Turn] | None:
    if isinstance(value, str):
        if not _LIST_AS_TEXT.match(value):
            return _transcript(value)
        value = _parse_list(value, record, field)
    if isinstance(value, dict):
        value = [value]
    if not isinstance(value, list) or not all(_is_turn(turn) for turn in value):
        return None
    return [_turn(t.get("role") or t.get("from"), t.get("content", t.get("value"))) for t in value]


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _turn(speaker: Any, content: Any) -> Turn:
    role = str(speaker).strip().casefold()
    return {"role": _ROLES.get(role, role), "content": content}


def _transcript(text: str) -> list[Turn] | None:
    text = text.lstrip()
    if text.startswith("<|im_start|>"):
        speakers = [_CHATML_SPEAKER]
        text = text.replace("<|im_end|>", "")
    elif opening := _OPENS_TRANSCRIPT.match(text):
        speakers = [re.compile(rf"(?i)(?:\A|{gap})({opening[1]}|Assistant):") for gap in _GAPS]
    else:
        return None
    for speaker in speakers:
        _, *parts = speaker.split(text)
        turns = [
            _turn(who, said.strip()) for who, said in zip(parts[::2], parts[1::2], strict=True)
        ]
        if any(turn["role"] == "assistant" for turn in turns):
            return turns
    return None


def _parse_list(text: str, record: Record, field: str) -> Any:
    """A table's cell holds a list of messages as JSON, or as pandas prints it."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        # An array's items are printed a line each, with no commas.
        return ast.literal_eval(text.strip().replace("}\n {", "}, {"))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise record.error(
            f"the field {field!r} opens as a list of messages, but cannot be read as one."
        ) from None
