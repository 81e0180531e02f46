"""What an audit found, as plain data. Rates are the mean of the answers' own, per 1,000."""

from dataclasses import dataclass
from typing import Literal

from emdash_guard.markers.document import Counting, Unit
from emdash_guard.stats.intervals import Estimate

Kind = Literal["preference", "sft"]
Verdict = Literal["chosen", "rejected", "ranks_only", "unclear", "not_seen", "no_evidence"]


@dataclass(frozen=True)
class Contributor:
    where: str
    prompt: str
    counts: dict[str, int]
    """Marks by side."""
    excerpt: str
    """The text around a mark, on the side that has more."""


@dataclass(frozen=True)
class MarkerUsage:
    """One marker on one side."""

    count: int
    share: float | None
    rate: float | None
    pooled_rate: float | None


@dataclass(frozen=True)
class PairedTest:
    difference: Estimate | None
    """Chosen less rejected."""
    higher_in_chosen: int
    higher_in_rejected: int
    wilcoxon_p: float | None
    rank_biserial: float | None
    corrected_p: float | None
    verdict: Verdict


@dataclass(frozen=True)
class MarkerFinding:
    marker: str
    sides: dict[str, MarkerUsage]
    """`chosen` and `rejected`, or in SFT data `response`."""
    test: PairedTest | None
    """None in SFT data."""
    top: list[Contributor]


@dataclass(frozen=True)
class AuditGroup:
    name: str
    records: int
    counted: int
    empty: int
    """Records in which a side has no answer."""
    no_prose: int
    """Records in which a side has nothing to divide by, such as code alone."""
    identical: int
    """Counted pairs whose two answers are the same."""
    garbled: int
    mean_size: dict[str, float | None]
    """By side."""
    findings: list[MarkerFinding]


@dataclass(frozen=True)
class Audit:
    kind: Kind
    read_from: dict[str, str]
    """By side, the field that held the answers."""
    counting: Counting
    per: Unit
    alpha: float
    groups: list[AuditGroup]
