"""Tests of paired differences that arrive one at a time, in flat memory."""

import math
from collections import Counter

import numpy as np
from scipy import special

from emdash_guard.stats.intervals import Estimate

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
