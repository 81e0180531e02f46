"""Reading responses that a model has already written."""

import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError, did_you_mean
from emdash_guard.files.prompts import PROMPT_FIELDS
from emdash_guard.files.record import MISSING
from emdash_guard.files.records import RECORD_SUFFIXES, Record, read_records, unknown_format
from emdash_guard.files.text_file import read_text
from emdash_guard.markers.reasoning import split_reasoning

TEXT_FIELDS = (
    "response",
    "model_answer",
    "answer",
    "output",
    "completion",
    "generated_text",
    "generation",
    "reply",
    "text",
    "content",
)
CONVERSATION_FIELDS = ("messages", "choices.0.message", "choices.0.text")
_PLAIN_SUFFIXES = (".txt", ".text", ".md", ".markdown", "")
_VALUES_SHOWN = 20

Where = Sequence[tuple[str, str]] | Mapping[str, str]


@dataclass(frozen=True, slots=True)
class StoredResponse:
    answer: str
    """Without the reasoning. Blank when the model gave no answer."""
    reasoning: str
    record: Record
    """Every field as stored, and the place in the file."""

    @property
    def prompt(self) -> str | None:
        """What was asked (of a conversation, the last user turn), if the record says."""
        for name in (*PROMPT_FIELDS, "messages"):
            value = self.record.get(name)
            if _is_conversation(value):
                asked = [turn for turn in value if turn["role"] == "user"]
                value = _text(asked[-1]) if asked else None
            if isinstance(value, str):
                return value
        return None


def read_responses(
    path: Path | str, text_field: str | None = None, where: Where = ()
) -> Iterator[StoredResponse]:
    """Yield the responses in a file or run folder, in flat memory. Finding none is an error.

    `where` holds (field, value) pairs. A record must match every field named, and any one of the
    values given for that field.
    """
    path = Path(path)
    selection = Selection(where)
    found = False
    for record in _records(path, text_field):
        if selection.admits(record):
            found = True
            text_field = text_field or find_text_field(record)
            yield stored_response(record, text_field)
    if not found:
        raise InputError(f"{path}: {selection.explain_no_match()}")


def stored_response(record: Record, text_field: str) -> StoredResponse:
    """The response in one field: text, null, a chat message, or a conversation that ends in one."""
    value = record.require(text_field)
    if _is_conversation(value):
        value = value[-1] if value[-1]["role"] == "assistant" else None
    text = _text(value)
    if text is None:
        raise record.error(
            f"the field {text_field!r} is not text. Put the text itself there, or if this command "
            f"has the option, name it like --text-field {text_field}.{_first_key(value)}"
        )
    split = split_reasoning(text)
    holder = value if isinstance(value, dict) else record.fields
    apart = holder.get("reasoning") or holder.get("reasoning_content")
    return StoredResponse(
        split.answer, apart if isinstance(apart, str) else split.reasoning, record
    )


def field_label(value: Any) -> str:
    """A field's value as it is typed in `--where` and shown for `--by`."""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def label_key(label: str) -> str:
    """The same for labels that differ only in case, width or the encoding of an accent."""
    return unicodedata.normalize("NFKC", label).casefold()


def _records(path: Path, text_field: str | None) -> Iterator[Record]:
    if path.is_dir():
        if not (path / "responses.jsonl").is_file():
            raise InputError(f"{path}: this folder has no responses.jsonl. Name the files in it.")
        path = path / "responses.jsonl"
    if path.suffix.lower() in RECORD_SUFFIXES:
        wanted = [text_field] if text_field else [*TEXT_FIELDS, *CONVERSATION_FIELDS]
        return read_records(path, wanted)
    if path.suffix.lower() in _PLAIN_SUFFIXES:
        return iter([Record({"text": read_text(path)}, path, 1)])
    raise unknown_format(path, (*RECORD_SUFFIXES, ".txt", ".md"))


def find_text_field(record: Record) -> str:
    names = [name for name in TEXT_FIELDS if record.has(name)]
    names = names or [name for name in CONVERSATION_FIELDS if record.has(name)]
    # Beside any other name, `answer` may be the reference and `text` the prompt.
    if len(names) == 1 or names[:1] in (["response"], ["model_answer"]):
        return names[0]
    fields = ", ".join(map(repr, names or list(record.fields)[:30]))
    raise record.error(
        f"cannot tell which field holds the response, among: {fields}. "
        "Call it 'response', or name it with --text-field if this command has that option."
    )


def _is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(turn, dict) and "role" in turn for turn in value)
    )


def _text(value: Any) -> str | None:
    if isinstance(value, dict) and ("content" in value or "role" in value):
        value = value.get("content")
    if value is None or value != value:  # pandas writes a missing value as NaN.
        return ""
    if isinstance(value, list) and all(isinstance(p, dict) and "type" in p for p in value):
        return "".join(
            str(p.get("text", "")) for p in value if p["type"] in ("text", "output_text")
        )
    return None if isinstance(value, dict | list) else str(value)


def _first_key(value: Any) -> str:
    return str(next(iter(value), "text")) if isinstance(value, dict) else "0"


class Selection:
    """Applies `where`, and remembers enough to say why nothing matched."""

    def __init__(self, where: Where) -> None:
        self._wanted: dict[str, list[str]] = {}
        for name, value in where.items() if isinstance(where, Mapping) else where:
            self._wanted.setdefault(name, []).append(label_key(value.strip()))
        self._seen: dict[str, dict[str, None]] = {name: {} for name in self._wanted}
        self._matched: set[str] = set()
        self._first: Record | None = None

    def admits(self, record: Record) -> bool:
        self._first = self._first or record
        return sum(self._matches(record, name) for name in self._wanted) == len(self._wanted)

    def _matches(self, record: Record, name: str) -> bool:
        value = record.get(name, MISSING)
        if value is MISSING:
            return False
        labels = [field_label(item) for item in (value if isinstance(value, list) else [value])]
        if len(self._seen[name]) < _VALUES_SHOWN:
            self._seen[name].update(dict.fromkeys(label[:60] for label in labels[:_VALUES_SHOWN]))
        matches = any(label_key(label) in self._wanted[name] for label in labels)
        if matches:
            self._matched.add(name)
        return matches

    def explain_no_match(self) -> str:
        if self._first is None:
            return "there are no responses in this file."
        for name, values in self._wanted.items():
            if not self._seen[name]:
                return f"no record has the field {name!r} of --where. {self._first.suggest(name)}"
            if name not in self._matched:
                fix = did_you_mean(values[0], self._seen[name])
                return f"no record has {name}={values[0]}. {fix}"
        return "no record matches every --where at once."
