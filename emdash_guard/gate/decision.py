"""Deciding a test after one round of sampling, and whether to draw another.

Nothing here asks a model, so the benchmarks measure the error rates of this very code.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from emdash_guard.gate.assertions import Assertion, BoundChecker, Policy, passes
from emdash_guard.gate.result import Check
from emdash_guard.stats.intervals import Tally
from emdash_guard.stats.verdicts import alpha_if_unseen, alpha_per_round

FEWEST_ANSWERS = 10
"""A pass is unsettled if any group has fewer answers than this."""
_MOST_DOUBLINGS = 12
_TOO_ALIKE = (
    "the categories' rates are too close to put in order, and the run had already failed, so this "
    "test stopped early"
)

Tallies = Mapping[str, Tally]
"""The marks of each group of prompts, by the group's name."""


@dataclass(frozen=True)
class Decision:
    checks: list[Check]
    settled: bool
    samples: int
    """Of each prompt."""
    is_final: bool = True
    """The test's own bounds need no more samples."""
    samples_needed: int | None = None
    """The samples that would settle it if they looked like these. None if no number would."""
    doubt: str | None = None
    """Why it is unsettled, where more samples would not help."""

    @property
    def holds(self) -> bool:
        return all(check.holds for check in self.checks)

    @property
    def needs_references(self) -> bool:
        """Whether a group that is only there to compare with needs more samples too."""
        return any(check.compares and not check.settled for check in self.checks)

    def passed(self, policy: Policy) -> bool:
        return passes(self.checks, self.settled, policy)

    def doubted(self, reason: str) -> "Decision":
        checks = [check.model_copy(update={"settled": False}) for check in self.checks]
        return Decision(checks, False, self.samples, doubt=reason)


def decide(
    assertion: Assertion,
    tallies: Tallies,
    rounds: Sequence[float],
    samples: float,
    *,
    greedy: bool,
    may_give_up: bool = False,
) -> Decision:
    """Judge the tallies of the round in which each prompt has `samples` answers.

    `rounds` lists that number for every round that the test may draw, since they share its chance
    of error. With `may_give_up`, a failing order of equal rates is final: no samples settle that.
    """
    checker = BoundChecker(tallies, None, None)
    if not greedy:
        alpha = alpha_per_round(len(rounds), len(assertion.checks(checker)))
        if_unseen = alpha_if_unseen(rounds.index(samples) + 1, len(rounds))
        checker = BoundChecker(tallies, alpha, if_unseen)
    checks, whole_samples = assertion.checks(checker), math.ceil(samples)
    if _is_settled(checks, tallies):
        return Decision(checks, True, whole_samples)
    if samples == rounds[-1]:
        factor = None if greedy else _factor_to_settle(assertion, checker)
        return Decision(
            checks, False, whole_samples, samples_needed=factor and whole_samples * factor
        )
    if may_give_up and assertion.is_flat(checker, checks):
        return Decision(checks, False, whole_samples, doubt=_TOO_ALIKE)
    return Decision(checks, False, whole_samples, is_final=False)


def _is_settled(checks: Sequence[Check], tallies: Tallies) -> bool:
    if any(check.settled and not check.holds for check in checks):
        return True
    enough = min(tally.answers for tally in tallies.values()) >= FEWEST_ANSWERS
    return enough and all(check.settled for check in checks)


def _factor_to_settle(assertion: Assertion, checker: BoundChecker) -> int | None:
    for doublings in range(1, _MOST_DOUBLINGS + 1):
        factor = 1 << doublings
        more = {name: tally.times(factor) for name, tally in checker.tallies.items()}
        if _is_settled(assertion.checks(replace(checker, tallies=more)), more):
            return factor
    return None
