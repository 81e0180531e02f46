"""A marker: one habit of style, and how its marks are found in a text."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Literal

from emdash_guard.errors import InputError
from emdash_guard.markers.prose import LIST_ITEM, REMOVED, RULE, Span
from emdash_guard.markers.words import WordList

if TYPE_CHECKING:
    import regex

MAX_WORDS_CHARS = 500_000
MAX_PATTERN_CHARS = 1_000
MAX_REPEATS = 100_000
TIMEOUT_SECONDS = 2.0


class UserPattern:
    """A user's regular expression, with limits on its size and time. Errors name the marker."""

    def __init__(self, name: str, pattern: str) -> None:
        self._name = name
        self._pattern = pattern

    def check(self) -> None:
        name, pattern = self._name, self._pattern
        if len(pattern) > MAX_PATTERN_CHARS:
            raise InputError(
                f"the pattern of {name!r} is over {MAX_PATTERN_CHARS:,} characters long."
            )
        # Compiling expands a repeat such as `a{1000}`, and the timeout does not apply to that.
        if math.prod(int(n) or 1 for n in re.findall(r"\{([0-9]+)[,}]", pattern)) > MAX_REPEATS:
            raise InputError(f"the {{n}} counts in {name!r} multiply to over {MAX_REPEATS:,}.")
        # Refuse a pattern that can match empty text, such as `a*` or `\b`, before generating.
        self.find("")
        self.find("A b.")

    def find(self, text: str, start: int = 0) -> list[Span]:
        try:
            matches = self._compiled.finditer(text, start, timeout=TIMEOUT_SECONDS)
            spans = [match.span() for match in matches]
        except (TimeoutError, MemoryError):
            raise InputError(
                f"the marker {self._name!r} took over {TIMEOUT_SECONDS:g} s on one response. "
                "Simplify it: nested repeats such as (a+)+ are the usual cause."
            ) from None
        if any(begin == end for begin, end in spans):
            raise InputError(
                f"the pattern of {self._name!r} matches the empty string. "
                "Make it match at least one character."
            )
        return spans

    @cached_property
    def _compiled(self) -> "regex.Pattern[str]":
        import regex  # Imported late, since many runs have no pattern.

        try:
            return regex.compile(self._pattern, regex.MULTILINE)
        except (regex.error, RecursionError, ValueError, KeyError) as error:
            raise InputError(f"the pattern of {self._name!r} is not valid: {error}.") from None


# Where an answer's opening ends, and where its ending starts.

_LONGEST_OPENING = 300
_LONGEST_ENDING = 1_500
_SENTENCES_IN_AN_ENDING = 2
# A sentence runs from a letter to the line's end, or to a full stop that has a space after it.
_SENTENCE = re.compile(r"[^\W\d_](?:[^.!?。！？\n]++|[.!?]++(?![\"'”’)*_]*+\s))*+")


def opening_end(text: str) -> int:
    """The opening is the first sentence."""
    sentence = _SENTENCE.search(text)
    return min(sentence.end(), sentence.start() + _LONGEST_OPENING) if sentence else len(text)


@lru_cache(maxsize=1)  # several markers ask about the same answer in turn
def ending_start(text: str) -> int:
    """The ending is the last two sentences, and any list among or after them."""
    line_end = len(text.rstrip())
    floor = max(line_end - _LONGEST_ENDING, 0)
    wanted = _SENTENCES_IN_AN_ENDING
    for line in reversed(text[floor:line_end].split("\n")):
        line_start = line_end - len(line)
        if not LIST_ITEM.match(line):
            starts = [sentence.start() for sentence in _SENTENCE.finditer(line)]
            if len(starts) >= wanted:
                return line_start + (starts[-wanted] if len(starts) > wanted else 0)
            wanted -= len(starts)
        line_end = line_start - 1
    return floor


# Markers.

Finder = Callable[[str], list[Span]]
Edge = Literal["opening", "ending"]

_OVERHANG = 300
"""How far a match that touches the opening or the ending may reach beyond it."""
_ENDS_WITH_AN_ANCHOR = re.compile(r"(?<!\\)(?:\\\\)*(?:\\[Zz]|\$)\)*(?:\||\Z)")


class Phrasing:
    """The words and patterns that define a marker. Calling it finds their marks in a text."""

    def __init__(
        self,
        name: str,
        words: Sequence[str],
        patterns: Sequence[str],
        inflect: bool,
        at: Edge | None,
    ) -> None:
        self.words, self.patterns = tuple(words), tuple(patterns)
        self.inflect, self.at = inflect, at
        self.word_list = WordList(self.words, inflect=inflect)
        self._name = name
        self._patterns = [UserPattern(name, pattern) for pattern in patterns]

    def __call__(self, text: str) -> list[Span]:
        if self.at == "opening":
            start = len(text) - len(text.lstrip(f" \t\r\n{REMOVED}{RULE}"))
            end = opening_end(text)
            spans = self._find(text[start : end + _OVERHANG])
            return [(start + a, start + b) for a, b in spans if start + a < end][:1]
        if self.at == "ending":
            start = ending_start(text)
            spans = self._find(text.rstrip(), max(start - _OVERHANG, 0))
            return [span for span in spans if span[1] > start][-1:]
        return self._find(text)

    def check(self) -> None:
        """Raise the InputError that would otherwise come with the first response."""
        name = self._name
        if not (self.words or self.patterns):
            raise InputError(f"the marker {name!r} needs 'words' or a 'pattern'.")
        if not all(word.strip() for word in self.words):
            raise InputError(f"the marker {name!r} has a blank word. Remove it.")
        if sum(map(len, self.words)) > MAX_WORDS_CHARS:
            raise InputError(
                f"the words of {name!r} are over {MAX_WORDS_CHARS:,} characters in all."
            )
        for pattern in self._patterns:
            pattern.check()
        try:
            self._find("")
        except RecursionError:
            raise InputError(
                f"the marker {name!r} has hundreds of words that each extend a shorter one, as "
                "in a, aa, aaa. Use a pattern for them."
            ) from None

    def _find(self, text: str, start: int = 0) -> list[Span]:
        spans = list(self.word_list.find(text, start)) if self.words else []
        for pattern in self._patterns:
            spans += pattern.find(text, start)
        return without_overlaps(spans)


def without_overlaps(spans: Iterable[Span]) -> list[Span]:
    """The spans in order. Text that matches in two ways is one mark."""
    kept: list[Span] = []
    for span in sorted(spans, key=lambda span: (span[0], -span[1])):
        if not kept or span[0] >= kept[-1][1]:
            kept.append(span)
    return kept


@dataclass(frozen=True, eq=False)
class Marker:
    """A habit of style, such as the em dash. Each place where a text shows it is a mark."""

    name: str
    in_prose: Finder = field(repr=False)
    """Finds the marks under prose counting, as a reader would see them."""
    literally: Finder = field(repr=False)
    """Finds the marks under literal counting."""
    description: str = ""
    """What it finds, in a few words that a report can show."""
    substitutes: tuple["Marker", ...] = field(default=(), repr=False)
    """The markers that a model may use instead when this one is suppressed."""
    at_ending: bool = False
    """Whether it looks at the ending, so that an answer that was cut short cannot show it."""
    spellings: tuple[str, ...] = ()
    """A token that contains one of these texts is a mark. Empty if a mark depends on context."""
    guarded: bool = False
    """Whether it is one of the dashes that the guard bans."""
    english_only: bool = False
    """Whether it works only in English, so that a zero in another language means nothing."""
    revision: int = 1
    """Raised when a built-in marker's code changes what it finds. A baseline that was counted in
    the earlier way is then not compared."""

    @property
    def phrasing(self) -> Phrasing | None:
        return self.in_prose if isinstance(self.in_prose, Phrasing) else None

    @property
    def plural(self) -> str:
        """What to call the marks in an instruction to a model."""
        noun = self.name.replace("_", " ")
        if not noun[:1].isalpha() or noun.endswith("s"):
            return noun
        if re.search(r"[^aeiou]y\Z", noun):
            return f"{noun[:-1]}ies"
        return noun + ("es" if noun.endswith("sh") else "s")

    @property
    def fingerprint(self) -> object:
        """The marker's definition in its shortest form. For one that is found by code, it is None
        until the code is revised.

        Stored runs hold this, or only its hash. If its form changed, they could not be baselines.
        """
        if (phrasing := self.phrasing) is None:
            return f"revision {self.revision}" if self.revision > 1 else None
        words, patterns = sorted(phrasing.words), sorted(phrasing.patterns)
        if self.revision > 1:
            return [words, patterns, phrasing.inflect, phrasing.at, self.revision]
        if phrasing.inflect or phrasing.at or len(patterns) + bool(words) > 1:
            return [words, patterns, phrasing.inflect, phrasing.at]
        return words or patterns[0]

    def with_substitutes(self, others: Iterable["Marker"]) -> "Marker":
        return replace(self, substitutes=tuple(one for one in others if one.name != self.name))


def custom_marker(
    name: str,
    *,
    words: Sequence[str] = (),
    pattern: str | Sequence[str] | None = None,
    inflect: bool = False,
    at: Edge | None = None,
    description: str = "",
    check: bool = True,
) -> Marker:
    """A marker of words, phrases and patterns. Without `check`, it is compiled on first use."""
    patterns = [pattern] if isinstance(pattern, str) else pattern or ()
    phrasing = Phrasing(name, words, patterns, inflect, at)
    if check:
        phrasing.check()
    at_ending = at == "ending" or (not at and any(map(_ENDS_WITH_AN_ANCHOR.search, patterns)))
    return Marker(name, phrasing, phrasing, description, at_ending=at_ending)
