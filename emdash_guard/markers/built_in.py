"""The built-in markers, and finding a marker by its name."""

import re
import unicodedata
from collections.abc import Mapping
from types import MappingProxyType

from emdash_guard.errors import InputError, SteeringError, did_you_mean
from emdash_guard.markers import dashes
from emdash_guard.markers.library import LIBRARY
from emdash_guard.markers.marker import Marker, custom_marker
from emdash_guard.markers.prose import RULE, Span

# The built-in markers of punctuation and Markdown.


class _Matches:
    """Finds a pattern, or its group if it has one. Text with none of `signs` is skipped."""

    def __init__(self, pattern: str, *signs: str) -> None:
        self._pattern = re.compile(pattern, re.MULTILINE)
        self._signs = signs or ("",)

    def __call__(self, text: str) -> list[Span]:
        if not any(sign in text for sign in self._signs):
            return []
        return [match.span(match.lastindex or 0) for match in self._pattern.finditer(text)]


class _Signs:
    """Finds a pattern that starts with one of these characters."""

    def __init__(self, signs: str, rest: str) -> None:
        self._signs = signs
        self._pattern = re.compile(f"[{signs}]{rest}")

    def __call__(self, text: str) -> list[Span]:
        return [match.span() for match in dashes.scan(self._pattern, self._signs, text)]


_COLON = _Signs(":：", r"(?:(?<!\d.)|(?!\d))(?<!::)(?!:|(?<=\s:)-?[()])")
_SEMICOLON = _Signs(";；", r"(?!(?<=\s;)-?\))")
_BULLET = _Matches(r"^[ \t>]*+([-*+](?=[ \t]++\S)|[•◦▪‣●・](?=[ \t]*+[^\s・]))", *"-*+•◦▪‣●・")
_HEADING = _Matches(
    rf"^(?:[ >]*+(#{{1,6}})[ \t]++\S|(?:\A|(?<=\n\n))(\w.{{0,79}}+)(?<![.!?:。！？])\n{RULE})",
    "#",
    RULE,
)
_BOLD = _Matches(
    r"\*\*(?![\s*])(?:[^*\n]++|\*(?!\*))++(?<!\s)\*\*|__(?<!\w__)(?!\s)[^_\n]++(?<!\s)__(?!\w)",
    "**",
    "__",
)

_EM_DASH = Marker(
    "em_dash",
    dashes.em_dashes,
    _Matches("\u2014"),
    "an em dash (\u2014)",
    spellings=tuple(dashes.EM_DASHES),
    guarded=True,
)
_EN_DASH = Marker(
    "en_dash",
    dashes.en_dashes,
    _Matches("\u2013"),
    "an en dash (\u2013)",
    spellings=tuple(dashes.EN_DASHES),
    guarded=True,
)
_DASH = Marker(
    "dash",
    dashes.em_and_en_dashes,
    _Matches("[\u2013\u2014]"),
    "an em dash or an en dash",
    spellings=_EM_DASH.spellings + _EN_DASH.spellings,
    guarded=True,
)
_OTHER_DASHES = (
    Marker(
        "double_hyphen",
        dashes.double_hyphens,
        _Matches("--"),
        "two hyphens used as a dash",
        spellings=("--",),
        guarded=True,
    ),
    Marker(
        "spaced_hyphen",
        dashes.spaced_hyphens,
        _Matches("-(?<= -)(?= )"),
        "a hyphen between spaces, used as a dash",
        guarded=True,
    ),
    Marker(
        "horizontal_bar",
        dashes.horizontal_bars,
        _Matches("\u2015"),
        "a horizontal bar (\u2015) used as a dash",
        spellings=(dashes.HORIZONTAL_BAR,),
        guarded=True,
    ),
)
_ANY_DASH = Marker(
    "any_dash", dashes.any_prose_dashes, dashes.any_dashes, "a dash of any kind", guarded=True
)
_COLONS = (
    Marker("colon", _COLON, _Matches("[:：]"), "a colon", spellings=(":", "：")),
    Marker("semicolon", _SEMICOLON, _Matches("[;；]"), "a semicolon", spellings=(";", "；")),
)
# When one of these is suppressed, a model may break its sentences with any of the others.
_BREAKS = (_EM_DASH, _EN_DASH, *_OTHER_DASHES, *_COLONS)

PUNCTUATION = (
    *(one.with_substitutes(_BREAKS) for one in (_EM_DASH, _EN_DASH)),
    _DASH.with_substitutes(_OTHER_DASHES + _COLONS),
    *(one.with_substitutes(_BREAKS) for one in _OTHER_DASHES),
    _ANY_DASH.with_substitutes(_COLONS),
    *(one.with_substitutes(_BREAKS) for one in _COLONS),
    # Literal counting needs no space after the bullet, so a line that starts in bold counts.
    Marker("bullet", _BULLET, _Matches(r"^[^\S\n]*+([-*•])", *"-*•"), "an item of a bulleted list"),
    Marker("heading", _HEADING, _Matches(r"^(#{1,6})\s", "#"), "a Markdown heading"),
    Marker("bold", _BOLD, _Matches(r"\*\*[^*]++\*\*"), "a stretch of bold text"),
)


# Finding a marker by its name.

BUILT_IN: Mapping[str, Marker] = MappingProxyType(
    {one.name: one for one in (*PUNCTUATION, *LIBRARY)}
)
RESERVED = frozenset(one.name for one in PUNCTUATION)
"""Users cannot define markers with these names. They may redefine any other built-in marker."""
FORMATTING = ("bullet", "heading", "bold", "bold_label", "numbered", "emoji")
SUMS = (_DASH.name, _ANY_DASH.name)
"""The markers that only add up others."""
EXPECTED_MARKERS = tuple(one.name for one in PUNCTUATION if set(map(len, one.spellings)) == {1})
"""The markers that are single characters. Token probabilities give their expected rates."""
ANY_TOKEN = "any_token"
"""What a marker is contrasted with if it is not punctuation: any other token that was written."""


def with_built_in(own: Mapping[str, Marker]) -> dict[str, Marker]:
    """Every marker by name: the built-in ones, then the user's."""
    return {name: one for name, one in BUILT_IN.items() if name not in own} | dict(own)


def find_marker(name: str, markers: Mapping[str, Marker] = BUILT_IN) -> Marker:
    if name not in markers:
        raise InputError(f"there is no marker '{name}'. {did_you_mean(name, markers)}")
    return markers[name]


def circuit_marker(name: str, own: Mapping[str, Marker]) -> Marker:
    """The marker with this name, or a new one if the name is a punctuation mark such as `!`."""
    known = with_built_in(own)
    return token_marker(name) if _is_sign(name) and name not in known else find_marker(name, known)


def usual_contrast(marker: Marker) -> str:
    return "comma" if marker.spellings and "," not in marker.spellings else ANY_TOKEN


def token_marker(name: str) -> Marker:
    """A marker that single tokens can hold: a built-in one, `comma`, or a punctuation mark."""
    spelt = {name: one for name, one in BUILT_IN.items() if one.spellings}
    if name in spelt:
        return spelt[name]
    if not _is_sign(name):
        fix = did_you_mean(name, [*spelt, "comma"])
        raise SteeringError(f"'{name}' is not a punctuation mark that one token holds. {fix}")
    spellings = (",", "，", "、") if name == "comma" else (name,)
    find = custom_marker(name, words=spellings, check=False).in_prose
    return Marker(name, find, find, spellings=spellings)


def _is_sign(name: str) -> bool:
    return name == "comma" or (bool(name) and all(unicodedata.category(c)[0] in "PS" for c in name))
