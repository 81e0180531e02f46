"""How often the baseline gate is wrong, by seeded simulation through its own decision code.

Run from the repository root: python -m benchmarks.baseline_errors [TRIALS]
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.simulated_model import Habit, Truth
from benchmarks.verdict_errors import CHARS_BY_FILE, ESSAY, HABITS, TYPICAL, shipped_cases
from emdash_guard.runs.result import Rise
from emdash_guard.stats.rise import Pairs, PerPrompt
from emdash_guard.stats.tally import Tally
from emdash_guard.suite.case import Case
from emdash_guard.suite.deciding import decide
from emdash_guard.suite.rises import RiseRule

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


class _Run:
    """One run of one test. The two runs share no randomness, greedy ones included."""

    def __init__(self, rng: np.random.Generator, case: Case, truths: Mapping[str, Truth]) -> None:
        self._case = case
        self._drawn = {g: t.sample(rng, case.decoding.rounds[-1]) for g, t in truths.items()}
        self.samples = 0

    def finish(self, may_stop=lambda: True) -> "_Run":
        case = self._case
        greedy = case.decoding.sampling.greedy
        decide(
            case.test.assertion, case.decoding.rounds, self._draw, greedy=greedy, may_stop=may_stop
        )
        return self

    def figures(self, group: str) -> PerPrompt:
        marks, sizes, prompts = self._answers(group)
        if self._case.scale == "share":
            marks, sizes = marks > 0, np.ones(len(marks))
        return PerPrompt.of(marks, sizes, prompts, prompts.max() + 1)

    def _draw(self, samples: int) -> dict[str, Tally]:
        self.samples = samples
        return {group: Tally.of(*self._answers(group)) for group in self._drawn}

    def _answers(self, group: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        marks, sizes = (each[: self.samples] for each in self._drawn[group])
        return marks.ravel(), sizes.ravel(), np.tile(np.arange(marks.shape[1]), self.samples)


def compared(rng: np.random.Generator, case: Case, scenario: Scenario, tests: int) -> list[Rise]:
    """The baseline stops as a plain run would. The candidate goes on while its rule asks."""
    per = case.test.assertion.per
    size = CHARS_BY_FILE.get(Path(str(case.test.prompts)).stem) or ESSAY[per]
    rate = scenario.rate * (_CHARS_A_WORD if per == "words" else 1)
    truths = {
        g.name: Truth.of(rng, scenario.habit, len(g.prompts), size, rate=rate) for g in case.groups
    }
    baseline = _Run(rng, case, truths).finish()
    stored = {group.name: baseline.figures(group.name) for group in case.watched}
    candidate = _Run(rng, case, {name: _changed(t, scenario) for name, t in truths.items()})
    tolerance = case.test.baseline_tolerance if scenario.tolerance is None else scenario.tolerance
    rule = RiseRule.of(tolerance, tests=tests, groups=len(stored), looks=len(case.decoding.rounds))

    def pairs() -> dict[str, Pairs]:
        return {name: Pairs.of(then, candidate.figures(name)) for name, then in stored.items()}

    candidate.finish(lambda: all(map(rule.has_seen_enough, pairs().values())))
    return [rule.describe(name, case.scale, each) for name, each in pairs().items()]


def _changed(truth: Truth, scenario: Scenario) -> Truth:
    bursts = truth.bursts * scenario.factor * scenario.length
    return replace(truth, sizes=truth.sizes * scenario.length, bursts=bursts)


def alarms(scenario: Scenario, trials: int, cases: list[Case] | None = None) -> np.ndarray:
    """Whether each test failed its baseline, a row for each whole run."""
    rng, selected = np.random.default_rng(3), cases or shipped_cases()
    return np.array(
        [
            [any(r.real for r in compared(rng, case, scenario, len(selected))) for case in selected]
            for _ in range(trials)
        ]
    )


def caught_at_the_visible_rise(case: Case, trials: int) -> tuple[float, float]:
    """The smallest rise that an unchanged run says it could see, and how often that is caught."""
    rng, tests = np.random.default_rng(4), len(shipped_cases())
    said = [compared(rng, case, Scenario(), tests)[0] for _ in range(trials)]
    factor = float(np.median([rise.visible / rise.before for rise in said]))
    caught = [compared(rng, case, Scenario(factor), tests)[0].real for _ in range(trials)]
    return factor, float(np.mean(caught))


def main(trials: int) -> None:
    print(f"Whole runs of the {len(shipped_cases())} shipped tests that fail, of {trials}")
    print(f"{'':18}{'unchanged':>12}{'no tolerance':>14}{'doubled':>10}")
    doubled = {}
    for name, habit in {"typical": TYPICAL, "even": HABITS["even"], "both": HABITS["both"]}.items():
        same = alarms(Scenario(habit=habit), trials).any(axis=1).mean()
        bare = alarms(Scenario(habit=habit, tolerance=0), trials).any(axis=1).mean()
        doubled[name] = alarms(Scenario(2, habit=habit), trials)
        print(f"{name:18}{same:12.1%}{bare:14.1%}{doubled[name].any(axis=1).mean():10.1%}")
    for name, scenario in {
        "risen by exactly the tolerance": Scenario(1.2),
        "unchanged rate, answers a third as long": Scenario(length=1 / 3),
        "unchanged at 0.1": Scenario(rate=0.1),
        "unchanged at 10": Scenario(rate=10),
    }.items():
        print(f"{name}: {alarms(scenario, trials).any(axis=1).mean():.1%}")
    print("\nA typical doubling, by the test that catches it")
    for case, caught in zip(shipped_cases(), doubled["typical"].mean(axis=0), strict=True):
        print(f"  {case.name:48}{caught:7.1%}")
    print("\nThe smallest rise that a run says it could see")
    for case in shipped_cases():
        if case.test.name in ("general rate", "dash-prone rate", "essay dashes", "prohibition"):
            factor, caught = caught_at_the_visible_rise(case, trials)
            print(f"  {case.name:48}{factor:6.1f}x, caught in {caught:.1%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 500)
