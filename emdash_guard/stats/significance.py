"""Tests of the difference between two sets of answers, and corrections for many tests."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, count

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special, stats

from emdash_guard.stats.intervals import Estimate, Tally

# Tests and intervals whose unit is the prompt, however many samples each prompt has.
#
# The tests take a row for each prompt and a column for each marker. They permute whole rows, so
# they assume no distribution and hold with few prompts. The columns are corrected together by the
# step-down max-T method of Westfall and Young (1993), which charges nothing for markers that
# repeat one another or never occur.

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


# Giving two sides the same amount of evidence for each prompt, before they are permuted.
#
# A permutation test needs sides that look alike when nothing has changed. At one and the same
# rate, the side with less text shows zero for a rare mark more often, which would pass for a fall.
# So the side with more answers is subsampled, and the side with longer ones has its marks thinned,
# which turns a Poisson count into that of a shorter text (Kingman, Poisson Processes, ch. 5).
# The draws are seeded, and leave each rate's expectation as it was.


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


# Tests of paired differences that arrive one at a time, in flat memory.

MAX_DISTINCT = 4096
_EXACT_UP_TO = 50


class Differences:
    """Keeps how often each value came.

    Past MAX_DISTINCT values they are rounded more and more coarsely, which ties near neighbours
    in the ranking. The mean is not rounded.
    """

    def __init__(self) -> None:
        self._times: Counter[float] = Counter()
        self._bits = 40
        self._sum = self._squares = 0.0

    def add(self, difference: float) -> None:
        """Zeros need not be added."""
        if not difference:
            return
        self._sum += difference
        self._squares += difference**2
        self._times[self._rounded(difference)] += 1
        while len(self._times) > MAX_DISTINCT:
            self._bits -= 1
            finer, self._times = self._times, Counter()
            for value, times in finer.items():
                self._times[self._rounded(value)] += times

    @property
    def positive(self) -> int:
        return sum(times for value, times in self._times.items() if value > 0)

    @property
    def negative(self) -> int:
        return self._times.total() - self.positive

    def mean(self, pairs: int, alpha: float) -> Estimate:
        """The mean over `pairs`, zeros included, with Student's (1908) interval."""
        mean = self._sum / pairs
        if pairs < 2:
            return Estimate(mean, -math.inf, math.inf)
        error = math.sqrt(max(self._squares / pairs - mean**2, 0) / (pairs - 1))
        margin = float(special.stdtrit(pairs - 1, 1 - alpha / 2)) * error
        return Estimate(mean, mean - margin, mean + margin)

    def wilcoxon(self) -> tuple[float, float]:
        """The two-sided p of Wilcoxon's (1945) signed-rank test, and Kerby's (2014) effect.

        Zeros are dropped and ties share their ranks. Up to 50 differences, p is exact given the
        ties. Past that it is the normal approximation, with no continuity correction.
        """
        if not self._times:
            return 1.0, 0.0
        sizes = sorted({abs(value) for value in self._times})
        above = np.array([self._times[size] for size in sizes], dtype=float)
        tied = above + [self._times[-size] for size in sizes]
        ranks = tied.cumsum() - (tied - 1) / 2
        total, signed = ranks @ tied, ranks @ (2 * above - tied)
        if tied.sum() <= _EXACT_UP_TO:
            p = _exact_p(np.repeat(ranks, tied.astype(int)).tolist(), signed)
        else:
            p = 2 * special.ndtr(-abs(signed) / math.sqrt(ranks**2 @ tied))
        return float(p), float(signed / total)

    def _rounded(self, value: float) -> float:
        fraction, exponent = math.frexp(value)
        return math.ldexp(round(math.ldexp(fraction, self._bits)), exponent - self._bits)


def _exact_p(ranks: list[float], signed_sum: float) -> float:
    # Shared ranks end in a half, so sums are indexed at twice their value.
    chances = np.ones(1)
    for rank in ranks:
        gap = np.zeros(round(2 * rank))
        chances = (np.concatenate([chances, gap]) + np.concatenate([gap, chances])) / 2
    signed_sums = np.arange(len(chances)) - sum(ranks)
    return min(float(chances[np.abs(signed_sums) >= abs(signed_sum)].sum()), 1.0)


def mann_whitney(a: ArrayLike, b: ArrayLike) -> tuple[float, float]:
    """The two-sided p of Mann and Whitney (1947), and the rank-biserial effect of Cureton (1956).

    The effect runs from -1 to 1, and is positive when `b` tends to be higher. The test takes
    every value as independent, which samples of one prompt are not.
    """
    first, second = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    if np.ptp(np.concatenate([first, second])) == 0:
        return 1.0, 0.0
    result = stats.mannwhitneyu(second, first, alternative="two-sided")
    return float(result.pvalue), float(2 * result.statistic / (len(first) * len(second)) - 1)


# Correcting p-values for the number of tests.


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's (1979) step-down adjustment, which holds under any dependence between the tests."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, p_values[index] * (len(p_values) - rank))
        adjusted[index] = min(highest, 1.0)
    return adjusted


def tarone_factor(least_p_values: Sequence[float], alpha: float) -> int:
    """The Bonferroni factor of Tarone (1990), from the least p that each test could give.

    A test too small ever to be significant cannot raise a false alarm, so it costs nothing.
    """
    return next(k for k in count(1) if sum(p * k <= alpha for p in least_p_values) <= k)
