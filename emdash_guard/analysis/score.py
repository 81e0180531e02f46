"""Running totals of marks over many answers. Memory does not grow with their number."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from emdash_guard.markers.document import Counting, Document, Unit
from emdash_guard.markers.language import ENGLISH, language_of
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.mojibake import garbled
from emdash_guard.records.fields import model_of
from emdash_guard.records.replies import StoredResponse
from emdash_guard.records.selecting import field_label, label_key

_MODELS_KEPT = 10


@dataclass
class _MarkerTotals:
    rate_sums: dict[Unit, float]
    count: int = 0
    responses: int = 0
    by_word: Counter[str] = field(default_factory=Counter)


class Score:
    """The totals of one group. Rates are per 1,000 units, and None if there is no text."""

    def __init__(self, name: str, markers: Sequence[Marker], units: Sequence[Unit]) -> None:
        self.name = name
        self.markers = markers
        self.responses = 0
        self.empty = 0
        self.reasoning_only = 0
        self.failed = 0
        """Failed requests. They are also counted in `empty`."""
        self.first_fault: str | None = None
        self.skipped = 0
        """Rows that were never meant to hold a reply. They are not among the responses."""
        self.first_skipped: str | None = None
        self.languages: Counter[str] = Counter()
        """The answers in each language other than English."""
        self.truncated = 0
        self.garbled = 0
        self.garbled_sign: str | None = None
        self.read_from: dict[str, None] = {}
        self.models: dict[str, str] = {}
        self.sizes = dict.fromkeys(units, 0)
        self._sized = dict.fromkeys(units, 0)
        self._totals = {m.name: _MarkerTotals(dict.fromkeys(units, 0.0)) for m in markers}

    def add_stored(self, response: StoredResponse, answer: Document) -> None:
        if response.skipped:
            self.skipped += 1
            where = response.record.where
            self.first_skipped = self.first_skipped or f"{where}: {response.skipped}"
            return
        self.add(answer, response.reasoning)
        if (language := language_of(answer.prose.text)) not in (None, ENGLISH):
            self.languages[language] += 1
        self.truncated += response.truncated
        if response.fault:
            self.failed += 1
            self.first_fault = self.first_fault or f"{response.record.where}: {response.fault}"
        if response.read_from:
            self.read_from[response.read_from] = None
        if len(self.models) < _MODELS_KEPT and (model := model_of(response.record)):
            self.models.setdefault(label_key(field_label(model)), field_label(model))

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
                totals.by_word.update(answer.count_by_word(marker))
                for unit, size in sizes.items():
                    totals.rate_sums[unit] += 1000 * count / size

    @property
    def answered(self) -> int:
        return self.responses - self.empty - self.reasoning_only

    def count(self, marker: Marker) -> int:
        return self._totals[marker.name].count

    def responses_with(self, marker: Marker) -> int:
        return self._totals[marker.name].responses

    def by_word(self, marker: Marker) -> dict[str, int]:
        """The count of each entry of a word list that was seen, the most frequent first."""
        return dict(self._totals[marker.name].by_word.most_common())

    def share(self, marker: Marker) -> float | None:
        return _ratio(self.responses_with(marker), self.answered)

    def rate(self, marker: Marker, unit: Unit) -> float | None:
        """The total count, divided by the total size of the answers."""
        return _ratio(1000 * self.count(marker), self.sizes[unit])

    def mean_rate(self, marker: Marker, unit: Unit) -> float | None:
        """The mean of the answers' rates, in which a short answer weighs as much as a long one."""
        return _ratio(self._totals[marker.name].rate_sums[unit], self._sized[unit])


def score_groups(
    responses: Iterable[tuple[str, StoredResponse]],
    markers: Sequence[Marker],
    units: Sequence[Unit],
    counting: Counting,
    on_reply: Callable[[StoredResponse, Document], None] = lambda response, answer: None,
) -> list[Score]:
    """A score for each name that the responses come with. `on_reply` shares what is counted."""
    scores: dict[str, Score] = {}
    for name, response in responses:
        if name not in scores:
            scores[name] = Score(name, markers, units)
        answer = Document(response.answer, counting)
        on_reply(response, answer)
        if not response.is_repeat:
            scores[name].add_stored(response, answer)
    return list(scores.values())


def _ratio(part: float, whole: int) -> float | None:
    return part / whole if whole else None
