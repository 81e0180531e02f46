"""Which token of an answer decides each of its marks."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker

_CONTENT_WORD = re.compile(r"\S*\w{4}")


def deciding_offset(text: str, start: int, end: int) -> int:
    """A listed phrase's first word of four letters or more: "testament", in "a testament to"."""
    word = _CONTENT_WORD.search(text, start, end)
    return word.start() if word else start


def deciding_tokens(marker: Marker, pieces: Sequence[str]) -> list[int]:
    """`pieces` are the characters that each token completes. The result indexes them.

    A mark is decided where it begins, since a change further on would leave a stub.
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
