"""Reading the rows of JSON files of any size, however they are laid out."""

import json
import re
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TextIO

from emdash_guard.errors import InputError
from emdash_guard.files import MAX_RECORD_CHARS, open_text, read_lines, record_too_long, scratch
from emdash_guard.records.conversations import as_message
from emdash_guard.records.fields import known_shape
from emdash_guard.records.record import Record, Wanted, as_record, first_of

_CHUNK = 1 << 16
# A value that fails or ends this close to the buffer's end may only be cut off, so more is read.
_MARGIN = 16
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)


def invalid_json(where: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{where}: the JSON is nested too deeply.")
    problem = str(error)
    if isinstance(error, json.JSONDecodeError):
        text = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        problem = f"{error.msg.removesuffix(' at')} at {repr(text) if text else 'the line end'}"
    return InputError(f"{where}: not valid JSON ({problem}).")


class JsonStream:
    """Reads a JSON file of any size, one value at a time.

    Python's own decoder parses each value. Unlike ijson, it lets records and errors keep their line
    numbers, and it accepts the `NaN` that Python programs write.
    """

    def __init__(self, path: Path, file: TextIO) -> None:
        self.line = 1
        self._path = path
        self._file = file
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                if not (cut and self._refill()):
                    self._advance(error.pos)
                    raise invalid_json(self._where, error) from None
            except (ValueError, RecursionError) as error:
                raise invalid_json(self._where, error) from None
            else:
                if not (self._near_end(end) and self._refill()):
                    self._advance(end)
                    return value

    def items(self) -> Iterator[tuple[int, Any]]:
        """The line and value of each item of the list that starts here."""
        for _ in self._members("]"):
            yield self.line, self.value()

    def skim(self) -> Any:
        """Read a value. If it is a list, keep only its first item."""
        if self.peek() != "[":
            return self.value()
        items = self.items()
        _, first = next(items, (0, None))
        deque(items, maxlen=0)
        return [first]

    def keys(self) -> Iterator[str]:
        """Each key of the object that starts here. The caller reads its value."""
        for _ in self._members("}"):
            key = str(self.value())
            self._expect(":")
            yield key

    @property
    def _where(self) -> str:
        return f"{self._path}:{self.line}"

    def _members(self, closer: str) -> Iterator[None]:
        self._at += 1
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self._expect(",")
        self._at += 1

    def _expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            problem = f"expected '{character}'" if found else "the file ends too soon"
            raise invalid_json(self._where, ValueError(problem))
        self._at += 1

    def _near_end(self, position: int) -> bool:
        return position + _MARGIN > len(self._buffer)

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _refill(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_RECORD_CHARS:
            raise record_too_long(self._where)
        more = self._file.read(max(_CHUNK, min(held, MAX_RECORD_CHARS - held)))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


# Tables stored as one JSON object, with a key for each column or each row, as pandas writes them.

_KEYS_SEEN = 200


def read_keyed_table(path: Path, wanted: Wanted) -> Iterator[Record] | None:
    """The rows of a table with a key for each column or row, or None if the file is not one."""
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
    """For each of the first keys: its value's opening bracket, size and first cells."""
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
    """Skip a value without reading it whole, since a list in it may be larger than a record."""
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


# Records in JSON and JSON Lines files, and in inspect-ai's archives of JSON.

_MAX_DEPTH = 32

Keys = tuple[str, ...]


def read_json_lines(path: Path) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if line.isspace():
            continue
        try:
            # Joining files leaves their byte-order marks in the middle.
            value = json.loads(line.removeprefix("\ufeff"), strict=False)
        except (ValueError, RecursionError) as error:
            problem = invalid_json(f"{path}:{number}", error)
            fix = "Put one whole record on each line, or name the file .json."
            raise InputError(f"{problem} {fix}") from None
        yield as_record(value, path, number)


def read_json(path: Path, wanted: Wanted) -> Iterator[Record]:
    """The items of the file's list of records, or else its top-level values."""
    if (table := read_keyed_table(path, wanted)) is not None:
        yield from table
        return
    chosen, columns = _find_list(path, wanted)
    with open_text(path) as file:
        stream = JsonStream(path, file)
        while stream.peek():
            if chosen is None:
                line = stream.line
                yield as_record(stream.value(), path, line)
                continue
            for keys in _leaves(stream):
                if keys != chosen or stream.peek() != "[":
                    stream.skim()
                    continue
                for line, item in stream.items():
                    if columns and not (isinstance(item, list) and len(item) == len(columns)):
                        raise InputError(f"{path}:{line}: expected a row of {len(columns)} cells.")
                    row = dict(zip(columns, item, strict=True)) if columns else item
                    yield as_record(row, path, line)


def read_eval(path: Path) -> Iterator[Record]:
    """The samples of an inspect-ai log. A record's `line` is its place in the archive, from 1."""
    if sys.version_info >= (3, 14):
        import zipfile

        from compression.zstd import ZstdError
    else:
        from backports.zstd import ZstdError, zipfile
    try:
        with zipfile.ZipFile(path) as archive:
            # A sample that was run again is stored twice. The later one is used.
            members = {member.filename: member for member in archive.infolist()}
            names = [n for n in members if n.startswith("samples/") and n.endswith(".json")]
            for number, name in enumerate(names, 1):
                if members[name].file_size > MAX_RECORD_CHARS:
                    raise record_too_long(f"{path}:{number}")
                yield as_record(json.loads(archive.read(members[name])), path, number)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (zipfile.BadZipFile, ZstdError, zlib.error, OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{path}: cannot be read as an inspect-ai log ({error}).") from None


def _leaves(stream: JsonStream, keys: Keys = ()) -> Iterator[Keys]:
    """Stop before each value that is not an object. The caller reads it."""
    if stream.peek() == "{" and len(keys) < _MAX_DEPTH:
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            yield from _leaves(stream, (*keys, key))
    else:
        yield keys


def _is_part_of_a_record(keys: Keys, first: dict[str, Any]) -> bool:
    """Whether a list belongs to one record, as a conversation or an API's `choices` does."""
    in_a_reply = keys[-1] in ("choices", "candidates", "output", "content", "parts")
    is_part = in_a_reply and not first.keys().isdisjoint(("type", "index", "message", "content"))
    return is_part or "role" in first or {"from", "value"} <= first.keys()


def _find_list(path: Path, wanted: Wanted) -> tuple[Keys | None, list[str]]:
    """The keys that lead to the records, and their columns if each is a list of cells.

    The keys are None if each top-level value is a record.
    """
    lists: dict[Keys, Any] = {}
    columns: dict[Keys, list[str]] = {}
    is_record = False
    with open_text(path) as file:
        stream = JsonStream(path, file)
        if stream.peek() != "{":
            return () if stream.peek() == "[" else None, []
        for keys in _leaves(stream):
            value = stream.value() if keys[-1] == "columns" else stream.skim()
            if isinstance(value, list) and value:
                lists[keys] = value[0]
            if keys[-1] == "columns" and isinstance(value, list):
                columns[keys[:-1]] = [str(first_of(name, ["name"]) or name) for name in value]
            is_strings = isinstance(lists.get(keys), str)
            is_record = is_record or (wanted(keys[0]) and not is_strings)
        if stream.peek() == "{":
            return None, []
    for keys, names in columns.items():
        for rows in ((*keys, "data"), (*keys, "rows")):
            if rows in lists and isinstance(lists[rows], list):
                return rows, names
    lists = {keys: first for keys, first in lists.items() if keys[-1] != "columns"}
    if columns and not lists and not is_record:
        return ("data",), []
    return _choose_list(path, wanted, lists, is_record), []


def _choose_list(
    path: Path, wanted: Wanted, lists: dict[Keys, Any], is_record: bool
) -> Keys | None:
    """Choose the list that holds the records, or None if the top-level object is one record.

    `lists` has the first item of each list. `is_record` says that the object has a wanted field.
    """
    objects = {
        k: v for k, v in lists.items() if isinstance(v, dict) and not _is_part_of_a_record(k, v)
    }
    strings = [keys for keys, first in lists.items() if isinstance(first, str)]
    for keys, first in objects.items():
        if (shape := known_shape(Record(first, path, 1))) and shape.inside == ".".join(keys):
            return keys
    found = [keys for keys, names in objects.items() if any(map(wanted, names))]
    if not found and not is_record:
        if len(objects) + len(strings) < len(lists) and not objects:
            return None  # Its list is a conversation.
        found = list(objects) or strings
    if len(found) > 1:
        names = ", ".join(repr(".".join(keys)) for keys in found[:10])
        raise InputError(
            f"{path}: there are {len(found)} lists of records ({names}). "
            "Save the one to read as a file of its own."
        )
    return found[0] if found else None
