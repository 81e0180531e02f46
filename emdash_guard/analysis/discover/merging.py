"""Merging findings that are the same habit, by where they stand in the sampled answers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from emdash_guard.analysis.discover.candidates import Candidate, Search
from emdash_guard.analysis.discover.corpus import Corpus, Place
from emdash_guard.analysis.discover.phrases import owners
from emdash_guard.analysis.discover.tokens import Ints, Phrase, as_ids

_MOST = 0.6
_APART = 3.0


@dataclass(frozen=True)
class Merged:
    named: Candidate
    """The finding that names the habit."""
    findings: list[Candidate]
    holders: list[int]
    """The sampled responses that have it."""


def merge(
    found: Sequence[Candidate], corpus: Corpus, searches: Mapping[Place, Search]
) -> list[Merged]:
    """Strongest habit first."""
    starts = _locate(found, corpus, searches)
    found = sorted(
        (c for c in found if c in starts), key=lambda c: (-c.strength, -c.length, c.text)
    )
    narrower = _narrower(found)
    answer_at = owners([answer.tokens["anywhere"] for answer, _ in corpus.sides[0].sample])
    owner = np.full(len(answer_at), -1)
    habits: list[Merged] = []
    for candidate in found:
        named = max(
            (c for c in narrower[candidate] if _excess(c) >= _MOST * _excess(candidate)),
            key=lambda c: (c.length, c.place != "anywhere", c.strength),
            default=candidate,
        )
        covered = starts[named][:, None] + np.arange(len(named.tokens))
        overlaps = owner[covered].max(axis=1)
        if (overlaps >= 0).mean() >= 0.5:
            habit = habits[np.bincount(overlaps[overlaps >= 0]).argmax()]
            if not _stands_apart(named, habit.named):
                habit.findings.append(candidate)
                continue
        owner[covered] = len(habits)
        holders = np.unique(answer_at[starts[named]]).tolist()
        habits.append(Merged(named, [named, candidate], holders))
    return habits


def _excess(candidate: Candidate) -> float:
    return candidate.uses[0] * (1 - 1 / candidate.ratio)


def _stands_apart(candidate: Candidate, other: Candidate) -> bool:
    """A common word must not hide a rare phrase that holds it, if the phrase is a habit itself."""
    is_rare = candidate.uses[0] * _APART <= other.uses[0]
    is_new = candidate.length >= 4 and not candidate.uses[1]
    return is_rare and (is_new or candidate.ratio >= _APART * other.ratio)


def _narrower(found: Sequence[Candidate]) -> dict[Candidate, list[Candidate]]:
    """For each finding, those that add words to it or tie it to a place, and itself."""
    known: dict[tuple[Place, Phrase], Candidate] = {(c.place, c.tokens): c for c in found}
    narrower = defaultdict(list)
    for whole in found:
        size = len(whole.tokens)
        parts = (whole.tokens[a:b] for a in range(size) for b in range(a + 1, size + 1))
        for key in {(place, part) for part in parts for place in (whole.place, "anywhere")}:
            if key in known:
                narrower[known[key]].append(whole)
    return narrower


def _locate(
    found: Sequence[Candidate], corpus: Corpus, searches: Mapping[Place, Search]
) -> dict[Candidate, Ints]:
    """Where each finding starts, in the tokens of the sampled responses end to end."""
    sample = [answer for answer, _ in corpus.sides[0].sample]
    sizes = np.array([len(answer.tokens["anywhere"]) // 4 for answer in sample])
    located: dict[Candidate, Ints] = {}
    for place, search in searches.items():
        wanted = {c.number: c for c in found if c.place == place}
        encoded = [answer.tokens.get(place, b"") for answer in sample]
        lacking = sizes - [len(text) // 4 for text in encoded]
        shifts = (lacking.cumsum() - (0 if place == "ending" else lacking))[owners(encoded)]
        for starts, numbers in search.index.find(as_ids(encoded)):
            kept = np.flatnonzero(np.isin(numbers, list(wanted)))
            kept = kept[np.argsort(numbers[kept], kind="stable")]
            distinct, firsts = np.unique(numbers[kept], return_index=True)
            runs = np.split(starts[kept] + shifts[starts[kept]], firsts[1:])
            located |= {wanted[n]: run for n, run in zip(distinct.tolist(), runs, strict=False)}
    return located
