"""Measuring the markers that are known already: the built-in ones, and the user's own."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from emdash_guard import shipped
from emdash_guard.analysis.discover.candidates import MIN_GROUPS, Floats, binomial_tail
from emdash_guard.analysis.discover.corpus import AnswerSet, Corpus, Place, as_ids
from emdash_guard.analysis.discover.habits import (
    ALPHA,
    MIN_RATIO,
    MIN_SHARE,
    Comparison,
    Habit,
    HabitKind,
    HabitRate,
    excerpt,
)
from emdash_guard.markers.built_in import BUILT_IN, FORMATTING, RESERVED
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker

USUAL_FIGURES = shipped.FIXTURES / "discover" / "usual.json"
"""What the built-in markers are compared with when there is no reference.
`python -m benchmarks.discover_usual` writes it."""
MIN_RATIO_TO_BASE_MODELS = 1.5


def kind_of(marker: Marker) -> HabitKind:
    is_built_in = marker is BUILT_IN.get(marker.name)
    if marker.at_ending:
        return "ending"
    if (marker.phrasing and marker.phrasing.at) or (is_built_in and marker.name == "preamble"):
        return "opening"
    if is_built_in and marker.name in FORMATTING:
        return "formatting"
    return "punctuation" if marker.name in RESERVED else "wording"


def known_habits(corpus: Corpus) -> Iterator[tuple[Habit, bool]]:
    """Each of the corpus's markers that the responses have, and whether they overuse it."""
    sides = [_Counts(side, corpus) for side in corpus.sides]
    present = np.flatnonzero(sides[0].marks.any(axis=0)).tolist()
    for column in present:
        marker = corpus.markers[column]
        kind = kind_of(marker)
        place: Place = "opening" if kind == "opening" else "anywhere"
        uses = [_Uses(side, column, "ending" if kind == "ending" else place) for side in sides]
        ours = uses[0].figures
        prompts = int(np.count_nonzero(uses[0].marks))
        if not prompts:
            continue
        compared_with: Comparison = "reference"
        if corpus.has_reference:
            theirs = uses[1].figures
            p, ratio = _against_reference(*uses, is_once=kind in ("opening", "ending"))
            is_overused = ratio >= MIN_RATIO and p * len(present) <= ALPHA
        else:
            compared_with, theirs = _usual(marker, uses[0])
            p = _against_rate(uses[0], theirs.rate)
        seen_in, example = _sampled(corpus, column, uses[0].place)
        habit = Habit(
            text=marker.spellings[0] if marker.spellings else marker.name,
            kind=kind,
            responses=ours,
            reference=theirs,
            compared_with=compared_with,
            prompts=prompts,
            p=p,
            example=example,
            marker=marker,
            covered_by=marker.name,
            seen_in=seen_in,
        )
        if not corpus.has_reference:
            figure, usual = habit.figures
            margin = 1 if compared_with == "shipped_limit" else MIN_RATIO_TO_BASE_MODELS
            is_overused = (ours.share or 0) >= MIN_SHARE and figure > margin * usual
        yield habit, is_overused and prompts >= MIN_GROUPS


class _Counts:
    """One side's answers as arrays. `marks` has a column for each marker."""

    def __init__(self, side: AnswerSet, corpus: Corpus) -> None:
        self.answers, self.groups = side.answers, corpus.groups
        shape = len(side.answers), len(corpus.markers)
        self.marks = as_ids(answer.marks for answer in side.answers).reshape(shape)
        self.words = np.array([answer.words for answer in side.answers])
        self.group = np.array([answer.group for answer in side.answers], dtype=np.int64)


class _Uses:
    """One marker on one side, by group. An answer that was cut short has no ending to count."""

    def __init__(self, side: _Counts, column: int, place: Place) -> None:
        has_place = np.array([place in answer.tokens for answer in side.answers], dtype=bool)
        marks = side.marks[has_place, column]

        def by_group(values: Any) -> Floats:
            return np.bincount(side.group[has_place], values, side.groups).astype(float)

        self.place = place
        self.marks, self.words = by_group(marks), by_group(side.words[has_place])
        self.answers = by_group(None)
        self.figures = HabitRate(
            1000 * int(marks.sum()) / max(float(self.words.sum()), 1),
            int(marks.sum()),
            int(np.count_nonzero(marks)) / max(len(marks), 1),
        )

    @property
    def length(self) -> float:
        return max(float(self.words.sum()), 1) / max(float(self.answers.sum()), 1)


def _against_reference(ours: _Uses, theirs: _Uses, *, is_once: bool) -> tuple[float, float]:
    """The p-value and the ratio, from one vote for each group, as `Votes` has them for wording."""
    longer = 1 if is_once else max(ours.length / theirs.length, 1)
    total = ours.marks + theirs.marks
    voting = (total > 0) & (ours.answers > 0) & (theirs.answers > 0)
    if not voting.any():
        return 1, 0
    weights = ours.answers[voting] * longer
    chance = (weights / (weights + theirs.answers[voting])).mean()
    p = binomial_tail((ours.marks[voting] / total[voting]).sum(), voting.sum(), chance)
    expected = (theirs.marks.sum() + 0.5) * longer * ours.answers.sum() / theirs.answers.sum()
    return float(p), float(ours.marks.sum() / expected)


def _against_rate(ours: _Uses, rate: float) -> float:
    """The chance that so many groups would have a mark, if marks fell at random at this rate."""
    words = ours.words[ours.answers > 0]
    # A rate of zero was measured in a limited text, so it is taken as half a mark in that text.
    chance = -np.expm1(-max(rate / 1000, 0.5 / _usual_figures()["words"]) * words).mean()
    return float(binomial_tail(np.count_nonzero(ours.marks), len(words), chance))


def _usual(marker: Marker, ours: _Uses) -> tuple[Comparison, HabitRate]:
    usual = _usual_figures()
    if marker is BUILT_IN.get(marker.name):
        if figures := usual["base_models"].get(marker.name):
            return "base_models", HabitRate(figures["rate"], share=figures["share"])
        if limit := usual["shipped_limits"].get(marker.name):
            return "shipped_limit", HabitRate(1000 * limit / ours.length, share=limit)
    return "nothing", HabitRate(0)


@cache
def _usual_figures() -> Any:
    return json.loads(USUAL_FIGURES.read_bytes())


def _sampled(corpus: Corpus, column: int, place: Place) -> tuple[list[int], str]:
    """The sampled responses that have this marker, and a passage of one of them."""
    sample, marker = corpus.sides[0].sample, corpus.markers[column]
    seen_in = [
        number
        for number, (answer, _) in enumerate(sample)
        if place in answer.tokens and memoryview(answer.marks).cast("i")[column]
    ]
    if not seen_in:
        return [], ""
    text = sample[seen_in[0]][1]
    return seen_in, excerpt(text, *Document(text).spans(marker)[0])
