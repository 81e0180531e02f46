"""Counting every candidate in every answer, with one vote for each group of answers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from emdash_guard.analysis.discover.corpus import Corpus, Place
from emdash_guard.analysis.discover.phrases import PhraseIndex, owners
from emdash_guard.analysis.discover.tokens import Ints, as_ids

Floats = NDArray[np.float64]
_T = TypeVar("_T")

_BATCH_BYTES = 2_000_000


class Votes:
    """Each array runs over the phrases of an index. Those with two rows have one for each side.

    A group that holds a phrase splits its vote between the sides as its uses are split, so a
    word that one story repeats counts once. A group whose prompt says the phrase has no vote.
    """

    def __init__(self, corpus: Corpus, place: Place, index: PhraseIndex, subjects: Ints) -> None:
        """`subjects` has the stem by which a prompt may suggest each phrase, or 0."""
        self._index, self._stems = index, corpus.stems
        size = len(index.phrases)
        self.uses, self.answers = np.zeros((2, size)), np.zeros((2, size))
        self.voters, self.supporters, self.prompted = np.zeros((3, size))
        self.votes, self.expected = np.zeros((2, size))

        texts: list[list[list[bytes]]] = [[[], [], []] for _ in range(corpus.groups)]
        asked = set()
        for answer in (answer for side in corpus.sides for answer in side.answers):
            if place in answer.tokens:
                texts[answer.group][answer.side].append(answer.tokens[place])
            if answer.prompt in corpus.prompt_tokens and answer.prompt not in asked:
                asked.add(answer.prompt)
                texts[answer.group][2].append(corpus.prompt_tokens[answer.prompt])
        counts = np.array([[len(side) for side in group[:2]] for group in texts])
        self.totals = counts.sum(axis=0)
        """The answers of each side that have this place."""
        sizes = [sum(len(text) for group in texts for text in group[side]) for side in (0, 1)]
        longer = sizes[0] * self.totals[1] / (sizes[1] * self.totals[0]) if all(sizes) else 1.0
        # Longer answers use everything more. Shorter ones get no credit, or whatever comes once
        # in an answer, such as a title, would look overused.
        self.allowance = max(float(longer), 1.0)
        weights = counts * [self.allowance, 1]
        chances = weights[:, 0] / np.maximum(weights.sum(axis=1), 1)
        usable = (counts > 0).sum(axis=1) == len(corpus.sides)
        self.groups = int(usable.sum())
        self.chance = float(chances[usable].mean()) if self.groups else 0.5
        """That a group's vote goes to the responses, if the two sides write alike."""

        named = np.flatnonzero(subjects)
        self._by_stem = _ones(subjects[named], named, (len(self._stems), size))
        first = 0
        for batch in _batches(texts, [sum(len(t) for s in group for t in s) for group in texts]):
            rows = slice(first, first + len(batch))
            self._add(batch, chances[rows], usable[rows])
            first = rows.stop

    def _add(
        self, groups: Sequence[list[list[bytes]]], chances: Floats, usable: NDArray[np.bool_]
    ) -> None:
        ours, theirs, said = (self._count(groups, side) for side in range(3))
        total = ours + theirs
        holds = sparse.diags_array(usable.astype(float)) @ total.sign()
        prompted = holds.multiply(said.sign())
        voting = holds - prompted
        shares = ours.multiply(total.power(-1)).multiply(voting)
        self.prompted += prompted.sum(axis=0)
        self.voters += voting.sum(axis=0)
        self.supporters += shares.sign().sum(axis=0)
        self.votes += shares.sum(axis=0)
        self.expected += chances @ voting

    def _count(self, groups: Sequence[list[list[bytes]]], side: int) -> sparse.csr_array:
        """The uses of each phrase in each group. Side 2 is the prompts."""
        size = len(self._index.phrases)
        counts = sparse.csr_array((len(groups), size))
        texts = [(number, text) for number, group in enumerate(groups) for text in group[side]]
        for batch in _batches(texts, [len(text) for _, text in texts]):
            numbers, encoded = np.array([n for n, _ in batch]), [text for _, text in batch]
            tokens, owner = as_ids(encoded), owners(encoded)
            starts, phrases = map(np.concatenate, zip(*self._index.find(tokens), strict=True))
            uses = _ones(owner[starts], phrases, (len(batch), size))
            if side == 2:
                stems = _ones(owner, self._stems[tokens], (len(batch), len(self._stems)))
                uses += stems @ self._by_stem
            else:
                self.uses[side] += uses.sum(axis=0)
                self.answers[side] += np.bincount(uses.indices, minlength=size)
            counts += _ones(numbers, np.arange(len(batch)), (len(groups), len(batch))) @ uses
        return counts


def _ones(rows: Ints, columns: Ints, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=shape).tocsr()


def _batches(items: Iterable[_T], sizes: Iterable[int]) -> Iterator[list[_T]]:
    batch: list[_T] = []
    held = 0
    for item, size in zip(items, sizes, strict=True):
        batch.append(item)
        held += size
        if held >= _BATCH_BYTES:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch
