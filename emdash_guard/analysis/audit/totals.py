"""Running totals over one group of training examples, in flat memory."""

import heapq
from collections.abc import Mapping, Sequence

from emdash_guard.analysis.audit.result import Contributor, Usage
from emdash_guard.analysis.score import Tally
from emdash_guard.markers.definition import Marker
from emdash_guard.markers.document import Document, Unit
from emdash_guard.stats.intervals import PER
from emdash_guard.stats.paired import Differences

_AROUND_A_MARK = 30
_PROMPT_CHARS = 200

# (lead in marks, minus the record's number, contributor): of equal leads, the first is kept.
_Leaders = list[tuple[int, int, Contributor]]


class Totals:
    """A record counts only if every side has text, so that all figures rest on the same records."""

    def __init__(
        self, sides: Sequence[str], markers: Sequence[Marker], unit: Unit, top: int
    ) -> None:
        self.markers, self.unit, self._top = markers, unit, top
        self.records = self.empty = self.no_prose = self.identical = 0
        self.tallies = {side: Tally(side, markers, [unit]) for side in sides}
        self.differences = {marker.name: Differences() for marker in markers}
        self._leaders: dict[tuple[str, str], _Leaders] = {
            (marker.name, side): [] for marker in markers for side in sides
        }

    @property
    def counted(self) -> int:
        return self.records - self.empty - self.no_prose

    def add(self, where: str, prompt: str, answers: Mapping[str, Document]) -> None:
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
            self.tallies[side].add(answer)
        for marker in self.markers:
            counts = [answer.count(marker) for answer in answers.values()]
            if not any(counts):
                continue
            if len(counts) == 2:
                difference = PER * counts[0] / sizes[0] - PER * counts[1] / sizes[1]
                self.differences[marker.name].add(difference)
            self._rank(marker, dict(zip(answers, counts, strict=True)), where, prompt, answers)

    def usage(self, marker: Marker, side: str) -> Usage:
        tally = self.tallies[side]
        rates = tally.mean_rate(marker, self.unit), tally.rate(marker, self.unit)
        return Usage(tally.count(marker), tally.share(marker), *rates)

    def leaders(self, marker: Marker, side: str) -> list[Contributor]:
        """The records in which this side has the most marks beyond the other's."""
        return [entry[2] for entry in sorted(self._leaders[marker.name, side], reverse=True)]

    def _rank(
        self,
        marker: Marker,
        counts: dict[str, int],
        where: str,
        prompt: str,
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
        entry = lead, -self.records, Contributor(where, prompt[:_PROMPT_CHARS], counts, excerpt)
        if full:
            heapq.heapreplace(leaders, entry)
        else:
            heapq.heappush(leaders, entry)
