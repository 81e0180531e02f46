"""Each word, phrase and mark that could be style, with its counts and its test."""

import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from emdash_guard.analysis.discover.corpus import Corpus, Place
from emdash_guard.analysis.discover.phrases import MIN_GROUPS, PhraseIndex, owners
from emdash_guard.analysis.discover.tokens import CONTENT, Ints, Kind, Phrase, as_ids, commonness
from emdash_guard.analysis.discover.votes import Floats, Votes

MAX_BURST = 3.0
"""How many times as often as chance a word may recur in the answers that have it."""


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
    supporters: int
    ratio: float
    """How many times its expected uses it has. Half a use is added to the reference's."""
    p: float
    least_p: float
    """If every vote had gone to the responses."""
    surprise: float
    """How much more both sides together use it than ordinary English would suggest, as a log."""
    ordinary: float
    """The frequency in ordinary English of its rarest word."""
    strength: float


class Search:
    """The candidates at one place in the answers."""

    def __init__(self, corpus: Corpus, place: Place, names: set[int]) -> None:
        self.place, self._corpus, self._names = place, corpus, names
        sample = [a for side in corpus.sides for a, _ in side.sample if place in a.tokens]
        encoded = [answer.tokens[place] for answer in sample]
        groups = np.array([answer.group for answer in sample], dtype=np.int64)[owners(encoded)]
        least = max(MIN_GROUPS, len(set(groups.tolist())) // 400)
        self.index = PhraseIndex(corpus.lexicon, as_ids(encoded), groups, least)
        lexicon = corpus.lexicon
        self._zipf = [
            {t: commonness(lexicon.texts[t]) for t in phrase if lexicon.kinds[t] >= Kind.WORD}
            for phrase in self.index.phrases
        ]
        self.votes = Votes(corpus, place, self.index, self._subjects())

    def candidates(self) -> list[Candidate]:
        """Chosen without regard to which side uses them, so that the correction is fair."""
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

    def _subjects(self) -> Ints:
        rarest = [min(zipf, key=zipf.__getitem__, default=0) for zipf in self._zipf]
        kinds = self._corpus.lexicon.kinds
        carries = [
            kinds[word] is Kind.WORD and zipf[word] < CONTENT
            for word, zipf in zip(rarest, self._zipf, strict=True)
        ]
        return np.where(carries, self._corpus.stems[np.array(rarest, dtype=np.int64)], 0)

    def _candidates(self) -> Iterator[Candidate]:
        votes, lexicon = self.votes, self._corpus.lexicon
        words = [side.words for side in self._corpus.sides]
        ordinary = 10.0 ** np.array([min(zipf.values(), default=9.0) - 9 for zipf in self._zipf])
        p, least_p, ratio, strength = (
            self._against_reference() if len(words) == 2 else self._against_english(ordinary)
        )
        subjects = self._names | self._recurring
        for n in np.flatnonzero(votes.voters >= MIN_GROUPS).tolist():
            phrase, zipf = self.index.phrases[n], self._zipf[n]
            text = lexicon.spell(phrase)
            if (
                lexicon.kinds[phrase[-1]] is Kind.JOINER
                or not subjects.isdisjoint(phrase)
                or (min(zipf.values(), default=9) < CONTENT and votes.prompted[n] > votes.voters[n])
                or _closes(text)
            ):
                continue
            uses = int(votes.uses[0, n]), int(votes.uses[1, n])
            yield Candidate(
                self.place,
                phrase,
                n,
                text,
                sum(token in zipf for token in phrase),
                uses,
                (int(votes.answers[0, n]), int(votes.answers[1, n])),
                int(votes.voters[n]),
                int(votes.supporters[n]),
                float(ratio[n]),
                float(p[n]),
                float(least_p[n]),
                math.log10(sum(uses) / sum(words)) - sum(value - 9 for value in zipf.values()),
                float(ordinary[n]),
                float(strength[n]),
            )

    @cached_property
    def _recurring(self) -> set[int]:
        """A subject recurs once it has come up, as Church and Gale (1995) found. Style does not."""
        uses, answers = self.votes.uses.sum(axis=0), self.votes.answers.sum(axis=0)
        by_chance = -np.log1p(-answers / (self.votes.totals.sum() + 1)) * self.votes.totals.sum()
        return {
            self.index.phrases[n][0]
            for n in np.flatnonzero(uses > MAX_BURST * by_chance).tolist()
            if len(self.index.phrases[n]) == 1 and min(self._zipf[n].values(), default=9) < CONTENT
        }

    def _against_reference(self) -> tuple[Floats, Floats, Floats, Floats]:
        votes = self.votes
        chance = votes.expected / np.maximum(votes.voters, 1)
        scale = votes.allowance * votes.totals[0] / max(votes.totals[1], 1)
        ratio = votes.uses[0] / np.maximum((votes.uses[1] + 0.5) * scale, 1e-9)
        p = _binomial_tail(votes.votes, votes.voters, chance)
        return p, chance**votes.voters, ratio, _divergence(votes.votes, votes.voters, chance)

    def _against_english(self, ordinary: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """A phrase is no more common than its rarest word, which is all that is known of it."""
        votes, words = self.votes, self._corpus.sides[0].words
        trials = votes.groups - votes.prompted
        chance = -np.expm1(-ordinary * words / votes.groups)
        p = _binomial_tail(votes.voters, trials, chance)
        ratio = votes.uses[0] / (ordinary * words + 0.5)
        return p, np.zeros_like(p), ratio, _divergence(votes.voters, trials, chance)


def _binomial_tail(votes: Floats, trials: Floats, chance: Floats) -> Floats:
    """Split votes and unequal chances only narrow the true distribution (Hoeffding, 1956)."""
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


def _closes(text: str) -> bool:
    """A closing bracket or double quote says what the opening one does."""
    return text[0] != "’" and unicodedata.category(text[0]) in ("Pe", "Pf")
