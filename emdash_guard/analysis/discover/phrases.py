"""The words, phrases and punctuation marks that are widespread enough to be worth testing."""

from collections.abc import Iterator, Sequence

import numpy as np

from emdash_guard.analysis.discover.tokens import Ints, Kind, Lexicon, Phrase

MIN_GROUPS = 3
"""What fewer prompts show is never a habit."""
MAX_LENGTH = 12
"""In tokens. A longer phrase is found by its parts."""
MAX_PER_LENGTH = 25_000


class PhraseIndex:
    """Grown a token at a time from the phrases that are already widespread, as in Agrawal and
    Srikant's (1994) Apriori. It does not know which side wrote what, so it cannot bias a test."""

    def __init__(self, lexicon: Lexicon, tokens: Ints, groups: Ints, least: int) -> None:
        self._size = len(lexicon.texts)
        self._kinds = np.array(lexicon.kinds)
        self._folded = np.array(lexicon.folded)
        self._as_mark = np.array(lexicon.marks)
        self.phrases: list[Phrase] = []
        self._levels: list[tuple[int, Ints]] = []
        """For each length, its first phrase's number, and each phrase as prefix and last token."""
        self._single = np.full(self._size, -1)
        self._marks = np.full(self._size, -1)
        self._grow(tokens, groups, least)

    def find(self, tokens: Ints) -> Iterator[tuple[Ints, Ints]]:
        """Where phrases start, and their numbers, a length at a time."""
        yield _found(self._marks[self._as_mark[tokens]])
        words = self._folded[tokens]
        starts, numbers = _found(self._single[words])
        for length, (first, keys) in enumerate(self._levels, 1):
            yield starts, numbers
            starts, numbers = _step(starts, numbers * self._size + words[starts + length], keys)
            numbers += first
        yield starts, numbers

    def _grow(self, tokens: Ints, groups: Ints, least: int) -> None:
        kinds, words = self._kinds[tokens], self._folded[tokens]
        marks = self._as_mark[tokens]
        for table, ids, where in (
            (self._marks, marks, marks > 0),
            (self._single, words, kinds >= Kind.WORD),
        ):
            kept = _widespread(ids[where], groups[where], least)
            table[kept] = len(self.phrases) + np.arange(len(kept))
            self.phrases += [(token,) for token in kept.tolist()]
        starts, numbers = _found(self._single[words])
        for length in range(1, MAX_LENGTH):
            goes_on = kinds[starts + length] >= Kind.JOINER
            starts = starts[goes_on]
            keys = numbers[goes_on] * self._size + words[starts + length]
            kept = _widespread(keys, groups[starts], least)
            if not len(kept):
                break
            first = len(self.phrases)
            self._levels.append((first, kept))
            pairs = (divmod(key, self._size) for key in kept.tolist())
            self.phrases += [(*self.phrases[prefix], token) for prefix, token in pairs]
            starts, numbers = _step(starts, keys, kept)
            numbers += first


def owners(encoded: Sequence[bytes]) -> Ints:
    """For each token of these texts end to end, the number of its text."""
    return np.repeat(np.arange(len(encoded)), [len(text) // 4 for text in encoded])


def _found(numbers: Ints) -> tuple[Ints, Ints]:
    starts = np.flatnonzero(numbers >= 0)
    return starts, numbers[starts]


def _step(starts: Ints, keys: Ints, known: Ints) -> tuple[Ints, Ints]:
    at = np.minimum(np.searchsorted(known, keys), len(known) - 1)
    hit = known[at] == keys
    return starts[hit], at[hit]


def _widespread(keys: Ints, groups: Ints, least: int) -> Ints:
    """The keys that are in at least so many groups, in order."""
    span = int(groups.max(initial=0)) + 1
    pairs, _ = np.unique(keys * span + groups, return_counts=True)
    distinct, spread = np.unique(pairs // span, return_counts=True)
    widest = np.argsort(-spread, kind="stable")[:MAX_PER_LENGTH]
    return np.sort(distinct[widest[spread[widest] >= least]])
