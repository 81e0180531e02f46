"""Running totals of marks over many answers, in flat memory."""

from collections.abc import Sequence
from dataclasses import dataclass

from emdash_guard.markers.definition import Marker
from emdash_guard.markers.document import Document, Unit
from emdash_guard.markers.mojibake import garbled


@dataclass
class _Totals:
    count: int
    responses: int
    rate_sums: dict[Unit, float]


class Tally:
    """Rates are per 1,000 units, and None where there is nothing to divide by."""

    def __init__(self, name: str, markers: Sequence[Marker], units: Sequence[Unit]) -> None:
        self.name = name
        self.markers = markers
        self.responses = 0
        self.empty = 0
        self.reasoning_only = 0
        self.garbled = 0
        self.garbled_sign: str | None = None
        self.sizes = dict.fromkeys(units, 0)
        self._sized = dict.fromkeys(units, 0)
        self._totals = {m.name: _Totals(0, 0, dict.fromkeys(units, 0.0)) for m in markers}

    def add(self, answer: Document, reasoning: str = "") -> None:
        self.responses += 1
        if not answer.text.strip():
            if reasoning.strip():
                self.reasoning_only += 1
            else:
                self.empty += 1
            return
        if sign := garbled(answer.text):
            self.garbled += 1
            self.garbled_sign = self.garbled_sign or sign
        sizes = {unit: size for unit in self.sizes if (size := answer.size(unit))}
        for unit, size in sizes.items():
            self.sizes[unit] += size
            self._sized[unit] += 1
        for marker in self.markers:
            if count := answer.count(marker):
                totals = self._totals[marker.name]
                totals.count += count
                totals.responses += 1
                for unit, size in sizes.items():
                    totals.rate_sums[unit] += 1000 * count / size

    @property
    def answered(self) -> int:
        return self.responses - self.empty - self.reasoning_only

    def count(self, marker: Marker) -> int:
        return self._totals[marker.name].count

    def responses_with(self, marker: Marker) -> int:
        return self._totals[marker.name].responses

    def share(self, marker: Marker) -> float | None:
        return _ratio(self.responses_with(marker), self.answered)

    def rate(self, marker: Marker, unit: Unit) -> float | None:
        """All marks over all text."""
        return _ratio(1000 * self.count(marker), self.sizes[unit])

    def mean_rate(self, marker: Marker, unit: Unit) -> float | None:
        """The mean of each answer's own rate, which is what the stylometry study tests."""
        return _ratio(self._totals[marker.name].rate_sums[unit], self._sized[unit])


def _ratio(part: float, whole: int) -> float | None:
    return part / whole if whole else None
