"""One row of a user's data file, and looking up its fields however they are spelled."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError, did_you_mean

MISSING: Any = object()
LOOKAHEAD = 100
_OPENS_AS_DATA = re.compile(r"""\s*+(?:[\[{]\s*+){1,4}["']""")
_PATH = re.compile(r"[^.\s]+(?:\.[^.\s]+){1,15}")

Wanted = Callable[[str], bool]
"""Whether a field's name is one that the reader is looking for."""


@lru_cache(maxsize=4096)
def field_key(name: str) -> str:
    """A name without case, spaces, `_` or `-`, so that `model_answer` equals `Model Answer`."""
    return re.sub(r"[\s_-]", "", name.casefold())


def named(names: Iterable[str]) -> Wanted:
    """A test for these field names. For a dotted path, its first part passes too."""
    keys = {field_key(part) for name in names for part in (name, name.partition(".")[0])}
    return lambda name: field_key(name) in keys


def lookup(value: Any, name: str, default: Any = None) -> Any:
    """A field in any letter case. Dots reach inside it, as in `choices.0.text`."""
    found = _child(value, name)
    if found is MISSING and "." in name:
        found = value
        for part in name.split("."):
            if (found := _child(found, part)) is MISSING:
                break
    return default if found is MISSING else found


def first_of(value: Any, names: Iterable[str]) -> Any:
    """The first of these fields that is not blank, or None."""
    if isinstance(value, dict):
        names = _possible_names(tuple(value), tuple(names))
    return next((found for name in names if not is_blank(found := lookup(value, name))), None)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, [], {}) or value != value  # pandas writes a missing value as NaN.


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def parse_cell(value: Any) -> Any:
    """Parse text that holds a list or an object, as JSON or as pandas prints it.

    Any other value is returned as it is.
    """
    if isinstance(value, str) and _OPENS_AS_DATA.match(value):
        return _parse_text(value) or value
    return value


def unflatten(fields: Any, depth: int = 3) -> Any:
    """Rebuild the objects and lists that were flattened into names such as `choices.0.text`."""
    if not (depth and isinstance(fields, dict)):
        return fields
    fields = {name: unflatten(value, depth - 1) for name, value in fields.items()}
    return _group_paths(fields) if _has_paths(tuple(fields)) else fields


@dataclass(frozen=True, slots=True)
class Record:
    fields: Mapping[str, Any]
    path: Path
    line: int
    """The line on which the record starts."""
    number: int = field(default=0, kw_only=True, compare=False)
    """Which row it is in a file of responses, from 1. Several rows may share a line."""

    @property
    def where(self) -> str:
        return f"{self.path}:{self.line}"

    def error(self, message: str) -> InputError:
        return InputError(f"{self.where}: {message}")

    def get(self, name: str, default: Any = None) -> Any:
        return lookup(self.fields, name, default)

    def has(self, name: str) -> bool:
        return lookup(self.fields, name, MISSING) is not MISSING

    def require(self, name: str) -> Any:
        value = self.get(name, MISSING)
        if value is MISSING:
            raise self.missing(name)
        return value

    def missing(self, name: str) -> InputError:
        return self.error(f"this record has no field {name!r}. {self.suggest(name)}")

    def suggest(self, name: str) -> str:
        return did_you_mean(name, list(self.fields)[:30]) if self.fields else "It is empty."


def as_record(value: Any, path: Path, line: int) -> Record:
    """Make a record of a JSON value. A string becomes the field `text`, and a list of cells becomes
    the fields `0`, `1` and so on."""
    if isinstance(value, dict):
        return Record(value, path, line)
    if value is None or isinstance(value, str):
        return Record({"text": value}, path, line)
    if not isinstance(value, list):
        raise InputError(f"{path}:{line}: expected a JSON object or string, but found {value!r}.")
    if all(isinstance(item, dict) for item in value):
        name = "outputs" if value and "generated_text" in value[0] else "messages"
        return Record({name: value}, path, line)
    return Record({str(column): cell for column, cell in enumerate(value)}, path, line)


def peek(records: Iterable[Record]) -> tuple[list[Record], Iterator[Record]]:
    """The first records, which show how the file is laid out, and an iterator over all of them."""
    rest = iter(records)
    head = list(islice(rest, LOOKAHEAD))
    return head, chain(head, rest)


def _child(value: Any, name: str) -> Any:
    if isinstance(value, str):
        value = parse_cell(value)
    if isinstance(value, dict):
        if name in value:
            return value[name]
        return value.get(_spellings(tuple(value)).get(field_key(name), MISSING), MISSING)
    if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
        return value[int(name)]
    return MISSING


@lru_cache(maxsize=256)
def _spellings(names: tuple[Any, ...]) -> dict[str, Any]:
    return {field_key(str(name)): name for name in reversed(names)}


@lru_cache(maxsize=1024)
def _possible_names(keys: tuple[Any, ...], names: tuple[str, ...]) -> list[str]:
    """The names that an object with these keys may have. It is cached, as most rows share keys."""
    has = _spellings(keys).__contains__
    return [name for name in names if has(field_key(name)) or has(field_key(name.split(".")[0]))]


@lru_cache(maxsize=8)
def _parse_text(text: str) -> Any:
    if (value := parse_json(text)) is not None:
        return unflatten(value)
    try:
        with warnings.catch_warnings(action="ignore"):
            # NumPy prints an array's items with no commas between them.
            value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))
            return unflatten(json.loads(json.dumps(value)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


@lru_cache(maxsize=256)
def _has_paths(names: tuple[str, ...]) -> bool:
    return any(_PATH.fullmatch(str(name)) for name in names)


def _group_paths(fields: dict[str, Any]) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    parts: dict[str, dict[str, Any]] = {}
    for name, value in fields.items():
        first, _, rest = str(name).partition(".")
        taken = fields.get(first)
        if rest and _PATH.fullmatch(name) and (is_blank(taken) or isinstance(taken, dict)):
            whole.setdefault(first, None)
            parts.setdefault(first, dict(taken) if isinstance(taken, dict) else {})[rest] = value
        else:
            whole[name] = value
    for name, part in parts.items():
        inner = _group_paths(part)
        if "0" in inner and all(map(str.isdecimal, inner)):
            # A table has columns for its longest list, which shorter lists leave blank.
            whole[name] = [inner[at] for at in sorted(inner, key=int) if _is_filled(inner[at])]
        else:
            whole[name] = inner
    return whole


def _is_filled(value: Any) -> bool:
    return any(map(_is_filled, value.values())) if isinstance(value, dict) else not is_blank(value)
