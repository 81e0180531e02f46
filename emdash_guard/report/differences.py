"""Marking the words in which two answers to one prompt differ."""

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from emdash_guard.markers.prose import Span
from emdash_guard.report.blocks import Passage, SideBySide

# A word, or any other character. Chinese and Japanese have no spaces, so each of theirs is one.
_TOKEN = re.compile(r"[^\W\u3040-\u9fff]+|\S")
_MOST_TOKENS = 1_500
"""The time that matching takes grows with the square of this."""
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
    matcher = SequenceMatcher(None, old[:_MOST_TOKENS], new[:_MOST_TOKENS], autojunk=False)
    gaps: list[_Gap] = []
    i = j = score = best = 0
    kept, ends = 0, (0, 0)
    # Keep the matches up to the point where they most outweigh the differences between them.
    for a, b, size in matcher.get_matching_blocks()[:-1]:
        is_near = max(a - i, b - j) <= _SHORTEST_MATCH
        if size >= _SHORTEST_MATCH or is_near:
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


def _spans(passage: Passage, tokens: Sequence[re.Match[str]], gaps: Sequence[range]) -> list[Span]:
    """The characters of these tokens, less the marks, which have a highlight of their own."""
    spans: list[Span] = []
    for gap in gaps:
        if not gap and gap.start:
            spans.append((tokens[gap.start - 1].end(),) * 2)
        previous = None
        for at in gap:
            start, end = tokens[at].span()
            if not any(first < end and start < last for first, last in passage.spans):
                spans.append((spans.pop()[0] if previous == at - 1 else start, end))
                previous = at
    return spans
