"""From an audit's totals to its tests and verdicts."""

from collections.abc import Mapping

from emdash_guard.analysis.audit.result import Finding, Group, PairedTest, Verdict
from emdash_guard.analysis.audit.totals import Totals
from emdash_guard.markers.definition import Marker
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.multiplicity import holm
from emdash_guard.stats.verdicts import ERROR_RATE


def summarise(groups: Mapping[str, Totals]) -> list[Group]:
    """Corrected over every marker of every group in which some pair differs."""
    tested = {
        (name, marker): differences.wilcoxon()[0]
        for name, totals in groups.items()
        for marker, differences in totals.differences.items()
        if differences.positive or differences.negative
    }
    corrected = dict(zip(tested, holm(list(tested.values())), strict=True))
    return [
        Group(
            name=name,
            records=totals.records,
            counted=totals.counted,
            empty=totals.empty,
            no_prose=totals.no_prose,
            identical=totals.identical,
            garbled=sum(tally.garbled for tally in totals.tallies.values()),
            mean_size={
                side: tally.sizes[totals.unit] / totals.counted if totals.counted else None
                for side, tally in totals.tallies.items()
            },
            findings=[
                _finding(totals, m, corrected.get((name, m.name), 1)) for m in totals.markers
            ],
        )
        for name, totals in groups.items()
    ]


def _finding(totals: Totals, marker: Marker, corrected_p: float) -> Finding:
    sides = {side: totals.usage(marker, side) for side in totals.tallies}
    seen = any(usage.count for usage in sides.values())
    test = _test(totals, marker, corrected_p, seen) if len(sides) == 2 else None
    leaning = max(sides, key=lambda side: sides[side].rate or 0)
    return Finding(marker.name, sides, test, totals.leaders(marker, leaning))


def _test(totals: Totals, marker: Marker, corrected_p: float, seen: bool) -> PairedTest:
    if not totals.counted:
        return PairedTest(None, 0, 0, None, None, None, "no_evidence")
    differences = totals.differences[marker.name]
    mean = differences.mean(totals.counted, ERROR_RATE)
    p, effect = differences.wilcoxon()
    return PairedTest(
        difference=mean,
        higher_in_chosen=differences.positive,
        higher_in_rejected=differences.negative,
        wilcoxon_p=p,
        rank_biserial=effect,
        corrected_p=float(corrected_p),
        verdict=_verdict(mean, effect, corrected_p) if seen else "not_seen",
    )


def _verdict(mean: Estimate, effect: float, corrected_p: float) -> Verdict:
    """The mean must agree: at one rate, the longer answer more often holds a rare mark at all."""
    if corrected_p > ERROR_RATE:
        return "unclear"
    if effect > 0 and mean.low > 0:
        return "chosen"
    return "rejected" if effect < 0 and mean.high < 0 else "ranks_only"
