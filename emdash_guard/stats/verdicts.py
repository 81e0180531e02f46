"""Comparing an estimate with a bound, over several rounds of sampling."""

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
    """The estimate itself is within the bound."""
    settled: bool
    """The whole interval is on the same side of the bound as the estimate."""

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
    """The samples of each prompt after each round. They double, and end on `max_samples`."""
    sizes = [samples]
    while sizes[-1] < max_samples:
        sizes.append(min(sizes[-1] * 2, max_samples))
    return sizes


def alpha_per_round(rounds: int, checks: int) -> float:
    """Bonferroni's split, which holds however the rounds and checks depend on each other."""
    return ERROR_RATE / (rounds * checks)


def alpha_if_unseen(number: int, rounds: int) -> float:
    """For the upper limit of a mark that is still unseen in round `number`, counted from 1.

    Among rounds that find no mark, only the first whose limit is too low can give a wrong pass, so
    that round may use the earlier rounds' shares of the error. It may use the other checks' shares
    too, since a wrong pass must get past the one check that is untrue (Berger, 1982).
    """
    return ERROR_RATE * number / rounds
