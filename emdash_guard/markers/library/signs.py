"""Emoji and numbered list items, in any language."""

import re
from functools import cache
from typing import TYPE_CHECKING

from emdash_guard.markers.prose import Span

if TYPE_CHECKING:
    import regex

_MAY_BE_EMOJI = re.compile("[\u20e3\u231a-\u2b55\ufe0f\U0001f000-\U0001faff]")
_NUMBER = re.compile(
    r"""\n [ \t>]{0,24}+ (?:\#{1,6}[ ]?)? \*{0,2}+
    ( \d{1,3}+ (?: [.)] (?= \*{0,2}+ [ \t\u202f\u3000]++\S | [^\x00-\x7f] )
                 | [．）] (?!\d)
                 | \ufe0f?\u20e3 )
    | [(（] \d{1,2} [)）]
    | [①-⑳] )""",
    re.VERBOSE,
)


def find_emoji(text: str) -> list[Span]:
    """What is drawn as one picture is one mark: a flag, a family, a keycap."""
    if text.isascii() or not _MAY_BE_EMOJI.search(text):
        return []
    return [match.span() for match in _emoji().finditer(text)]


def find_numbered(text: str) -> list[Span]:
    return [(match.start(1) - 1, match.end(1) - 1) for match in _NUMBER.finditer(f"\n{text}")]


@cache
def _emoji() -> "regex.Pattern[str]":
    import regex  # few texts need it

    # Signs such as © and ↔ are text unless a variation selector asks for the picture.
    one = (
        r"(?:\p{Emoji_Presentation}|\p{Extended_Pictographic}(?=\ufe0f|\p{Emoji_Modifier})|[☑☺⚠✔❤])"
        r"(?!\ufe0e)[\ufe0f\p{Emoji_Modifier}\U000e0020-\U000e007f]*+"
    )
    return regex.compile(
        rf"\p{{Regional_Indicator}}{{2}}|[0-9#*]\ufe0f?\u20e3|{one}(?:\u200d{one})*+"
    )
