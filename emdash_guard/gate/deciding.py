"""The sampling plan: look after each round, and stop once the verdict is settled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from emdash_guard.gate.assertions import Assertion, Examiner
from emdash_guard.gate.result import Check
from emdash_guard.gate.schema import Policy
from emdash_guard.stats.tally import Tally
from emdash_guard.stats.verdicts import alpha_per_look

FEWEST_ANSWERS = 10
"""A pass on fewer answers than this, in any group, is unsettled."""
_MOST_DOUBLINGS = 12

Tallies = Mapping[str, Tally]


@dataclass(frozen=True)
class Decision:
    checks: list[Check]
    settled: bool
    samples: int
    samples_needed: int | None = None
    """What would settle it if further samples looked like these. None if no number would."""

    def passed(self, policy: Policy) -> bool:
        if self.settled or policy == "estimate":
            return all(check.holds for check in self.checks)
        return policy == "pass"


def decide(
    assertion: Assertion,
    rounds: Sequence[int],
    draw: Callable[[int], Tallies],
    *,
    greedy: bool,
    may_stop: Callable[[], bool] = lambda: True,
) -> Decision:
    """`draw(n)` gives each group's tally over the first n samples of every prompt.

    `may_stop` lets a comparison with a baseline ask for more rounds than the bounds need.
    """
    for samples in rounds:
        tallies = draw(samples)
        as_measured = assertion.checks(Examiner(tallies, None))
        alpha = None if greedy else alpha_per_look(len(rounds), len(as_measured))
        checks = assertion.checks(Examiner(tallies, alpha))
        if _is_settled(checks, tallies) and (samples == rounds[-1] or may_stop()):
            return Decision(checks, True, samples)
    factor = None if greedy else _factor_to_settle(assertion, tallies, alpha)
    return Decision(checks, False, samples, factor and samples * factor)


def _is_settled(checks: Sequence[Check], tallies: Tallies) -> bool:
    if any(check.settled and not check.holds for check in checks):
        return True
    enough = min(tally.answers for tally in tallies.values()) >= FEWEST_ANSWERS
    return enough and all(check.settled for check in checks)


def _factor_to_settle(assertion: Assertion, tallies: Tallies, alpha: float | None) -> int | None:
    for doublings in range(1, _MOST_DOUBLINGS + 1):
        factor = 1 << doublings
        more = {name: tally.times(factor) for name, tally in tallies.items()}
        if _is_settled(assertion.checks(Examiner(more, alpha)), more):
            return factor
    return None
