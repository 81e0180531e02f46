"""The outcome of one test under one decoding. Plain data: it crosses workers and is stored."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from emdash_guard.text.document import Counting, Unit

Scale = Literal["rate", "share", "ratio", "reading"]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Check(Stored):
    """One estimate held against one bound."""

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


class GroupSummary(Stored):
    """One side of a test: all its prompts, one register, or one instruction."""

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


class Example(Stored):
    group: str
    prompt: str
    answer: str
    spans: list[tuple[int, int]]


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
    """Per prompt."""
    samples_needed: int | None
    checks: list[Check]
    notes: list[str]
    groups: list[GroupSummary]
    worst: list[Example]
