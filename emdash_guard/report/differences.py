"""Marking the words in which two answers to one prompt differ."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from emdash_guard.markers.prose import Span
from emdash_guard.report.blocks import Passage, SideBySide

# A word, or any other character. Chinese and Japanese have no spaces, so each of theirs is one.
_TOKEN = re.compile(r"[^\W\u3040-\u9fff]+|\S")
_WINDOW = 80
"""How many tokens are matched at a time. difflib takes minutes on two whole answers that loop."""
_SHORTEST_MATCH = 3
"""Any two texts share "of the". A run of this many tokens is seldom chance."""
_SMALL_CHANGE = 6
_PARTED = "After the last underlined word, the two answers go different ways and are not compared."
_UNLIKE = "These answers differ from the start, so their words are not compared."

_Gap = tuple[range, range]
"""The tokens of each answer that lie between two matches."""


def side_by_side(before: Passage, after: Passage) -> SideBySide:
    """One different token can send a model down another path, and marking all that says nothing."""
    if before.text == after.text:
        return SideBySide(before, after, "The two answers are the same.")
    old, new = (list(_TOKEN.finditer(side.text)) for side in (before, after))
    gaps, have_parted = _gaps([token[0] for token in old], [token[0] for token in new])
    return SideBySide(
        replace(before, changes=_spans(before, old, [gap for gap, _ in gaps])),
        replace(after, changes=_spans(after, new, [gap for _, gap in gaps])),
        (_PARTED if gaps else _UNLIKE) * have_parted,
    )


def _gaps(old: list[str], new: list[str]) -> tuple[list[_Gap], bool]:
    """The differences up to where the answers part for good, and whether they do."""
    gaps: list[_Gap] = []
    i = j = score = best = 0
    kept, ends = 0, (0, 0)
    # Keep the matches up to the point where they most outweigh the differences between them.
    for a, b, size in _matches(old, new):
        gaps.append((range(i, a), range(j, b)))
        score += 2 * size - max(a - i, b - j)
        i, j = a + size, b + size
        if score > best:
            best, kept, ends = score, len(gaps), (i, j)
    i, j = ends
    have_parted = max(len(old) - i, len(new) - j) > _SMALL_CHANGE
    if have_parted and best <= 2 * _SHORTEST_MATCH - 2:
        return [], True
    shown = 2 if have_parted else _SMALL_CHANGE
    last = range(i, len(old))[:shown], range(j, len(new))[:shown]
    return [gap for gap in (*gaps[:kept], last) if any(gap)], have_parted


def _matches(old: list[str], new: list[str]) -> Iterator[tuple[int, int, int]]:
    """Where each shared run of tokens starts in the two answers, and its length."""
    i = j = 0
    while True:
        start = i, j
        matcher = SequenceMatcher(None, old[i : i + _WINDOW], new[j : j + _WINDOW], autojunk=False)
        for one, other, size in matcher.get_matching_blocks()[:-1]:
            if max(one, other) > _WINDOW / 2 and (i, j) != start:
                break  # The next window sees more of what lies around this match.
            a, b = start[0] + one, start[1] + other
            if size >= _SHORTEST_MATCH or max(a - i, b - j) < _SHORTEST_MATCH:
                yield a, b, size
                i, j = a + size, b + size
        if (i, j) == start:
            return


def _spans(passage: Passage, tokens: Sequence[re.Match[str]], gaps: Sequence[range]) -> list[Span]:
    """The characters of these tokens, less the marks, which have a highlight of their own."""
    spans: list[Span] = []
    marked = {at for start, end in passage.spans for at in range(start, end)}
    for gap in gaps:
        if not gap and gap.start:
            spans.append((tokens[gap.start - 1].end(),) * 2)
        previous = None
        for at in gap:
            start, end = tokens[at].span()
            if marked.isdisjoint(range(start, end)):
                spans.append((spans.pop()[0] if previous == at - 1 else start, end))
                previous = at
    return spans
