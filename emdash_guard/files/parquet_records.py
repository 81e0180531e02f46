"""Records in Parquet files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError
from emdash_guard.files.record import Record
from emdash_guard.files.text_file import MAX_RECORD_CHARS, record_too_long

INSTALL_DATA = "pip install 'emdash-guard[data]'"
_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 2**23
_MOST_BYTES = 4 * MAX_RECORD_CHARS
"""No character takes more than four bytes."""


def read_parquet(path: Path) -> Iterator[Record]:
    """A record's `line` is its row, from 1."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path}: reading Parquet needs pyarrow: {INSTALL_DATA}") from None
    try:
        # Without a buffer size, a whole row group is read at once, and that may be the file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield from _records(file, path)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}: cannot be read as Parquet: {cause}") from None


def _records(file: Any, path: Path) -> Iterator[Record]:
    number = 0
    for group in range(file.num_row_groups):
        about = file.metadata.row_group(group)
        mean = about.total_byte_size // max(about.num_rows, 1)
        if mean > _MOST_BYTES:  # This is known before anything is unpacked.
            raise record_too_long(f"{path}:{number + 1}" if about.num_rows == 1 else str(path))
        rows = max(1, min(_ROWS_AT_ONCE, _BYTES_AT_ONCE // max(mean, 1)))
        for batch in file.iter_batches(rows, row_groups=[group], use_threads=False):
            is_large = batch.nbytes > MAX_RECORD_CHARS
            for part in (batch.slice(at, 1) for at in range(len(batch))) if is_large else [batch]:
                for row in part.to_pylist():
                    number += 1
                    if is_large and _size(row) > MAX_RECORD_CHARS:
                        raise record_too_long(f"{path}:{number}")
                    yield Record(json_like(row), path, number)


def _size(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def json_like(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with bytes, dates and decimals as text, as a JSON file would hold them."""
    return {name: _plain(value) for name, value in row.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float | list | dict | None) else str(value)
