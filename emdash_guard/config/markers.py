"""Users' own markers and word lists: reading them from files, and writing them back."""

import csv
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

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

# Word lists: a text file with one entry on each line, a spreadsheet's column, or a JSON or YAML
# list.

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
    # A phrase may hold a comma. But a line with several, or a comma on every line, is more likely a
    # list or a table, and would match nothing if it were read as one phrase.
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
        # In the middle of a plain list, a word such as "term" is an entry and not a header.
        is_set_apart = at == 0 or len(row) > 1 or not any(rows[at - 1])
        if column is not None and is_set_apart and any(map(any, rows[at + 1 :])):
            return [cell for row in rows[at + 1 :] for cell in row[column : column + 1] if cell]
    texts = [[cell for cell in row if cell and not _NUMBER.fullmatch(cell)] for row in rows]
    if sum(map(bool, texts)) > 1 and max(map(len, texts)) > 1:
        raise InputError(
            f"{path}: there are several columns of text. Give the one to read the header 'word'."
        )
    return [cell for row in texts for cell in row]


# Markers as users define them, in a suite or in a markers file.

VERSION = 1


class MarkerDefinition(StrictModel):
    """A marker of your own: words, patterns, or both."""

    description: Text | None = None
    words: Words | None = None
    """Whole words or phrases, in any letter case."""
    words_file: Words | None = None
    """One or more files of words (text, CSV, JSON or YAML), relative to this file."""
    inflect: bool = False
    """Also match the words' English forms in -s, -ed and -ing."""
    pattern: Words | None = None
    """A regular expression, or a list of them."""
    at: Edge | None = None
    """Look only in the first sentence, or the last two, and count at most one mark per answer."""
    substitutes: Words | None = None
    """Markers that the model may use instead if this one is suppressed. They are counted too."""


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
    """The markers that --marker and --words name. With no --marker, all those in the files."""
    own = read_markers(*files)
    typed = dict.fromkeys(name.strip() for name in names)
    chosen = [circuit_marker(name, {**(known or {}), **own}) for name in typed] or [*own.values()]
    if files and not chosen:
        raise InputError(f"{files[0]} defines no marker.")
    if words:
        listed = [word.strip() for text in words for word in text.split(",") if word.strip()]
        if any(marker.name == "words" for marker in chosen):
            raise InputError("--words makes a marker called 'words', so rename yours of that name.")
        chosen.append(custom_marker("words", words=listed))
    return chosen


def define_markers(
    definitions: Mapping[str, MarkerDefinition],
    folder: Path,
    locate: Callable[[Loc, str], InputError],
    included: Mapping[str, Marker] | None = None,
) -> dict[str, Marker]:
    """The `included` markers and those under a file's `markers:` key, without the built-in ones."""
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
    """The markers stored inside a circuit or an inspection, which cannot name other files."""
    if any(definition.words_file for definition in definitions.values()):
        raise InputError("a marker here cannot have a `words_file`. List its `words`.")
    return define_markers(definitions, Path(), lambda _, problem: InputError(problem))


def definitions_of(markers: Iterable[Marker]) -> dict[str, MarkerDefinition]:
    """The definitions to store, from which `carried_markers` makes these markers again."""
    own = _own_definitions(marker for marker in markers if not marker.spellings)
    return MarkersFile.model_validate({"markers": own}).markers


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


# Writing a markers file.

_PLAIN = re.compile(r"(?!(?:true|false|null|yes|no|on|off)\Z)[a-z][\w' -]*(?<! )", re.IGNORECASE)


class _Dumper(yaml.SafeDumper):
    """Quotes all text but plain words, so that every YAML reader takes it for text."""

    def represent_data(self, data: Any) -> yaml.Node:
        if not isinstance(data, str) or _PLAIN.fullmatch(data):
            return super().represent_data(data)
        # Single quotes leave a pattern's backslashes as they were typed.
        is_pattern = "\\" in data and data.isprintable() and not data.startswith("\\u")
        return self.represent_scalar("tag:yaml.org,2002:str", data, "'" if is_pattern else '"')


def yaml_text(data: object, *, one_line: bool = False) -> str:
    return yaml.dump(
        data,
        Dumper=_Dumper,
        allow_unicode=True,
        sort_keys=False,
        width=sys.maxsize,
        default_flow_style=one_line,
    )


def markers_yaml(
    markers: Iterable[Marker], header: str = "", comments: Mapping[str, str] | None = None
) -> str:
    """A markers file that defines these markers and their substitutes, and needs no other file.

    `header` is a comment for the top, and `comments` go above the markers that they name.
    """
    entries = "".join(
        yaml_comment((comments or {}).get(name, "")) + yaml_text({name: keys})
        for name, keys in _own_definitions(markers).items()
    )
    body = "\n" + textwrap.indent(entries, "  ") if entries else " {}\n"
    return f"{yaml_comment(header)}version: {VERSION}\nmarkers:{body}"


def _own_definitions(markers: Iterable[Marker]) -> dict[str, dict[str, Any]]:
    """The keys that define these markers and their substitutes, apart from the built-in ones."""
    given = {marker.name: marker for marker in markers}
    for marker in list(given.values()):
        for substitute in marker.substitutes:
            given.setdefault(substitute.name, substitute)
    return {
        name: _keys(marker)
        for name, marker in given.items()
        if name not in BUILT_IN or marker.fingerprint not in (None, BUILT_IN[name].fingerprint)
    }


def _keys(marker: Marker) -> dict[str, Any]:
    phrasing = marker.phrasing
    assert phrasing, "only built-in markers are found by code"
    keys = {
        "inflect": phrasing.inflect,
        "description": marker.description.strip() and marker.description,
        "at": phrasing.at,
        "words": _one_or_list(phrasing.words),
        "pattern": _one_or_list(phrasing.patterns),
        "substitutes": _one_or_list([substitute.name for substitute in marker.substitutes]),
    }
    return {key: value for key, value in keys.items() if value}


def _one_or_list(texts: Sequence[str]) -> str | list[str]:
    return texts[0] if len(texts) == 1 else list(texts)


def yaml_comment(text: str) -> str:
    """A comment may quote a model, so any character that could end its line is replaced."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)
