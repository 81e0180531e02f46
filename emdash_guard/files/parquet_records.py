"""Records in Parquet files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError
from emdash_guard.files.record import Record

INSTALL_DATA = "pip install 'emdash-guard[data]'"
_ROWS_AT_ONCE = 256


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
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(json_like(row), path, number)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}: cannot be read as Parquet: {cause}") from None


def json_like(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row with bytes, dates and decimals as text, as a JSON file would hold them."""
    return {name: _plain(value) for name, value in row.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float | list | dict | None) else str(value)
