"""The backend that answers from a file of responses made earlier.

The file is read once into a temporary database on disk, so memory does not grow with its size.
"""

import hashlib
import json
import shlex
import sqlite3
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from emdash_guard.backends.base import Backend, BackendSettings
from emdash_guard.errors import InputError, RequestError
from emdash_guard.files import scratch
from emdash_guard.model.digests import effective
from emdash_guard.model.request import Format, Request, Response, Sampling
from emdash_guard.records.conversations import ROLES, Turn
from emdash_guard.records.fields import ID_FIELDS, MODEL_FIELDS, NAME_THE_PROMPT, model_of
from emdash_guard.records.prompt_fields import StoredPrompt, squeezed
from emdash_guard.records.prompts import LABELS, Expected, Message, Prompt, as_messages, expected_in
from emdash_guard.records.record import Record, first_of, is_blank
from emdash_guard.records.replies import StoredResponse
from emdash_guard.records.responses import read_responses
from emdash_guard.records.selecting import conditions, field_label, label_key

_LEAST = "none"
_MOST_HISTORY = 50_000
"""The characters of earlier turns that are kept with a reply. Every reply of a long conversation
would otherwise repeat nearly all of it."""
_TABLE = (
    "replies (number INTEGER PRIMARY KEY, sort_key, conversation, last_turn, "
    "question, has_system, data)"
)
_MESSAGES = TypeAdapter(tuple[Message, ...])


class Stated(BaseModel):
    """What a row may say of how it was made. What it leaves out matches any request."""

    format: Format | None = None
    sampling: Sampling | None = None
    sample: int | None = None
    template_args: dict[str, Any] | None = None

    def has_sampling(self, sampling: Sampling) -> bool:
        return self.sampling is None or effective(self.sampling) == effective(sampling)


_UNSTATED = Stated()


@dataclass(frozen=True)
class RecordedRow:
    number: int
    """Its place among the file's replies, from 0."""
    conversation: bytes
    """Equal for the replies to one conversation."""
    prompt: Prompt
    stated: Stated
    effort: str | None
    """Its reasoning mode, if it states one."""
    response: Response

    def answers(self, request: Request) -> bool:
        return self.stated.format in (None, request.format) and self.stated.has_sampling(
            request.sampling
        )


class _Recording:
    """A file's replies, by what they answer."""

    def __init__(self, responses: Iterable[StoredResponse], database: sqlite3.Connection) -> None:
        self.size = 0
        self.is_log = False
        self.efforts: set[str] = set()
        self.models: dict[str, str] = {}
        self.skipped = Counter[str]()
        self.read_from: dict[str, None] = {}
        self.prompt_fields: dict[str, None] = {}
        self.unclear_prompt: InputError | None = None
        self._is_indexed = False
        self.database = database
        rows = (self._row(stored) for stored in responses if not self._skips(stored))
        with self.database:
            self.database.executemany("INSERT INTO replies VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def replies(self, clause: str, *values: object) -> Iterator[RecordedRow]:
        if clause.startswith("WHERE") and not self._is_indexed:
            self._is_indexed = True
            for column in ("conversation", "last_turn", "question"):
                self.database.execute(f"CREATE INDEX by_{column} ON replies ({column})")
        query = f"SELECT number, conversation, data FROM replies {clause}"
        for number, conversation, data in self.database.execute(query, values):
            messages, labels, expected, stated, effort, response = json.loads(data)
            # Not validated: a log's conversation need not be one that a model could be asked.
            prompt = Prompt.model_construct(
                messages=_MESSAGES.validate_python(messages),
                tags=tuple(labels.pop("tags", ())),
                expected=expected and Expected(tuple(expected[0]), tuple(expected[1]), expected[2]),
                **labels,
            )
            given = Stated.model_validate(stated) if stated else _UNSTATED
            yield RecordedRow(number, conversation, prompt, given, effort, Response(**response))

    def _skips(self, stored: StoredResponse) -> bool:
        if stored.skipped:
            self.skipped[stored.skipped] += 1
        return bool(stored.skipped)

    def _row(self, stored: StoredResponse) -> tuple[object, ...]:
        record, asked, number = stored.record, self._asked(stored), self.size
        self.size += 1
        turns = [turn for turn in asked.turns if turn.role in ROLES]
        if not (asked.text or "").strip():
            name = first_of(record.fields, ID_FIELDS) or f"of record {number + 1}"
            turns = [Turn("user", f"(the prompt {name}, which is not in the file)")]
        messages = as_messages(turns)
        conversation, recent = _conversation(messages), _recent(messages)
        stated, details = _stated(record), _details(record)
        effort = (details["reasoning_effort"] or _LEAST) if "reasoning_effort" in details else None
        self._note(stored, asked, effort if stated.get("format") != "raw" else None)
        self.is_log |= "line" in details
        expected = expected_in(record, reply=stored.answer)
        response = {
            "answer": stored.answer,
            "reasoning": stored.reasoning,
            "truncated": stored.truncated,
            "details": details,
            "fault": stored.fault,
        }
        data = [
            [message.as_data() for message in recent],
            _labels(record),
            expected and [expected.options, expected.patterns, expected.problem],
            stated,
            effort,
            response,
        ]
        # Sorted by this, conversations come in the order of their text, and each stays together.
        text = "".join(f"{message.role}\0{message.content}\0" for message in recent)
        return (
            number,
            text.encode(errors="replace") + b"\0" + conversation,
            conversation,
            _key(squeezed(asked.text or "")),
            None if asked.question is None else _key(squeezed(asked.question)),
            messages[0].role == "system",
            json.dumps(data, default=repr),
        )

    def _asked(self, stored: StoredResponse) -> StoredPrompt:
        """An unclear prompt stops only a test that has to look its own prompts up."""
        try:
            return stored.asked
        except InputError as error:
            self.unclear_prompt = self.unclear_prompt or error
            return StoredPrompt([], [])

    def _note(self, stored: StoredResponse, asked: StoredPrompt, effort: str | None) -> None:
        if effort:
            self.efforts.add(effort)
        if (model := model_of(stored.record)) is not None:
            self.models.setdefault(label_key(field_label(model)), field_label(model))
        if stored.read_from:
            self.read_from[stored.read_from] = None
        self.prompt_fields |= dict.fromkeys(asked.fields)


class RecordedBackend(Backend):
    name = "recorded"

    def __init__(self, path: Path, settings: BackendSettings) -> None:
        self._path = path
        self._settings = settings
        self._open = ExitStack()
        self._found: dict[Hashable, list[Response]] = {}

    def identity(self) -> None:
        """None, as reading the file again costs no more than reading a cache."""

    def describe(self) -> dict[str, Any]:
        described: dict[str, Any] = {"backend": self.name, "model": str(self._path)}
        # A file that cannot be read is reported by the tests, and the run is still recorded.
        with suppress(InputError):
            recording = self._recording
            prompts = ", ".join(recording.prompt_fields)
            asked = f"prompts from {prompts}" if prompts else "no prompts were read"
            described["read_from"] = f"{', '.join(recording.read_from) or 'no field'}; {asked}"
            described |= {"replies": recording.size, "skipped": dict(recording.skipped)}
        return described

    @property
    def is_log(self) -> bool:
        return self._recording.is_log

    def replies(self, *, by_prompt: bool = False) -> Iterator[RecordedRow]:
        """Every reply, in the file's order or in the order of the conversations' text."""
        return self._recording.replies(f"ORDER BY {'sort_key, ' * by_prompt}number")

    def samples_held(self, request: Request) -> int:
        return len(self._samples(request))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        for position, request in enumerate(requests):
            samples = self._samples(request)
            if request.sample >= len(samples):
                raise RequestError(self._explain_absence(request, len(samples)))
            yield position, samples[request.sample]

    def close(self) -> None:
        self._open.close()

    @property
    def _recording(self) -> _Recording:
        if isinstance(self._read, InputError):
            raise self._read.with_traceback(None)
        return self._read

    @cached_property
    def _read(self) -> _Recording | InputError:
        """A refusal is kept too, so that a large file is not read again for every test."""
        settings = self._settings
        fields = settings.text_field, settings.where, settings.prompt_field
        try:
            with ExitStack() as stack:
                responses = read_responses(self._path, *fields, with_skipped=True)
                recording = _Recording(responses, stack.enter_context(scratch(_TABLE)))
                self._open = stack.pop_all()
        except InputError as error:
            return error
        chosen = any(name.casefold() in MODEL_FIELDS for name, _ in conditions(settings.where))
        if len(recording.models) > 1 and not chosen:
            names = list(recording.models.values())
            return InputError(
                f"{self._path} holds the responses of {len(names):,} models: "
                f"{', '.join(map(repr, names[:10]))}. Choose one, as with "
                f"--emdash-where={shlex.quote(f'model={names[-1]}')}."
            )
        return recording

    def _samples(self, request: Request) -> list[Response]:
        conversation = _conversation(request.messages)
        arguments = json.dumps(dict(request.template_args), sort_keys=True, default=repr)
        key = conversation, request.format, request.sampling, request.reasoning_effort, arguments
        if key not in self._found:
            fitting = (
                self._in_mode([row for row in rows if row.answers(request)], request)
                for rows in self._candidates(request, conversation)
            )
            rows = next(filter(None, fitting), [])
            alike = [row for row in rows if row.stated.template_args == request.template_args]
            self._found[key] = _distinct(alike or rows)
        return self._found[key]

    def _candidates(self, request: Request, conversation: bytes) -> Iterator[Iterator[RecordedRow]]:
        """The best first. A row with a bare prompt answers any conversation that ends in it."""
        recording, question = self._recording, _key(squeezed(request.prompt))
        if recording.unclear_prompt:
            raise recording.unclear_prompt.with_traceback(None)
        yield recording.replies("WHERE conversation = ? ORDER BY number", conversation)
        bare = (
            "WHERE (question = ? OR last_turn = ?) AND question IS NOT NULL AND has_system = ? "
            "ORDER BY number"
        )
        yield recording.replies(bare, question, question, False)
        if request.messages[0].role != "system":
            yield recording.replies(bare, question, question, True)

    def _in_mode(self, rows: list[RecordedRow], request: Request) -> list[RecordedRow]:
        """A suite that names no reasoning mode takes what the file holds."""
        asked = request.reasoning_effort or _LEAST
        takes_any = asked == "default" and asked not in self._recording.efforts
        if takes_any or request.format == "raw":
            return rows
        return [row for row in rows if row.effort in (None, asked)]

    def _explain_absence(self, request: Request, held: int) -> str:
        recording = self._recording
        if held:
            return f"{self._path} has no sample {request.sample + 1} of {request.excerpt}."
        if not recording.prompt_fields:
            return (
                f"{self._path} holds no prompts, so nothing in it answers {request.excerpt}. To "
                "judge all of its responses, remove `prompts:` from the suite. If a field holds "
                f"the prompt, name it with {NAME_THE_PROMPT}."
            )
        missing = f"{self._path} has no response to the prompt {request.excerpt}"
        if any(recording.replies("WHERE last_turn = ? LIMIT 1", _key(squeezed(request.prompt)))):
            modes = f" (it has {', '.join(sorted(recording.efforts))})" if recording.efforts else ""
            return f"{missing} with this conversation, format, sampling and reasoning mode{modes}."
        return f"{missing}."


def _stated(record: Record) -> dict[str, Any]:
    return _valid_fields(Stated, {name: record.get(name) for name in Stated.model_fields})


def _labels(record: Record) -> dict[str, Any]:
    given = {name: record.get(name) for name in LABELS}
    return _valid_fields(Prompt, given, prompt="any")


def _valid_fields(model: type[BaseModel], given: dict[str, Any], **others: Any) -> dict[str, Any]:
    """A log may use one of our names for something else, such as `format: json`."""
    valid: dict[str, Any] = {}
    for name, value in given.items():
        if value == {} or not is_blank(value):
            with suppress(ValidationError):
                valid |= model.model_validate({name: value, **others}).model_dump(include={name})
    return valid


def _details(record: Record) -> dict[str, Any]:
    """A reply has a `line` if it came from a log, and none if a gate run asked a model for it."""
    stored = record.fields.get("details")
    was_asked_for = "tests" in record.fields and isinstance(stored, dict) and "line" not in stored
    details: dict[str, Any] = {} if was_asked_for else {"line": record.line}
    if record.has("reasoning_effort"):
        value = record.get("reasoning_effort")
        if not is_blank(value):
            details["reasoning_effort"] = label_key(field_label(value))
        elif was_asked_for:
            details["reasoning_effort"] = None
    return details


def _recent(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """The system prompt, the last user turn, and as many of the latest turns as fit."""
    room, start = _MOST_HISTORY, len(messages)
    while start and (room := room - len(messages[start - 1].content)) >= 0:
        start -= 1
    if not start:
        return messages
    users = [at for at, message in enumerate(messages) if message.role == "user"]
    system = messages[: messages[0].role == "system"]
    first = next((at for at in users if at >= start), None)
    return (*system, messages[users[-1]]) if first is None else (*system, *messages[first:])


def _distinct(rows: list[RecordedRow]) -> list[Response]:
    """In the order of their samples, with a sample written twice or under two budgets once."""

    def text(at: int) -> str:
        return rows[at].response.answer.rstrip("\ufffd")

    def number(at: int) -> int:
        return rows[at].stated.sample or 0

    kept = [at for at, row in enumerate(rows) if row.stated.sample is None]
    numbered = [at for at, row in enumerate(rows) if row.stated.sample is not None]
    last = None
    # Sorted, a text stands just before those that continue it.
    for at in sorted(numbered, key=lambda at: (number(at), text(at))):
        if last is not None and number(at) == number(last) and text(at).startswith(text(last)):
            kept[-1] = min(kept[-1], at)
        else:
            kept.append(at)
        last = at
    return [rows[at].response for at in sorted(kept, key=lambda at: (number(at), at))]


def _conversation(messages: Sequence[Message]) -> bytes:
    return _key(
        "\0".join(
            f"{m.role} {squeezed(m.content)} {[call.function for call in m.tool_calls]}"
            for m in messages
        )
    )


def _key(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest()
