"""Finding a user's own words and patterns, within limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from emdash_guard.errors import InputError
from emdash_guard.markers.prose import Span

MAX_PATTERN_CHARS = 1_000
MAX_WORDS_CHARS = 50_000
MAX_REPEATS = 100_000
TIMEOUT_SECONDS = 2.0

# Scripts that put no space between words, or attach particles to them, have no edge to test.
_UNSPACED = r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}"
_LETTER = rf"[^\W_{_UNSPACED}]"
_ALIKE = {character: f"[{kind}]" for kind in ("'’ʼ", "-‐‑") for character in kind}


@dataclass(frozen=True)
class _UserFinder:
    name: str
    pattern: regex.Pattern[str]

    def __call__(self, text: str) -> list[Span]:
        try:
            spans = [m.span() for m in self.pattern.finditer(text, timeout=TIMEOUT_SECONDS)]
        except (TimeoutError, MemoryError):
            raise InputError(
                f"the marker {self.name!r} took over {TIMEOUT_SECONDS:g} s on one response. "
                "Simplify it: nested repeats such as (a+)+ are the usual cause."
            ) from None
        if any(start == end for start, end in spans):
            raise InputError(
                f"the pattern of {self.name!r} matches the empty string. "
                "Make it match at least one character."
            )
        return spans


def pattern_finder(name: str, pattern: str) -> _UserFinder:
    if len(pattern) > MAX_PATTERN_CHARS:
        raise InputError(f"the pattern of {name!r} is over {MAX_PATTERN_CHARS:,} characters long.")
    # Compiling unrolls counted repeats, and no timeout covers that.
    if math.prod(int(n) or 1 for n in regex.findall(r"\{([0-9]+)[,}]", pattern)) > MAX_REPEATS:
        raise InputError(f"the {{n}} counts in {name!r} multiply to over {MAX_REPEATS:,}.")
    try:
        finder = _UserFinder(name, regex.compile(pattern, regex.MULTILINE))
    except (regex.error, RecursionError, ValueError, KeyError) as error:
        raise InputError(f"the pattern of {name!r} is not valid: {error}.") from None
    # Meet a pattern that matches nothing, such as `a*` or `\b`, before any response is paid for.
    finder("")
    finder("A b.")
    return finder


def words_finder(name: str, words: Sequence[str]) -> _UserFinder:
    if not all(word.strip() for word in words):
        raise InputError(f"the marker {name!r} has a blank word. Remove it.")
    if sum(map(len, words)) > MAX_WORDS_CHARS:
        raise InputError(f"the words of {name!r} are over {MAX_WORDS_CHARS:,} characters in all.")
    longest_first = sorted((word.strip() for word in words), key=len, reverse=True)
    phrases = "|".join(map(_phrase, longest_first))
    edge = f"(?:(?<!{_LETTER})|(?!{_LETTER}))"
    return _UserFinder(name, regex.compile(f"{edge}(?:{phrases}){edge}", regex.IGNORECASE))


def _phrase(phrase: str) -> str:
    return r"\s+".join(
        "".join(_ALIKE.get(character) or regex.escape(character) for character in word)
        for word in phrase.split()
    )
