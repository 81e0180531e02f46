"""How often the baseline gate is wrong, by seeded simulation through its own decision code.

Run from the repository root: python -m benchmarks.baseline_errors [TRIALS]
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import brentq

from benchmarks.simulated_model import Habit, SimulatedRun, Truth
from benchmarks.verdict_errors import CHARS_BY_FILE, ESSAY, HABITS, TYPICAL, shipped_cases
from emdash_guard.gate.assertions import RateAssertion
from emdash_guard.gate.baseline import BaselineComparison, needs_more_samples
from emdash_guard.gate.cases import Case
from emdash_guard.gate.result import AgainstBaseline
from emdash_guard.stats.rise import PerPrompt
from emdash_guard.stats.verdicts import Bound

RATE = 0.7
"""Per 1,000 characters, for every marker in every group."""
_CHARS_A_WORD = 6


@dataclass(frozen=True)
class Scenario:
    """The candidate against the baseline's model."""

    factor: float = 1
    length: float = 1
    habit: Habit = TYPICAL
    rate: float = RATE
    tolerance: float | None = None


class _Lenient(RateAssertion):
    def checks(self, checker):
        return [checker.rate("rate", name, Bound(max=self.max)) for name in checker.tallies]


class _Run:
    """One run of one test. The two runs share no randomness, greedy ones included."""

    def __init__(self, rng: np.random.Generator, case: Case, truths: Mapping[str, Truth]) -> None:
        self._case, self._truths = case, truths
        self._run = SimulatedRun(rng, truths, case.rounds)

    def finish(self, tests: int, comparison: BaselineComparison | None = None) -> None:
        """Under bounds that hold in the first round, so that only the baseline asks for more."""
        case = self._case

        def needs_more() -> bool:
            room = case.rounds[-1] / self._run.size
            return room > 1 and needs_more_samples(
                case, self.figures(), comparison, tests=tests, room=room, may_become_baseline=True
            )

        self._run.decide(_Lenient(max=1e9), needs_more, greedy=case.decoding.sampling.greedy)

    @property
    def is_at_last_round(self) -> bool:
        return self._run.size == self._case.rounds[-1]

    def figures(self) -> dict[str, PerPrompt]:
        return {group: self._figures(group) for group in self._truths}

    def _figures(self, group: str) -> PerPrompt:
        marks, sizes, prompts = self._run.answers(group)
        if self._case.scale == "share":
            marks, sizes = marks > 0, np.ones(len(marks))
        return PerPrompt.of(marks, sizes, prompts, len(self._truths[group].sizes))


class Trial:
    """One test's prompts and its baseline, which is a plain run."""

    def __init__(
        self, rng: np.random.Generator, case: Case, scenario: Scenario, tests: int
    ) -> None:
        if scenario.tolerance is not None:
            test = case.test.model_copy(update={"baseline_tolerance": scenario.tolerance})
            case = replace(case, test=test)
        self._rng, self._case, self._length, self._tests = rng, case, scenario.length, tests
        per = case.test.assertion.per
        size = CHARS_BY_FILE.get(Path(str(case.test.prompts)).stem) or ESSAY[per]
        self.rate = scenario.rate * (_CHARS_A_WORD if per == "words" else 1)
        self._truths = {
            group.name: Truth.of(rng, scenario.habit, len(group.prompts), size, rate=self.rate)
            for group in case.watched
        }
        baseline = _Run(rng, case, self._truths)
        baseline.finish(tests)
        self._comparison = BaselineComparison(case, baseline.figures(), tests, len(case.rounds))

    def compare(self, factor: float) -> AgainstBaseline:
        """Run a candidate with `factor` times the rate, or the share, for as long as it asks."""
        truths = {name: self._changed(truth, factor) for name, truth in self._truths.items()}
        candidate = _Run(self._rng, self._case, truths)
        candidate.finish(self._tests, self._comparison)
        return self._comparison.outcome(candidate.figures(), is_last=candidate.is_at_last_round)

    def _changed(self, truth: Truth, factor: float) -> Truth:
        if self._case.scale == "share" and factor != 1:

            def share(times: float) -> float:
                return float(np.mean(-np.expm1(-times * truth.bursts)))

            wanted = min(factor * share(1), 0.99)
            factor = brentq(lambda times: share(times) - wanted, 0, 1e15)
        bursts = truth.bursts * factor * self._length
        return replace(truth, sizes=truth.sizes * self._length, bursts=bursts)


def alarms(scenario: Scenario, trials: int) -> np.ndarray:
    """Whether each test failed its baseline, a row for each whole run."""
    rng, cases = np.random.default_rng(3), shipped_cases()

    def failed(case: Case) -> bool:
        return not Trial(rng, case, scenario, len(cases)).compare(scenario.factor).holds

    return np.array([list(map(failed, cases)) for _ in range(trials)])


SCENARIOS = {
    "unchanged": Scenario(),
    "unchanged, large bursts in few prompts": Scenario(habit=HABITS["both"]),
    "unchanged, no tolerance": Scenario(tolerance=0),
    "unchanged, answers a third as long": Scenario(length=1 / 3),
}


def doubling(case: Case, trials: int, rate: float = RATE) -> tuple[float, float]:
    """How often one test catches its habit doubling, and how often it misses without saying so.

    A habit of which neither run saw one mark is not counted as missed in silence.
    """
    rng, caught, silent = np.random.default_rng(5), [], []
    for _ in range(trials):
        outcome = Trial(rng, case, Scenario(rate=rate), len(shipped_cases())).compare(2)
        caught.append(not outcome.holds)
        is_seen = any(rise.before or rise.after for rise in outcome.rises)
        silent.append(is_seen and outcome.holds and not outcome.could_miss_doubling)
    return float(np.mean(caught)), float(np.mean(silent))


def _shape(case: Case) -> str:
    sizes = [len(group.prompts) for group in case.watched]
    return repr([case.test.prompts, sizes, case.rounds, case.scale, case.test.assertion.per])


def main(trials: int) -> None:
    cases = shipped_cases()
    print(f"Runs of the {len(cases)} shipped tests that fail their baseline, of {trials // 5}")
    for name, scenario in SCENARIOS.items():
        print(f"  {name:42}{alarms(scenario, trials // 5).any(axis=1).mean():7.1%}", flush=True)
    print("A doubling in one test: caught, and missed in silence; the same at a tenth the rate")
    # Tests with the same prompts, rounds and measure would give the same figures.
    for case in {_shape(case): case for case in reversed(cases)}.values():
        shares = (*doubling(case, trials), *doubling(case, trials, RATE / 10))
        print(f"  {case.name:48}" + "".join(f"{share:7.0%}" for share in shares), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
