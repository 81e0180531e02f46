"""Correcting for the thousands of candidates that are tried."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from emdash_guard.analysis.discover.candidates import Candidate
from emdash_guard.analysis.discover.votes import Floats

ALPHA = 0.05
ENGLISH_WORDS = 320_000
"""With no reference, any word in the frequency list might have been the one to stand out."""

_DECISIVE = 1e-4


def chance_finds(candidates: Sequence[Candidate], has_reference: bool) -> Floats:
    """For each candidate, how many as strong as it chance alone would be expected to give.

    Against a reference, candidates are weighted (Genovese, Roeder and Wasserman, 2006), and one
    that has too few voters to be so strong costs nothing (Tarone, 1990).
    """
    p: Floats = np.array([candidate.p for candidate in candidates])
    if not has_reference:
        return p * (ENGLISH_WORDS + len(p))
    weights = _weights(candidates)
    entry = np.array([candidate.least_p for candidate in candidates]) / weights
    order = np.argsort(entry)
    # The margin keeps a unanimous candidate, whose p is its least, in its own count.
    able = np.searchsorted(entry[order], p / weights * (1 + 1e-6), side="right")
    finds: Floats = p / weights * np.cumsum(weights[order])[np.maximum(able, 1) - 1]
    return finds


def cutoff(finds: Sequence[float]) -> float:
    """The most chance finds to allow, by Benjamini and Hochberg's (1995) step-up rule."""
    return max((f for rank, f in enumerate(sorted(finds), 1) if f <= ALPHA * rank), default=-1.0)


def _weights(candidates: Sequence[Candidate]) -> Floats:
    """Punctuation, openings, endings, words and phrases of each length get a share each.

    Within a share, more goes to what ordinary English seldom says, and to what has few voters
    and so needs it. Neither depends on which side the votes went to.
    """
    families = defaultdict(list)
    for number, candidate in enumerate(candidates):
        kind = min(candidate.length, 4) if candidate.place == "anywhere" else candidate.place
        families[kind].append(number)
    weights = np.zeros(len(candidates))
    for kind, numbers in families.items():
        surprise, voters, least_p = np.array(
            [(candidates[n].surprise, candidates[n].voters, candidates[n].least_p) for n in numbers]
        ).T
        rank = np.searchsorted(np.sort(-surprise), -surprise) / len(numbers)
        raw = 1 / ((rank + 0.1) * np.maximum(voters, 15) ** 2)
        share = 2 if kind in (1, 2, 3, 4) else 1
        weights[numbers] = share * raw / (raw[least_p <= _DECISIVE].sum() + 10 * raw.max())
    return weights
