"""Turns tallies into checks, at one look."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from emdash_guard.gate.result import Check, Scale
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.ordering import agreement
from emdash_guard.stats.tally import Tally
from emdash_guard.stats.verdicts import Bound, Standing, judge


@dataclass(frozen=True)
class Examiner:
    tallies: Mapping[str, Tally]
    """By group."""
    alpha: float | None
    """None under greedy decoding, which has no sampling noise."""

    def rate(self, measure: str, group: str, bound: Bound) -> Check:
        return self._check(measure, "rate", intervals.rate(self.tallies[group], self.alpha), bound)

    def share(self, measure: str, group: str, bound: Bound) -> Check:
        estimate = intervals.share(self.tallies[group], self.alpha)
        return self._check(measure, "share", estimate, bound)

    def reading(self, measure: str, group: str, bound: Bound) -> Check:
        estimate = intervals.mean(self.tallies[group], self.alpha)
        return self._check(measure, "reading", estimate, bound)

    def ratio(self, measure: str, top: str, bottom: str, bound: Bound, floor: float) -> Check:
        """Holds if the ratio is within its bound, or if neither rate clears the floor."""
        sides = self.tallies[top], self.tallies[bottom]
        rates = [intervals.rate(side, self.alpha) for side in sides]
        larger = Estimate(
            max(r.value for r in rates), max(r.low for r in rates), max(r.high for r in rates)
        )
        estimate = intervals.ratio(*sides, self.alpha)
        rare = self._judge(larger, Bound(max=floor))
        standing = self._judge(estimate, bound).either(rare)
        check = _as_check(measure, "ratio", estimate, bound, standing)
        return _waived(check, larger.value, floor) if rare.holds else check

    def order(self, tiers: Sequence[Sequence[str]], bound: Bound, floor: float) -> Check:
        # The limits rest on every category's interval at once.
        alpha = self.alpha and self.alpha / sum(map(len, tiers))
        rates = [[intervals.rate(self.tallies[name], alpha) for name in tier] for tier in tiers]
        check = self._check("order", "share", agreement(rates, floor) or Estimate(1, 1, 1), bound)
        largest = max(rate.value for tier in rates for rate in tier)
        return _waived(check, largest, floor) if largest < floor else check

    def _judge(self, estimate: Estimate, bound: Bound) -> Standing:
        return judge(estimate, bound, exact=self.alpha is None)

    def _check(self, measure: str, scale: Scale, estimate: Estimate, bound: Bound) -> Check:
        return _as_check(measure, scale, estimate, bound, self._judge(estimate, bound))


def judged(measure: str, reading: Estimate, bound: Bound) -> Check:
    """A reading that brings its own interval."""
    return _as_check(measure, "reading", reading, bound, judge(reading, bound, exact=False))


def _as_check(
    measure: str, scale: Scale, estimate: Estimate, bound: Bound, standing: Standing
) -> Check:
    return Check(
        measure=measure,
        scale=scale,
        estimate=estimate.value,
        low=estimate.low,
        high=estimate.high,
        min=bound.min,
        max=bound.max,
        holds=standing.holds,
        settled=standing.settled,
    )


def _waived(check: Check, largest: float, floor: float) -> Check:
    note = f"does not apply: the highest rate, {largest:.2f}, does not clear the floor of {floor:g}"
    return check.model_copy(update={"waived": True, "note": note})
