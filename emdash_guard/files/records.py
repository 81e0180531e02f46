"""Streaming the records of a file or a folder, whatever its format."""

from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.files.json_records import read_eval, read_json, read_json_lines
from emdash_guard.files.parquet_records import read_parquet
from emdash_guard.files.record import Record, Wanted, named, parse_json
from emdash_guard.files.table_records import is_table, read_table, read_workbook
from emdash_guard.files.text_file import read_lines, suffix_of

__all__ = ["RECORD_SUFFIXES", "Record", "holds_records", "read_records", "shards", "unknown_format"]

RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet", ".eval")
_UNTOLD_SUFFIXES = (".txt", ".text", ".log", "")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def read_records(path: Path | str, wanted: Collection[str] | Wanted = ()) -> Iterator[Record]:
    """Yield each record, in flat memory.

    `wanted` names fields of which the caller expects at least one. They tell a header from the
    title above it, and the list of records from other lists.
    """
    path = Path(path)
    wanted = wanted if callable(wanted) else named(wanted)
    if path.is_dir():
        return (record for shard in _checked(path) for record in read_records(shard, wanted))
    match _format(path, wanted):
        case ".json":
            return read_json(path, wanted)
        case ".jsonl" | ".ndjson":
            return read_json_lines(path)
        case ".csv" | ".tsv":
            return read_table(path, wanted)
        case ".xlsx":
            return read_workbook(path, wanted)
        case ".parquet":
            return read_parquet(path)
        case ".eval":
            return read_eval(path)
    raise unknown_format(path, RECORD_SUFFIXES)


def holds_records(path: Path, wanted: Wanted) -> bool:
    return path.is_dir() or _format(path, wanted) in RECORD_SUFFIXES


def shards(folder: Path) -> list[Path]:
    """The files of records in a folder and those inside it."""
    return [path for path in _files(folder) if suffix_of(path) in RECORD_SUFFIXES]


def unknown_format(path: Path, suffixes: Collection[str]) -> InputError:
    if not path.exists():
        return InputError(f"{path}: no such file.")
    kinds = ", ".join(suffixes)
    return InputError(f"{path}: cannot read this kind of file. Use one of {kinds}, or their .gz.")


def _format(path: Path, wanted: Wanted) -> str:
    """The suffix, or for a .txt or .log that holds records, the suffix that it should have."""
    suffix = suffix_of(path)
    if suffix not in _UNTOLD_SUFFIXES or not path.is_file():
        return suffix
    first = [parse_json(line) for line in islice(filter(str.strip, read_lines(path)), 2)]
    if first and all(isinstance(row, dict) for row in first) and any(map(wanted, first[-1])):
        return ".jsonl"
    return ".tsv" if is_table(path, wanted) else suffix


def _files(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.name not in _NOT_DATA
        if not any(part.startswith((".", "_", "~$")) for part in path.relative_to(folder).parts)
    ]


def _checked(folder: Path) -> list[Path]:
    """The shards, unless reading them all would leave some data out or count some twice."""
    files, found = _files(folder), shards(folder)
    if packed := [path for path in files if path.suffix.lower() in (".zst", ".arrow", ".zip")]:
        raise InputError(
            f"{packed[0]}: this shard is packed. Save it as JSONL or Parquet. In audit, "
            "--split train reads the folder with the datasets library."
        )
    if not found:
        raise InputError(f"{folder}: this folder has no {', '.join(RECORD_SUFFIXES)} file.")
    if runs := [path.parent for path in found if path.name == "run.json"]:
        raise InputError(f"{folder}: this folder holds runs. Name one, such as {runs[-1]}.")
    stems: dict[Path, Path] = {}
    for path in found:
        stem = path.with_name(path.name.removesuffix(".gz")).with_suffix("")
        if (other := stems.setdefault(stem, path)) != path:
            raise InputError(f"{other} and {path} may hold the same records. Name one of them.")
    return found
