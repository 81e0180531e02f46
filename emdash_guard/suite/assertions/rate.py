"""`rate` and `share`: how much of a marker there is."""

from typing import Self

from pydantic import model_validator

from emdash_guard.runs.result import Check
from emdash_guard.stats.verdicts import Bound
from emdash_guard.suite.assertions.base import ALL, Assertion, checked_bound
from emdash_guard.suite.examiner import Examiner
from emdash_guard.suite.values import Rate, Share


class RateAssertion(Assertion):
    """Marks per 1,000 characters, words or morphemes."""

    min: Rate | None = None
    max: Rate | None = None

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        checked_bound(self.min, self.max)
        return self

    def checks(self, examiner: Examiner) -> list[Check]:
        return [examiner.rate("rate", ALL, Bound(self.min, self.max))]


class ShareAssertion(Assertion):
    """The share of answers with at least one mark."""

    min: Share | None = None
    max: Share | None = None

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        checked_bound(self.min, self.max)
        return self

    def checks(self, examiner: Examiner) -> list[Check]:
        return [examiner.share("share", ALL, Bound(self.min, self.max))]
