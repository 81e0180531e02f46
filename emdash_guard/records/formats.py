"""Reading the rows of a file or a folder, whatever its format."""

import csv
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from datetime import datetime, time
from itertools import chain, islice, tee, zip_longest
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError
from emdash_guard.files import MAX_RECORD_CHARS, read_lines, record_too_long, suffix_of
from emdash_guard.records.json_formats import read_eval, read_json, read_json_lines
from emdash_guard.records.record import Record, Wanted, field_key, named, parse_json

# CSV, TSV and Excel files, as spreadsheets and databases save them.

MAX_SHARED_TEXT_BYTES = 500_000_000
_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 20
_DATA = re.compile(r"[\d.]+|[\[{].*|.* .* .*[.!?]|.{80,}", re.DOTALL)
_NULLS = ("\\N", "NULL")
"""How databases export a missing value."""

_Row = tuple[int, list[str]]


def read_table(path: Path, wanted: Wanted, verbatim: bool = False) -> Iterator[Record]:
    skipped, separator = _find_header(path, wanted)
    return _records(path, _rows(path, skipped, separator, verbatim), wanted, separator, verbatim)


def is_table(path: Path, wanted: Wanted) -> bool:
    """Whether a text file is a table, such as Excel's "Unicode text", and not prose."""
    skipped, separator = _find_header(path, wanted)
    names = _names(next(islice(read_lines(path), skipped, None), ""), separator)
    if len(names) < 2 or not any(map(wanted, names)) or separator == "|":
        return False
    if separator != "\t" and any(len(name.split()) > 2 for name in names):
        return False
    # A reply may hold a table too, but then it has sentences above it.
    above = [line for line in islice(read_lines(path), skipped) if line.strip()]
    if any(line.rstrip().endswith((".", ":", "!", "?", "```")) for line in above):
        return False
    try:
        widths = [len(cells) for _, cells in islice(_rows(path, skipped, separator), 4) if cells]
    except InputError:
        return separator == "\t"
    return len(widths) > 1 and (separator == "\t" or len(set(widths)) == 1)


def read_workbook(path: Path, wanted: Wanted, verbatim: bool = False) -> Iterator[Record]:
    """The rows of each sheet that has a wanted column. With several sheets, a row gets `sheet`."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            sizes = [m.file_size for m in archive.infolist() if "sharedStrings" in m.filename]
        if sum(sizes) > MAX_SHARED_TEXT_BYTES:
            raise InputError(f"{path}: this workbook has over 500 MB of text. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # Its warnings are about cell styles.
            book = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            tables = {sheet.title: _sheet_rows(sheet, wanted) for sheet in book.worksheets}
            chosen = [name for name, (fits, _) in tables.items() if fits] or list(tables)[:1]
            for name in chosen:
                for record in _records(path, tables[name][1], wanted, verbatim=verbatim):
                    has_own = record.has("sheet") or len(tables) == 1
                    yield (
                        record
                        if has_own
                        else Record({**record.fields, "sheet": name}, path, record.line)
                    )
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except InputError:
        raise
    except Exception as error:  # The library raises those of its ZIP and XML readers too.
        raise InputError(f"{path}: cannot be read as an Excel workbook ({error}).") from None


def _sheet_rows(sheet: Any, wanted: Wanted) -> tuple[bool, Iterator[_Row]]:
    """Whether the sheet has a wanted column, and its rows from the header on."""
    sheet.reset_dimensions()  # Some programs state a size that leaves rows out.
    rows = enumerate((list(map(_cell_text, row)) for row in sheet.iter_rows(values_only=True)), 1)
    top = list(islice(rows, _HEADER_WITHIN))
    ranks = [_rank(list(filter(str.strip, cells)), wanted) for _, cells in top]
    at = ranks.index(max(ranks)) if ranks else 0
    return bool(ranks) and ranks[at][0], chain(top[at:], rows)


def _cell_text(value: Any) -> str:
    """The cell's text, as it would be saved in a CSV file."""
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else str(value).replace("_x000D_", "")


def _records(
    path: Path,
    rows: Iterable[_Row],
    wanted: Wanted,
    separator: str | None = None,
    verbatim: bool = False,
) -> Iterator[Record]:
    rows = iter(rows)
    top, header = next(rows, (1, []))
    names = [name.strip() for name in header]
    _check_names(names, f"{path}:{top}")
    for line, cells in rows:
        # With one column, `""` is an empty value. Any other row of nothing is padding.
        if not any(map(str.strip, cells)) and not (separator and len(names) == 1 and cells == [""]):
            continue
        # Skip a Markdown fence, and the headers that are repeated when tables are joined.
        if cells == ["```"] or (len(names) > 1 and cells == header):
            continue
        if sum(map(len, cells)) > MAX_RECORD_CHARS:
            raise record_too_long(f"{path}:{line}")
        if separator and any(map(str.strip, cells[len(names) :])):
            doubt = "" if any(map(wanted, names)) else f" If line {top} is a title, delete it."
            raise InputError(
                f"{path}:{line}: this row has {len(cells)} cells and the header has {len(names)}. "
                f"Put double quotes around text that holds {separator!r}.{doubt}"
            )
        pairs = zip_longest(names, cells, fillvalue="")
        if verbatim:
            yield Record(_every_cell(pairs, names), path, line)
        else:
            yield Record({n: "" if cell in _NULLS else cell for n, cell in pairs if n}, path, line)


def _every_cell(pairs: Iterable[tuple[str, str]], names: list[str]) -> dict[str, str]:
    """A column with no name, such as a data frame's index, gets the one that pandas gives it."""
    cells = {}
    for at, (name, cell) in enumerate(pairs):
        unnamed = f"Unnamed: {at}"
        while unnamed in names:
            unnamed += ".1"
        if name or cell:
            cells[name or unnamed] = cell
    return cells


def _rows(path: Path, skipped: int, separator: str, verbatim: bool = False) -> Iterator[_Row]:
    lines, again = tee(islice(read_lines(path), skipped, None))
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    line, keeps_spaces, header = skipped + 1, verbatim, list[str]()
    try:
        for cells in reader:
            written = list(islice(again, skipped + reader.line_num + 1 - line))
            if keeps_spaces and any(map(str.strip, cells)):
                spaced = next(csv.reader(written, delimiter=separator))
                if line == skipped + 1:
                    # A space that opens a cell is part of it, unless the header has those too.
                    keeps_spaces, header = spaced == cells, cells
                elif cells not in (header, ["```"]) and [c.lstrip(" ") for c in spaced] == [
                    c.lstrip(" ") for c in cells
                ]:
                    cells = spaced
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}:{line}: this row cannot be read ({error}). "
            'Close each quoted cell, and double any " inside it.'
        ) from None


def _find_header(path: Path, wanted: Wanted) -> tuple[int, str]:
    """How many lines lie above the header, and its separator.

    The header is the first line that names a wanted field, or else the first with several cells.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    separators = _SEPARATORS if suffix_of(path) == ".csv" else "\t" + _SEPARATORS
    best, best_rank = (0, separators[0]), (False, False, False, False)
    for number, line in enumerate(islice(read_lines(path), _HEADER_WITHIN)):
        if best_rank[0] and line.count('"') % 2:  # The data has begun: a quote is left open.
            break
        splits = {separator: _names(line, separator) for separator in separators}
        separator = max(splits, key=lambda s: (any(map(wanted, splits[s])), len(splits[s])))
        if (rank := _rank(splits[separator], wanted)) > best_rank:
            best, best_rank = (number, separator), rank
    return best


def _rank(names: list[str], wanted: Wanted) -> tuple[bool, bool, bool, bool]:
    """How much a row looks like the header. The row with the greatest rank is taken."""
    # A row of data may hold a word such as "assistant" too.
    is_wanted = any(map(wanted, names)) and not any(_DATA.fullmatch(n.strip()) for n in names)
    # "Model output" alone may be the header, or a title above "response".
    is_bare = is_wanted and len(names) == 1 and " " not in names[0].strip()
    return is_wanted, len(names) > 1, is_bare, bool(names)


def _names(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell for cell in cells if cell.strip()]


def _check_names(names: list[str], where: str) -> None:
    seen = set()
    for name in filter(None, names):
        if field_key(name) in seen:
            raise InputError(f"{where}: two columns are named {name!r}. Rename one.")
        seen.add(field_key(name))


# Parquet files, and the data sets of the Hugging Face hub.

INSTALL_DATA = "pip install 'emdash-guard[data]'"
_ROWS_AT_ONCE = 256
_BYTES_AT_ONCE = 2**23
_MOST_BYTES = 4 * MAX_RECORD_CHARS
"""No character takes more than four bytes."""


def datasets_library() -> Any:
    """Hugging Face's `datasets`, set up to run no data set's code and to report no download."""
    try:
        import datasets
    except ImportError:
        raise InputError(f"reading a data set needs the datasets library: {INSTALL_DATA}") from None
    # Earlier versions can run a data set's own script.
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise InputError(f"reading a data set needs datasets 4 or later: {INSTALL_DATA}")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets


def read_parquet(path: Path, verbatim: bool = False) -> Iterator[Record]:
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
            yield from _parquet_rows(file, path, verbatim)
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}: cannot be read as Parquet: {cause}") from None


def _parquet_rows(file: Any, path: Path, verbatim: bool) -> Iterator[Record]:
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
                    yield Record(row if verbatim else json_like(row), path, number)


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


# Choosing the reader for a file or a folder.

__all__ = ["RECORD_SUFFIXES", "Record", "holds_records", "read_records", "shards", "unknown_format"]

RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet", ".eval")
_AMBIGUOUS_SUFFIXES = (".txt", ".text", ".log", "")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def read_records(
    path: Path | str, wanted: Collection[str] | Wanted = (), *, verbatim: bool = False
) -> Iterator[Record]:
    """Yield each record, without holding the file in memory.

    `wanted` names fields of which the caller expects at least one. They tell a header from the
    title above it, and the list of records from other lists. `verbatim` gives the same records with
    nothing tidied away, for a caller that writes them out again.
    """
    path = Path(path)
    wanted = wanted if callable(wanted) else named(wanted)
    if path.is_dir():
        return (
            record
            for shard in _checked_shards(path)
            for record in read_records(shard, wanted, verbatim=verbatim)
        )
    match _format(path, wanted):
        case ".json":
            return read_json(path, wanted)
        case ".jsonl" | ".ndjson":
            return read_json_lines(path)
        case ".csv" | ".tsv":
            return read_table(path, wanted, verbatim)
        case ".xlsx":
            return read_workbook(path, wanted, verbatim)
        case ".parquet":
            return read_parquet(path, verbatim)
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
    if suffix not in _AMBIGUOUS_SUFFIXES or not path.is_file():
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


def _checked_shards(folder: Path) -> list[Path]:
    """The folder's files of records. It refuses if some data would be missed or counted twice."""
    files, found = _files(folder), shards(folder)
    if packed := [path for path in files if path.suffix.lower() in (".zst", ".arrow", ".zip")]:
        raise InputError(
            f"{packed[0]}: cannot read this kind of file. Save it as JSONL or Parquet. With "
            "audit, --split train reads the folder with the datasets library."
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
