"""The options of every command that reads and counts stored responses."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from emdash_guard.errors import InputError

if TYPE_CHECKING:
    from emdash_guard.markers.definition import Marker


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
        "--text-field", metavar="F", help="The field with the response, if its name is unusual."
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
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def parse_where(conditions: list[str] | None) -> list[tuple[str, str]]:
    pairs = []
    for condition in conditions or ():
        name, equals, value = condition.partition("=")
        if not (equals and name.strip()):
            raise InputError(f"--where {condition!r}: write FIELD=VALUE, like --where lang=en.")
        pairs.append((name.strip(), value))
    return pairs


def chosen_markers(words: list[str] | None, patterns: list[str] | None) -> list["Marker"]:
    """Every built-in marker, then the user's own, named `words:A,B` and `pattern:REGEX`."""
    from emdash_guard.markers.definition import BUILT_IN, custom_marker

    own = [custom_marker(f"words:{text}", words=text.split(",")) for text in words or ()]
    own += [custom_marker(f"pattern:{text}", pattern=text) for text in patterns or ()]
    return list({**BUILT_IN, **{marker.name: marker for marker in own}}.values())
