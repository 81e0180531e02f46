"""A run folder read back whole: each test's requests and answers, and the run's own markers."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from emdash_guard.files.json_records import read_json_lines
from emdash_guard.files.markers import read_markers
from emdash_guard.files.record import Record
from emdash_guard.files.responses import MARKERS_FILE, RESPONSES_FILE
from emdash_guard.gate.record import Run, read_run, run_file
from emdash_guard.gate.result import Example
from emdash_guard.markers.built_in import with_built_in
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.model.exchange import Request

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
