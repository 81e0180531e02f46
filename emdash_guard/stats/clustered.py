"""Tests and intervals whose unit is the prompt, however many samples each prompt has.

The tests take a row for each prompt and a column for each marker. They permute whole rows, so
they assume no distribution and hold with few prompts. The columns are corrected together by the
step-down max-T method of Westfall and Young (1993), which charges nothing for markers that
repeat one another or never occur.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from emdash_guard.stats.tally import Tally

PERMUTATIONS = 10_000
"""Up to this many arrangements are all tried. Past it, this many are drawn, with a fixed seed."""
_CELLS_AT_ONCE = 2_000_000

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Permuted:
    change: list[float]
    """For each column, the mean over prompts of `b` less that of `a`."""
    p: list[float]
    corrected_p: list[float]
    least_p: float
    """The least that any data could give with this many prompts."""


def paired_test(a: Floats, b: Floats) -> Permuted:
    """Fisher's (1935) sign-flip test, two-sided. Row i of `a` and of `b` is the same prompt."""
    changes = b - a
    # Rates that are equal but for rounding would otherwise count as a change.
    changes[np.isclose(a, b, rtol=1e-9, atol=0)] = 0
    prompts = len(changes)
    spread = np.sqrt((changes**2).sum(axis=0))
    scaled = changes / np.where(spread > 0, spread, 1)

    def statistic(signs: Floats) -> Floats:
        return np.abs(signs @ scaled)

    if 2 ** (prompts - 1) <= PERMUTATIONS:
        bits = np.arange(2 ** (prompts - 1))[:, None] >> np.arange(prompts) & 1
        arranged = statistic(1.0 - 2 * bits)
    else:
        arranged = _drawn(statistic, np.ones(prompts), _flip)
    return Permuted(changes.mean(axis=0).tolist(), *_step_down(arranged), 1 / len(arranged))


def unpaired_test(a: Floats, b: Floats) -> Permuted:
    """A two-sided permutation test of prompts between the sides.

    Its statistic is Welch's, so that it holds as the sides grow even if their spreads differ
    (Janssen, 1997).
    """
    rows = np.vstack([a, b])
    rows = (rows - rows.mean(axis=0)) * (np.ptp(rows, axis=0) > 0)
    rows /= np.where(rows.any(axis=0), rows.std(axis=0), 1)

    def statistic(in_a: Floats) -> Floats:
        (mean_a, error_a), (mean_b, error_b) = _mean(in_a, rows), _mean(1 - in_a, rows)
        # The constant ranks sides that have no spread at all by their distance.
        return np.abs(mean_b - mean_a) / np.sqrt(error_a + error_b + 1e-4 / len(rows))

    ways = math.comb(len(rows), len(a))
    if ways <= PERMUTATIONS:
        sides = np.zeros((ways, len(rows)))
        np.put_along_axis(sides, np.array([*combinations(range(len(rows)), len(a))]), 1, axis=1)
        arranged, least = statistic(sides), (2 if len(a) == len(b) else 1) / ways
    else:
        observed = np.repeat([1.0, 0.0], [len(a), len(b)])
        arranged, least = _drawn(statistic, observed, _shuffle), 1 / PERMUTATIONS
    return Permuted((b.mean(axis=0) - a.mean(axis=0)).tolist(), *_step_down(arranged), least)


def clustered_tally(counts: Floats, sizes: Floats, prompts: NDArray[np.int_]) -> Tally:
    """A tally whose rate is the mean of the answers' own rates, with prompts as its events.

    Its variance is that between prompts (Cochran, Sampling Techniques, ch. 9), so intervals
    from it speak of prompts like these, not of these alone.
    """
    typical = sizes.mean()
    marks = np.bincount(prompts, counts * typical / sizes)
    return Tally.of(marks, np.bincount(prompts) * typical, np.arange(len(marks)))


def _mean(members: Floats, rows: Floats) -> tuple[Floats, Floats]:
    """The members' mean in each arrangement, and its squared standard error."""
    size = members[0].sum()
    mean = members @ rows / size
    return mean, np.maximum(members @ rows**2 / size - mean**2, 0) / max(size - 1, 1)


def _flip(chance: np.random.Generator, rows: Floats) -> Floats:
    return rows - 2 * chance.integers(2, size=rows.shape, dtype=np.int8)


def _shuffle(chance: np.random.Generator, rows: Floats) -> Floats:
    return chance.permuted(rows, axis=1)


def _drawn(
    statistic: Callable[[Floats], Floats],
    observed: Floats,
    rearrange: Callable[[np.random.Generator, Floats], Floats],
) -> Floats:
    """The observed arrangement counts as one of those drawn (Phipson and Smyth, 2010)."""

    def batches() -> Iterator[Floats]:
        yield observed[None]
        chance, step = np.random.default_rng(0), max(_CELLS_AT_ONCE // len(observed), 1)
        for done in range(1, PERMUTATIONS, step):
            yield rearrange(chance, np.tile(observed, (min(step, PERMUTATIONS - done), 1)))

    return np.vstack([statistic(batch) for batch in batches()])


def _step_down(arranged: Floats) -> tuple[list[float], list[float]]:
    """Each column's own p and its corrected p. The first row is the observed one."""
    observed = arranged[0] * (1 - 1e-7) - 1e-9
    weakest_first = np.argsort(observed)
    highest = np.maximum.accumulate(arranged[:, weakest_first], axis=1)
    reached = (highest >= observed[weakest_first]).mean(axis=0)
    corrected = np.empty(len(observed))
    corrected[weakest_first] = np.maximum.accumulate(reached[::-1])[::-1]
    return (arranged >= observed).mean(axis=0).tolist(), corrected.tolist()
