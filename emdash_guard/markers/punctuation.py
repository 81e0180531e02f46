"""The built-in markers of punctuation and Markdown."""

import re

from emdash_guard.markers import dashes
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.prose import RULE, Span


class _Matches:
    """Finds a pattern, or its group if it has one. It is skipped when the text holds no `sign`."""

    def __init__(self, pattern: str, *signs: str) -> None:
        self._pattern = re.compile(pattern, re.MULTILINE)
        self._signs = signs or ("",)

    def __call__(self, text: str) -> list[Span]:
        if not any(sign in text for sign in self._signs):
            return []
        return [match.span(match.lastindex or 0) for match in self._pattern.finditer(text)]


class _Signs:
    """Finds a pattern that starts at one of these signs."""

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
    spellings=tuple(dashes.EM_DASHES),
    guarded=True,
)
_EN_DASH = Marker(
    "en_dash",
    dashes.en_dashes,
    _Matches("\u2013"),
    spellings=tuple(dashes.EN_DASHES),
    guarded=True,
)
_DASH = Marker(
    "dash",
    dashes.em_and_en_dashes,
    _Matches("[\u2013\u2014]"),
    spellings=_EM_DASH.spellings + _EN_DASH.spellings,
    guarded=True,
)
_OTHER_DASHES = (
    Marker("double_hyphen", dashes.double_hyphens, _Matches("--"), spellings=("--",), guarded=True),
    Marker("spaced_hyphen", dashes.spaced_hyphens, _Matches("-(?<= -)(?= )"), guarded=True),
    Marker(
        "horizontal_bar",
        dashes.horizontal_bars,
        _Matches("\u2015"),
        spellings=(dashes.HORIZONTAL_BAR,),
        guarded=True,
    ),
)
_ANY_DASH = Marker("any_dash", dashes.any_prose_dashes, dashes.any_dashes, guarded=True)
_COLONS = (
    Marker("colon", _COLON, _Matches("[:：]"), spellings=(":", "：")),
    Marker("semicolon", _SEMICOLON, _Matches("[;；]"), spellings=(";", "；")),
)
# A suppressed habit may move to any other mark that can break a sentence.
_BREAKS = (_EM_DASH, _EN_DASH, *_OTHER_DASHES, *_COLONS)

PUNCTUATION = (
    *(one.with_substitutes(_BREAKS) for one in (_EM_DASH, _EN_DASH)),
    _DASH.with_substitutes(_OTHER_DASHES + _COLONS),
    *(one.with_substitutes(_BREAKS) for one in _OTHER_DASHES),
    _ANY_DASH.with_substitutes(_COLONS),
    *(one.with_substitutes(_BREAKS) for one in _COLONS),
    # The study asks for no space after the mark, so a line that opens in bold counts.
    Marker("bullet", _BULLET, _Matches(r"^[^\S\n]*+([-*•])", *"-*•")),
    Marker("heading", _HEADING, _Matches(r"^(#{1,6})\s", "#")),
    Marker("bold", _BOLD, _Matches(r"\*\*[^*]++\*\*")),
)
