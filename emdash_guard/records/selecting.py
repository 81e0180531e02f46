"""`--where` and `--by`: keeping records, and sorting them into groups, by a field's value."""

import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from emdash_guard.errors import InputError, did_you_mean
from emdash_guard.records.fields import model_of
from emdash_guard.records.record import MISSING, Record, field_key

NO_VALUE = "(none)"
_VALUES_SHOWN = 20

Where = Sequence[str | tuple[str, str]] | Mapping[str, str]
"""Conditions, each as `FIELD=VALUE` or as a pair."""


def field_label(value: Any) -> str:
    """A field's value as it is typed in `--where` and shown for `--by`."""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def label_key(label: str) -> str:
    """A key that is equal for labels that differ only in case, width or an accent's encoding."""
    return unicodedata.normalize("NFKC", label).casefold()


def conditions(where: Where) -> Iterator[tuple[str, str]]:
    for condition in where.items() if isinstance(where, Mapping) else where:
        if not isinstance(condition, str):
            yield condition
            continue
        name, equals, value = condition.partition("=")
        if not (equals and name.strip()):
            raise InputError(f"--where {condition!r}: write FIELD=VALUE, like lang=en.")
        yield name.strip(), value


def selected(
    records: Iterable[Record], where: Where, source: object, noun: str
) -> Iterator[Record]:
    """Yield the records that match `where`, and raise an error if there are none.

    A record must match every field that is named. Any one of the values given for a field will do.
    """
    matcher, found = _Matcher(where), False
    for record in filter(matcher.accepts, records):
        found = True
        yield record
    if not found:
        problem = matcher.explain_no_match() or f"there are no {noun} in this file."
        raise InputError(f"{source}: {problem}")


class Grouper:
    """Gives each record the name of its group, spelled as it was first seen."""

    def __init__(self, by: str, most: int) -> None:
        self._by = by
        self._most = most
        self._spellings: dict[str, str] = {}

    def name(self, record: Record) -> str:
        value = value_of(record, self._by)
        name = NO_VALUE if value in (None, MISSING) else field_label(value) or NO_VALUE
        name = self._spellings.setdefault(label_key(name), name)
        if len(self._spellings) > self._most:
            raise record.error(
                f"--by {self._by} makes over {self._most:,} groups. Use a field with fewer values."
            )
        return name


def value_of(record: Record, name: str) -> Any:
    """A field's value. The name `model` also finds fields such as `model_id` or `request.model`."""
    value = record.get(name, MISSING)
    if value is MISSING and field_key(name) == "model":
        return model_of(record) or MISSING
    return value


class _Matcher:
    """Tests records against `--where`, and remembers enough to explain why none matched."""

    def __init__(self, where: Where) -> None:
        self._wanted: dict[str, list[str]] = {}
        for name, value in conditions(where):
            self._wanted.setdefault(name, []).append(label_key(value.strip()))
        self._seen: dict[str, dict[str, None]] = {name: {} for name in self._wanted}
        self._matched: set[str] = set()
        self._first: Record | None = None

    def accepts(self, record: Record) -> bool:
        self._first = self._first or record
        return sum(self._matches(record, name) for name in self._wanted) == len(self._wanted)

    def _matches(self, record: Record, name: str) -> bool:
        value = value_of(record, name)
        if value is MISSING:
            return False
        labels = [field_label(item) for item in (value if isinstance(value, list) else [value])]
        if len(self._seen[name]) < _VALUES_SHOWN:
            self._seen[name].update(dict.fromkeys(label[:60] for label in labels[:_VALUES_SHOWN]))
        matches = any(label_key(label) in self._wanted[name] for label in labels)
        if matches:
            self._matched.add(name)
        return matches

    def explain_no_match(self) -> str | None:
        if self._first is None:
            return None
        for name, values in self._wanted.items():
            if not self._seen[name]:
                return f"no record has the field {name!r} of --where. {self._first.suggest(name)}"
            if name not in self._matched:
                fix = did_you_mean(values[0], self._seen[name])
                return f"no record has {name}={values[0]}. {fix}"
        return "no record matches every --where at once."
