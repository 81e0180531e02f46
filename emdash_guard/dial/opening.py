"""What `inspect` opens: a saved inspection, a text, or a run's responses, test by test."""

from dataclasses import dataclass
from pathlib import Path

from emdash_guard.dial.inspection import Inspection, load_inspection
from emdash_guard.errors import InputError
from emdash_guard.files.json_records import read_json_lines
from emdash_guard.files.responses import RESPONSES_FILE, RUN_FILE
from emdash_guard.files.text_file import read_text
from emdash_guard.gate.reopening import OpenedRun, open_run
from emdash_guard.markers.marker import Marker
from emdash_guard.model.exchange import Request


@dataclass(frozen=True)
class Recorded:
    request: Request
    answer: str
    instruction: str | None
    fingerprint: str | None
    """Of the weights that wrote it, where the backend knew them."""
    marker: Marker | None = None
    """The test's. A run of the first release did not keep its own markers' definitions."""
    model: str = "another model"
    reasoning: str = ""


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
    opened = open_run(folder)
    reasoning = {
        (str(row.get("prompt")), str(row.get("response"))): str(row.get("reasoning") or "")
        for row in read_json_lines(folder / RESPONSES_FILE)
    }
    tests = [_test(opened, key, reasoning) for key, rows in opened.responses.items() if rows]
    if not tests:
        raise InputError(f"No test in {folder} has a response to read.")
    return RunFolder(opened.run.model, sorted(tests, key=lambda test: test.passed))


def _test(opened: OpenedRun, key: str, reasoning: dict[tuple[str, str], str]) -> RunTest:
    run, result = opened.run, opened.run.results[key]
    marker = opened.markers.get(result.marker)
    instructions = [group.instruction for group in result.groups if group.instruction]
    weights = run.backend.get("fingerprint")
    responses = [
        Recorded(
            request,
            answer,
            next(filter(request.prompt.endswith, instructions), None),
            weights,
            marker,
            run.model,
            reasoning.get((request.prompt, answer), ""),
        )
        for request, answer in opened.responses[key]
    ]
    worst = {example.answer: rank for rank, example in enumerate(result.worst)}
    responses.sort(key=lambda recorded: worst.get(recorded.answer, len(result.worst)))
    return RunTest(f"{result.test}[{result.decoding}]", result.passed, responses)
