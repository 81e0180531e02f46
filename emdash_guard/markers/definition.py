"""The marks that can be counted."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from emdash_guard.errors import InputError
from emdash_guard.markers import dashes
from emdash_guard.markers.prose import RULE, Span

Finder = Callable[[str], list[Span]]


@dataclass(frozen=True)
class Marker:
    """A named mark, with a way to find it under each kind of counting."""

    name: str
    in_prose: Finder = field(repr=False, hash=False)
    literally: Finder = field(repr=False, hash=False)


class _Matches:
    """Finds a pattern, or its group if it has one. It is skipped when the text holds no `sign`."""

    def __init__(self, pattern: str, *signs: str) -> None:
        self._pattern = re.compile(pattern, re.MULTILINE)
        self._signs = signs or ("",)

    def __call__(self, text: str) -> list[Span]:
        if not any(sign in text for sign in self._signs):
            return []
        return [match.span(match.lastindex or 0) for match in self._pattern.finditer(text)]


_COLON = _Matches(r"[:：](?:(?<!\d.)|(?!\d))(?<!::)(?!:|(?<=\s:)-?[()])", ":", "：")
_SEMICOLON = _Matches(r"[;；](?!(?<=\s;)-?\))", ";", "；")
_BULLET = _Matches(r"^[ \t>]*+([-*+](?=[ \t]++\S)|[•◦▪‣●・](?=[ \t]*+[^\s・]))", *"-*+•◦▪‣●・")
_HEADING = _Matches(
    rf"^[ >]*+(#{{1,6}})[ \t]++\S|(?:\A|(?<=\n\n))(\w.{{0,79}}+)(?<![.!?:。！？])\n{RULE}",
    "#",
    RULE,
)
_BOLD = _Matches(
    r"\*\*(?![\s*])(?:[^*\n]++|\*(?!\*))++(?<!\s)\*\*|__(?<!\w__)(?!\s)[^_\n]++(?<!\s)__(?!\w)",
    "**",
    "__",
)

BUILT_IN: Mapping[str, Marker] = MappingProxyType(
    {
        marker.name: marker
        for marker in (
            Marker("em_dash", dashes.em_dashes, _Matches("\u2014")),
            Marker("en_dash", dashes.en_dashes, _Matches("\u2013")),
            Marker("dash", dashes.em_and_en_dashes, _Matches("[\u2013\u2014]")),
            Marker("double_hyphen", dashes.double_hyphens, _Matches("--")),
            Marker("spaced_hyphen", dashes.spaced_hyphens, _Matches("-(?<= -)(?= )")),
            Marker("horizontal_bar", dashes.horizontal_bars, _Matches("\u2015")),
            Marker("any_dash", dashes.any_prose_dashes, dashes.any_dashes),
            Marker("colon", _COLON, _Matches("[:：]")),
            Marker("semicolon", _SEMICOLON, _Matches("[;；]")),
            # The study asks for no space after the mark, so a line that opens in bold counts.
            Marker("bullet", _BULLET, _Matches(r"^[^\S\n]*+([-*•])", *"-*•")),
            Marker("heading", _HEADING, _Matches(r"^(#{1,6})\s", "#")),
            Marker("bold", _BOLD, _Matches(r"\*\*[^*]++\*\*")),
        )
    }
)


def substitutes_for(name: str) -> list[Marker]:
    """The other marks that can break a sentence, to which a suppressed habit may move."""
    spellings = ("em_dash", "en_dash", "double_hyphen", "spaced_hyphen", "horizontal_bar")
    return [BUILT_IN[other] for other in (*spellings, "colon", "semicolon") if other != name]


def custom_marker(name: str, *, words: Sequence[str] = (), pattern: str | None = None) -> Marker:
    """The user's own marker: whole words or phrases in any letter case, or a regular expression."""
    # Most runs have no custom marker, and need not import `regex`.
    from emdash_guard.markers.user_patterns import pattern_finder, words_finder

    if bool(words) == (pattern is not None):
        raise InputError(f"the marker {name!r} needs exactly one of 'words' and 'pattern'.")
    finder = words_finder(name, words) if pattern is None else pattern_finder(name, pattern)
    return Marker(name, finder, finder)
