"""A run's folder: `run.json` holds the verdicts, and `responses.jsonl` what they rest on."""

import json
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import Field, TypeAdapter, ValidationError

from emdash_guard import __version__
from emdash_guard.backends.base import Spending
from emdash_guard.backends.recorded import RecordedReply
from emdash_guard.config.markers import read_markers
from emdash_guard.config.problems import first_problem
from emdash_guard.errors import InputError
from emdash_guard.gate.result import Example, Result, Stored
from emdash_guard.markers.built_in import with_built_in
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.model.digests import digest
from emdash_guard.model.request import Request, Response
from emdash_guard.records.json_formats import read_json_lines
from emdash_guard.records.prompts import LABELS
from emdash_guard.records.record import Record
from emdash_guard.records.responses import MARKERS_FILE, RESPONSES_FILE, RUN_FILE

# A run folder: `run.json` holds the verdicts, and `responses.jsonl` what they rest on.

VERSION = 1
KEPT_BASELINE_FILE = "previous-run.json"


class BaselineUsed(Stored):
    path: str
    model: str
    started: datetime
    unused: int
    """Its tests that this run did not have."""
    kept: bool = False
    """This run was written over it, and it lies beside this one as `previous-run.json`."""
    all_samples: bool = False
    model_options: list[str] = Field(default_factory=list)
    new_habits: list[str] = Field(default_factory=list)
    """What this run overuses against it, and no test counts, in sentences."""
    examples: dict[str, Example] = Field(default_factory=dict)
    """By failed test, its answer to the prompt of that test's worst example."""


class Run(Stored):
    format: int = VERSION
    emdash_guard: str = __version__
    started: datetime
    model: str
    backend: dict[str, Any]
    quick: bool
    passed: bool
    """Every verdict passed, and so did the whole pytest run."""
    generated: int
    reused: int
    results: dict[str, Result]
    """By pytest's id for the test."""
    errors: dict[str, str]
    """Tests that ended without a verdict, and why."""
    baseline: BaselineUsed | None = None
    finished: bool = True
    """False in the record that a run leaves while it is under way."""
    saved: bool = True
    """False if its tests passed and its folder could not be written whole."""
    partial: str | None = None
    """Which of the gate's tests did not run."""
    all_samples: bool = False
    spent: Spending | None = None
    arguments: list[str] = Field(default_factory=list)
    """Those of pytest that chose its tests."""
    model_options: list[str] = Field(default_factory=list)
    """Those that said how to reach, load and steer the model."""

    @property
    def selection(self) -> list[str]:
        """Arguments that choose them again. A run of the first release names only its files."""
        return self.arguments or list(dict.fromkeys(key.partition("::")[0] for key in self.results))

    @property
    def has_weights(self) -> bool:
        return self.backend.get("backend") in ("transformers", "vllm")


def response_row(request: Request, response: Response) -> dict[str, Any]:
    """A line of `responses.jsonl`. The recorded backend can replay it."""
    asked = request.as_data()
    return {
        "id": digest(asked)[:16],
        "prompt": request.prompt,
        "response": response.answer,
        **asked,
        **{key: value for key, value in vars(response).items() if key != "answer"},
    }


def logged_row(reply: RecordedReply) -> dict[str, Any]:
    """A line of `responses.jsonl` for a reply that no test asked for, with what its row stated."""
    prompt, response = reply.prompt, reply.response
    stated = {
        **reply.stated.model_dump(),
        **prompt.model_dump(include=set(LABELS)),
        **vars(response),
        "reasoning_effort": reply.effort,
        "expected_answer": prompt.expected and prompt.expected.as_typed(),
        "answer": None,
    }
    return {
        "id": f"{reply.number:016x}",
        "prompt": prompt.text,
        "response": response.answer,
        "messages": [turn.as_data() for turn in prompt.turns],
        **{key: value for key, value in stated.items() if value not in (None, ())},
    }


def run_file(path: Path) -> Path:
    return path / RUN_FILE if path.is_dir() else path


def read_run(path: Path) -> Run:
    """Read a run folder, or its `run.json` alone."""
    file = run_file(path)
    try:
        stored = json.loads(file.read_bytes())
        if isinstance(stored, dict) and stored.get("format") in range(VERSION + 1, 1000):
            raise InputError(f"{file} has run format {stored['format']}. Upgrade emdash-guard.")
        return Run.model_validate(stored)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}. Give a run folder.") from error
    except (ValueError, RecursionError) as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{file} is damaged, or is not an emdash-guard run ({cause}).") from error


# A run folder read back whole: each test's requests and answers, and the run's own markers.

_REQUEST = TypeAdapter(Request)
_ANSWER = TypeAdapter(tuple[str, list[str]])


@dataclass(frozen=True)
class OpenedRun:
    run: Run
    responses: dict[str, list[tuple[Request, str]]]
    """Those with an answer, under the keys of `run.results`."""
    markers: dict[str, Marker]
    """The built-in ones, and the run's own."""


def open_run(path: Path) -> OpenedRun:
    run, folder = read_run(path), run_file(path).parent
    rows: dict[str, list[tuple[Request, str]]] = defaultdict(list)
    for record in read_json_lines(folder / RESPONSES_FILE):
        request, answer, users = _row(record)
        for test in users if answer.strip() and not record.get("fault") else ():
            rows[test].append((request, answer))
    # A Python test's later checks are numbered after a '#', and share its responses.
    responses = {key: rows.get(key) or rows.get(key.rpartition("#")[0], []) for key in run.results}
    return OpenedRun(run, responses, _markers(folder))


def earlier_answers(run: Run, folder: Path, baseline: Path) -> dict[str, Example]:
    """By failed test, what the run in `baseline` answered to the prompt of its worst example."""
    earlier, markers, found = open_run(baseline), _markers(folder), {}
    named = {(r.suite, r.test, r.decoding): key for key, r in earlier.run.results.items()}
    for key, result in run.results.items():
        rows = earlier.responses.get(
            named.get((result.suite, result.test, result.decoding), ""), []
        )
        marker = markers.get(result.marker)
        for worst in result.worst[: not result.passed]:
            # Its first, and not its cleanest, which would flatter it.
            if marker and (answer := next((a for r, a in rows if r.prompt == worst.prompt), None)):
                spans = Document(answer, result.counting).spans(marker)
                found[key] = Example(
                    group=worst.group, prompt=worst.prompt, answer=answer, spans=spans
                )
    return found


def _markers(folder: Path) -> dict[str, Marker]:
    file = folder / MARKERS_FILE
    return with_built_in(read_markers(file) if file.is_file() else {})


def _row(record: Record) -> tuple[Request, str, list[str]]:
    try:
        request = _REQUEST.validate_python({**record.fields, "dial": None})
        answer, tests = _ANSWER.validate_python((record.get("response"), record.get("tests")))
    except ValidationError as error:
        raise record.error("this is not a response as a gate run writes it.") from error
    if not any(message.role == "user" for message in request.messages):
        raise record.error("this response has no prompt.")
    return request, answer, tests
