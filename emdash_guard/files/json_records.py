"""Records in JSON and JSON Lines files."""

import json
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError
from emdash_guard.files.json_stream import JsonStream, invalid_json
from emdash_guard.files.record import Record, as_record, has_any
from emdash_guard.files.text_file import open_text, read_lines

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


def read_json(path: Path, wanted: Collection[str]) -> Iterator[Record]:
    """The items of the file's list of records, or else its top-level values."""
    chosen = _find_list(path, wanted)
    with open_text(path) as file:
        stream = JsonStream(path, file)
        while stream.peek():
            if chosen is None:
                line = stream.line
                yield as_record(stream.value(), path, line)
                continue
            for keys in _leaves(stream):
                if keys == chosen and stream.peek() == "[":
                    yield from (as_record(item, path, line) for line, item in stream.items())
                else:
                    _skim(stream)


def _leaves(stream: JsonStream, keys: Keys = ()) -> Iterator[Keys]:
    """Stop before each value that is not an object. The caller reads it."""
    if stream.peek() == "{" and len(keys) < _MAX_DEPTH:
        for key in stream.keys():  # noqa: SIM118 (not a dict)
            yield from _leaves(stream, (*keys, key))
    else:
        yield keys


def _skim(stream: JsonStream) -> Any:
    """Pass over a value. Of a list, only the first item is kept."""
    if stream.peek() != "[":
        return stream.value()
    items = stream.items()
    _, first = next(items, (0, None))
    deque(items, maxlen=0)
    return [first]


def _find_list(path: Path, wanted: Collection[str]) -> Keys | None:
    """The keys that lead to the records. None means that each top-level value is a record."""
    objects: dict[Keys, Collection[str]] = {}
    strings: list[Keys] = []
    is_record = False
    with open_text(path) as file:
        stream = JsonStream(path, file)
        if stream.peek() != "{":
            return () if stream.peek() == "[" else None
        for keys in _leaves(stream):
            match _skim(stream):
                case [dict() as first] if "role" not in first:  # A conversation is one value.
                    objects[keys] = first.keys()
                    is_record = is_record or has_any(keys[:1], wanted)
                case [str()]:
                    strings.append(keys)
                case _:
                    is_record = is_record or has_any(keys[:1], wanted)
        if stream.peek() == "{":
            return None
    found = [keys for keys, names in objects.items() if has_any(names, wanted)]
    if not found and not is_record:
        found = list(objects) or strings
    if len(found) > 1:
        names = ", ".join(repr(".".join(keys)) for keys in found[:10])
        raise InputError(
            f"{path}: there are {len(found)} lists of records ({names}). "
            "Save the one to read as a file of its own."
        )
    return found[0] if found else None
