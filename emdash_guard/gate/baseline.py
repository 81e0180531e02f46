"""Comparing a case with the same test in an earlier run, which is its baseline."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self, TypeVar

import numpy as np

from emdash_guard.errors import InputError
from emdash_guard.gate.assertions import ALL, Group
from emdash_guard.gate.cases import Case
from emdash_guard.gate.result import AgainstBaseline, Flipped, Result, Rise, Scale
from emdash_guard.gate.run_folder import KEPT_BASELINE_FILE, Run, read_run, run_file
from emdash_guard.model.digests import digest, effective
from emdash_guard.model.request import Sampling
from emdash_guard.records.prompts import Message
from emdash_guard.stats.flips import Flips
from emdash_guard.stats.intervals import PER
from emdash_guard.stats.rise import Floats, Pairs, PerPrompt, bursts_to_show_doubling, most_bursts
from emdash_guard.stats.verdicts import ERROR_RATE

T = TypeVar("T")
GroupFigures = Mapping[str, PerPrompt]


@dataclass(frozen=True)
class Baseline:
    run: Run
    tests: int
    """How many tests are compared with it, and so share the chance of a false alarm."""


def read_baseline(path: Path) -> Run:
    """A run that was written over its own baseline replaces it only if all its tests passed."""
    run, kept = read_run(path), run_file(path).with_name(KEPT_BASELINE_FILE)
    if run.baseline and run.baseline.kept and (run.partial or not run.passed) and kept.is_file():
        run = read_run(kept)
    if not any(result.has_evidence for result in run.results.values()):
        raise InputError(f"{path} holds no test with answers. Give a run that has verdicts.")
    return run


class BaselineComparison:
    """One case's comparison with the figures of a baseline. `obstacle` says why there are none."""

    def __init__(
        self, case: Case, stored: GroupFigures, tests: int, rounds: int, obstacle: str | None = None
    ) -> None:
        self._case = case
        self._stored = _with_total(case, stored)
        self._rule = RiseRule.of(case, tests, rounds)
        self._obstacle = obstacle

    @classmethod
    def of(cls, baseline: Baseline, case: Case, conditions: Mapping[str, str], rounds: int) -> Self:
        result, obstacle = counterpart(baseline.run, case, conditions)
        stored = {g.name: g.figures for g in result.groups if g.figures} if result else {}
        return cls(case, stored, baseline.tests, rounds, obstacle)

    def has_seen_enough(self, figures: GroupFigures) -> bool:
        pairs = self._pairs(figures)
        if any(map(self._rule.rose_early, pairs.values())):
            return True
        return all(map(self._rule.has_seen_enough, _whole_test(pairs)))

    def outcome(self, figures: GroupFigures, *, is_last: bool) -> AgainstBaseline:
        """`is_last` says that the test has taken all the samples that it may."""
        pairs = self._pairs(figures)
        if not pairs:
            return AgainstBaseline(obstacle=self._obstacle or "no prompt has answers in both runs")
        rises = [
            self._rule.describe(name, self._case.scale, each, is_last=is_last)
            for name, each in pairs.items()
        ]
        return AgainstBaseline(rises=rises)

    def lost_questions(self, figures: GroupFigures) -> list[int]:
        """The numbers of an `answers` test's questions that did worse, the largest fall first."""
        if not (self._case.test.answers and self._pairs(figures)):
            return []
        then, now = self._stored[ALL], figures[ALL]
        fall = np.where(then.answers > 0, _share_wrong(now) - _share_wrong(then), 0)
        return [int(number) for number in np.argsort(-fall, kind="stable") if fall[number] > 0]

    def _pairs(self, figures: GroupFigures) -> dict[str, Pairs]:
        """Each group's prompts in both runs. Empty unless every group can be paired."""
        pairs = {}
        for name, now in _with_total(self._case, figures).items():
            then = self._stored.get(name)
            if then is None or len(then.answers) != len(now.answers):
                return {}
            pairs[name] = Pairs.of(then, now)
        return pairs if all(pairs.values()) else {}


def _with_total(case: Case, figures: GroupFigures) -> GroupFigures:
    """Add the groups' total, since small groups together can show a rise that none does alone."""
    if not (figures and case.has_separate_groups):
        return figures
    return {ALL: PerPrompt.joined([figures[name] for name in sorted(figures)]), **figures}


def _whole_test(by_group: Mapping[str, T]) -> list[T]:
    return [by_group[ALL]] if ALL in by_group else list(by_group.values())


def counterpart(run: Run, case: Case, now: Mapping[str, str]) -> tuple[Result | None, str | None]:
    """The baseline's result for this case, or else the reason that there is none.

    It is found by name, since pytest's ids change with the root directory and under xdist.
    """
    name = case.suite, case.test.name, case.decoding_name
    namesakes = [r for r in run.results.values() if (r.suite, r.test, r.decoding) == name]
    if not namesakes:
        return None, f"the baseline has no test {case.name} in {case.suite}"
    compared = [(differences(_stored_conditions(run, r, now), now), r) for r in namesakes]
    differing, nearest = min(compared, key=lambda pair: len(pair[0]))
    if differing:
        return None, f"they differ in {' and '.join(differing)}"
    if not nearest.has_evidence:
        return None, "this test had no evidence in the baseline"
    return nearest, None


def _stored_conditions(run: Run, result: Result, now: Mapping[str, str]) -> dict[str, str]:
    """A suite that named no reasoning mode used to ask for the least, and stored that word."""
    mode, comma, budget = result.conditions.get("reasoning", "").partition(",")
    if mode != "least" or result.conditions.get("format") == "raw":
        return result.conditions
    has_one_mode = run.backend.get("reasoning_switch") is False or (
        run.backend.get("backend") == "recorded" and not result.reasoning_off
    )
    mode = "default" if has_one_mode and now.get("reasoning", "").startswith("default") else "none"
    return result.conditions | {"reasoning": mode + comma + budget}


_DOUBLING = 2
_MOST_TIMES_THE_BASELINE = 4
"""With this many times the baseline's answers, most of the noise left is the baseline's."""
_SPENT_EARLY = 0.1
"""The part of the chance of a false alarm that all rounds but the last share. They only have to
catch large rises."""
_WRONG_EARLY_PASS = 0.002
"""The chance, in each round, of ruling out a doubling that is real."""


@dataclass(frozen=True)
class RiseRule:
    tolerance: float
    early_alpha: float
    last_alpha: float

    @classmethod
    def of(cls, case: Case, tests: int, rounds: int) -> "RiseRule":
        """The whole run has one chance of error, shared between all its comparisons."""
        test, groups = case.test, len(case.watched) + case.has_separate_groups
        alpha, early = ERROR_RATE / (tests * groups), _SPENT_EARLY * (rounds > 1)
        alphas = alpha * early / max(rounds - 1, 1), alpha * (1 - early)
        if not test.answers:
            return cls(test.baseline_tolerance, *alphas)
        # The default suits habits. A fifth more wrong answers can be most of a model's right ones.
        is_given = "baseline_tolerance" in test.model_fields_set
        return _FlipRule(test.baseline_tolerance * is_given, *alphas, allows_trivial=not is_given)

    def rose_early(self, pairs: Pairs) -> bool:
        return pairs.p_above(1 + self.tolerance) <= self.early_alpha

    def has_seen_enough(self, pairs: Pairs) -> bool:
        """Stopping without a rise cannot raise a false alarm, so it needs no correction."""
        if _has_outgrown(pairs):
            return True
        if not pairs.before.marks.any():
            return not pairs.after.marks.any()
        before, after = pairs.rates()
        return after <= before * (1 + self.tolerance) and _rules_out_doubling(pairs)

    def describe(self, group: str, scale: Scale, pairs: Pairs, *, is_last: bool) -> Rise:
        unit = PER if scale == "rate" else 1
        before, after = pairs.rates()
        alpha = self.last_alpha if is_last or _has_outgrown(pairs) else self.early_alpha
        visible = pairs.least_visible(1 + self.tolerance, alpha)
        return Rise(
            group=group,
            scale=scale,
            prompts=len(pairs),
            before=before * unit,
            after=after * unit,
            tolerance=self.tolerance,
            p=pairs.p_above(1 + self.tolerance),
            alpha=alpha,
            visible=math.inf if scale == "share" and visible > 1 else visible * unit,
            rules_out_doubling=_rules_out_doubling(pairs),
        )


@dataclass(frozen=True)
class _FlipRule(RiseRule):
    """The rule for an `answers` test, whose marks are its wrong answers."""

    allows_trivial: bool

    def rose_early(self, pairs: Pairs) -> bool:
        rise = self.describe(ALL, "share", pairs, is_last=False)
        return rise.real and rise.p <= self.early_alpha

    def has_seen_enough(self, pairs: Pairs) -> bool:
        if _has_outgrown(pairs) or not (pairs.before.marks.any() or pairs.after.marks.any()):
            return True
        flips = _flips(pairs)
        return flips.loss(2 * _WRONG_EARLY_PASS).high <= flips.margin()

    def describe(self, group: str, scale: Scale, pairs: Pairs, *, is_last: bool) -> Rise:
        flips, fall = _flips(pairs), _share_wrong(pairs.after) - _share_wrong(pairs.before)
        rise = super().describe(group, scale, pairs, is_last=is_last)
        flipped = Flipped(
            lost=int((fall > 0).sum()),
            gained=int((fall < 0).sum()),
            several_samples=bool(max(pairs.before.answers.max(), pairs.after.answers.max()) > 1),
            loss=flips.loss(),
            is_trivial=self.allows_trivial and flips.is_trivial(),
        )
        paired = {
            "before": float(_share_wrong(pairs.before).mean()),
            "after": float(_share_wrong(pairs.after).mean()),
            "p": max(flips.p, rise.p) if self.tolerance else flips.p,
            "flips": flipped,
        }
        return rise.model_copy(update=paired)


def _flips(pairs: Pairs) -> Flips:
    then, now = pairs.before, pairs.after
    before, after = (np.maximum(side.answers - side.marks, 0) for side in (then, now))
    return Flips.of(before, after, samples=(then.answers, now.answers))


def _share_wrong(figures: PerPrompt) -> Floats:
    return figures.marks / np.maximum(figures.answers, 1)


def _has_outgrown(pairs: Pairs) -> bool:
    return bool(pairs.after.answers.sum() >= _MOST_TIMES_THE_BASELINE * pairs.before.answers.sum())


def _rules_out_doubling(pairs: Pairs) -> bool:
    return pairs.reversed().p_above(1 / _DOUBLING) <= _WRONG_EARLY_PASS


def needs_more_samples(
    case: Case,
    figures: GroupFigures,
    comparison: BaselineComparison | None,
    *,
    tests: int,
    room: float,
    may_become_baseline: bool,
) -> bool:
    """Whether a test whose own bounds are settled should sample on, by up to `room` times.

    It does while its comparison with a baseline is open. If it is passing, it also does until it
    would be a good baseline itself.
    """
    if comparison and not comparison.has_seen_enough(figures):
        return True
    if comparison and not comparison.outcome(figures, is_last=False).holds:
        return False
    return may_become_baseline and baseline_strength(case, figures, tests, room) == "growing"


def baseline_strength(
    case: Case, figures: GroupFigures, tests: int, room: float = 1
) -> Literal["enough", "growing", "weak"]:
    """Whether a later run could catch a doubling against these figures.

    They are `growing` if they could not, but `room` times the samples might. Any run may become a
    baseline, so every sampled test is held to this. A habit that was never seen cannot double.
    """
    if case.decoding.sampling.greedy or case.test.answers or case.is_quick:
        return "enough"
    rule = RiseRule.of(case, tests, len(case.rounds))
    needed = bursts_to_show_doubling(1 + rule.tolerance, rule.last_alpha)
    seen = [
        each.bursts()
        for each in _whole_test(_with_total(case, figures))
        if not (case.scale == "share" and 2 * each.marks.sum() > each.answers.sum())
    ]
    short = [bursts for bursts in seen if 0 < bursts < needed]
    if room > 1 and any(most_bursts(bursts) * room >= needed for bursts in short):
        return "growing"
    return "weak" if short else "enough"


_SHOWN = 60


class PromptDigest:
    """Of a group's distinct prompts, which are added in the order of their text."""

    def __init__(self) -> None:
        self.count = 0
        self._hash = hashlib.sha256(b"[")

    def add(self, text: object) -> None:
        self._hash.update(f"{', ' * bool(self.count)}{json.dumps(text)}".encode())
        self.count += 1

    def __str__(self) -> str:
        whole = self._hash.copy()
        whole.update(b"]")
        return f"{self.count} #{whole.hexdigest()[:10]}"


def as_text(turns: Sequence[Message]) -> tuple[tuple[str, str], ...]:
    return tuple((turn.role, turn.content) for turn in turns)


def conditions_of(case: Case, prompts: Mapping[str, PromptDigest] | None = None) -> dict[str, str]:
    """What two runs must share. Bounds, seeds and numbers of samples are not among them.

    `prompts` stands for the groups' own, where a whole file is judged.
    """
    if case.contexts and case.dial:
        contexts = digest([each.model_dump() for each in case.contexts.contexts])
        return {"contexts": f"#{contexts[:10]}", "dial": case.dial.digest()[:8]}
    test, watched = case.test, case.watched
    prompts = prompts or {group.name: _digest_of(group) for group in watched}
    measure = f"{test.assertion.reading or ''} {case.scale}".strip()
    conditions = {
        "run": "quick" if case.is_quick else "full",
        "prompts": ", ".join(sorted(f"{group.name}: {prompts[group.name]}" for group in watched)),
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
    if test.answers:
        keys = sorted(
            (as_text(p.turns), repr(p.expected and p.expected.as_typed()))
            for p in watched[0].prompts
        )
        conditions |= {"marker": "", "measure": "wrong answers", "expected": _brief(keys)}
    return {name: value for name, value in conditions.items() if value}


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    differing = [name for name in {**now, **then} if then.get(name) != now.get(name)]
    # A quick run always has fewer prompts and tokens, so those are not listed as well.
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


def _digest_of(group: Group) -> PromptDigest:
    prompts = PromptDigest()
    for text in sorted({as_text(prompt.turns) for prompt in group.prompts}):
        prompts.add(text)
    return prompts


def _brief(value: object) -> str:
    text = repr(value) if value else ""
    return text if len(text) <= _SHOWN else f"#{digest(value)[:10]}"
