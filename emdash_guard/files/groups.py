"""Sorting the responses of several files into named groups."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.files.responses import (
    StoredResponse,
    Where,
    field_label,
    label_key,
    read_responses,
)

MAX_GROUPS = 10_000
NO_VALUE = "(none)"


def grouped_responses(
    paths: Sequence[Path], text_field: str | None = None, where: Where = (), by: str | None = None
) -> Iterator[tuple[str, StoredResponse]]:
    """Each response with its group's name: its value of the field `by`, or else its file's name."""
    times_given = Counter(path.resolve() for path in paths)
    names = Counter(path.name for path in paths)
    spellings: dict[str, str] = {}
    for path in paths:
        if times_given[path.resolve()] > 1:
            raise InputError(f"{path}: this file is given twice.")
        responses = read_responses(path, text_field, where)
        if by is None:
            name = path.name if path.name and names[path.name] == 1 else str(path)
            yield from ((name, response) for response in responses)
        else:
            yield from _by_field(responses, by, spellings)


def _by_field(
    responses: Iterator[StoredResponse], by: str, spellings: dict[str, str]
) -> Iterator[tuple[str, StoredResponse]]:
    found, first = False, None
    for response in responses:
        record = response.record
        first = first or record
        found = found or record.has(by)
        value = record.get(by)
        name = NO_VALUE if value is None else field_label(value) or NO_VALUE
        name = spellings.setdefault(label_key(name), name)
        if len(spellings) > MAX_GROUPS:
            raise record.error(f"--by {by} makes over {MAX_GROUPS:,} groups. Use a coarser field.")
        yield name, response
    if first and not found:
        raise InputError(
            f"{first.path}: no record has the field {by!r} of --by. {first.suggest(by)}"
        )
