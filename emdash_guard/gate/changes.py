"""What changed between a baseline and a run, habit by habit. A report opens with this.

The verdicts do not depend on it. It is stored with the run, so that the report can be rebuilt
after the baseline is gone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from emdash_guard.gate.result import Example, Result, Stored
from emdash_guard.markers.document import Unit
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate, Tally
from emdash_guard.stats.rise import Pairs, PerPrompt
from emdash_guard.stats.verdicts import ERROR_RATE

_WORDS_KEPT = 4


class Change(Stored):
    """One habit before and after an edit, on the same prompts."""

    marker: str
    words: list[str] = Field(default_factory=list)
    """The first few words of a word list, to name it by."""
    unit: Unit | Literal["share"]
    """`before` and `after` are marks per 1,000 of this unit, or the share of answers with one."""
    before: Estimate
    after: Estimate
    marks: tuple[int, int]
    """Before and after. For a share, an answer counts once however many marks it has."""
    answers: tuple[int, int]
    fall: Estimate | None
    """The part of `before` that is gone. None if there was nothing to remove."""


class Changes(Stored):
    habits: list[Change]
    """Those that either run wrote, pooled over the tests that count them."""
    length: tuple[float, float] | None
    """Characters per answer, before and after."""
    cut_short: float
    """The share of the answers that reached `max_tokens`, in the run that had more of them."""
    excluded: tuple[float, float]
    """The share of the responses that were excluded, for example as loops."""
    examples: list[tuple[Example, Example]] = Field(default_factory=list)
    """The two runs' answers to a few prompts, if the baseline's responses were kept."""


class _Test(NamedTuple):
    then: Result
    now: Result

    @property
    def unit(self) -> Unit | Literal["share"]:
        return "share" if self.now.assertion == "share" else self.now.per

    @property
    def preference(self) -> tuple[bool, bool, bool, str]:
        """Plain tests of sampled answers say most about a habit, and a rate more than a share."""
        is_plain = self.now.assertion in ("rate", "share")
        return not is_plain, self.now.greedy, self.unit == "share", self.unit


def changes_between(baseline: Iterable[Result], results: Iterable[Result]) -> Changes:
    tests = list(_compared(baseline, results))
    by_marker = defaultdict(list)
    for test in tests:
        by_marker[test.now.marker, test.now.conditions.get("marker")].append(test)
    habits = [_change(_distinct(same)) for same in by_marker.values()]
    sides = [[test[side] for test in _distinct(tests)] for side in (0, 1)]
    cut, excluded = zip(*map(_cut_and_excluded, sides), strict=True)
    return Changes(
        habits=[habit for habit in habits if any(habit.marks)],
        length=_length(_distinct([test for test in tests if test.now.per == "chars"])),
        cut_short=max(cut),
        excluded=excluded,
    )


def _compared(baseline: Iterable[Result], results: Iterable[Result]) -> Iterator[_Test]:
    """The tests that counted written marks in both runs."""
    earlier = defaultdict(list)
    for result in baseline:
        earlier[result.suite, result.test, result.decoding].append(result)
    for now in results:
        rises = now.baseline.rises if now.baseline else []
        if rises and now.conditions.get("measure", "").startswith(("rate", "share")):
            # The checks of one Python test share a name, and differ in their conditions.
            then = max(
                earlier[now.suite, now.test, now.decoding],
                key=lambda each: len(each.conditions.items() & now.conditions.items()),
            )
            yield _Test(then, now)


def _distinct(tests: Sequence[_Test]) -> list[_Test]:
    """The most telling kind of test, and only one of those that judge the same answers."""
    best = min((test.preference for test in tests), default=None)
    asked = ("prompts", "instruction", "system", "decoding", "reasoning", "format")
    by_answers = {
        tuple(map(test.now.conditions.get, asked)): test
        for test in sorted(tests, key=lambda test: min(side.answers for side in test))
        if test.preference == best
    }
    return list(by_answers.values())


def _change(tests: Sequence[_Test]) -> Change:
    groups = [
        (old.figures, new.figures)
        for test in tests
        for new in test.now.groups
        for old in test.then.groups
        if old.name == new.name and old.figures and new.figures
    ]
    pairs = Pairs.of(*map(PerPrompt.joined, zip(*groups, strict=True)))
    sides, unit = (pairs.before, pairs.after), tests[0].unit
    # Tests stop after different numbers of samples. A prompt must weigh the same on both sides.
    shared = np.minimum(pairs.before.answers, pairs.after.answers)
    before, after = (
        Tally.of(s.marks * shared / s.answers, s.sizes * shared / s.answers, range(len(pairs)))
        for s in sides
    )
    left = intervals.ratio(after, before, ERROR_RATE)
    words = Counter[str]()
    for group in (group for test in tests for side in test for group in side.groups):
        words.update(group.words)
    return Change(
        marker=tests[0].now.marker,
        words=[word for word, _ in words.most_common(_WORDS_KEPT)],
        unit=unit,
        before=_level(before, unit),
        after=_level(after, unit),
        marks=(round(pairs.before.marks.sum()), round(pairs.after.marks.sum())),
        answers=(round(pairs.before.answers.sum()), round(pairs.after.answers.sum())),
        fall=Estimate(1 - left.value, 1 - left.high, 1 - left.low) if before.marks else None,
    )


def _level(tally: Tally, unit: str) -> Estimate:
    if unit != "share":
        return intervals.rate(tally, ERROR_RATE)
    answers = round(tally.size)
    hits = Tally.of(np.arange(answers) < round(tally.marks), np.ones(answers), range(answers))
    around, value = intervals.share(hits, ERROR_RATE), tally.marks / tally.size
    return Estimate(value, min(around.low, value), max(around.high, value))


def _length(tests: Sequence[_Test]) -> tuple[float, float] | None:
    """Each group weighs as many prompts as it has, however often each run sampled them."""
    groups = [
        (old, new)
        for test in tests
        for new in test.now.groups
        for old in test.then.groups
        if old.name == new.name and old.answers and new.answers
    ]
    if not groups:
        return None
    means = [[side.size / side.answers for side in pair] for pair in groups]
    before, after = np.average(means, axis=0, weights=[new.prompts for _, new in groups])
    return float(before), float(after)


def _cut_and_excluded(results: Sequence[Result]) -> tuple[float, float]:
    groups = [group for result in results for group in result.groups]
    drawn = sum(group.answers + group.unanswered for group in groups) or 1
    return sum(g.truncated for g in groups) / drawn, sum(g.unanswered for g in groups) / drawn
