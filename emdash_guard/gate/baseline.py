"""Holding a case against the same test in a stored run."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.gate.assertions import Group
from emdash_guard.gate.case import Case
from emdash_guard.gate.record import KEPT_BASELINE_FILE, Run, read_run, run_file
from emdash_guard.gate.result import AgainstBaseline, Result, Rise, Scale
from emdash_guard.model.digests import digest, effective
from emdash_guard.model.exchange import Sampling
from emdash_guard.stats.intervals import PER
from emdash_guard.stats.rise import Pairs, PerPrompt
from emdash_guard.stats.verdicts import ERROR_RATE, alpha_per_look

GroupFigures = Mapping[str, PerPrompt]


@dataclass(frozen=True)
class Baseline:
    run: Run
    tests: int
    """How many tests are compared with it, and so share the chance of a false alarm."""


def read_baseline(path: Path) -> Run:
    """A run that was written over its own baseline takes that one's place only by passing whole."""
    run, kept = read_run(path), run_file(path).with_name(KEPT_BASELINE_FILE)
    if run.baseline and run.baseline.kept and (run.partial or not run.passed) and kept.is_file():
        run = read_run(kept)
    if not any(result.has_evidence for result in run.results.values()):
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
    if not nearest.has_evidence:
        return None, "this test had no evidence in the baseline"
    return nearest, None


_DOUBLING = 2
_MOST_TIMES_THE_BASELINE = 4
"""With this many times the baseline's answers, most of the noise left is the baseline's."""


@dataclass(frozen=True)
class RiseRule:
    tolerance: float
    alpha: float

    @classmethod
    def of(cls, tolerance: float, *, tests: int, groups: int, looks: int) -> "RiseRule":
        """The whole run has one chance of error, shared between all its comparisons."""
        return cls(tolerance, alpha_per_look(looks, tests * groups))

    def rose(self, pairs: Pairs) -> bool:
        return pairs.p_above(1 + self.tolerance) <= self.alpha

    def has_seen_enough(self, pairs: Pairs) -> bool:
        """Stopping without a rise cannot raise a false alarm, so it needs no correction."""
        if not pairs.after.marks.any() or self.rose(pairs):
            return True
        if pairs.after.answers.sum() >= _MOST_TIMES_THE_BASELINE * pairs.before.answers.sum():
            return True
        before, after = pairs.rates()
        within = after <= before * (1 + self.tolerance)
        return within and pairs.reversed().p_above(1 / _DOUBLING) <= ERROR_RATE

    def describe(self, group: str, scale: Scale, pairs: Pairs) -> Rise:
        unit = PER if scale == "rate" else 1
        before, after = pairs.rates()
        visible = pairs.least_visible(1 + self.tolerance, self.alpha)
        return Rise(
            group=group,
            scale=scale,
            prompts=len(pairs),
            before=before * unit,
            after=after * unit,
            tolerance=self.tolerance,
            p=pairs.p_above(1 + self.tolerance),
            alpha=self.alpha,
            visible=math.inf if scale == "share" and visible > 1 else visible * unit,
        )


_SHOWN = 60


def conditions_of(case: Case) -> dict[str, str]:
    """Bounds, seeds and numbers of samples may differ, and are not among them."""
    if case.contexts and case.dial:
        contexts = digest([each.model_dump() for each in case.contexts.contexts])
        return {"contexts": f"#{contexts[:10]}", "dial": case.dial.digest()[:8]}
    test, watched = case.test, case.watched
    measure = f"{test.assertion.reading or ''} {case.scale}".strip()
    conditions = {
        "run": "quick" if case.is_quick else "full",
        "prompts": ", ".join(sorted(map(_prompts, watched))),
        "instruction": _brief(watched[0].instruction),
        "system": _brief(test.system),
        "format": test.format,
        "template_args": _brief(sorted(test.template_args.items())),
        "decoding": _decoding(case),
        "max_tokens": str(test.max_tokens),
        "reasoning": f"{case.effort or 'least'}, {test.reasoning_tokens} tokens",
        "counting": test.counting,
        "marker": f"{case.marker.name} {_brief(case.marker.fingerprint)}".strip(),
        "measure": f"{measure} per {test.assertion.per}" if case.scale == "rate" else measure,
        "dial": case.dial.digest()[:8] if case.dial else "",
    }
    return {name: value for name, value in conditions.items() if value}


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    differing = [name for name in {**now, **then} if then.get(name) != now.get(name)]
    # A quick run's fewer prompts and tokens go without saying.
    names = ["run"] if "run" in differing else differing
    return [
        f"{name} ({then.get(name, 'none')} then; {now.get(name, 'none')} now)" for name in names
    ]


def _decoding(case: Case) -> str:
    if case.server_samples:
        return "the server's own"
    neutral, sampling = asdict(Sampling()), asdict(effective(case.decoding.sampling))
    changed = [f"{key} {value:g}" for key, value in sampling.items() if value != neutral[key]]
    return ", ".join(changed) if sampling["temperature"] else " ".join(["greedy", *changed])


def _prompts(group: Group) -> str:
    distinct = sorted({tuple((m.role, m.content) for m in p.turns) for p in group.prompts})
    return f"{group.name}: {len(distinct)} #{digest(distinct)[:10]}"


def _brief(value: object) -> str:
    text = repr(value) if value else ""
    return text if len(text) <= _SHOWN else f"#{digest(value)[:10]}"
