"""`score --rows`: each row of the input, written out again with the counts of its replies.

A log's replies are not read in the order of its rows, and some rows have none. So the counts are
kept on disk, and the files are then read a second time, row by row.
"""

import base64
import json
import re
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, time
from itertools import chain, count
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError
from emdash_guard.files import check_new_file, scratch, write_lines
from emdash_guard.markers.document import Document, Unit, is_answer
from emdash_guard.markers.language import ENGLISH, language_of
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.mojibake import hides_marks
from emdash_guard.records.formats import shards
from emdash_guard.records.record import Record, field_key
from emdash_guard.records.replies import StoredResponse
from emdash_guard.records.responses import read_rows, responses_file

FORMAT = 1
ANSWERED, NOT_COUNTED = "answered", "not counted"
_FIELD = "habits"
_READS_AS_A_LINE_END = re.compile("[\x85\u2028\u2029]")


class RowWriter:
    """Takes each reply as it is counted, and then writes the rows."""

    def __init__(
        self, database: sqlite3.Connection, markers: Sequence[Marker], units: Sequence[Unit]
    ) -> None:
        self._database = database
        self._markers = markers
        self._units = list(dict.fromkeys(units))
        self.field = _FIELD
        """The field that holds the counts. No row of the input has it."""
        self.statuses = Counter[str]()
        """How many rows were written, by their status."""

    def add(self, response: StoredResponse, answer: Document) -> None:
        status, note = _status(response, answer)
        language = language_of(answer.prose.text)
        is_foreign = language not in (None, ENGLISH)

        def marks(marker: Marker) -> int | None:
            """None where a zero would not show that the reply is free of the habit."""
            is_blind = (marker.english_only and is_foreign) or (
                marker.guarded and status == "garbled"
            )
            return answer.count(marker) or (
                0 if is_answer(answer, marker) and not is_blind else None
            )

        reply: dict[str, object] = {
            "status": status,
            "note": note or (f"it is in {language}" if is_foreign else ""),
            "field": response.place.field if response.place else response.read_from,
            "truncated": response.truncated,
            **{unit: answer.size(unit) for unit in self._units},
            "counts": {marker.name: marks(marker) for marker in self._markers},
        }
        row = *_key(response.record), json.dumps(reply)
        self._database.execute("INSERT INTO replies VALUES (?, ?, ?)", row)

    def lines(
        self, sources: Sequence[Path], text_field: str | None, has_where: bool
    ) -> Iterator[str]:
        def rows() -> Iterator[Record]:
            return chain.from_iterable(read_rows(one, text_field, verbatim=True) for one in sources)

        names = (field_key(str(name).partition(".")[0]) for row in rows() for name in row.fields)
        taken = {name for name in names if name.startswith(_FIELD)}
        choices = chain([_FIELD], (f"{_FIELD}_{number}" for number in count(2)))
        self.field = next(name for name in choices if field_key(name) not in taken)
        self._database.execute("CREATE INDEX by_row ON replies (path, number)")
        query = "SELECT reply FROM replies WHERE path = ? AND number = ? ORDER BY rowid"
        for row in rows():
            replies = [json.loads(reply) for (reply,) in self._database.execute(query, _key(row))]
            habits = self._of_row(row, replies, has_where)
            self.statuses[habits["status"]] += 1
            line = json.dumps(
                {**row.fields, self.field: habits}, ensure_ascii=False, default=_as_text
            )
            yield _READS_AS_A_LINE_END.sub(lambda end: f"\\u{ord(end[0]):04x}", line)

    def _of_row(self, row: Record, found: list[dict[str, Any]], has_where: bool) -> dict[str, Any]:
        """The totals of a row. It has the status of its first reply that is not a plain answer."""
        replies = [reply for reply in found if reply["status"] != NOT_COUNTED]
        why = "it holds no reply" + ", or --where left it out" * has_where
        ranked = sorted(replies or found, key=lambda r: (r["status"] == ANSWERED, not r["note"]))
        first = ranked[0] if ranked else {"status": NOT_COUNTED, "note": why}

        def total(name: str) -> int | None:
            counts = [r["counts"][name] for r in replies if r["words"] or r["counts"][name]]
            return sum(filter(None, counts)) or (0 if counts and None not in counts else None)

        return {
            "format": FORMAT,
            "source": row.where,
            "status": first["status"],
            "note": first["note"],
            **{unit: sum(reply[unit] for reply in replies) for unit in self._units},
            "counts": {marker.name: total(marker.name) for marker in self._markers},
            "replies": replies,
        }


@contextmanager
def writing_rows(
    out: Path,
    files: Sequence[Path],
    markers: Sequence[Marker],
    units: Sequence[Unit],
    *,
    text_field: str | None,
    has_where: bool,
    force: bool,
) -> Iterator[RowWriter]:
    """Refuse a bad `out` at once, and write it, whole or not at all, when the block ends."""
    sources = [responses_file(file) for file in files]
    if out.suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(f"--rows writes JSON Lines, so give it a name such as {out.stem}.jsonl.")
    if folder := next((s for s in sources if s.resolve() in out.resolve().parents), None):
        raise InputError(f"{out} would be read as part of {folder}. Write it outside that folder.")
    before = _inputs(sources)
    check_new_file(out, force=force, inputs=before)

    def checked(lines: Iterator[str]) -> Iterator[str]:
        yield from lines
        if _inputs(sources) != before:
            raise InputError("The input changed while it was being read. Score a copy of it.")
        check_new_file(out, force=force)  # it may have appeared in the meantime

    with scratch("replies (path, number, reply)") as database:
        writer = RowWriter(database, markers, units)
        yield writer
        write_lines(out, checked(writer.lines(sources, text_field, has_where)))


def _inputs(sources: Sequence[Path]) -> dict[Path, tuple[int, int]]:
    """Each file that is read, with its size and the time at which it last changed."""
    found = {}
    for path in chain.from_iterable(shards(one) if one.is_dir() else [one] for one in sources):
        if path in found:
            raise InputError(f"{path}: this file is given twice.")
        if path.is_file():
            found[path] = path.stat().st_size, path.stat().st_mtime_ns
        elif path.exists():
            raise InputError(f"{path}: --rows reads its input twice, so save this as a file.")
    return found


def _key(record: Record) -> tuple[str, int]:
    return ascii(str(record.path)), record.number


def _status(response: StoredResponse, answer: Document) -> tuple[str, str]:
    """What kind of reply it is, and the reason where there is one."""
    if response.skipped:
        return NOT_COUNTED, response.skipped
    if response.fault:
        return "failed", response.fault
    if not answer.text.strip():
        return "reasoning only" if response.reasoning.strip() else "empty", ""
    if sign := hides_marks(answer.text):
        return "garbled", f"it holds {sign}"
    return ANSWERED if answer.has_words else "no prose", ""


def _as_text(value: object) -> object:
    """For the values in Parquet that JSON has no type for."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            return {"base64": base64.b64encode(value).decode()}
    return value.isoformat() if isinstance(value, date | time) else str(value)
