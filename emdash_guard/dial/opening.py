"""What `inspect` opens: a saved inspection, a text, or a run's responses, test by test."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from emdash_guard.dial.inspection import Inspection, load_inspection
from emdash_guard.errors import InputError
from emdash_guard.files.json_records import read_json_lines
from emdash_guard.files.record import Record
from emdash_guard.files.responses import RESPONSES_FILE, RUN_FILE
from emdash_guard.files.text_file import read_text
from emdash_guard.gate.record import Run, read_run
from emdash_guard.gate.result import Result
from emdash_guard.model.exchange import Request

_REQUEST = TypeAdapter(Request)
_ANSWER = TypeAdapter(tuple[str, list[str]])


@dataclass(frozen=True)
class Recorded:
    request: Request
    answer: str
    instruction: str | None
    fingerprint: str | None
    """Of the weights that wrote it, where the backend knew them."""


@dataclass(frozen=True)
class RunTest:
    name: str
    passed: bool
    responses: list[Recorded]
    """The test's worst examples come first."""


@dataclass(frozen=True)
class RunFolder:
    model: str
    tests: list[RunTest]
    """Failures come first."""


Opened = Inspection | RunFolder | str


def open_path(path: Path) -> Opened:
    """A saved inspection, a gate's run, or text to read as a response."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder.")
    if path.is_dir():
        return _open_run(path)
    if path.name in (RUN_FILE, RESPONSES_FILE):
        return _open_run(path.parent)
    if path.suffix.casefold() not in (".txt", ".md"):
        return load_inspection(path)
    if not (text := read_text(path).strip()):
        raise InputError(f"{path} is empty.")
    return text


def _open_run(folder: Path) -> RunFolder:
    run = read_run(folder)
    rows: dict[str, list[tuple[Request, str]]] = defaultdict(list)
    for record in read_json_lines(folder / RESPONSES_FILE):
        request, answer, users = _row(record)
        for test in users if answer.strip() and not record.get("fault") else ():
            rows[test].append((request, answer))
    tests = [
        # A Python test's later checks are numbered after a '#', and share its responses.
        _test(run, result, rows.get(key) or rows.get(key.rpartition("#")[0], []))
        for key, result in run.results.items()
    ]
    tests = sorted((test for test in tests if test.responses), key=lambda test: test.passed)
    if not tests:
        raise InputError(f"No test in {folder} has a response to read.")
    return RunFolder(run.model, tests)


def _row(record: Record) -> tuple[Request, str, list[str]]:
    try:
        request = _REQUEST.validate_python({**record.fields, "dial": None})
        answer, tests = _ANSWER.validate_python((record.get("response"), record.get("tests")))
    except ValidationError as error:
        raise record.error("this is not a response as a gate run writes it.") from error
    if not any(message.role == "user" for message in request.messages):
        raise record.error("this response has no prompt.")
    return request, answer, tests


def _test(run: Run, result: Result, rows: list[tuple[Request, str]]) -> RunTest:
    instructions = [group.instruction for group in result.groups if group.instruction]
    weights = run.backend.get("fingerprint")
    responses = [
        Recorded(
            request, answer, next(filter(request.prompt.endswith, instructions), None), weights
        )
        for request, answer in rows
    ]
    worst = {example.answer: rank for rank, example in enumerate(result.worst)}
    responses.sort(key=lambda recorded: worst.get(recorded.answer, len(result.worst)))
    return RunTest(f"{result.test}[{result.decoding}]", result.passed, responses)
