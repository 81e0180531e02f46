"""Streaming the records of a JSON, JSON Lines, CSV, TSV or Parquet file."""

from collections.abc import Collection, Iterator
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.files.json_records import read_json, read_json_lines
from emdash_guard.files.parquet_records import read_parquet
from emdash_guard.files.record import Record
from emdash_guard.files.table_records import read_table

__all__ = ["RECORD_SUFFIXES", "Record", "read_records", "unknown_format"]

RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def read_records(path: Path | str, wanted: Collection[str] = ()) -> Iterator[Record]:
    """Yield each record, in flat memory.

    `wanted` names fields of which the caller expects at least one. They tell a header from the
    title above it, and the list of records from other lists.
    """
    path = Path(path)
    match path.suffix.lower():
        case ".json":
            return read_json(path, wanted)
        case ".jsonl" | ".ndjson":
            return read_json_lines(path)
        case ".csv" | ".tsv":
            return read_table(path, wanted)
        case ".parquet":
            return read_parquet(path)
    raise unknown_format(path, RECORD_SUFFIXES)


def unknown_format(path: Path, suffixes: Collection[str]) -> InputError:
    if not path.exists():
        return InputError(f"{path}: no such file.")
    return InputError(f"{path}: cannot read this kind of file. Use one of {', '.join(suffixes)}.")
