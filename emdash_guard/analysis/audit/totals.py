"""Running totals over a group of training examples, in flat memory, and their verdicts."""

import heapq
from collections.abc import Callable, Mapping, Sequence

from emdash_guard.analysis.audit.result import (
    AuditGroup,
    Contributor,
    MarkerFinding,
    MarkerUsage,
    PairedTest,
    Verdict,
)
from emdash_guard.analysis.score import Score
from emdash_guard.markers.document import Document, Unit
from emdash_guard.markers.marker import Marker
from emdash_guard.stats.intervals import PER, Estimate
from emdash_guard.stats.multiplicity import holm
from emdash_guard.stats.paired import Differences
from emdash_guard.stats.verdicts import ERROR_RATE

_AROUND_A_MARK = 30
_PROMPT_CHARS = 200

# (lead in marks, minus the record's number, contributor): of equal leads, the first is kept.
_Leaders = list[tuple[int, int, Contributor]]


class AuditTotals:
    """A record counts only if every side has text, so that all figures rest on the same records."""

    def __init__(
        self, sides: Sequence[str], markers: Sequence[Marker], unit: Unit, top: int
    ) -> None:
        self.markers, self.unit, self._top = markers, unit, top
        self.records = self.empty = self.no_prose = self.identical = 0
        self.scores = {side: Score(side, markers, [unit]) for side in sides}
        self.differences = {marker.name: Differences() for marker in markers}
        self._leaders: dict[tuple[str, str], _Leaders] = {
            (marker.name, side): [] for marker in markers for side in sides
        }

    @property
    def counted(self) -> int:
        return self.records - self.empty - self.no_prose

    def add(self, where: str, prompt: Callable[[], str], answers: Mapping[str, Document]) -> None:
        self.records += 1
        if not all(answer.text.strip() for answer in answers.values()):
            self.empty += 1
            return
        sizes = [answer.size(self.unit) for answer in answers.values()]
        if not all(sizes):
            self.no_prose += 1
            return
        self.identical += len({answer.text for answer in answers.values()}) < len(answers)
        for side, answer in answers.items():
            self.scores[side].add(answer)
        for marker in self.markers:
            counts = [answer.count(marker) for answer in answers.values()]
            if not any(counts):
                continue
            if len(counts) == 2:
                difference = PER * counts[0] / sizes[0] - PER * counts[1] / sizes[1]
                self.differences[marker.name].add(difference)
            self._rank(marker, dict(zip(answers, counts, strict=True)), where, prompt, answers)

    def usage(self, marker: Marker, side: str) -> MarkerUsage:
        score = self.scores[side]
        rates = score.mean_rate(marker, self.unit), score.rate(marker, self.unit)
        return MarkerUsage(score.count(marker), score.share(marker), *rates)

    def leaders(self, marker: Marker, side: str) -> list[Contributor]:
        """The records in which this side has the most marks beyond the other's."""
        return [entry[2] for entry in sorted(self._leaders[marker.name, side], reverse=True)]

    def _rank(
        self,
        marker: Marker,
        counts: dict[str, int],
        where: str,
        prompt: Callable[[], str],
        answers: Mapping[str, Document],
    ) -> None:
        side = max(counts, key=counts.__getitem__)
        lead = 2 * counts[side] - sum(counts.values())
        leaders = self._leaders[marker.name, side]
        full = len(leaders) == self._top
        if not (lead and self._top) or (full and lead <= leaders[0][0]):
            return
        start, _ = answers[side].spans(marker)[0]
        excerpt = answers[side].text[max(start - _AROUND_A_MARK, 0) : start + _AROUND_A_MARK]
        entry = lead, -self.records, Contributor(where, prompt()[:_PROMPT_CHARS], counts, excerpt)
        if full:
            heapq.heapreplace(leaders, entry)
        else:
            heapq.heappush(leaders, entry)


def summarise(groups: Mapping[str, AuditTotals]) -> list[AuditGroup]:
    """Corrected over every marker of every group in which some pair differs."""
    tested = {
        (name, marker): differences.wilcoxon()[0]
        for name, totals in groups.items()
        for marker, differences in totals.differences.items()
        if differences.positive or differences.negative
    }
    corrected = dict(zip(tested, holm(list(tested.values())), strict=True))
    return [
        AuditGroup(
            name=name,
            records=totals.records,
            counted=totals.counted,
            empty=totals.empty,
            no_prose=totals.no_prose,
            identical=totals.identical,
            garbled=sum(score.garbled for score in totals.scores.values()),
            mean_size={
                side: score.sizes[totals.unit] / totals.counted if totals.counted else None
                for side, score in totals.scores.items()
            },
            findings=[
                _finding(totals, m, corrected.get((name, m.name), 1)) for m in totals.markers
            ],
        )
        for name, totals in groups.items()
    ]


def _finding(totals: AuditTotals, marker: Marker, corrected_p: float) -> MarkerFinding:
    sides = {side: totals.usage(marker, side) for side in totals.scores}
    seen = any(usage.count for usage in sides.values())
    test = _test(totals, marker, corrected_p, seen) if len(sides) == 2 else None
    leaning = max(sides, key=lambda side: sides[side].rate or 0)
    return MarkerFinding(marker.name, sides, test, totals.leaders(marker, leaning))


def _test(totals: AuditTotals, marker: Marker, corrected_p: float, seen: bool) -> PairedTest:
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
