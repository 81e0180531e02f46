"""The backend that answers from a file of responses made earlier."""

import json
import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from emdash_guard.backends.base import Backend, BackendSettings
from emdash_guard.errors import InputError, RequestError
from emdash_guard.files.asked import squeezed
from emdash_guard.files.conversations import Turn
from emdash_guard.files.prompts import LABELS, Message, Prompt, as_messages, as_prompt
from emdash_guard.files.record import Record, first_of, is_blank
from emdash_guard.files.responses import StoredResponse, read_responses
from emdash_guard.files.selecting import conditions, field_label, label_key
from emdash_guard.files.shapes import ID_FIELDS, MODEL_FIELDS, NAME_THE_PROMPT, model_of
from emdash_guard.model.digests import effective
from emdash_guard.model.exchange import Format, Request, Response, Sampling

_LEAST = "none"
_ANY_MODE = (None, "default")


class _Stated(BaseModel):
    """What a row may say of how it was made. What it leaves out matches any request."""

    format: Format | None = None
    sampling: Sampling | None = None
    sample: int | None = None
    template_args: dict[str, Any] | None = None


@dataclass(frozen=True)
class _RecordedRow:
    stated: _Stated
    effort: str | None
    """Its reasoning mode, if it states one."""
    response: Response

    def answers(self, request: Request, effort: str) -> bool:
        sampling = self.stated.sampling
        return (
            self.stated.format in (None, request.format)
            and (sampling is None or effective(sampling) == effective(request.sampling))
            and self.effort in (None, effort)
        )


class _Recording:
    """A file's rows, indexed by what they answer."""

    def __init__(self, responses: Iterable[StoredResponse]) -> None:
        self.by_conversation: dict[Hashable, list[_RecordedRow]] = defaultdict(list)
        self.by_question: dict[tuple[str, bool], list[_RecordedRow]] = defaultdict(list)
        """Rows with no conversation, by their text and whether they add a system prompt."""
        self.questions: set[str] = set()
        self.asked: dict[Hashable, tuple[Record, list[Turn]]] = {}
        self.efforts: set[str] = set()
        self.models: dict[str, str] = {}
        self.read_from: dict[str, None] = {}
        self.prompt_fields: dict[str, None] = {}
        self.without_field: Record | None = None
        by_record = groupby(responses, key=lambda stored: id(stored.record))
        for number, (_, of_one_record) in enumerate(by_record, 1):
            for stored in of_one_record:
                self._add(stored, number)

    def _add(self, stored: StoredResponse, number: int) -> None:
        record, asked, row = stored.record, stored.asked, _read_row(stored)
        turns = asked.turns
        if not (asked.text or "").strip():
            name = first_of(record.fields, ID_FIELDS) or f"of record {number}"
            turns = [Turn("user", f"(the prompt {name}, which is not in the file)")]
        key = _conversation(as_messages(turns))
        self.by_conversation[key].append(row)
        if key not in self.asked:
            labels = {name: record.get(name) for name in LABELS}
            self.asked[key] = replace(record, fields=labels), turns
        self.questions.add(squeezed(asked.text or ""))
        if asked.question is not None:
            for text in {squeezed(asked.question), squeezed(asked.text or "")}:
                self.by_question[text, turns[0].role == "system"].append(row)
        if row.effort and row.stated.format != "raw":
            self.efforts.add(row.effort)
        if (model := model_of(record)) is not None:
            self.models.setdefault(label_key(field_label(model)), field_label(model))
        self.read_from |= dict.fromkeys(filter(None, [stored.read_from]))
        self.prompt_fields |= dict.fromkeys(asked.fields)
        if not (asked.fields or stored.fault or "messages" in record.fields):
            self.without_field = self.without_field or record


class RecordedBackend(Backend):
    name = "recorded"

    def __init__(self, path: Path, settings: BackendSettings) -> None:
        self._path = path
        self._settings = settings
        self._found: dict[Hashable, list[Response]] = {}

    def identity(self) -> None:
        """None, as reading the file again costs no more than reading a cache."""

    def describe(self) -> dict[str, Any]:
        described = {"backend": self.name, "model": str(self._path)}
        # A file that cannot be read is reported by the tests, and the run is still recorded.
        with suppress(InputError):
            recording = self._recording
            prompts = ", ".join(recording.prompt_fields)
            asked = f"prompts from {prompts}" if prompts else "it holds no prompts"
            described["read_from"] = f"{', '.join(recording.read_from) or 'no field'}; {asked}"
        return described

    def prompts(self) -> list[Prompt]:
        """Every prompt that has a response here."""
        return [as_prompt(record, turns) for record, turns in self._recording.asked.values()]

    def samples_held(self, request: Request) -> int:
        return len(self._samples(request))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        for position, request in enumerate(requests):
            samples = self._samples(request)
            if request.sample >= len(samples):
                raise RequestError(self._explain_absence(request, len(samples)))
            yield position, samples[request.sample]

    @property
    def _recording(self) -> _Recording:
        if isinstance(self._read, InputError):
            raise self._read.with_traceback(None)
        return self._read

    @cached_property
    def _read(self) -> _Recording | InputError:
        """A refusal is kept too, so that a large file is not read again for every test."""
        settings = self._settings
        try:
            recording = _Recording(
                read_responses(
                    self._path, settings.text_field, settings.where, settings.prompt_field
                )
            )
        except InputError as error:
            return error
        if recording.without_field and recording.prompt_fields:
            return recording.without_field.error("this row has no prompt, and the others do.")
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
        conversation, effort = _conversation(request.messages), self._effort(request)
        arguments = json.dumps(dict(request.template_args), sort_keys=True, default=repr)
        key = conversation, request.format, request.sampling, effort, arguments
        if key not in self._found:
            fitting = (
                [row for row in rows if row.answers(request, effort)]
                for rows in self._candidates(request, conversation)
            )
            rows = next(filter(None, fitting), [])
            alike = [row for row in rows if row.stated.template_args == request.template_args]
            self._found[key] = _distinct(alike or rows)
        return self._found[key]

    def _candidates(self, request: Request, conversation: Hashable) -> Iterator[list[_RecordedRow]]:
        """The best first. A row with a bare prompt answers any conversation that ends in it."""
        recording, question = self._recording, squeezed(request.prompt)
        yield recording.by_conversation.get(conversation, [])
        yield recording.by_question.get((question, False), [])
        if request.messages[0].role != "system":
            yield recording.by_question.get((question, True), [])

    def _effort(self, request: Request) -> str:
        """The one mode whose rows answer. A suite that names none takes what the file holds."""
        asked, held = request.reasoning_effort or _LEAST, self._recording.efforts
        if asked in held or request.format == "raw" or request.reasoning_effort not in _ANY_MODE:
            return asked
        return min(held) if len(held) == 1 else _LEAST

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
        if squeezed(request.prompt) in recording.questions:
            modes = f" (it has {', '.join(sorted(recording.efforts))})" if recording.efforts else ""
            return f"{missing} with this conversation, format, sampling and reasoning mode{modes}."
        return f"{missing}."


def _read_row(stored: StoredResponse) -> _RecordedRow:
    record = stored.record
    given = {name: record.get(name) for name in _Stated.model_fields}
    try:
        stated = _Stated(**{name: value for name, value in given.items() if value != ""})
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        fix = "Rename it if it means something else."
        raise record.error(f"cannot use the field '{field}': {problem['msg']}. {fix}") from error
    details: dict[str, Any] = {"line": record.line}
    effort = None
    if record.has("reasoning_effort"):
        value = record.get("reasoning_effort")
        details["reasoning_effort"] = None if is_blank(value) else label_key(field_label(value))
        effort = details["reasoning_effort"] or _LEAST
    response = Response(
        stored.answer, stored.reasoning, stored.truncated, details=details, fault=stored.fault
    )
    return _RecordedRow(stated, effort, response)


def _distinct(rows: list[_RecordedRow]) -> list[Response]:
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


def _conversation(messages: Sequence[Message]) -> Hashable:
    return tuple(
        (message.role, squeezed(message.content), *(call.function for call in message.tool_calls))
        for message in messages
    )
