"""`rate` and `share`: how much of a marker there is."""

from typing import Self

from pydantic import model_validator

from emdash_guard.files.values import Rate, Share
from emdash_guard.gate.assertions.base import ALL, Assertion, checked_bound
from emdash_guard.gate.examiner import Examiner
from emdash_guard.gate.result import Check
from emdash_guard.model.exchange import EXPECTED_MARKERS, Reading
from emdash_guard.stats.verdicts import Bound


class RateAssertion(Assertion):
    """Marks per 1,000 characters, words or morphemes."""

    min: Rate | None = None
    max: Rate | None = None
    expected: bool = False
    """Judge the mark's summed probability, which shows a habit that is too rare to count."""

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        checked_bound(self.min, self.max)
        if self.expected and self.marker not in EXPECTED_MARKERS:
            raise ValueError(
                f"`expected` needs one of these markers: {', '.join(EXPECTED_MARKERS)}."
            )
        return self

    @property
    def reading(self) -> Reading | None:
        return "expected" if self.expected else None

    def checks(self, examiner: Examiner) -> list[Check]:
        measure = "expected rate" if self.expected else "rate"
        return [examiner.rate(measure, ALL, Bound(self.min, self.max))]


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
