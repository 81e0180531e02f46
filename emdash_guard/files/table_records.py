"""Records in CSV and TSV files, as spreadsheets save them."""

import csv
from collections.abc import Iterator
from itertools import islice, zip_longest
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.files.record import Record, Wanted, field_key
from emdash_guard.files.text_file import MAX_RECORD_CHARS, read_lines, suffix_of

_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 20


def read_table(path: Path, wanted: Wanted) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    skipped, separator = _find_header(path, wanted)
    rows = _rows(path, skipped, separator)
    top, header = next(rows, (1, []))
    names = [name.strip() for name in header]
    _check_names(names, f"{path}:{top}")
    for line, cells in rows:
        # With one column, `""` is an empty value. Any other row of nothing is padding.
        if not any(map(str.strip, cells)) and not (len(names) == 1 and cells == [""]):
            continue
        if cells == ["```"]:  # The table was copied out of Markdown.
            continue
        if any(map(str.strip, cells[len(names) :])):
            doubt = "" if any(map(wanted, names)) else f" If line {top} is a title, delete it."
            raise InputError(
                f"{path}:{line}: this row has {len(cells)} cells and the header has {len(names)}. "
                f"Put double quotes around text that holds {separator!r}.{doubt}"
            )
        fields = {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}
        yield Record(fields, path, line)


def _rows(path: Path, skipped: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        islice(read_lines(path), skipped, None),
        delimiter=separator,
        strict=True,
        skipinitialspace=True,
    )
    line = skipped + 1
    try:
        for cells in reader:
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
    separators = "\t" + _SEPARATORS if suffix_of(path) == ".tsv" else _SEPARATORS
    best, best_rank = (0, separators[0]), (False, False, False, False)
    for number, line in enumerate(islice(read_lines(path), _HEADER_WITHIN)):
        splits = {separator: _names(line, separator) for separator in separators}
        separator = max(splits, key=lambda s: (any(map(wanted, splits[s])), len(splits[s])))
        names = splits[separator]
        is_wanted = any(map(wanted, names))
        # "Model output" alone may be the header, or a title above "response".
        is_bare = is_wanted and len(names) == 1 and " " not in names[0].strip()
        rank = (is_wanted, len(names) > 1, is_bare, bool(names))
        if rank > best_rank:
            best, best_rank = (number, separator), rank
    return best


def _names(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell for cell in cells if cell.strip()]


def _check_names(names: list[str], where: str) -> None:
    seen = set()
    for name in filter(None, names):
        if field_key(name) in seen:
            raise InputError(f"{where}: two columns are named {name!r}. Rename one.")
        seen.add(field_key(name))
