"""Holding an estimate against a bound, over repeated looks."""

import math
from dataclasses import dataclass

from emdash_guard.stats.intervals import Estimate

ERROR_RATE = 0.05
"""The most often that one test's settled verdict may be wrong, over all its looks and checks."""


@dataclass(frozen=True)
class Bound:
    """Both ends are allowed values."""

    min: float | None = None
    max: float | None = None

    def under(self, value: float) -> bool:
        return self.min is not None and value < self.min and not math.isclose(value, self.min)

    def over(self, value: float) -> bool:
        return self.max is not None and value > self.max and not math.isclose(value, self.max)

    def allows(self, value: float) -> bool:
        return not self.under(value) and not self.over(value)


@dataclass(frozen=True)
class Standing:
    holds: bool
    """By the point estimate."""
    settled: bool
    """The whole interval agrees."""

    def either(self, other: "Standing") -> "Standing":
        """The standing of "this holds, or that does"."""
        holding = [each for each in (self, other) if each.holds]
        if holding:
            return Standing(True, any(each.settled for each in holding))
        return Standing(False, self.settled and other.settled)


def judge(estimate: Estimate, bound: Bound, *, exact: bool) -> Standing:
    """An `exact` value that breaks its bound, or meets a bound of zero, needs no interval."""
    if bound.allows(estimate.value):
        inside = bound.allows(estimate.low) and bound.allows(estimate.high)
        return Standing(True, inside or (exact and bound.max == 0))
    return Standing(False, exact or bound.over(estimate.low) or bound.under(estimate.high))


def rounds(samples: int, max_samples: int) -> list[int]:
    """Samples per prompt at each look: doubling, and ending on `max_samples`."""
    looks = [samples]
    while looks[-1] < max_samples:
        looks.append(min(looks[-1] * 2, max_samples))
    return looks


def alpha_per_look(looks: int, checks: int) -> float:
    """Bonferroni's split, which holds however the looks and checks depend on each other."""
    return ERROR_RATE / (looks * checks)


def alpha_if_unseen(look: int, looks: int) -> float:
    """For the upper limit of a mark that is still unseen at look number `look`, counted from 1.

    Of the looks that find nothing, only the first to put that limit too low counts, and no look
    before it could have erred, so it takes their shares. It takes the other checks' shares too,
    since a wrong pass must get past the one check that is untrue (Berger, 1982).
    """
    return ERROR_RATE * look / looks
