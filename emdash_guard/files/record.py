"""One row of a user's data file, and how its fields are named."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError, did_you_mean

MISSING: Any = object()


@lru_cache(maxsize=4096)
def field_key(name: str) -> str:
    """The same for `model_answer`, `ModelAnswer` and ` Model answer`."""
    return re.sub(r"[\s_-]", "", name.casefold())


def has_any(names: Collection[str], wanted: Collection[str]) -> bool:
    """Whether one of these field names is wanted, or starts a wanted dotted path."""
    keys = {field_key(part) for name in wanted for part in (name, name.partition(".")[0])}
    return any(field_key(name) in keys for name in names)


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
        """A field in any letter case. Dots reach inside it, as in `choices.0.text`."""
        value = _child(self.fields, name)
        if value is MISSING and "." in name:
            value = self.fields
            for part in name.split("."):
                value = _child(value, part)
        return default if value is MISSING else value

    def has(self, name: str) -> bool:
        return self.get(name, MISSING) is not MISSING

    def require(self, name: str) -> Any:
        value = self.get(name, MISSING)
        if value is MISSING:
            raise self.error(f"this record has no field {name!r}. {self.suggest(name)}")
        return value

    def suggest(self, name: str) -> str:
        return did_you_mean(name, list(self.fields)[:30]) if self.fields else "It is empty."


def as_record(value: Any, path: Path, line: int) -> Record:
    """A JSON object is a record. So is a bare string or null, as the field `text`."""
    if isinstance(value, dict):
        return Record(value, path, line)
    if value is None or isinstance(value, str):
        return Record({"text": value}, path, line)
    found = "a list" if isinstance(value, list) else repr(value)
    raise InputError(f"{path}:{line}: expected a JSON object or string, but found {found}.")


def _child(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return value[int(name)] if name.isdecimal() and int(name) < len(value) else MISSING
    if not isinstance(value, dict):
        return MISSING
    if name in value:
        return value[name]
    key = field_key(name)
    return next((item for known, item in value.items() if field_key(known) == key), MISSING)
