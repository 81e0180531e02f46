"""Intervals for rates, shares and ratios."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

# What a set of responses says about one marker, reduced to what the intervals need.

ASSUMED_BURST = 5
"""Marks that one response not yet drawn may hold, however few the drawn ones held."""


@dataclass(frozen=True)
class Tally:
    answers: int
    carrying: int
    """Answers with at least one mark."""
    marks: float
    size: float
    variance: float
    """Of `marks`, were the same prompts sampled again."""
    largest: float
    """The most marks in one answer."""
    assumed_burst: float

    @property
    def burst(self) -> float:
        """The most marks that one more response is taken to add."""
        return max(self.largest, self.assumed_burst)

    @classmethod
    def of(
        cls, marks: ArrayLike, sizes: ArrayLike, prompts: ArrayLike, *, counted: bool = True
    ) -> "Tally":
        """Tally responses, each given by its marks, its size and the index of its prompt.

        `counted=False` is for summed probabilities, which are steadier than counts.
        """
        per_answer = np.asarray(marks, dtype=float)
        lengths = np.asarray(sizes, dtype=float)
        total, size = float(per_answer.sum()), float(lengths.sum())
        residuals = per_answer - lengths * (total / size if size else 0.0)
        variance = _variance_within_prompts(residuals, np.asarray(prompts, dtype=int))
        return cls(
            answers=len(per_answer),
            carrying=int(np.count_nonzero(per_answer)),
            marks=total,
            size=size,
            # A few samples often agree by chance, so counts get at least a Poisson's variance.
            variance=max(variance, total if counted else total**2 / max(len(per_answer), 1) ** 2),
            largest=float(per_answer.max(initial=0.0)),
            assumed_burst=ASSUMED_BURST if counted else 1,
        )

    def times(self, factor: int) -> "Tally":
        """The tally that `factor` times the samples would give, if they looked like these."""
        return replace(
            self,
            answers=self.answers * factor,
            carrying=self.carrying * factor,
            marks=self.marks * factor,
            size=self.size * factor,
            variance=self.variance * factor,
        )


def _variance_within_prompts(residuals: NDArray[np.float64], prompts: NDArray[np.int_]) -> float:
    """Variance of a total under stratified sampling (Cochran, Sampling Techniques, ch. 5).

    A prompt with one sample shows no spread of its own, so its whole residual counts as noise.
    When a few prompts hold most of the spread, the estimate is itself unsure, so its standard
    error under normal theory is added.
    """
    samples = np.bincount(prompts)
    sums = np.bincount(prompts, residuals)
    squares = np.bincount(prompts, residuals**2)
    freedom = np.maximum(samples - 1, 1)
    spread = (samples * squares - sums**2) / freedom
    per_prompt = np.where(samples > 1, spread, squares)
    return float(per_prompt.sum() + np.sqrt((2 * per_prompt**2 / freedom).sum()))


# Intervals for rates, shares and ratios.
#
# `alpha` is the chance that an interval misses, both sides together. None means that there is no
# sampling noise (greedy decoding): the value is exact, except that zero seen only says "less
# than one".

PER = 1000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @classmethod
    def exact(cls, value: float) -> "Estimate":
        return cls(value, value, value)


def rate(tally: Tally, alpha: float | None) -> Estimate:
    """Marks per 1,000 units, with the gamma interval of Fay and Feuer (1997).

    Theirs is for a weighted sum of Poisson counts. Here a response is the event and its marks
    are the weight, and the variance is measured within prompts.
    """
    if alpha is None:
        low, high = tally.marks, tally.marks or 1
    else:
        low = _gamma_quantile(*_seen(tally), alpha / 2) if tally.marks else 0.0
        high = _gamma_quantile(*_with_one_more_burst(tally), 1 - alpha / 2)
    scale = PER / tally.size
    return Estimate(tally.marks * scale, low * scale, high * scale)


def share(tally: Tally, alpha: float | None) -> Estimate:
    """The share of answers that carry a mark, with the Clopper-Pearson interval.

    Prompts that differ in their chance only make it conservative (Hoeffding, 1956).
    """
    hits, answers = tally.carrying, tally.answers
    if alpha is None:
        return Estimate(hits / answers, hits / answers, (hits or 1) / answers)
    return proportion(hits, answers, alpha)


def proportion(hits: float, trials: float, alpha: float) -> Estimate:
    """With the Clopper-Pearson interval."""
    misses = trials - hits
    low = special.betaincinv(hits, misses + 1, alpha / 2) if hits else 0.0
    high = special.betaincinv(hits + 1, misses, 1 - alpha / 2) if misses else 1.0
    return Estimate(hits / trials, float(low), float(high))


def mean(tally: Tally, alpha: float | None) -> Estimate:
    """The mean of a reading that every answer has, with Student's t interval."""
    value = tally.marks / tally.answers
    if alpha is None:
        return Estimate(value, value, value)
    quantile = special.stdtrit(max(tally.answers // 2, 1), 1 - alpha / 2)
    margin = float(quantile * math.sqrt(tally.variance) / tally.answers)
    return Estimate(value, value - margin, value + margin)


def ratio(top: Tally, bottom: Tally, alpha: float | None) -> Estimate:
    """One rate over another, with the F interval of Tiwari, Clegg and Zou (2006).

    The departures are those of `rate`. With no mark on either side the value is 1.
    """
    if top.marks == bottom.marks == 0:
        return Estimate(1.0, 0.0, math.inf)
    scale = bottom.size / top.size
    value = top.marks / bottom.marks * scale if bottom.marks else math.inf
    low = _least_ratio(top, bottom, alpha) * scale
    high = scale / _least_ratio(bottom, top, alpha) if bottom.marks else math.inf
    # Exact limits must equal the value to the last bit, or a value on its bound would not settle.
    if alpha is None and top.marks and bottom.marks:
        low = high = value
    return Estimate(value, low, high)


def fall(before: Tally, after: Tally, alpha: float) -> Estimate | None:
    """The share of the rate that is gone. None if there was nothing to remove or to count in."""
    if not (before.marks and after.size):
        return None
    # The earlier responses show how many marks one prompt can bring, so that is not guessed.
    burst = max(after.largest, before.largest)
    left = ratio(replace(after, assumed_burst=burst), replace(before, assumed_burst=burst), alpha)
    return Estimate(1 - left.value, 1 - left.high, 1 - left.low)


def _least_ratio(top: Tally, bottom: Tally, alpha: float | None) -> float:
    if alpha is None or not top.marks:
        return top.marks / (bottom.marks or 1)
    (marks, variance), (other, other_variance) = _seen(top), _with_one_more_burst(bottom)
    quantile = special.fdtri(2 * marks**2 / variance, 2 * other**2 / other_variance, alpha / 2)
    return float(marks / other * quantile)


def _seen(tally: Tally) -> tuple[float, float]:
    return tally.marks, tally.variance


def _with_one_more_burst(tally: Tally) -> tuple[float, float]:
    return tally.marks + tally.burst, tally.variance + tally.burst**2


def _gamma_quantile(mean: float, variance: float, level: float) -> float:
    return float(special.gammaincinv(mean**2 / variance, level) * variance / mean)


def agreement(tiers: Sequence[Sequence[Estimate]], floor: float, by: float = 1) -> Estimate | None:
    """The share of pairs from different tiers in which the earlier tier has the higher rate.

    This is Goodman and Kruskal's gamma on a scale of 0 to 1, except that a tie counts against
    the order, and a pair is left out when neither rate reaches `floor`. The limits put every
    pair that the rates' intervals leave open against the order, and for it. None means that no
    pair can reach the floor. `by` is how many times higher the earlier rate must be.
    """
    pairs = [
        (a, Estimate(b.value * by, b.low * by, b.high * by))
        for two in combinations(tiers, 2)
        for a, b in product(*two)
    ]
    open_pairs = [(a, b) for a, b in pairs if max(a.high, b.high) >= floor]
    if not open_pairs:
        return None
    right = sum(a.value > b.value and a.value >= floor for a, b in open_pairs)
    wrong = sum(b.value >= max(a.value, floor) for a, b in open_pairs)
    surely_right = sum(a.low > b.high and a.low >= floor for a, b in open_pairs)
    surely_wrong = sum(b.low >= max(a.high, floor) for a, b in open_pairs)
    maybe_right = sum(a.high > b.low and a.high >= floor for a, b in open_pairs)
    maybe_wrong = sum(b.high >= max(a.low, floor) for a, b in open_pairs)
    return Estimate(
        _share(right, wrong), _share(surely_right, maybe_wrong), _share(maybe_right, surely_wrong)
    )


def _share(right: int, wrong: int) -> float:
    return right / (right + wrong) if wrong else 1.0
