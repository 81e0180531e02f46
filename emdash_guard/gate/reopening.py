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
from emdash_guard.markers.built_in import with_built_in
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
    markers = folder / MARKERS_FILE
    own = read_markers(markers) if markers.is_file() else {}
    return OpenedRun(run, responses, with_built_in(own))


def _row(record: Record) -> tuple[Request, str, list[str]]:
    try:
        request = _REQUEST.validate_python({**record.fields, "dial": None})
        answer, tests = _ANSWER.validate_python((record.get("response"), record.get("tests")))
    except ValidationError as error:
        raise record.error("this is not a response as a gate run writes it.") from error
    if not any(message.role == "user" for message in request.messages):
        raise record.error("this response has no prompt.")
    return request, answer, tests
