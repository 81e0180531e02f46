"""Reading a word list: an entry a line, a spreadsheet's column, or a JSON or YAML list."""

import csv
import re
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.files.text_file import read_text
from emdash_guard.files.values import Text
from emdash_guard.files.yaml_file import MAX_CHARS, load_yaml

_HEADER = re.compile(r"(word|phrase|term|entry|entrie)s?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,\s]+(e[-+]?\d+)?%?", re.IGNORECASE)
_COMMENT = re.compile(r"#+(\s|\Z)")
_LIST_SIGN = re.compile(r"\A(?:[-*•]|\d+[.)])\s+")
_QUOTED = re.compile(r"""["“](.+)["”][,;]?|'(.+)'[,;]?""")


def read_word_list(path: Path) -> list[str]:
    suffix = path.suffix.lower()
    if suffix in (".json", ".yaml", ".yml"):
        words = load_yaml(path).validate(list[Text])
    else:
        lines = read_text(path, MAX_CHARS).split("\n")
        words = _column(path, lines) if suffix in (".csv", ".tsv") else _lines(path, lines)
    if not words:
        raise InputError(f"{path}: there is no word in this file.")
    return list(dict.fromkeys(" ".join(word.split()) for word in words))


def _lines(path: Path, lines: list[str]) -> list[str]:
    entries = {
        number: _LIST_SIGN.sub("", entry)
        for number, line in enumerate(lines, start=1)
        if (entry := line.strip()) and not _COMMENT.match(entry)
    }
    # A phrase may hold a comma. A table or a run-on list, taken for phrases, would match nothing.
    separators = {
        n: len(re.findall("[,;、，]", entry.rstrip(",;"))) for n, entry in entries.items()
    }
    most = 0 if all(separators.values()) else 1
    words = []
    for number, entry in entries.items():
        if quoted := _QUOTED.fullmatch(entry):
            entry = quoted[1] or quoted[2]
        if (
            '"' in entry
            or "\t" in entry
            or " # " in entry
            or (separators[number] > most and not quoted)
        ):
            raise InputError(
                f"{path}:{number}: {entry[:60]!r} looks like more than one entry. Put each on a "
                "line of its own, quote a phrase that holds commas, or save a table as .csv."
            )
        words.append(entry if quoted else entry.rstrip(",;") or entry)
    return words


def _column(path: Path, lines: list[str]) -> list[str]:
    """The column under a header such as `word`, or else the only text that there is."""
    delimiter = max("\t;,", key=lambda sign: sum(sign in line for line in lines))
    try:
        ended = (f"{line}\n" for line in lines)
        reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: not valid CSV ({error}).") from None
    for at, row in enumerate(rows[:10]):
        column = next((n for n, cell in enumerate(row) if _HEADER.fullmatch(cell)), None)
        # In the midst of a bare list, "term" is an entry.
        is_set_apart = at == 0 or len(row) > 1 or not any(rows[at - 1])
        if column is not None and is_set_apart and any(map(any, rows[at + 1 :])):
            return [cell for row in rows[at + 1 :] for cell in row[column : column + 1] if cell]
    texts = [[cell for cell in row if cell and not _NUMBER.fullmatch(cell)] for row in rows]
    if sum(map(bool, texts)) > 1 and max(map(len, texts)) > 1:
        raise InputError(f"{path}: there are several columns of text. Head the right one 'word'.")
    return [cell for row in texts for cell in row]
