"""One answer with its marks and its size, and the token that decides each mark."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Literal

from emdash_guard.markers.marker import Marker
from emdash_guard.markers.prose import Prose, Span
from emdash_guard.markers.sizes import (
    WORD,
    count_chars,
    count_morphemes,
    count_words,
    without_padding,
)

Counting = Literal["prose", "literal"]
Unit = Literal["chars", "words", "morphemes"]


class Document:
    """A text under one kind of counting. Each result is worked out on first use, and kept."""

    def __init__(self, text: str, counting: Counting = "prose") -> None:
        self.text = text
        self.counting = counting
        self._found: dict[Marker, list[Span]] = {}
        self._sizes: dict[Unit, int] = {}

    def count(self, marker: Marker) -> int:
        return len(self._find(marker))

    def spans(self, marker: Marker) -> list[Span]:
        """Where each mark starts and ends in `text`, in order."""
        if self.counting == "literal":
            return list(self._find(marker))
        offset = self.prose.source_offset
        return [(offset(start), offset(end)) for start, end in self._find(marker)]

    def count_by_word(self, marker: Marker) -> Counter[str]:
        """The count of each entry in the marker's word list. Matches of a pattern are left out."""
        if marker.phrasing is None:
            return Counter()
        text, entry = self._counted_text, marker.phrasing.word_list.entry
        return Counter(filter(None, (entry(text[start:end]) for start, end in self._find(marker))))

    def size(self, unit: Unit) -> int:
        if unit not in self._sizes:
            self._sizes[unit] = self._measure(unit)
        return self._sizes[unit]

    @property
    def has_words(self) -> bool:
        """Whether the size in words is above zero, without counting them all."""
        if self.counting == "literal":
            return bool(self.text.strip())
        return WORD.search(self._unpadded) is not None

    @property
    def left_out(self) -> int:
        """How many characters were left out as code, URLs and the like, not counting whitespace."""
        return 0 if self.counting == "literal" else self.prose.left_out

    @cached_property
    def prose(self) -> Prose:
        """The prose, under either kind of counting."""
        return Prose(self.text)

    @cached_property
    def _unpadded(self) -> str:
        return without_padding(self.prose.text)

    @property
    def _counted_text(self) -> str:
        return self.text if self.counting == "literal" else self.prose.text

    def _find(self, marker: Marker) -> list[Span]:
        found = self._found.get(marker)
        if found is None:
            find = marker.literally if self.counting == "literal" else marker.in_prose
            found = self._found[marker] = find(self._counted_text)
        return found

    def _measure(self, unit: Unit) -> int:
        literal = self.counting == "literal"
        text = self.text if literal else self._unpadded
        if unit == "chars":
            return len(text) if literal else count_chars(text)
        if unit == "words":
            return len(text.split()) if literal else count_words(text)
        return count_morphemes(text)


def is_answer(document: Document, marker: Marker) -> bool:
    """Whether a mark could have been seen in it. Blank text, or code alone, is not an answer."""
    return document.has_words or document.count(marker) > 0


# The token at which a model commits to each mark, which is where steering has to act.

_CONTENT_WORD = re.compile(r"\S*\w{4}")


def marked_tokens(document: Document, marker: Marker, ends: Sequence[int]) -> list[range]:
    """The tokens that wrote each mark. `ends` has the place in the text where each token ends."""
    spans = document.spans(marker)
    return [range(bisect_right(ends, start), bisect_left(ends, end) + 1) for start, end in spans]


def deciding_offset(text: str, start: int, end: int) -> int:
    """The start of the first word of four letters or more: "testament" in "a testament to"."""
    word = _CONTENT_WORD.search(text, start, end)
    return word.start() if word else start


def deciding_tokens(marker: Marker, pieces: Sequence[str]) -> list[int]:
    """The position of the token that decides each mark. `pieces` has the text of each token.

    A mark is decided at its start, since changing a later token would leave half of it in the text.
    """
    text, ends = "".join(pieces), list(accumulate(map(len, pieces)))
    listed = marker.phrasing.word_list if marker.phrasing and not marker.phrasing.at else None
    found = []
    for start, end in Document(text).spans(marker):
        is_listed = listed is not None and listed.entry(text[start:end])
        at = bisect_right(ends, deciding_offset(text, start, end) if is_listed else start)
        while at and not pieces[at - 1]:  # the first bytes of a split character
            at -= 1
        found.append(at)
    return list(dict.fromkeys(found))
