"""Intervals for rates, shares and ratios.

`alpha` is the chance that an interval misses, both sides together. None means that there is no
sampling noise (greedy decoding): the value is exact, except that zero seen only says "less
than one".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, product

from scipy import special

from emdash_guard.stats.tally import Tally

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
    misses = answers - hits
    low = special.betaincinv(hits, misses + 1, alpha / 2) if hits else 0.0
    high = special.betaincinv(hits + 1, misses, 1 - alpha / 2) if misses else 1.0
    return Estimate(hits / answers, float(low), float(high))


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
