"""One row of a user's data file, and how its fields are named."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError, did_you_mean

MISSING: Any = object()
_LOOKAHEAD = 100

Wanted = Callable[[str], bool]
"""Whether a field's name is one that the reader is looking for."""


@lru_cache(maxsize=4096)
def field_key(name: str) -> str:
    """The same for `model_answer`, `ModelAnswer` and ` Model answer`."""
    return re.sub(r"[\s_-]", "", name.casefold())


def named(names: Iterable[str]) -> Wanted:
    """Wants these fields, and the field with which a dotted path starts."""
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
    return next((found for name in names if not is_blank(found := lookup(value, name))), None)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value in (None, [], {}) or value != value  # pandas writes a missing value as NaN.


@dataclass(frozen=True, slots=True)
class Record:
    fields: Mapping[str, Any]
    path: Path
    line: int
    """Where the record starts."""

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
    """A JSON object is a record. So is a string or null, as `text`, and a list of `messages`."""
    if isinstance(value, dict):
        return Record(value, path, line)
    if value is None or isinstance(value, str):
        return Record({"text": value}, path, line)
    if isinstance(value, list) and value and all(lookup(turn, "role") for turn in value):
        return Record({"messages": value}, path, line)
    found = "a list" if isinstance(value, list) else repr(value)
    raise InputError(f"{path}:{line}: expected a JSON object or string, but found {found}.")


def peek(records: Iterable[Record]) -> tuple[list[Record], Iterator[Record]]:
    """The first records, from which a file's shape is told, and all of them."""
    rest = iter(records)
    head = list(islice(rest, _LOOKAHEAD))
    return head, chain(head, rest)


def _child(value: Any, name: str) -> Any:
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
