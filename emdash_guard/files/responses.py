"""Reading responses that a model has already written."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.files.asked import Asked, read_asked
from emdash_guard.files.logs import asks_for_speakers, exchanges
from emdash_guard.files.record import MISSING, Record, peek
from emdash_guard.files.records import RECORD_SUFFIXES, read_records, unknown_format
from emdash_guard.files.replies import read_replies
from emdash_guard.files.selecting import Grouper, Where, selected, value_of
from emdash_guard.files.shapes import Shape, find_shape, reply_fields
from emdash_guard.files.text_file import read_text, suffix_of

RUN_FILE = "run.json"
RESPONSES_FILE = "responses.jsonl"
MARKERS_FILE = "run.markers.yaml"
MAX_GROUPS = 10_000
_PLAIN_SUFFIXES = (".txt", ".text", ".md", ".markdown", "")


@dataclass(frozen=True)
class StoredResponse:
    answer: str
    """Without the reasoning. Blank when the model gave no answer, or the row failed."""
    reasoning: str
    record: Record
    """Every field as stored, and the place in the file."""
    truncated: bool = False
    fault: str | None = None
    """Why the row holds no answer: an error, a filter, an abnormal finish."""
    read_from: str = ""
    """The field that held the answer, in words. Blank for a failed row, and for a text file."""
    shape: Shape = field(default_factory=Shape)
    prompt_field: str | None = None
    skipped: str | None = None
    """Why the row was never meant to hold a reply, such as that it only calls a tool."""

    @cached_property
    def asked(self) -> Asked:
        """Read on first use, so that counting alone is never stopped by an unclear prompt."""
        return read_asked(self.record, self.shape, self.prompt_field)

    @property
    def prompt(self) -> str | None:
        """What was asked (of a conversation, the last user turn), if the record says."""
        return self.asked.text


def read_responses(
    path: Path | str,
    text_field: str | None = None,
    where: Where = (),
    prompt_field: str | None = None,
    by: str | None = None,
    *,
    with_skipped: bool = False,
) -> Iterator[StoredResponse]:
    """Yield the responses in a file or run folder, in flat memory. Finding none is an error.

    `by` is the field by which the caller will group them. `with_skipped` also yields the rows
    that were never meant to hold a reply.
    """
    path = responses_file(Path(path))
    is_plain = suffix_of(path) in _PLAIN_SUFFIXES
    if is_plain:
        records = iter([Record({"text": read_text(path)}, path, 1)])
    elif suffix_of(path) in RECORD_SUFFIXES:
        records = read_records(path, reply_fields(text_field))
    else:
        raise unknown_format(path, (*RECORD_SUFFIXES, ".txt", ".md"))
    # A field that the user names is one of the rows as they stand.
    records = records if text_field or asks_for_speakers(where, by) else exchanges(records)
    head, records = peek(selected(records, where, path, "responses"))
    shape = find_shape(head, text_field, prompt_field)
    if prompt_field:
        read_asked(head[0], shape, prompt_field)
    for record in records:
        for reply in read_replies(record, shape):
            yield StoredResponse(
                reply.answer,
                reply.reasoning,
                record,
                reply.truncated,
                reply.fault,
                "" if is_plain else reply.read_from,
                shape,
                prompt_field,
            )


def responses_file(path: Path) -> Path:
    """The file itself, or that of a run which is named by its folder or its record."""
    if path.name == RUN_FILE and (path.parent / RESPONSES_FILE).is_file():
        path = path.parent
    if path.is_dir() and not (path / RESPONSES_FILE).is_file():
        raise InputError(f"{path}: this folder has no {RESPONSES_FILE}. Name the files in it.")
    return path / RESPONSES_FILE if path.is_dir() else path


def run_markers(source: Path) -> list[Path]:
    """The markers file of the run that a source names, if it is a run and has one."""
    folder = source.parent if source.name in (RUN_FILE, RESPONSES_FILE) else source
    return [folder / MARKERS_FILE] if (folder / MARKERS_FILE).is_file() else []


def grouped_responses(
    paths: Sequence[Path],
    text_field: str | None = None,
    where: Where = (),
    by: str | None = None,
    prompt_field: str | None = None,
    *,
    with_skipped: bool = False,
) -> Iterator[tuple[str, StoredResponse]]:
    """Each response with its group's name: its value of the field `by`, or else its file's name."""
    times_given = Counter(path.resolve() for path in paths)
    names = Counter(path.name for path in paths)
    grouper = Grouper(by or "", MAX_GROUPS)
    for path in paths:
        if times_given[path.resolve()] > 1:
            raise InputError(f"{path}: this file is given twice.")
        responses = read_responses(
            path, text_field, where, prompt_field, by, with_skipped=with_skipped
        )
        if by is None:
            name = path.name if path.name and names[path.name] == 1 else str(path)
            yield from ((name, response) for response in responses)
            continue
        found, first = False, None
        for response in responses:
            first = first or response.record
            found = found or value_of(response.record, by) is not MISSING
            yield grouper.name(response.record), response
        if first and not found:
            problem = f"no record has the field {by!r} of --by. {first.suggest(by)}"
            raise InputError(f"{first.path}: {problem}")
