"""`cliff`: whether a marker keeps to the registers that call for it."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from emdash_guard.errors import InputError
from emdash_guard.files.prompts import Prompt
from emdash_guard.files.values import Rate, Share, Text, Words
from emdash_guard.gate.assertions.base import Group, RatioAssertion, tagged
from emdash_guard.gate.examiner import Examiner
from emdash_guard.gate.result import Check
from emdash_guard.stats.verdicts import Bound

_NEEDS = {
    "high": "low",
    "low": "high",
    "min_ratio": "high",
    "max_low": "low",
    "silent": "max_silent",
    "max_silent": "silent",
    "order": "min_agreement",
    "min_agreement": "order",
}


class CliffAssertion(RatioAssertion):
    """Compares rates between tags or categories of prompts."""

    high: Text | None = None
    """The tag of the prompts that invite the mark."""
    low: Text | None = None
    """The tag of their plain twins."""
    min_ratio: Annotated[float, Field(gt=0)] | None = None
    """The `high` rate must be at least this many times the `low` rate."""
    max_low: Rate | None = None
    """The most that the `low` rate may be."""
    silent: Words | None = None
    """Categories that must each stay under `max_silent`."""
    max_silent: Rate | None = None
    order: Annotated[list[Words], Field(min_length=2)] | None = None
    """Categories from the highest expected rate to the lowest. A nested list is a tie."""
    min_agreement: Share | None = None
    """The share of pairs of categories that must be in that order."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for key, needed in _NEEDS.items():
            if getattr(self, key) is not None and getattr(self, needed) is None:
                raise ValueError(f"`{key}` needs `{needed}` beside it. Add `{needed}:`.")
        if self.high and self.min_ratio is None and self.max_low is None:
            raise ValueError("`high` and `low` have no bound. Add `min_ratio:` or `max_low:`.")
        if not (self.high or self.silent or self.order):
            raise ValueError(
                "there is nothing to check. Add `high` and `low`, `silent` or `order`."
            )
        return self

    def groups(self, prompts: Sequence[Prompt]) -> list[Group]:
        ordered = [name for tier in self.order or [] for name in tier]
        quiet = {self.low, *(self.silent or []), *(self.order or [[]])[-1]}
        names = filter(None, [self.high, self.low, *(self.silent or []), *ordered])
        groups = {
            name: Group(name, tagged(prompts, [name]), is_reference=name not in quiet)
            for name in names
        }
        if self.high and self.low:
            _require_matched(groups[self.high], groups[self.low])
        return list(groups.values())

    def checks(self, examiner: Examiner) -> list[Check]:
        checks = []
        if self.high and self.low and self.min_ratio is not None:
            measure, bound = f"{self.high} / {self.low}", Bound(min=self.min_ratio)
            checks.append(examiner.ratio(measure, self.high, self.low, bound, self.rate_floor))
        if self.low and self.max_low is not None:
            checks.append(examiner.rate(f"{self.low} rate", self.low, Bound(max=self.max_low)))
        for name in self.silent or []:
            checks.append(examiner.rate(f"{name} rate", name, Bound(max=self.max_silent)))
        if self.order:
            checks.append(
                examiner.order(self.order, Bound(min=self.min_agreement), self.rate_floor)
            )
        return checks


def _require_matched(high: Group, low: Group) -> None:
    both = set(high.prompts) & set(low.prompts)
    if both:
        example = min(prompt.text for prompt in both)[:60]
        raise InputError(f"{example!r} is both '{high.name}' and '{low.name}'. Keep one tag.")
    high_pairs, low_pairs = ({p.pair for p in side.prompts if p.pair} for side in (high, low))
    if lone := high_pairs ^ low_pairs:
        pair = min(lone)
        missing = low if pair in high_pairs else high
        raise InputError(
            f"pair '{pair}' has no '{missing.name}' prompt. Add one, or drop the pair."
        )
