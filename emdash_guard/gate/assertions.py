"""Each assertion: its keys in a suite, the groups of prompts it needs, and its checks."""

import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from emdash_guard.config.values import Rate, Share, StrictModel, Text, Words
from emdash_guard.errors import InputError, did_you_mean
from emdash_guard.gate.result import Check, Scale
from emdash_guard.gate.separation import Contexts, load_contexts
from emdash_guard.markers.built_in import EXPECTED_MARKERS
from emdash_guard.markers.document import Unit
from emdash_guard.model.request import Reading
from emdash_guard.records.prompts import Prompt
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate, Tally, agreement
from emdash_guard.stats.verdicts import Bound, Standing, judge
from emdash_guard.steering.circuit import Circuit, load_circuit

Policy = Literal["estimate", "fail", "pass"]


@dataclass(frozen=True)
class BoundChecker:
    """Turns the groups' tallies into estimates, and compares each with its bound."""

    tallies: Mapping[str, Tally]
    """By group."""
    alpha: float | None
    """None under greedy decoding, which has no sampling noise."""
    alpha_if_unseen: float | None
    """The chance of error for the rate or share of a group that has no mark."""

    def rate(self, measure: str, group: str, bound: Bound) -> Check:
        return self._check(measure, "rate", self._rate(group), bound)

    def share(self, measure: str, group: str, bound: Bound) -> Check:
        estimate = intervals.share(self.tallies[group], self._alpha_for(group))
        return self._check(measure, "share", estimate, bound)

    def reading(self, measure: str, group: str, bound: Bound) -> Check:
        estimate = intervals.mean(self.tallies[group], self.alpha)
        return self._check(measure, "reading", estimate, bound)

    def ratio(self, measure: str, top: str, bottom: str, bound: Bound, floor: float) -> Check:
        """It holds if the ratio is within its bound, or if both rates are under the floor."""
        rates = [self._rate(top), self._rate(bottom)]
        larger = Estimate(
            max(r.value for r in rates), max(r.low for r in rates), max(r.high for r in rates)
        )
        estimate = intervals.ratio(self.tallies[top], self.tallies[bottom], self.alpha)
        rare = self._judge(larger, Bound(max=floor))
        standing = self._judge(estimate, bound).either(rare)
        check = _as_check(measure, "ratio", estimate, bound, standing)
        return _waived(check, larger.value, floor) if rare.holds else check

    def order(
        self, tiers: Sequence[Sequence[str]], bound: Bound, floor: float, by: float = 1
    ) -> Check:
        # The limits rest on every category's interval at once.
        alpha = self.alpha and self.alpha / sum(map(len, tiers))
        rates = [[intervals.rate(self.tallies[name], alpha) for name in tier] for tier in tiers]
        agreed = agreement(rates, floor, by) or Estimate(1, 1, 1)
        check = self._check("order", "share", agreed, bound)
        largest = max(rate.value for tier in rates for rate in tier)
        return _waived(check, largest, floor) if largest < floor else check

    def _rate(self, group: str) -> Estimate:
        return intervals.rate(self.tallies[group], self._alpha_for(group))

    def _alpha_for(self, group: str) -> float | None:
        return self.alpha if self.tallies[group].marks else self.alpha_if_unseen

    def _judge(self, estimate: Estimate, bound: Bound) -> Standing:
        return judge(estimate, bound, exact=self.alpha is None)

    def _check(self, measure: str, scale: Scale, estimate: Estimate, bound: Bound) -> Check:
        return _as_check(measure, scale, estimate, bound, self._judge(estimate, bound))


def passes(checks: Sequence[Check], settled: bool, policy: Policy) -> bool:
    if settled or policy == "estimate":
        return all(check.holds for check in checks)
    return policy == "pass"


def judged(measure: str, reading: Estimate, bound: Bound) -> Check:
    """A reading that brings its own interval."""
    return _as_check(measure, "reading", reading, bound, judge(reading, bound, exact=False))


def _as_check(
    measure: str, scale: Scale, estimate: Estimate, bound: Bound, standing: Standing
) -> Check:
    return Check(
        measure=measure,
        scale=scale,
        estimate=estimate.value,
        low=estimate.low,
        high=estimate.high,
        min=bound.min,
        max=bound.max,
        holds=standing.holds,
        settled=standing.settled,
    )


def _waived(check: Check, largest: float, floor: float) -> Check:
    note = f"does not apply: the highest rate, {largest:.2f}, does not clear the floor of {floor:g}"
    return check.model_copy(update={"waived": True, "note": note})


ALL = "all"

# About the same density of marks in each unit.
_DEFAULT_FLOORS: dict[Unit, float] = {"chars": 0.5, "words": 3.0, "morphemes": 1.0}


@dataclass(frozen=True)
class Group:
    """Prompts whose responses are pooled. The groups of a test of a whole log list none."""

    name: str
    prompts: Sequence[Prompt]
    instruction: str | None = None
    is_reference: bool = False
    """It is only there to compare with, so a failure shows no examples from it."""
    tag: str | None = None
    """The tag or category that chose its prompts."""


class Assertion(StrictModel):
    marker: Text = "em_dash"
    """A built-in marker, or one defined under `markers`."""
    per: Unit = "chars"
    """Rates are per 1,000 of these."""

    @property
    def reading(self) -> Reading | None:
        """What a backend must give besides the text."""
        return None

    def groups(self, prompts: Sequence[Prompt]) -> list[Group]:
        return [Group(ALL, prompts)]

    def judges(self, prompt: Prompt) -> bool:
        return True

    def is_reference(self, group: str) -> bool:
        return False

    def is_flat(self, checker: BoundChecker, checks: Sequence[Check]) -> bool:
        """Whether an `order` check fails because the rates are about equal."""
        return False

    @abstractmethod
    def checks(self, checker: BoundChecker) -> list[Check]: ...


class RatioAssertion(Assertion):
    floor: Annotated[float, Field(gt=0)] | None = None
    """Ratios apply only once the larger rate clears this: 0.5 per 1,000 characters by default."""

    @property
    def rate_floor(self) -> float:
        return self.floor or _DEFAULT_FLOORS[self.per]


def require_bound(
    least: float | None, most: float | None, lowest: float = 0, highest: float = math.inf
) -> None:
    """`lowest` and `highest` are the values that the measure can take."""
    if (least is None or least <= lowest) and (most is None or most >= highest):
        advice = "Add `max:`" if most is None else "Lower `max`"
        raise ValueError(f"there is no bound, so this could never fail. {advice}.")
    if least is not None and most is not None and least > most:
        raise ValueError("`min` is above `max`, so this could never pass. Swap them.")


def tagged(prompts: Sequence[Prompt], tags: Sequence[str]) -> list[Prompt]:
    """The prompts with any of these tags or categories. Each must select some."""
    if prompts:
        require_tags(tags, {label for prompt in prompts for label in prompt.labels})
    return [prompt for prompt in prompts if has_tag(prompt, tags)]


def has_tag(prompt: Prompt, tags: Sequence[str]) -> bool:
    return any(tag.casefold() in prompt.labels for tag in tags)


def require_tags(tags: Sequence[str], known: Collection[str]) -> None:
    for tag in tags:
        if tag.casefold() not in known:
            hint = did_you_mean(tag, sorted(known)) if known else "These prompts have no tags."
            raise InputError(f"no prompt has the tag or category '{tag}'. {hint}")


class RateAssertion(Assertion):
    """Marks per 1,000 characters, words or morphemes."""

    min: Rate | None = None
    max: Rate | None = None
    expected: bool = False
    """Judge the mark's summed probability, which shows a habit that is too rare to count."""

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        require_bound(self.min, self.max)
        if self.expected and self.marker not in EXPECTED_MARKERS:
            raise ValueError(
                f"`expected` needs one of these markers: {', '.join(EXPECTED_MARKERS)}."
            )
        return self

    @property
    def reading(self) -> Reading | None:
        return "expected" if self.expected else None

    def checks(self, checker: BoundChecker) -> list[Check]:
        measure = "expected rate" if self.expected else "rate"
        return [checker.rate(measure, ALL, Bound(self.min, self.max))]


class ShareAssertion(Assertion):
    """The share of answers with at least one mark."""

    min: Share | None = None
    max: Share | None = None

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        require_bound(self.min, self.max, highest=1)
        return self

    def checks(self, checker: BoundChecker) -> list[Check]:
        return [checker.share("share", ALL, Bound(self.min, self.max))]


RIGHT = "right answers"
NO_EXPECTED = (
    "no prompt has an `expected` answer. Add that key or column, or name the column with "
    "`expected_field:`."
)


class AnswersAssertion(Assertion):
    """The share of right answers to the prompts that have an `expected` one."""

    min: Share | None = None
    max: Share | None = None
    sanity: bool = False
    """The questions are so easy that a model which fails them looks broken."""

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        if unused := self.model_fields_set & {"marker", "per"}:
            raise ValueError(f"`answers` counts no marks. Remove `{unused.pop()}`.")
        if not self.min and self.max in (None, 1):
            raise ValueError("there is no bound, so this could never fail. Add `min:` above 0.")
        require_bound(self.min, self.max, highest=1)
        return self

    def groups(self, prompts: Sequence[Prompt]) -> list[Group]:
        questions = list(filter(self.judges, prompts))
        if prompts and not questions:
            raise InputError(NO_EXPECTED)
        return [Group(ALL, questions)]

    def judges(self, prompt: Prompt) -> bool:
        if prompt.expected and prompt.expected.problem:
            raise InputError(prompt.expected.problem)
        return prompt.expected is not None

    def checks(self, checker: BoundChecker) -> list[Check]:
        # Wrong answers are tallied as the marks, since a rise in them is what fails a baseline.
        wrong = checker.tallies[ALL]
        right = wrong.answers - wrong.carrying
        tallies = {ALL: replace(wrong, carrying=right, marks=right)}
        return [replace(checker, tallies=tallies).share(RIGHT, ALL, Bound(self.min, self.max))]


_FAR_APART = 2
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
    """The tag of the matching prompts that do not invite it."""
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
        if self.min_agreement == 0 and not (self.high or self.silent):
            raise ValueError("there is no bound, so this could never fail. Raise `min_agreement`.")
        if not (self.high or self.silent or self.order):
            raise ValueError(
                "there is nothing to check. Add `high` and `low`, `silent` or `order`."
            )
        return self

    def groups(self, prompts: Sequence[Prompt]) -> list[Group]:
        ordered = [name for tier in self.order or [] for name in tier]
        names = filter(None, [self.high, self.low, *(self.silent or []), *ordered])
        groups = {
            name: Group(name, tagged(prompts, [name]), None, self.is_reference(name), tag=name)
            for name in names
        }
        if self.high and self.low:
            _require_matched(groups[self.high], groups[self.low])
        return list(groups.values())

    def is_reference(self, group: str) -> bool:
        return group not in {self.low, *(self.silent or []), *(self.order or [[]])[-1]}

    def checks(self, checker: BoundChecker) -> list[Check]:
        checks = []
        if self.high and self.low and self.min_ratio is not None:
            measure, bound = f"{self.high} / {self.low}", Bound(min=self.min_ratio)
            checks.append(checker.ratio(measure, self.high, self.low, bound, self.rate_floor))
        if self.low and self.max_low is not None:
            checks.append(checker.rate(f"{self.low} rate", self.low, Bound(max=self.max_low)))
        for name in self.silent or []:
            checks.append(checker.rate(f"{name} rate", name, Bound(max=self.max_silent)))
        if self.order:
            checks.append(checker.order(self.order, Bound(min=self.min_agreement), self.rate_floor))
        return checks

    def is_flat(self, checker: BoundChecker, checks: Sequence[Check]) -> bool:
        if not self.order or checks[-1].holds:
            return False
        far = checker.order(self.order, Bound(min=self.min_agreement), self.rate_floor, _FAR_APART)
        return not far.holds and far.settled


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
        if self.max_share in (None, 1) and self.min_reduction is None and self.max_rise is None:
            raise ValueError(
                "there is no bound, so this could never fail. "
                "Add `max_share:` under 100%, `min_reduction:` or `max_rise:`."
            )
        return self

    def groups(self, prompts: Sequence[Prompt]) -> list[Group]:
        instructed = Group(INSTRUCTED, prompts, self.instruction)
        if self.min_reduction is None and self.max_rise is None:
            return [instructed]
        return [Group(NEUTRAL, prompts, is_reference=self.is_reference(NEUTRAL)), instructed]

    def is_reference(self, group: str) -> bool:
        return group == NEUTRAL

    def checks(self, checker: BoundChecker) -> list[Check]:
        def ratio(measure: str, most: float) -> Check:
            return checker.ratio(measure, INSTRUCTED, NEUTRAL, Bound(max=most), self.rate_floor)

        checks = []
        if self.max_share is not None:
            checks.append(checker.share("instructed share", INSTRUCTED, Bound(max=self.max_share)))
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


class DialAssertion(Assertion):
    """Bounds the mean, over answers, of each answer's highest dial reading."""

    circuit: Text | None = None
    """A circuit file, or `demo`, to read without steering. By default, the run's own."""
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _is_bounded(self) -> Self:
        require_bound(self.min, self.max, lowest=-math.inf)
        return self

    @property
    def reading(self) -> Reading:
        return "dial"

    def own_circuit(self, folder: Path) -> Circuit | None:
        if self.circuit is None:
            return None
        circuit = load_circuit(self.circuit, folder)
        if not circuit.has_dial:
            raise InputError("this circuit has no dial. `emdash-guard mine` calibrates one.")
        self.require_match(circuit)
        return circuit

    def require_match(self, circuit: Circuit) -> None:
        if "marker" in self.model_fields_set and self.marker != circuit.marker:
            raise InputError(f"this circuit's dial reads {circuit.marker}, not {self.marker}.")

    def checks(self, checker: BoundChecker) -> list[Check]:
        return [checker.reading("peak dial", ALL, Bound(self.min, self.max))]


class SeparationAssertion(DialAssertion):
    """Bounds the dial at another checkpoint's dash contexts, less that at its comma contexts."""

    contexts: Text
    """A file that `emdash-guard probe --save-contexts` wrote, relative to the suite."""

    @property
    def reading(self) -> Reading:
        return "separation"

    def own_contexts(self, folder: Path) -> Contexts:
        contexts = load_contexts(folder / self.contexts)
        if "marker" in self.model_fields_set and self.marker != contexts.marker:
            raise InputError(f"these contexts are of {contexts.marker}, not of {self.marker}.")
        return contexts
