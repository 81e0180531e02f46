"""The options of every command that reads and counts stored responses."""

from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from emdash_guard.markers.marker import Marker


class CountingChoice(StrEnum):
    prose = "prose"
    literal = "literal"


class UnitChoice(StrEnum):
    chars = "chars"
    words = "words"
    morphemes = "morphemes"


TextFieldOption = Annotated[
    str | None,
    typer.Option(
        "--text-field", metavar="F", help="The field with the response, if that is unclear."
    ),
]
PromptFieldOption = Annotated[
    str | None,
    typer.Option(
        "--prompt-field", metavar="F", help="The field with the prompt, if that is unclear."
    ),
]
ByOption = Annotated[
    str | None, typer.Option("--by", metavar="F", help="Group by this field, not by file.")
]
WhereOption = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="F=V", help="Keep records whose field F is V. Repeatable."),
]
CountingOption = Annotated[
    CountingChoice,
    typer.Option(
        "--counting",
        case_sensitive=False,
        help="prose: as a reader would. literal: every code point, as the studies do.",
    ),
]
WordsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--words", metavar="A,B", help="Also count these words or phrases, together. Repeatable."
    ),
]
PatternOption = Annotated[
    list[str] | None,
    typer.Option("--pattern", metavar="REGEX", help="Also count this pattern. Repeatable."),
]
MarkersOption = Annotated[
    list[Path] | None,
    typer.Option("--markers", metavar="FILE", help="Also count this file's markers. Repeatable."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def chosen_markers(
    words: list[str] | None,
    patterns: list[str] | None,
    files: list[Path] | None = None,
    sources: Iterable[Path] = (),
) -> list["Marker"]:
    """The built-in markers, then those of any run among the sources, then the user's own.

    Of two with one name the later stands, so that every source is counted alike.
    """
    from emdash_guard.files.responses import run_markers
    from emdash_guard.markers.built_in import with_built_in
    from emdash_guard.markers.marker import custom_marker

    own: dict[str, Marker] = {}
    for paths in filter(None, [*map(run_markers, sources), files]):
        from emdash_guard.files.markers import read_markers

        own |= read_markers(*paths)
    typed = [custom_marker(f"words:{text}", words=text.split(",")) for text in words or ()]
    typed += [custom_marker(f"pattern:{text}", pattern=text) for text in patterns or ()]
    return list(with_built_in(own | {marker.name: marker for marker in typed}).values())
