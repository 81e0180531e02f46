"""Tables that a JSON object holds a column a key, or a row a key, as pandas writes them."""

import json
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from emdash_guard.files.conversations import as_message
from emdash_guard.files.json_stream import JsonStream
from emdash_guard.files.record import Record, Wanted
from emdash_guard.files.scratch import scratch
from emdash_guard.files.text_file import open_text

_KEYS_SEEN = 200


def read_keyed_table(path: Path, wanted: Wanted) -> Iterator[Record] | None:
    """The rows of such a table, or None if the file is something else."""
    members = _outline(path)
    if not members:
        return None
    outer = list(members)
    inner = [list(cells) for _, _, cells in members.values()]
    kinds = {kind for kind, _, _ in members.values()}
    has_field = any(map(wanted, outer))
    if kinds == {"["}:
        firsts = [cells.get("0") for _, _, cells in members.values()]
        if not has_field and all(map(as_message, firsts)):
            return _by_row(path)
        is_even = len({size for _, size, _ in members.values()}) == 1
        has_text = any(isinstance(first, str) for first in firsts)
        return _by_column(path) if has_field and is_even and has_text else None
    if kinds != {"{"}:
        return None
    is_even = all(keys == inner[0] for keys in inner)
    if is_even and _are_numbers(inner[0]) and not (_are_numbers(outer) and len(outer) > 50):
        return _by_column(path)
    rows_have_field = any(
        wanted(name) and not _is_records(cell)
        for _, _, cells in members.values()
        for name, cell in cells.items()
    )
    if _are_numbers(outer) or (rows_have_field and not has_field and _are_alike(inner)):
        return _by_row(path)
    is_table = is_even and has_field and not rows_have_field and len(outer) > 1
    return _by_column(path) if is_table else None


def _outline(path: Path) -> dict[str, tuple[str, int, dict[str, Any]]] | None:
    """Of the first keys: whether each holds a list or an object, its size, and its first cells."""
    members = {}
    with open_text(path) as file:
        stream = JsonStream(path, file)
        if stream.peek() != "{":
            return None
        for key in islice(stream.keys(), _KEYS_SEEN):
            if (kind := stream.peek()) not in ("{", "["):
                return None
            size, cells = 0, {}
            for size, (name, cell) in enumerate(_cells(stream, skim=True), 1):
                if size <= _KEYS_SEEN:
                    cells[name] = cell if size == 1 or isinstance(cell, list) else None
            members[key] = kind, size, cells
        if len(members) < _KEYS_SEEN and stream.peek():
            return None
    return members


def _cells(stream: JsonStream, skim: bool = False) -> Iterator[tuple[str, Any]]:
    if stream.peek() == "[":
        return ((str(number), item) for number, (_, item) in enumerate(stream.items()))
    return ((key, _skim(stream) if skim else stream.value()) for key in stream.keys())  # noqa: SIM118


def _skim(stream: JsonStream, depth: int = 8) -> Any:
    """Pass over a value, which may hold a list that is larger than a record may be."""
    if stream.peek() != "{" or not depth:
        return stream.skim()
    for _ in stream.keys():  # noqa: SIM118 (not a dict)
        _skim(stream, depth - 1)
    return {}


def _are_numbers(keys: list[str]) -> bool:
    return bool(keys) and all(map(str.isdecimal, keys))


def _are_alike(rows: list[list[str]]) -> bool:
    return bool(set(rows[0]).intersection(*rows[1:]))


def _is_records(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) else None
    return isinstance(first, dict) and not as_message(first)


def _by_row(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        stream = JsonStream(path, file)
        stream.peek()
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            line, row = stream.line, stream.value()
            fields = row if isinstance(row, dict) else {"messages": row}
            yield Record({"key": key} | fields, path, line)


def _by_column(path: Path) -> Iterator[Record]:
    """A record's `line` is its row, from 1. The columns are turned into rows on disk."""
    with open_text(path) as file, scratch("cells (row, cell)") as database:
        stream = JsonStream(path, file)
        stream.peek()
        for name in stream.keys():  # noqa: SIM118 (not a dict)
            cells = (json.dumps([name, cell]) for _, cell in _cells(stream))
            database.executemany("INSERT INTO cells VALUES (?, ?)", enumerate(cells, 1))
        ordered = database.execute("SELECT row, cell FROM cells ORDER BY row, rowid")
        for number, row in groupby(ordered, key=lambda stored: stored[0]):
            yield Record(dict(json.loads(cell) for _, cell in row), path, number)
