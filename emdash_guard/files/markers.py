"""Users' own markers: as typed in a suite or a markers file, read, and written back."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import yaml

from emdash_guard.errors import InputError
from emdash_guard.files.values import Loc, StrictModel, Text, Words, format_version
from emdash_guard.files.word_lists import read_word_list
from emdash_guard.files.yaml_file import load_yaml, located
from emdash_guard.markers.built_in import (
    BUILT_IN,
    RESERVED,
    circuit_marker,
    find_marker,
    with_built_in,
)
from emdash_guard.markers.marker import Edge, Marker, custom_marker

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
