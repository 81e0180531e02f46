"""The backend that answers from a file of responses made earlier."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from emdash_guard.backends.base import Backend
from emdash_guard.errors import RequestError
from emdash_guard.files.prompts import Message
from emdash_guard.files.responses import StoredResponse, read_responses
from emdash_guard.model.digests import effective
from emdash_guard.model.exchange import Format, Request, Response, Sampling

Conversation = tuple[tuple[str, str], ...]


class _Stated(BaseModel):
    """What a row may say of how it was made. What it leaves out matches any request."""

    format: Format | None = None
    sampling: Sampling | None = None
    sample: int | None = None
    truncated: bool | None = None


@dataclass(frozen=True)
class _Row:
    conversation: Conversation | None
    stated: _Stated
    response: Response

    def answers(self, request: Request) -> bool:
        sampling = self.stated.sampling
        return (
            self.stated.format in (None, request.format)
            and (sampling is None or effective(sampling) == effective(request.sampling))
            and self.conversation in (None, _conversation(request.messages))
        )

    def repeats(self, other: "_Row") -> bool:
        """Whether both are one sample, written twice or under two token budgets."""
        short, long = sorted((self.response.answer, other.response.answer), key=len)
        same_number = self.stated.sample is not None and self.stated.sample == other.stated.sample
        return same_number and long.startswith(short.rstrip("\ufffd"))


class RecordedBackend(Backend):
    name = "recorded"

    def __init__(self, path: Path) -> None:
        self._path = path

    def identity(self) -> None:
        """None, as reading the file again costs no more than reading a cache."""

    def describe(self) -> dict[str, Any]:
        return {"backend": self.name, "model": str(self._path)}

    def samples_held(self, request: Request) -> int:
        return len(self._samples(request))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        for position, request in enumerate(requests):
            samples = self._samples(request)
            if request.sample >= len(samples):
                raise RequestError(self._explain_absence(request, len(samples)))
            yield position, samples[request.sample].response

    @cached_property
    def _rows(self) -> dict[str, list[_Row]]:
        rows = defaultdict(list)
        for stored in read_responses(self._path):
            if stored.prompt is None:
                raise stored.record.error("this row has no 'prompt', so it answers nothing.")
            rows[_squeezed(stored.prompt)].append(_read_row(stored))
        return dict(rows)

    def _samples(self, request: Request) -> list[_Row]:
        samples: list[_Row] = []
        for row in self._rows.get(_squeezed(request.prompt), []):
            if row.answers(request) and not any(map(row.repeats, samples)):
                samples.append(row)
        return sorted(samples, key=lambda row: row.stated.sample or 0)

    def _explain_absence(self, request: Request, held: int) -> str:
        if held:
            return f"{self._path} has no sample {request.sample + 1} of {request.excerpt}."
        missing = f"{self._path} has no response to the prompt {request.excerpt}"
        if _squeezed(request.prompt) in self._rows:
            return f"{missing} with this conversation, format and sampling."
        return f"{missing}."


def _read_row(stored: StoredResponse) -> _Row:
    record = stored.record
    given = {name: record.get(name) for name in _Stated.model_fields}
    try:
        stated = _Stated(**{name: value for name, value in given.items() if value != ""})
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise record.error(f"cannot use the field '{field}': {problem['msg']}.") from error
    response = Response(
        stored.answer, stored.reasoning, bool(stated.truncated), details={"line": record.line}
    )
    return _Row(_stated_conversation(stored), stated, response)


def _stated_conversation(stored: StoredResponse) -> Conversation | None:
    turns = stored.record.get("messages") or stored.record.get("prompt")
    if not isinstance(turns, list):
        return None
    if not all(isinstance(t, dict) and isinstance(t.get("content"), str) for t in turns):
        raise stored.record.error("each of the messages needs a 'role' and text as 'content'.")
    asked = turns[:-1] if turns and turns[-1].get("role") == "assistant" else turns
    return tuple((turn.get("role"), _squeezed(turn["content"])) for turn in asked)


def _conversation(messages: Sequence[Message]) -> Conversation:
    return tuple((message.role, _squeezed(message.content)) for message in messages)


def _squeezed(text: str) -> str:
    return " ".join(text.split())
