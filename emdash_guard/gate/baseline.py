"""Holding a case against the same test in a stored run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.gate.case import Case
from emdash_guard.gate.conditions import conditions_of, differences
from emdash_guard.gate.record import Run, read_run
from emdash_guard.gate.result import AgainstBaseline, Result
from emdash_guard.gate.rises import RiseRule
from emdash_guard.stats.rise import Pairs, PerPrompt

GroupFigures = Mapping[str, PerPrompt]


@dataclass(frozen=True)
class Baseline:
    run: Run
    tests: int
    """How many tests are compared with it, and so share the chance of a false alarm."""


def read_baseline(path: Path) -> Run:
    run = read_run(path)
    if not any(r.separations or any(g.figures for g in r.groups) for r in run.results.values()):
        raise InputError(f"{path} holds no test with answers. Give a run that has verdicts.")
    return run


class Watch:
    """One case's comparison. `obstacle` says why there can be none."""

    def __init__(self, baseline: Baseline, case: Case, looks: int) -> None:
        self._scale = case.scale
        self._rule = RiseRule.of(
            case.test.baseline_tolerance,
            tests=baseline.tests,
            groups=len(case.watched),
            looks=looks,
        )
        stored, self._obstacle = counterpart(baseline.run, case)
        self._stored = {g.name: g.figures for g in stored.groups if g.figures} if stored else {}

    def has_seen_enough(self, figures: GroupFigures) -> bool:
        return all(map(self._rule.has_seen_enough, self._pairs(figures).values()))

    def outcome(self, figures: GroupFigures) -> AgainstBaseline:
        pairs = self._pairs(figures)
        if not pairs:
            return AgainstBaseline(obstacle=self._obstacle or "no prompt has answers in both runs")
        rises = [self._rule.describe(name, self._scale, each) for name, each in pairs.items()]
        return AgainstBaseline(rises=rises)

    def _pairs(self, figures: GroupFigures) -> dict[str, Pairs]:
        """Every group's, or none."""
        pairs = {}
        for name, now in figures.items():
            then = self._stored.get(name)
            if then is None or len(then.answers) != len(now.answers):
                return {}
            pairs[name] = Pairs.of(then, now)
        return pairs if all(pairs.values()) else {}


def counterpart(run: Run, case: Case) -> tuple[Result | None, str | None]:
    """Found by name, since pytest's ids change with the root directory and under xdist."""
    name, now = (case.suite, case.test.name, case.decoding_name), conditions_of(case)
    namesakes = [r for r in run.results.values() if (r.suite, r.test, r.decoding) == name]
    if not namesakes:
        return None, f"the baseline has no test {case.name} in {case.suite}"
    nearest = min(namesakes, key=lambda result: len(differences(result.conditions, now)))
    if differing := differences(nearest.conditions, now):
        return None, f"they differ in {' and '.join(differing)}"
    if not nearest.checks:
        return None, "this test had no evidence in the baseline"
    return nearest, None
