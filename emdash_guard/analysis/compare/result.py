"""The result of a comparison. Each rate is the mean of the answers' rates, per 1,000 units."""

from dataclasses import dataclass, field
from typing import Literal

from emdash_guard.markers.document import Counting, Unit
from emdash_guard.stats.intervals import Estimate

Role = Literal["step", "raw_control", "format_control"]
Pairing = Literal["prompt", "field", "none"]
Direction = Literal["up", "down", "same"]
Verdict = Literal["up", "down", "unclear", "not_seen", "too_few_prompts", "no_evidence"]
Cause = Literal["weights", "format", "both", "unresolved", "confounded"]


@dataclass(frozen=True)
class Side:
    """The responses of one stage, in one language, under one setting."""

    name: str
    read_from: str | None
    """The field that held the answers. None for a model."""
    setting: dict[str, str]
    """What the records say of format, decoding, budget, system prompt and instruction."""
    prompts: int
    responses: int
    answered: int
    empty: int
    reasoning_only: int
    no_prose: int
    """Answers with no prose, such as those that are only code."""
    truncated: int
    garbled: int
    other_script: int
    """Answers in another script than their prompt. They are counted all the same."""
    other_languages: dict[str, int]
    """Answers that are not in English, by language. English-only markers leave them out."""
    unshared: int
    """Responses to prompts that the other side was not asked. They are in no other figure."""
    size: int


@dataclass(frozen=True)
class WordChange:
    """One entry of a word list. Its rates are total count over total size, and are not tested."""

    count_a: int
    count_b: int
    rate_a: float
    rate_b: float


@dataclass
class Change:
    """One marker, from side `a` to side `b`. Figures are None where no answer could show it."""

    marker: str
    count_a: int
    count_b: int
    rate_a: Estimate | None = None
    rate_b: Estimate | None = None
    ratio: Estimate | None = None
    """The rate of `b` divided by that of `a`, or None if neither has the mark."""
    direction: Direction | None = None
    """The direction that was measured, whether or not the change is significant."""
    mannwhitney_p: float | None = None
    rank_biserial: float | None = None
    clustered_p: float | None = None
    corrected_p: float | None = None
    verdict: Verdict = "no_evidence"
    cause: Cause | None = None
    """It is set only if the verdict is up or down."""
    by_word: dict[str, WordChange] = field(default_factory=dict)
    """The entries of a word list that were seen, those that moved most first."""

    @property
    def real(self) -> bool:
        return self.verdict in ("up", "down")


@dataclass
class StageContrast:
    """Two sides, and how every marker differs between them."""

    a: Side
    b: Side
    role: Role
    language: str
    per: Unit
    pairing: Pairing
    pair_field: str | None
    prompts: int
    """How many prompts were tested: the number of pairs, or else the smaller side's number."""
    least_p: float
    """The least corrected p that any data could give with this many prompts."""
    confounds: list[str]
    """What differs between the sides besides the stage."""
    changes: list[Change]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class MarkerTrend:
    """One marker through a series."""

    rates: list[Estimate | None]
    overall: Change
    """From the first stage to the last."""
    since: str | None
    """From this stage on, every stage differs from the first in that direction."""
    jumps: dict[str, Verdict]
    """The stages that differ from the one before."""


@dataclass(frozen=True)
class Series:
    """Four or more stages, in one language and setting."""

    title: str
    stages: list[str]
    per: Unit
    prompts: int
    courses: list[MarkerTrend]
    notes: list[str]


@dataclass(frozen=True)
class StageComparison:
    stages: list[str]
    counting: Counting
    alpha: float
    """The highest probability of a false alarm anywhere in the comparison."""
    contrasts: list[StageContrast]
    notes: list[str]
    series: list[Series] = field(default_factory=list)
    """The one with the most prompts first."""
