"""Judging one group against its baseline, over repeated looks."""

import math
from dataclasses import dataclass

from emdash_guard.gate.result import Rise, Scale
from emdash_guard.stats.intervals import PER
from emdash_guard.stats.rise import Pairs
from emdash_guard.stats.verdicts import ERROR_RATE, alpha_per_look

_DOUBLING = 2
_MOST_TIMES_THE_BASELINE = 4
"""With this many times the baseline's answers, most of the noise left is the baseline's."""


@dataclass(frozen=True)
class RiseRule:
    tolerance: float
    alpha: float

    @classmethod
    def of(cls, tolerance: float, *, tests: int, groups: int, looks: int) -> "RiseRule":
        """The whole run has one chance of error, shared between all its comparisons."""
        return cls(tolerance, alpha_per_look(looks, tests * groups))

    def rose(self, pairs: Pairs) -> bool:
        return pairs.p_above(1 + self.tolerance) <= self.alpha

    def has_seen_enough(self, pairs: Pairs) -> bool:
        """Stopping without a rise cannot raise a false alarm, so it needs no correction."""
        if not pairs.after.marks.any() or self.rose(pairs):
            return True
        if pairs.after.answers.sum() >= _MOST_TIMES_THE_BASELINE * pairs.before.answers.sum():
            return True
        before, after = pairs.rates()
        within = after <= before * (1 + self.tolerance)
        return within and pairs.reversed().p_above(1 / _DOUBLING) <= ERROR_RATE

    def describe(self, group: str, scale: Scale, pairs: Pairs) -> Rise:
        unit = PER if scale == "rate" else 1
        before, after = pairs.rates()
        visible = pairs.least_visible(1 + self.tolerance, self.alpha)
        return Rise(
            group=group,
            scale=scale,
            prompts=len(pairs),
            before=before * unit,
            after=after * unit,
            tolerance=self.tolerance,
            p=pairs.p_above(1 + self.tolerance),
            alpha=self.alpha,
            visible=math.inf if scale == "share" and visible > 1 else visible * unit,
        )
