"""`compliance`: what an instruction does to a marker."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from emdash_guard.files.prompts import Prompt
from emdash_guard.files.values import Share, Text
from emdash_guard.gate.assertions.base import Group, RatioAssertion
from emdash_guard.gate.examiner import Examiner
from emdash_guard.gate.result import Check
from emdash_guard.stats.verdicts import Bound

INSTRUCTED = "instructed"
NEUTRAL = "neutral"


class ComplianceAssertion(RatioAssertion):
    """Asks each prompt with an instruction, and without it where a ratio needs that."""

    instruction: Text
    """Appended to the last user turn, after a blank line."""
    max_share: Share | None = None
    """The share of instructed answers that may still carry the mark."""
    min_reduction: Share | None = None
    """How much of the rate the instruction must remove."""
    max_rise: Annotated[float, Field(ge=1)] | None = None
    """The instructed rate may be at most this many times the neutral rate."""

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if self.max_share is None and self.min_reduction is None and self.max_rise is None:
            raise ValueError(
                "there is no bound, so this could never fail. "
                "Add `max_share:`, `min_reduction:` or `max_rise:`."
            )
        return self

    def groups(self, prompts: Sequence[Prompt]) -> list[Group]:
        instructed = Group(INSTRUCTED, prompts, self.instruction)
        if self.min_reduction is None and self.max_rise is None:
            return [instructed]
        return [Group(NEUTRAL, prompts, is_reference=True), instructed]

    def checks(self, examiner: Examiner) -> list[Check]:
        def ratio(measure: str, most: float) -> Check:
            return examiner.ratio(measure, INSTRUCTED, NEUTRAL, Bound(max=most), self.rate_floor)

        checks = []
        if self.max_share is not None:
            checks.append(examiner.share("instructed share", INSTRUCTED, Bound(max=self.max_share)))
        if self.min_reduction is not None:
            left = ratio("reduction", 1 - self.min_reduction)
            checks.append(_as_reduction(left, self.min_reduction))
        if self.max_rise is not None:
            checks.append(ratio("rise", self.max_rise))
        return checks


def _as_reduction(left: Check, least: float) -> Check:
    return left.model_copy(
        update={
            "scale": "share",
            "estimate": 1 - left.estimate,
            "low": 1 - left.high,
            "high": 1 - left.low,
            "min": least,
            "max": None,
        }
    )
