"""The outcome of one test under one decoding. Plain data: it crosses workers and is stored."""

from dataclasses import fields
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    FiniteFloat,
    PlainSerializer,
    PlainValidator,
)

from emdash_guard.markers.document import Counting, Unit
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.rise import PerPrompt

_COLUMNS = [column.name for column in fields(PerPrompt)]


def _as_text(figures: PerPrompt) -> dict[str, str]:
    return {
        name: " ".join(f"{x:.8g}" for x in getattr(figures, name).tolist()) for name in _COLUMNS
    }


def _from_text(stored: Any) -> PerPrompt:
    if isinstance(stored, PerPrompt):
        return stored
    if not isinstance(stored, dict):
        raise ValueError("these are not per-prompt figures")
    table = np.array([str(stored.get(name)).split() for name in _COLUMNS], dtype=float)
    figures = PerPrompt(*table)
    in_range = np.isfinite(table).all() and (table >= 0).all()
    if not in_range or (figures.answers[table.any(axis=0)] < 1).any():
        raise ValueError("these figures cannot have come from answers")
    return figures


Figures = Annotated[PerPrompt, PlainValidator(_from_text), PlainSerializer(_as_text)]


Scale = Literal["rate", "share", "ratio", "reading", "separation"]
# A response cut within a character may hold half a surrogate pair, which cannot be stored.
_Storable = Annotated[str, AfterValidator(lambda text: text.encode(errors="replace").decode())]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


_NOT_OF_MARKS = ("dial", "separation", "answers")
TextRule = Literal["loop", "echo", "alike"]
Rule = Literal["fault", "empty", "garbled", "language", "code"] | TextRule


class SetAside(Stored):
    """The responses that one rule excluded."""

    rule: Rule
    count: int
    example: _Storable


class Check(Stored):
    """One estimate compared with one bound."""

    measure: str
    scale: Scale
    estimate: float
    low: float
    high: float
    min: float | None
    max: float | None
    holds: bool
    settled: bool
    waived: bool = False
    """The mark is too rare for this ratio to apply."""
    note: str = ""

    @property
    def compares(self) -> bool:
        """Whether it compares one group with another."""
        return self.scale == "ratio" or self.measure in ("order", "reduction")


class GroupSummary(Stored):
    """One group of a test: all its prompts, those with one tag, or those under one instruction."""

    name: str
    instruction: str | None
    prompts: int
    answers: int
    unanswered: int
    truncated: int
    marks: int
    size: int
    expected: float | None
    """The marker's summed probability, where the backend has logits."""
    substitutes: dict[str, int]
    rate: Estimate | None = None
    """The marks' rate, with a plain 95% interval. It is for plots, and decides nothing."""
    categories: dict[str, tuple[float, float, float]] = {}
    """The same rate and limits for each category of prompts."""
    figures: Figures | None = None
    """What a later run is compared with. A group that is only a reference has none."""
    set_aside: list[SetAside] = []
    """Why `unanswered` responses were excluded."""
    left_out: float = 0
    """The share of the answers' text that was not counted, as code or links."""
    words: dict[_Storable, int] = {}
    """The marks of a word list, by word."""
    right: int | None = None
    """In an `answers` test, how many of the answers were right."""


class Flipped(Stored):
    """An `answers` test against the baseline, question by question."""

    lost: int
    gained: int
    """How many questions have a lower share of right answers now, and how many a higher one."""
    several_samples: bool
    """If false, each of those went from right to wrong, or from wrong to right."""
    loss: Estimate
    """The fall in the share of right answers. Its `high` end is the bound on the loss."""
    is_trivial: bool
    """The loss is too small to fail the test, however clear it is."""


class Rise(Stored):
    """One group against the baseline, on the prompts that both runs answered."""

    group: str
    scale: Scale
    prompts: int
    before: float
    after: float
    tolerance: float
    p: float
    """The p-value of the hypothesis that the rise is no greater than the tolerance."""
    alpha: float
    """This comparison's part of the run's chance of a false alarm."""
    visible: float
    """The lowest `after` that would be caught 9 times in 10. Infinite if none would."""
    rules_out_doubling: bool = False
    flips: Flipped | None = None
    """For an `answers` test, whose `before` and `after` are the shares of wrong answers."""

    @property
    def real(self) -> bool:
        return self.p <= self.alpha and not (self.flips and self.flips.is_trivial)

    @property
    def could_miss_doubling(self) -> bool:
        is_seen = self.before > 0 or self.after > 0
        can_double = is_seen and not (self.scale == "share" and self.before > 1 / 2)
        is_decided = self.real or self.rules_out_doubling
        return can_double and not is_decided and self.visible > 2 * self.before


class AgainstBaseline(Stored):
    rises: list[Rise] = []
    obstacle: str | None = None
    """Why the runs are not comparable."""

    @property
    def could_miss_doubling(self) -> bool:
        """Whether the habit of the test as a whole could have doubled unseen."""
        whole = [rise for rise in self.rises if rise.group == "all"] or self.rises
        return self.holds and any(rise.could_miss_doubling for rise in whole)

    @property
    def holds(self) -> bool:
        return not self.obstacle and not any(rise.real for rise in self.rises)


class Example(Stored):
    group: str
    prompt: _Storable
    answer: _Storable
    spans: list[tuple[int, int]]
    expected: _Storable | None = None
    """Beside a wrong answer, the right one."""


class Result(Stored):
    suite: str
    test: str
    decoding: str
    assertion: str
    marker: str
    per: Unit
    counting: Counting
    greedy: bool
    passed: bool
    settled: bool
    samples: int
    """How many samples each prompt had."""
    samples_needed: int | None
    checks: list[Check]
    notes: list[str]
    groups: list[GroupSummary]
    worst: list[Example]
    prompt_set: str | None = None
    """The name of the prompts' file, without its suffix."""
    conditions: dict[str, str] = {}
    """What another run must share with this one to be comparable."""
    baseline: AgainstBaseline | None = None
    separations: list[FiniteFloat] = []
    """In a separation test, each prompt's separation, for a later run to be compared with."""
    no_evidence: str | None = None
    """Why the responses are too few to support a pass, whatever the checks say."""
    reasoning_off: bool = False
    """The model was asked for less reasoning than it may be served with."""
    prompts_from: str | None = None
    """Which fields of a data file held the prompts."""
    looks_broken: bool = False
    """It is a sanity test, and too few of its easy questions were answered."""
    weak_baseline: bool = False
    """It saw the habit, but too seldom for a later run to be sure of catching a doubling."""

    @property
    def has_evidence(self) -> bool:
        return bool(self.checks) and not self.no_evidence

    @property
    def has_marks(self) -> bool:
        return any(group.marks for group in self.groups)

    @property
    def has_too_many(self) -> bool:
        """Steering could mend it: it counted marks, had evidence, and found too many."""
        if self.passed or self.no_evidence or self.assertion in _NOT_OF_MARKS:
            return False
        over = any(not c.holds and c.max is not None and c.estimate > c.max for c in self.checks)
        rose = self.baseline is not None and any(rise.real for rise in self.baseline.rises)
        return over or rose or self.assertion == "compliance"

    @property
    def answers(self) -> int:
        return len(self.separations) or sum(group.answers for group in self.groups)
