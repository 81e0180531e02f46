"""The stages that are compared: models, run folders, files, or groups within a file."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from emdash_guard import shipped
from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.generate import Progress, ResponseGenerator
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import InputError, did_you_mean
from emdash_guard.files import suffix_of
from emdash_guard.gate.run_folder import response_row
from emdash_guard.model.checkpoint import find_checkpoint, recording
from emdash_guard.model.request import DEFAULT_SAMPLING, Effort, Format, Request, Response
from emdash_guard.records.fields import Shape, known_shape
from emdash_guard.records.formats import RECORD_SUFFIXES
from emdash_guard.records.prompts import read_prompts
from emdash_guard.records.record import Record
from emdash_guard.records.replies import StoredResponse
from emdash_guard.records.selecting import Where, label_key, selected


def stored_path(source: str) -> Path | None:
    """Where the source's responses are stored, or None if it names a model."""
    path = Path(source).expanduser()
    if suffix_of(path) in RECORD_SUFFIXES and not path.exists():
        raise InputError(f"{source}: no such file.")
    return recording(source)


def stage_names(sources: Sequence[str]) -> list[str]:
    """Short names where they differ. A source that is given again is numbered."""
    short = [Path(source).name or source for source in sources]
    names = short if len(set(short)) == len(set(sources)) else list(sources)
    repeats = [names[:at].count(name) for at, name in enumerate(names)]
    return [f"{name} ({n + 1})" if n else name for name, n in zip(names, repeats, strict=True)]


def grouped_stages(
    read: Callable[[], Iterator[tuple[str, StoredResponse]]], by: str, groups: Sequence[str]
) -> Iterator[tuple[str, StoredResponse]]:
    """The responses of the named groups in that order, or of every group if none is named."""
    if not groups:
        yield from read()
        return
    if len({label_key(group) for group in groups}) != len(groups):
        raise InputError("--groups names a group twice.")
    for group in groups:
        others: dict[str, None] = {}
        found = False
        for name, response in read():
            if label_key(name) == label_key(group):
                found = True
                yield name, response
            else:
                others[name] = None
        if not found:
            fix = did_you_mean(group, list(others)[:50])
            raise InputError(f"--groups: no record has {by}={group}. {fix}")


# Generating a model's responses for a comparison.


@dataclass(frozen=True)
class Generation:
    """How a model's responses are generated."""

    prompts: Path | None = None
    """Each is asked in chat and in raw format. The default is the built-in essay prompts in chat,
    and the essays' first words in raw format."""
    prompt_field: str | None = None
    samples: int = 5
    max_tokens: int = 256
    reasoning_effort: Effort = "default"
    cache: Path | None = None


class ModelSource:
    """A model to compare. Its files and prompts are checked before anything is generated."""

    def __init__(self, settings: BackendSettings, generation: Generation, where: Where) -> None:
        self._backend = open_backend(settings)
        self._cache = generation.cache
        self._name = Path(settings.model)
        formats: Sequence[Format] = ("chat", "raw") if has_chat_template(settings) else ("raw",)
        asked = [request for form in formats for request in _requests(generation, form)]
        if not asked:
            raise InputError(
                f"{settings.model} has no chat template, so it cannot be asked conversations. "
                "Give it plain prompts."
            )
        rows = (self._record(request, labels, at) for at, (request, labels) in enumerate(asked))
        kept = selected(rows, where, f"the prompts for {settings.model}", "prompts")
        self._asked = [asked[row.line] for row in kept]

    def responses(self, progress: Progress | None = None) -> Iterator[StoredResponse]:
        generator = ResponseGenerator(self._backend, self._cache)
        try:
            responses = generator.respond([request for request, _ in self._asked], progress)
        finally:
            generator.close()
        for (request, labels), response in zip(self._asked, responses, strict=True):
            record = self._record(request, labels, 0, response)
            shape = known_shape(record) or Shape()
            yield StoredResponse(
                response.answer, response.reasoning, record, response.truncated, shape=shape
            )

    def _record(
        self, request: Request, labels: dict[str, Any], line: int, response: Response | None = None
    ) -> Record:
        return Record(response_row(request, response or Response("")) | labels, self._name, line)


def _requests(generation: Generation, form: Format) -> Iterator[tuple[Request, dict[str, Any]]]:
    own = shipped.SUITES / "prompts" / ("essays.yaml" if form == "chat" else "completions.yaml")
    field = generation.prompt_field if generation.prompts else None
    listed = read_prompts(generation.prompts or own, prompt_field=field)
    prompts = {prompt.turns: prompt for prompt in listed}
    for turns, prompt in prompts.items():
        if form == "raw" and len(turns) > 1:
            continue
        effort = generation.reasoning_effort if form == "chat" else None
        request = Request(turns, form, DEFAULT_SAMPLING, generation.max_tokens, effort)
        labels: dict[str, Any] = {"tags": list(prompt.tags), "category": prompt.category}
        if generation.prompts is None:
            labels["lang"] = prompt.tags[0]
        yield from ((replace(request, sample=n), labels) for n in range(generation.samples))


def has_chat_template(settings: BackendSettings) -> bool:
    """Read from the files, so that a cached run need not import transformers."""
    folder = find_checkpoint(settings.model, trust_remote_code=settings.trust_remote_code).tokenizer
    if (folder / "chat_template.jinja").is_file():
        return True
    config = folder / "tokenizer_config.json"
    try:
        return config.is_file() and bool(json.loads(config.read_bytes()).get("chat_template"))
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"cannot read {config}: {error}") from error
