"""Streaming the records of a JSON, JSON Lines, CSV, TSV, Parquet or inspect-ai file."""

from collections.abc import Collection, Iterator
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.files.json_records import read_eval, read_json, read_json_lines
from emdash_guard.files.parquet_records import read_parquet
from emdash_guard.files.record import Record, Wanted, named
from emdash_guard.files.table_records import read_table
from emdash_guard.files.text_file import suffix_of

__all__ = ["RECORD_SUFFIXES", "Record", "read_records", "unknown_format"]

RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".eval")


def read_records(path: Path | str, wanted: Collection[str] | Wanted = ()) -> Iterator[Record]:
    """Yield each record, in flat memory.

    `wanted` names fields of which the caller expects at least one. They tell a header from the
    title above it, and the list of records from other lists.
    """
    path = Path(path)
    wanted = wanted if callable(wanted) else named(wanted)
    match suffix_of(path):
        case ".json":
            return read_json(path, wanted)
        case ".jsonl" | ".ndjson":
            return read_json_lines(path)
        case ".csv" | ".tsv":
            return read_table(path, wanted)
        case ".parquet":
            return read_parquet(path)
        case ".eval":
            return read_eval(path)
    raise unknown_format(path, RECORD_SUFFIXES)


def unknown_format(path: Path, suffixes: Collection[str]) -> InputError:
    if not path.exists():
        return InputError(f"{path}: no such file.")
    kinds = ", ".join(suffixes)
    return InputError(f"{path}: cannot read this kind of file. Use one of {kinds}, or their .gz.")
