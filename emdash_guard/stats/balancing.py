"""Giving two sides the same amount of evidence for each prompt, before they are permuted.

A permutation test needs sides that look alike when nothing has changed. At one and the same
rate, the side with less text shows zero for a rare mark more often, which would pass for a fall.
So the side with more answers is subsampled, and the side with longer ones has its marks thinned,
which turns a Poisson count into that of a shorter text (Kingman, Poisson Processes, ch. 5).
The draws are seeded, and leave each rate's expectation as it was.
"""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from emdash_guard.stats.clustered import Floats


def balanced_rates(
    a: Sequence[Floats], b: Sequence[Floats], *, paired: bool
) -> tuple[Floats, Floats]:
    """Each prompt's mean rate per unit, a row for each prompt and a column for each marker.

    A prompt comes as a row for each answer: its size, then its count of each marker.
    """
    chance = np.random.default_rng(0)
    if not paired:
        return _balance(a, b, chance)
    pairs = [_balance([x], [y], chance) for x, y in zip(a, b, strict=True)]
    return np.vstack([x for x, _ in pairs]), np.vstack([y for _, y in pairs])


def _balance(
    a: Sequence[Floats], b: Sequence[Floats], chance: np.random.Generator
) -> tuple[Floats, Floats]:
    samples = min(sorted(map(len, side))[len(side) // 2] for side in (a, b))
    sides = [[_subsample(answers, samples, chance) for answers in side] for side in (a, b)]
    lengths = [np.concatenate(side)[:, 0].mean() for side in sides]
    first, second = (
        np.array([_thinned_rate(answers, min(lengths) / length, chance) for answers in side])
        for side, length in zip(sides, lengths, strict=True)
    )
    return first, second


def _subsample(answers: Floats, samples: int, chance: np.random.Generator) -> Floats:
    # Sorted first, so that the order of a file's rows cannot change what is drawn.
    answers = answers[np.lexsort(answers.T)]
    return answers if len(answers) <= samples else chance.permutation(answers)[:samples]


def _thinned_rate(answers: Floats, keep: float, chance: np.random.Generator) -> Floats:
    sizes, counts = answers[:, :1], answers[:, 1:]
    if keep < 1:
        # One draw serves every marker, so that markers that repeat each other still do.
        counts = stats.binom.ppf(1 - chance.random(sizes.shape), counts, keep) / keep
    rates: Floats = (counts / sizes).mean(axis=0)
    return rates
