"""Records in JSON and JSON Lines files, and in inspect-ai's archives of JSON."""

import json
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError
from emdash_guard.files.json_stream import JsonStream, invalid_json
from emdash_guard.files.json_tables import read_keyed_table
from emdash_guard.files.record import Record, Wanted, as_record, first_of
from emdash_guard.files.shapes import known_shape
from emdash_guard.files.text_file import MAX_RECORD_CHARS, open_text, read_lines, record_too_long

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
            # A sample that was run again is stored again, and the later one stands.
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


def _is_one_value(keys: Keys, first: dict[str, Any]) -> bool:
    """Whether a list is one record's conversation, or an API's choices or parts."""
    in_a_reply = keys[-1] in ("choices", "candidates", "output", "content", "parts")
    is_part = in_a_reply and not first.keys().isdisjoint(("type", "index", "message", "content"))
    return is_part or "role" in first or {"from", "value"} <= first.keys()


def _find_list(path: Path, wanted: Wanted) -> tuple[Keys | None, list[str]]:
    """The keys that lead to the records, and their columns if each is a list of cells.

    No keys means that each top-level value is a record.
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
    """`lists` has the first item of each. `is_record` says that the file has a wanted field."""
    objects = {k: v for k, v in lists.items() if isinstance(v, dict) and not _is_one_value(k, v)}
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
