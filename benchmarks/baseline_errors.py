"""How often the baseline gate is wrong, by seeded simulation through its own decision code.

Run from the repository root: python -m benchmarks.baseline_errors [TRIALS]
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.simulated_model import Habit, SimulatedRun, Truth
from benchmarks.verdict_errors import CHARS_BY_FILE, ESSAY, HABITS, TYPICAL, shipped_cases
from emdash_guard.gate.baseline import RiseRule
from emdash_guard.gate.case import Case
from emdash_guard.gate.result import Rise
from emdash_guard.stats.rise import Pairs, PerPrompt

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
    all_samples: bool = False


class _Run:
    """One run of one test. The two runs share no randomness, greedy ones included."""

    def __init__(self, rng: np.random.Generator, case: Case, truths: Mapping[str, Truth]) -> None:
        self._case, self._truths = case, truths
        self._run = SimulatedRun(rng, truths, case.looks)

    def finish(self, may_stop=lambda: True) -> None:
        greedy = self._case.decoding.sampling.greedy
        self._run.decide(self._case.test.assertion, greedy=greedy, may_stop=may_stop)

    def figures(self, group: str) -> PerPrompt:
        marks, sizes, prompts = self._run.answers(group)
        if self._case.scale == "share":
            marks, sizes = marks > 0, np.ones(len(marks))
        return PerPrompt.of(marks, sizes, prompts, len(self._truths[group].sizes))


class Trial:
    """One test's prompts and its baseline, which stops early as a plain run would."""

    def __init__(
        self, rng: np.random.Generator, case: Case, scenario: Scenario, tests: int
    ) -> None:
        self._rng, self._case, self._length = rng, case, scenario.length
        per = case.test.assertion.per
        size = CHARS_BY_FILE.get(Path(str(case.test.prompts)).stem) or ESSAY[per]
        self.rate = scenario.rate * (_CHARS_A_WORD if per == "words" else 1)
        self._truths = {
            group.name: Truth.of(rng, scenario.habit, len(group.prompts), size, rate=self.rate)
            for group in case.groups
        }
        baseline = _Run(
            rng, case.with_all_samples() if scenario.all_samples else case, self._truths
        )
        baseline.finish()
        self._stored = {group.name: baseline.figures(group.name) for group in case.watched}
        self._rule = RiseRule.of(
            case.test.baseline_tolerance if scenario.tolerance is None else scenario.tolerance,
            tests=tests,
            groups=len(case.watched),
            looks=len(case.looks),
        )

    def rises(self, factor: float) -> list[Rise]:
        """Run a candidate at `factor` times the rate, for as long as its rule asks."""
        truths = {
            name: replace(t, sizes=t.sizes * self._length, bursts=t.bursts * factor * self._length)
            for name, t in self._truths.items()
        }
        candidate = _Run(self._rng, self._case, truths)

        def pairs() -> dict[str, Pairs]:
            return {g: Pairs.of(then, candidate.figures(g)) for g, then in self._stored.items()}

        candidate.finish(lambda: all(map(self._rule.has_seen_enough, pairs().values())))
        return [self._rule.describe(g, self._case.scale, each) for g, each in pairs().items()]


def alarms(scenario: Scenario, trials: int, cases: list[Case] | None = None) -> np.ndarray:
    """Whether each test failed its baseline, a row for each whole run."""
    rng, selected = np.random.default_rng(3), cases or shipped_cases()

    def failed(case: Case) -> bool:
        rises = Trial(rng, case, scenario, len(selected)).rises(scenario.factor)
        return any(rise.real for rise in rises)

    return np.array([list(map(failed, selected)) for _ in range(trials)])


def caught_at_the_visible_rise(case: Case, trials: int) -> tuple[float, float]:
    """The smallest rise that an unchanged run says it could see, and how often that is caught."""
    rng, factors, caught = np.random.default_rng(4), [], []
    for _ in range(trials):
        trial = Trial(rng, case, Scenario(), len(shipped_cases()))
        factors.append(trial.rises(1)[0].visible / trial.rate)
        caught.append(trial.rises(factors[-1])[0].real)
    return float(np.median(factors)), float(np.mean(caught))


SCENARIOS = {
    "unchanged": Scenario(),
    "doubled": Scenario(2),
    "doubled, baseline of all samples": Scenario(2, all_samples=True),
    "unchanged, large bursts in few prompts": Scenario(habit=HABITS["both"]),
    "doubled, large bursts in few prompts": Scenario(2, habit=HABITS["both"]),
    "unchanged, no tolerance": Scenario(tolerance=0),
    "unchanged, answers a third as long": Scenario(length=1 / 3),
}
_SHOWN = ("general rate", "dash-prone rate", "conversational rate", "essay dashes", "prohibition")


def main(trials: int) -> None:
    cases = shipped_cases()
    print(f"Runs of the {len(cases)} shipped tests that fail their baseline, of {trials}")
    failures = {}
    for name, scenario in SCENARIOS.items():
        failures[name] = alarms(scenario, trials)
        print(f"  {name:42}{failures[name].any(axis=1).mean():7.1%}")
    print("One test: catches a doubling; with all samples; says it sees; catches that")
    for index, case in enumerate(cases):
        if case.test.name in _SHOWN:
            plain, full = (failures[name][:, index].mean() for name in list(SCENARIOS)[1:3])
            factor, caught = caught_at_the_visible_rise(case, trials)
            print(f"  {case.name:32}{plain:7.0%}{full:7.0%}{factor:7.1f}x{caught:7.0%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 300)
