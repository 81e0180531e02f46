"""From a model's answers, and a reference, to its habits."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from emdash_guard.analysis.discover.candidates import Candidate, Search
from emdash_guard.analysis.discover.corpus import PLACES, Answered, AnswerSet, Corpus, Place
from emdash_guard.analysis.discover.correction import ALPHA, chance_finds, cutoff
from emdash_guard.analysis.discover.merging import Merged, merge
from emdash_guard.analysis.discover.phrases import MIN_GROUPS
from emdash_guard.analysis.discover.tokens import as_ids
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker, custom_marker

MIN_RATIO = 2
MIN_RATIO_TO_ENGLISH = 5

_MAX_P = 0.005
_ANSWERS_CHECKED = 12
_CONTEXT = 45

HabitKind = Literal["word", "phrase", "opening", "ending", "punctuation"]


@dataclass(frozen=True)
class HabitRate:
    rate: float
    """Per 1,000 words."""
    count: int | None = None
    share: float | None = None
    """Of the answers. Ordinary English has neither this nor a count."""


@dataclass(frozen=True)
class Habit:
    text: str
    kind: HabitKind
    responses: HabitRate
    reference: HabitRate
    prompts: int
    """How many prompts it was used for, of those that do not say it themselves."""
    p: float
    """Before the correction."""
    example: str
    marker: Marker
    covered_by: str | None
    """The given marker that already counts most of its uses."""


@dataclass(frozen=True)
class Discovery:
    habits: list[Habit]
    """Strongest first, and only those that survive the correction."""
    corpus: Corpus
    tried: int
    needed: int
    """About how many groups must show a habit that the reference lacks, for it to be found."""

    @property
    def enough_evidence(self) -> bool:
        """If not, even a habit of most answers could be missed, and finding none says nothing."""
        return self.corpus.groups >= 1.25 * self.needed

    @property
    def uncovered(self) -> list[Habit]:
        return [habit for habit in self.habits if habit.covered_by is None]


def discover(
    responses: Iterable[Answered],
    reference: Iterable[Answered] | None = None,
    markers: Iterable[Marker] = (),
) -> Discovery:
    """What the responses overuse against the reference, or else against ordinary English."""
    corpus = Corpus(responses, reference)
    if not corpus.groups:
        return Discovery([], corpus, 0, 2 * MIN_GROUPS)
    sample = (answer.tokens["anywhere"] for side in corpus.sides for answer, _ in side.sample)
    names = corpus.lexicon.names(as_ids(sample))
    places = PLACES if corpus.has_reference else PLACES[:1]
    searches = {place: Search(corpus, place, names) for place in places}
    tried = [candidate for search in searches.values() for candidate in search.candidates()]
    describer = _Describer(corpus, searches, list(markers))
    habits = [describer.habit(merged) for merged in _survivors(tried, corpus, searches)]
    return Discovery(habits, corpus, len(tried), _needed(corpus, searches["anywhere"], len(tried)))


def _survivors(
    tried: Sequence[Candidate], corpus: Corpus, searches: dict[Place, Search]
) -> list[Merged]:
    ratio = MIN_RATIO if corpus.has_reference else MIN_RATIO_TO_ENGLISH
    finds = {
        candidate: float(expected)
        for candidate, expected in zip(
            tried, chance_finds(tried, corpus.has_reference), strict=True
        )
        if candidate.ratio >= ratio and candidate.p <= _MAX_P and candidate.supporters >= MIN_GROUPS
    }
    most = cutoff(list(finds.values()))
    habits = merge([candidate for candidate in finds if finds[candidate] <= most], corpus, searches)
    # Again after merging: the many parts of one true phrase must not make room for a false one.
    best = [min(map(finds.__getitem__, habit.findings)) for habit in habits]
    most = cutoff(best)
    return [habit for habit, expected in zip(habits, best, strict=True) if expected <= most]


def _needed(corpus: Corpus, search: Search, tried: int) -> int:
    if not corpus.has_reference:
        return 2 * MIN_GROUPS
    chance = min(search.votes.chance, 1 - 1e-9)
    return max(math.ceil(math.log(ALPHA / max(tried, 100), chance)), MIN_GROUPS)


class _Describer:
    def __init__(
        self, corpus: Corpus, searches: dict[Place, Search], markers: Sequence[Marker]
    ) -> None:
        self._sides, self._searches, self._markers = corpus.sides, searches, markers
        self._words = {place: [_words(side, place) for side in self._sides] for place in searches}
        self._documents = [Document(text) for _, text in corpus.sides[0].sample]
        self._names: set[str] = set()

    def habit(self, merged: Merged) -> Habit:
        found = merged.named
        kind: HabitKind = "punctuation" if not found.length else "word"
        kind = "phrase" if found.length > 1 else kind
        marker = self._marker(found)
        documents = [self._documents[number] for number in merged.holders[:_ANSWERS_CHECKED]]
        uses = [(document, span) for document in documents for span in document.spans(marker)[:1]]
        rates = [*self._rates(found), HabitRate(1000 * found.ordinary)]
        return Habit(
            text=found.text,
            kind=kind if found.place == "anywhere" else found.place,
            responses=rates[0],
            reference=rates[1],
            prompts=found.supporters,
            p=found.p,
            example=_excerpt(uses[0][0].text, *uses[0][1]) if uses else found.text,
            marker=marker,
            covered_by=self._covering(documents, marker),
        )

    def _rates(self, found: Candidate) -> Iterator[HabitRate]:
        totals = self._searches[found.place].votes.totals
        for side, words in enumerate(self._words[found.place]):
            share = found.answers[side] / max(int(totals[side]), 1)
            yield HabitRate(1000 * found.uses[side] / max(words, 1), found.uses[side], share)

    def _marker(self, found: Candidate) -> Marker:
        text = found.text
        label = text if found.length else f"{unicodedata.name(text[0], 'sign')} {len(text)}"
        prefix = "habit" if found.place == "anywhere" else found.place
        name = "_".join([prefix, *re.findall(r"\w+", label.lower().replace("'", ""))])
        name = name if found.length else name.removesuffix("_1")
        while name in self._names:
            name += "_"
        self._names.add(name)
        at = None if found.place == "anywhere" else found.place
        if found.length:
            return custom_marker(name, words=[text], at=at, check=False)
        sign = r"\S" if text == "-" else re.escape(text[0])
        pattern = f"(?<!{sign}){re.escape(text)}(?!{sign})"
        return custom_marker(name, pattern=pattern, at=at, check=False)

    def _covering(self, documents: Sequence[Document], habit: Marker) -> str | None:
        uses = [document.spans(habit)[:5] for document in documents]

        def covered(marker: Marker) -> int:
            return sum(
                any(begin < end and start < stop for begin, stop in marks)
                for document, spans in zip(documents, uses, strict=True)
                for marks in [document.spans(marker)]
                for start, end in spans
            )

        best = max(self._markers, key=covered, default=None)
        return best.name if best and covered(best) * 3 > sum(map(len, uses)) * 2 else None


def _words(side: AnswerSet, place: Place) -> int:
    return sum(answer.words for answer in side.answers if place in answer.tokens)


def _excerpt(text: str, start: int, end: int) -> str:
    first, last = max(start - _CONTEXT, 0), end + _CONTEXT
    before, after = text[first:start], text[end:last]
    before = "..." + before.split(" ", 1)[-1] if first else before
    after = after.rsplit(" ", 1)[0] + "..." if last < len(text) else after
    return " ".join(f"{before}{text[start:end]}{after}".split())
