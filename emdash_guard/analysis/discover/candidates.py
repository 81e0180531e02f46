"""Each word, phrase and mark that could be a habit, with its counts and its test."""

import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special

from emdash_guard.analysis.discover.corpus import (
    TOPIC_ZIPF,
    Corpus,
    Ints,
    Kind,
    Lexicon,
    Phrase,
    Place,
    as_ids,
    english_zipf,
)

# Listing the words, phrases and punctuation marks that are common enough to be worth testing.

MIN_GROUPS = 3
"""A habit must appear in the answers to at least this many prompts."""
MAX_LENGTH = 12
"""The most tokens in a phrase. A longer one is found through its parts."""
MAX_PER_LENGTH = 25_000


class PhraseIndex:
    """The phrases that appear in at least `least` groups, each with a number.

    Phrases are extended one token at a time, as in Agrawal and Srikant's (1994) Apriori. The index
    does not know which side wrote what, so it cannot bias a test.
    """

    def __init__(self, lexicon: Lexicon, tokens: Ints, groups: Ints, least: int) -> None:
        self._size = len(lexicon.texts)
        self._kinds = np.array(lexicon.kinds)
        self._folded = np.array(lexicon.folded)
        self._as_mark = np.array(lexicon.marks)
        self.phrases: list[Phrase] = []
        self._levels: list[tuple[int, Ints]] = []
        """For each length: its first phrase's number, and each phrase's prefix and last token."""
        self._single = np.full(self._size, -1)
        self._marks = np.full(self._size, -1)
        self._grow(tokens, groups, least)

    def find(self, tokens: Ints) -> Iterator[tuple[Ints, Ints]]:
        """For each length in turn, yield where phrases start in these tokens, and their numbers."""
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
            kept = _in_enough_groups(ids[where], groups[where], least)
            table[kept] = len(self.phrases) + np.arange(len(kept))
            self.phrases += [(token,) for token in kept.tolist()]
        starts, numbers = _found(self._single[words])
        for length in range(1, MAX_LENGTH):
            goes_on = kinds[starts + length] >= Kind.JOINER
            starts = starts[goes_on]
            keys = numbers[goes_on] * self._size + words[starts + length]
            kept = _in_enough_groups(keys, groups[starts], least)
            if not len(kept):
                break
            first = len(self.phrases)
            self._levels.append((first, kept))
            pairs = (divmod(key, self._size) for key in kept.tolist())
            self.phrases += [(*self.phrases[prefix], token) for prefix, token in pairs]
            starts, numbers = _step(starts, keys, kept)
            numbers += first


def text_numbers(encoded: Sequence[bytes]) -> Ints:
    """For each token in these texts when they are joined, the number of the text that it is in."""
    return np.repeat(np.arange(len(encoded)), [len(text) // 4 for text in encoded])


def _found(numbers: Ints) -> tuple[Ints, Ints]:
    starts = np.flatnonzero(numbers >= 0)
    return starts, numbers[starts]


def _step(starts: Ints, keys: Ints, known: Ints) -> tuple[Ints, Ints]:
    at = np.minimum(np.searchsorted(known, keys), len(known) - 1)
    hit = known[at] == keys
    return starts[hit], at[hit]


def _in_enough_groups(keys: Ints, groups: Ints, least: int) -> Ints:
    """The keys that are in at least so many groups, in order."""
    span = int(groups.max(initial=0)) + 1
    pairs, _ = np.unique(keys * span + groups, return_counts=True)
    distinct, spread = np.unique(pairs // span, return_counts=True)
    widest = np.argsort(-spread, kind="stable")[:MAX_PER_LENGTH]
    return np.sort(distinct[widest[spread[widest] >= least]])


# Counting every candidate in every answer.

Floats = NDArray[np.float64]
_T = TypeVar("_T")

_BATCH_BYTES = 2_000_000


class Votes:
    """The evidence that the responses use each phrase more than the reference does.

    Each group that contains a phrase has one vote, so a word that one story repeats counts once.
    The vote is split between the two sides in proportion to their uses of the phrase. If the prompt
    itself contains the phrase, its answers do not count as evidence.

    Each array has an entry for each phrase of the index. `uses` and `answers` have a row for each
    side.
    """

    def __init__(self, corpus: Corpus, place: Place, index: PhraseIndex, topics: Ints) -> None:
        """`topics` has the stem of each phrase's topic word, or 0 if it has none.

        A prompt that contains that stem counts as containing the phrase.
        """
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
        # Longer responses use every word more, so they are expected to get more votes. Shorter ones
        # are not expected to get fewer, or anything that appears once in an answer, such as a
        # title, would look overused.
        self.length_ratio = max(float(longer), 1.0)
        weights = counts * [self.length_ratio, 1]
        chances = weights[:, 0] / np.maximum(weights.sum(axis=1), 1)
        usable = (counts > 0).sum(axis=1) == len(corpus.sides)
        self.groups = int(usable.sum())
        self.chance = float(chances[usable].mean()) if self.groups else 0.5
        """The probability that a group's vote goes to the responses, if both sides write alike."""

        named = np.flatnonzero(topics)
        self._by_stem = _ones(topics[named], named, (len(self._stems), size))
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
            tokens, owner = as_ids(encoded), text_numbers(encoded)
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


# Testing each candidate.

MAX_REPETITION = 3.0
"""A word is taken for a topic if answers repeat it this many times more than chance would."""
LONG_PHRASE, LONG_PHRASE_FREQUENCY = 4, 1e-4
"""No phrase of so many words is this frequent in English. In the Google Books of 2010 to 2019, the
commonest, "I do not know", occurs 0.7 times in 10,000 words."""


@dataclass(eq=False)
class Candidate:
    place: Place
    tokens: Phrase
    number: int
    text: str
    length: int
    """In words, and 0 for punctuation."""
    uses: tuple[int, int]
    answers: tuple[int, int]
    voters: int
    """The groups in which either side uses it, and whose prompt does not contain it."""
    supporters: int
    """Those of the groups in which the responses use it."""
    ratio: float
    """Its uses divided by its expected uses. Half a use is added to the reference's count."""
    p: float
    least_p: float
    """The p-value that it would have if every vote had gone to the responses."""
    excess_over_english: float
    """How much more both sides together use it than ordinary English would suggest, as a log."""
    english_frequency: float
    """Its frequency in ordinary English, or for a phrase the most that this can be."""
    strength: float


class Search:
    """Finds the candidates at one place: anywhere in the answers, in openings or in endings."""

    def __init__(self, corpus: Corpus, place: Place, names: set[int], nouns: set[int]) -> None:
        """No candidate holds one of the `names`, and no short one ends in one of the `nouns`."""
        self.place, self._corpus, self._names, self._nouns = place, corpus, names, nouns
        sample = [a for side in corpus.sides for a, _ in side.sample if place in a.tokens]
        encoded = [answer.tokens[place] for answer in sample]
        groups = np.array([answer.group for answer in sample], dtype=np.int64)[
            text_numbers(encoded)
        ]
        least = max(MIN_GROUPS, len(set(groups.tolist())) // 400)
        self.index = PhraseIndex(corpus.lexicon, as_ids(encoded), groups, least)
        lexicon = corpus.lexicon
        self._zipf = [
            {t: english_zipf(lexicon.texts[t]) for t in phrase if lexicon.kinds[t] >= Kind.WORD}
            for phrase in self.index.phrases
        ]
        self.votes = Votes(corpus, place, self.index, self._topic_stems())

    def candidates(self) -> list[Candidate]:
        """They are chosen without regard to which side uses them, so the correction stays valid."""
        found = {candidate.tokens: candidate for candidate in self._candidates()}
        redundant = {
            part
            for whole in found.values()
            for part in self.parts(whole.tokens)
            if part in found
            and (found[part].uses, found[part].voters) == (whole.uses, whole.voters)
        }
        return [candidate for tokens, candidate in found.items() if tokens not in redundant]

    def parts(self, phrase: Phrase) -> Iterator[Phrase]:
        """The phrase without its first word, and without its last."""
        kinds = [self._corpus.lexicon.kinds[token] for token in phrase]
        starts = [at for at, kind in enumerate(kinds) if kind >= Kind.WORD]
        ends = [at + 1 for at, kind in enumerate(kinds) if kind >= Kind.CLITIC]
        if len(starts) > 1:
            yield phrase[starts[1] :]
        if len(ends) > 1:
            yield phrase[: ends[-2]]

    def _topic_stems(self) -> Ints:
        rarest = [min(zipf, key=zipf.__getitem__, default=0) for zipf in self._zipf]
        kinds = self._corpus.lexicon.kinds
        carries = [
            kinds[word] is Kind.WORD and zipf[word] < TOPIC_ZIPF
            for word, zipf in zip(rarest, self._zipf, strict=True)
        ]
        return np.where(carries, self._corpus.stems[np.array(rarest, dtype=np.int64)], 0)

    def _candidates(self) -> Iterator[Candidate]:
        votes, lexicon = self.votes, self._corpus.lexicon
        words = [side.words for side in self._corpus.sides]
        english_frequency = np.array([lexicon.english_frequency(p) for p in self.index.phrases])
        lengths = [sum(token in z for token in phrase) for phrase, z in self._phrases()]
        is_long = np.array(lengths) >= LONG_PHRASE
        english_frequency[is_long] = np.minimum(english_frequency[is_long], LONG_PHRASE_FREQUENCY)
        p, least_p, ratio, strength = (
            self._against_reference()
            if len(words) == 2
            else self._against_english(english_frequency)
        )
        topics = self._names | self._topic_words
        for n in np.flatnonzero(votes.voters >= MIN_GROUPS).tolist():
            phrase, zipf = self.index.phrases[n], self._zipf[n]
            text = lexicon.spell(phrase)
            if (
                lexicon.kinds[phrase[-1]] is Kind.JOINER
                or not topics.isdisjoint(phrase)
                or (min(zipf.values(), default=9) < TOPIC_ZIPF and self._is_prompted(n))
                or (phrase[-1] in self._nouns and lengths[n] < LONG_PHRASE)
                or _is_part_of_another(text)
            ):
                continue
            uses = int(votes.uses[0, n]), int(votes.uses[1, n])
            yield Candidate(
                self.place,
                phrase,
                n,
                text,
                lengths[n],
                uses,
                (int(votes.answers[0, n]), int(votes.answers[1, n])),
                int(votes.voters[n]),
                int(votes.supporters[n]),
                float(ratio[n]),
                float(p[n]),
                float(least_p[n]),
                math.log10(sum(uses) / sum(words)) - sum(value - 9 for value in zipf.values()),
                float(english_frequency[n]),
                float(strength[n]),
            )

    @cached_property
    def words(self) -> int:
        """How many words the responses have at this place."""
        side = self._corpus.sides[0]
        if self.place == "anywhere":
            return side.words
        tokens = as_ids(answer.tokens.get(self.place, b"") for answer in side.answers)
        return int((np.array(self._corpus.lexicon.kinds)[tokens] >= Kind.WORD).sum())

    def _phrases(self) -> Iterator[tuple[Phrase, dict[int, float]]]:
        return zip(self.index.phrases, self._zipf, strict=True)

    def _is_prompted(self, number: int) -> bool:
        """With no reference to cancel a subject out, fewer prompts that name it are enough."""
        weight = 1 if self._corpus.has_reference else 4
        return bool(self.votes.prompted[number] * weight > self.votes.voters[number])

    @cached_property
    def _topic_words(self) -> set[int]:
        """The topic words. Unlike style, they repeat within an answer (Church and Gale, 1995)."""
        uses, answers = self.votes.uses.sum(axis=0), self.votes.answers.sum(axis=0)
        by_chance = -np.log1p(-answers / (self.votes.totals.sum() + 1)) * self.votes.totals.sum()
        return {
            self.index.phrases[n][0]
            for n in np.flatnonzero(uses > MAX_REPETITION * by_chance).tolist()
            if len(self.index.phrases[n]) == 1
            and min(self._zipf[n].values(), default=9) < TOPIC_ZIPF
        }

    def _against_reference(self) -> tuple[Floats, Floats, Floats, Floats]:
        votes = self.votes
        chance = votes.expected / np.maximum(votes.voters, 1)
        scale = votes.length_ratio * votes.totals[0] / max(votes.totals[1], 1)
        ratio = votes.uses[0] / np.maximum((votes.uses[1] + 0.5) * scale, 1e-9)
        p = binomial_tail(votes.votes, votes.voters, chance)
        return p, chance**votes.voters, ratio, _divergence(votes.votes, votes.voters, chance)

    def _against_english(self, english_frequency: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """A phrase's frequency in English is unknown, so an upper limit on it is used."""
        votes, words = self.votes, self.words
        trials = votes.groups - votes.prompted
        chance = -np.expm1(-english_frequency * words / max(votes.groups, 1))
        p = binomial_tail(votes.voters, trials, chance)
        ratio = votes.uses[0] / (english_frequency * words + 0.5)
        return p, np.zeros_like(p), ratio, _divergence(votes.voters, trials, chance)


def binomial_tail(votes: Any, trials: Any, chance: Any) -> Floats:
    """Split votes and unequal chances only make this p-value too high (Hoeffding, 1956)."""
    tail: Floats = special.betainc(
        np.maximum(votes, 1e-9), np.maximum(trials - votes, 0) + 1, chance
    )
    return tail


def _divergence(votes: Floats, trials: Floats, chance: Floats) -> Floats:
    """The log likelihood ratio, which still ranks findings whose p has rounded to zero."""
    against = np.maximum(trials - votes, 0)
    divergence: Floats = special.rel_entr(votes, trials * chance)
    divergence += special.rel_entr(against, trials * (1 - chance))
    return divergence


def _is_part_of_another(text: str) -> bool:
    """A closing bracket or quote would repeat the opening one, and an apostrophe its word."""
    return text[0] in "'‘ʼ" or unicodedata.category(text[0]) in ("Pe", "Pf")
