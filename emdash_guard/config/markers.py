"""Users' own markers and word lists: reading them from files, and writing them back."""

import csv
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import yaml

from emdash_guard.config.values import Loc, StrictModel, Text, Words, format_version
from emdash_guard.config.yaml_file import MAX_CHARS, load_yaml, located
from emdash_guard.errors import InputError
from emdash_guard.files import read_text
from emdash_guard.markers.built_in import (
    BUILT_IN,
    RESERVED,
    circuit_marker,
    find_marker,
    with_built_in,
)
from emdash_guard.markers.marker import Edge, Marker, custom_marker

# Reading a word list: an entry a line, a spreadsheet's column, or a JSON or YAML list.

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


# Users' own markers: as typed in a suite or a markers file, read, and written back.

VERSION = 1

_PLAIN = re.compile(r"(?!(?:true|false|null|yes|no|on|off)\Z)[a-z][\w' -]*(?<! )", re.IGNORECASE)


class MarkerDefinition(StrictModel):
    """A marker of your own: words, patterns, or both."""

    description: Text | None = None
    words: Words | None = None
    """Whole words or phrases, in any letter case."""
    words_file: Words | None = None
    """A file of more words (one a line, CSV, JSON or YAML), relative to this one. Or several."""
    inflect: bool = False
    """Also match the words' English forms in -s, -ed and -ing."""
    pattern: Words | None = None
    """A regular expression, or a list of them."""
    at: Edge | None = None
    """Look only in the first sentence, or the last two, and count at most one mark an answer."""
    substitutes: Words | None = None
    """The names of markers to which the habit may move. They are counted beside it."""


class MarkersFile(StrictModel):
    """A team's markers."""

    version: Annotated[int, format_version(VERSION)] = VERSION
    markers: dict[Text, MarkerDefinition]


def read_markers(*paths: Path) -> dict[str, Marker]:
    """The markers of these files, by name. A later file may name an earlier one's substitutes."""
    markers: dict[str, Marker] = {}
    for path in paths:
        file = load_yaml(path)
        markers = define_markers(
            file.validate(MarkersFile).markers, path.parent, file.error, markers
        )
    return markers


def choose_markers(
    names: Sequence[str],
    words: Sequence[str],
    files: Sequence[Path],
    known: Mapping[str, Marker] | None = None,
) -> list[Marker]:
    """What --marker, --words and --markers name. A file gives all of its own, if none is named."""
    own = read_markers(*files)
    typed = dict.fromkeys(name.strip() for name in names)
    chosen = [circuit_marker(name, {**(known or {}), **own}) for name in typed] or [*own.values()]
    if files and not chosen:
        raise InputError(f"{files[0]} defines no marker.")
    if words:
        listed = [word.strip() for text in words for word in text.split(",") if word.strip()]
        if any(marker.name == "words" for marker in chosen):
            raise InputError("--words makes a marker called 'words', and you have one. Rename it.")
        chosen.append(custom_marker("words", words=listed))
    return chosen


def define_markers(
    definitions: Mapping[str, MarkerDefinition],
    folder: Path,
    locate: Callable[[Loc, str], InputError],
    included: Mapping[str, Marker] | None = None,
) -> dict[str, Marker]:
    """The `included` markers and those under a file's `markers:` key. Built-in ones are not."""
    own = dict(included or {})
    for name, definition in definitions.items():
        with located(locate, ("markers", name, "words_file")):
            listed = [
                w for file in definition.words_file or () for w in read_word_list(folder / file)
            ]
        with located(locate, ("markers", name)):
            marker = _define(name, definition, [*(definition.words or ()), *listed])
            if own.get(name, marker).fingerprint != marker.fingerprint:
                raise InputError(f"'{name}' is defined differently in another file. Rename one.")
            own[name] = marker
    known = with_built_in(own)
    for name, definition in definitions.items():
        with located(locate, ("markers", name, "substitutes")):
            substitutes = [find_marker(other, known) for other in definition.substitutes or ()]
        own[name] = own[name].with_substitutes(substitutes)
    return own


def carried_markers(definitions: Mapping[str, MarkerDefinition]) -> dict[str, Marker]:
    """Those that travel in a circuit or an inspection, which can lean on no other file."""
    if any(definition.words_file for definition in definitions.values()):
        raise InputError("a marker here cannot have a `words_file`. List its `words`.")
    return define_markers(definitions, Path(), lambda _, problem: InputError(problem))


def definitions_of(markers: Iterable[Marker]) -> dict[str, MarkerDefinition]:
    """What `carried_markers` makes these from again."""
    defined = markers_yaml(marker for marker in markers if not marker.spellings)
    return MarkersFile.model_validate(yaml.safe_load(defined)).markers


def _define(name: str, definition: MarkerDefinition, words: list[str]) -> Marker:
    if name in RESERVED:
        raise InputError(f"'{name}' is a built-in marker. Choose another name.")
    if definition.inflect and not words:
        raise InputError(f"`inflect` applies to words, and '{name}' has none.")
    return custom_marker(
        name,
        words=words,
        pattern=definition.pattern,
        inflect=definition.inflect,
        at=definition.at,
        description=definition.description or "",
    )


def markers_yaml(
    markers: Iterable[Marker], header: str = "", comments: Mapping[str, str] | None = None
) -> str:
    """A markers file that needs no other: these markers and their substitutes, less the built-in.

    `header` is a comment for the top, and `comments` go above the markers that they name.
    """
    given = {marker.name: marker for marker in markers}
    for marker in list(given.values()):
        for substitute in marker.substitutes:
            given.setdefault(substitute.name, substitute)
    lines = []
    for name, marker in given.items():
        if name not in BUILT_IN or marker.fingerprint not in (None, BUILT_IN[name].fingerprint):
            lines += _comment((comments or {}).get(name, ""), "  ")
            lines += [f"  {_scalar(name)}:", *(f"    {line}" for line in _keys(marker))]
    top = [*_comment(header, ""), f"version: {VERSION}", "markers:" if lines else "markers: {}"]
    return "\n".join([*top, *lines, ""])


def _keys(marker: Marker) -> Iterator[str]:
    phrasing = marker.phrasing
    assert phrasing, "only built-in markers are found by code"
    if phrasing.inflect:
        yield "inflect: true"
    values: dict[str, Sequence[str]] = {
        "description": [marker.description] if marker.description.strip() else [],
        "at": [phrasing.at] if phrasing.at else [],
        "words": phrasing.words,
        "pattern": phrasing.patterns,
        "substitutes": [substitute.name for substitute in marker.substitutes],
    }
    for key, texts in values.items():
        if len(texts) == 1:
            yield f"{key}: {_scalar(texts[0], is_pattern=key == 'pattern')}"
        elif texts:
            yield f"{key}:"
            yield from (f"  - {_scalar(text, is_pattern=key == 'pattern')}" for text in texts)


def _scalar(text: str, *, is_pattern: bool = False) -> str:
    if _PLAIN.fullmatch(text):
        return text
    # Single quotes leave a pattern's backslashes as they were typed.
    style = "'" if is_pattern and text.isprintable() else '"'
    return yaml.dump(text, default_style=style, allow_unicode=True, width=sys.maxsize).strip()


def _comment(text: str, indent: str) -> list[str]:
    """A comment may quote a model, and must not break out of its line."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
    return [f"{indent}# {line}".rstrip() for line in lines]
