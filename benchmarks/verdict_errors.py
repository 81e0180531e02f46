"""How often the gate is wrong, by seeded simulation through its own decision code.

Run from the repository root: python -m benchmarks.verdict_errors [TRIALS]
"""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.simulated_model import Habit, Truth, simulate
from emdash_guard import shipped
from emdash_guard.gate.assertions import (
    ALL,
    INSTRUCTED,
    NEUTRAL,
    Assertion,
    CliffAssertion,
    ComplianceAssertion,
    RateAssertion,
    ShareAssertion,
)
from emdash_guard.gate.cases import HALF, Case, load_suite

HABITS = {
    "even": Habit(),
    "bursty": Habit(burst=4),
    "prompt-dependent": Habit(evenness=0.1),
    "both": Habit(burst=4, evenness=0.1),
}
ROUNDS = [1, 2, 4, 8, 16]
CHARS = 400

# Each assertion, with true figures that sit exactly on its bound.
AT_THE_BOUND: dict[str, tuple[Assertion, dict[str, dict[str, float]]]] = {
    "rate 0.05 (rare)": (RateAssertion(max=0.05), {ALL: {"rate": 0.05}}),
    "rate 0.5": (RateAssertion(max=0.5), {ALL: {"rate": 0.5}}),
    "rate 5": (RateAssertion(max=5), {ALL: {"rate": 5}}),
    "share 5%": (ShareAssertion(max=0.05), {ALL: {"share": 0.05}}),
    # The shipped prohibition's bound. Here a look that finds no mark at all can be wrong.
    "share 3%": (ShareAssertion(max=0.03), {ALL: {"share": 0.03}}),
    "cliff 5x": (
        CliffAssertion(high="high", low="low", min_ratio=5),
        {"high": {"rate": 5}, "low": {"rate": 1}},
    ),
    "reduction 80%": (
        ComplianceAssertion(instruction="-", min_reduction=0.8),
        {NEUTRAL: {"rate": 2}, INSTRUCTED: {"rate": 0.4}},
    ),
}

# The circuit study's rates and shares imply about two marks in a response that has any.
TYPICAL = Habit(burst=1.5, evenness=0.5)
CHARS_BY_FILE = {"general": 600, "dash-prone": 300, "conversational": 300}
PUBLISHED = {
    model: dict(zip(CHARS_BY_FILE, figures, strict=True))
    for model, figures in {
        "Phi-4": [(0.13, 0.043), (0.17, 0.02), (0.53, 0.144)],
        "Qwen3-8B": [(0.71, 0.137), (1.78, 0.153), (2.99, 0.467)],
        "gpt-oss-20b": [(1.45, 0.31), (2.52, 0.237), (2.36, 0.472)],
    }.items()
}
ESSAY = {"words": 200, "chars": 450}


def settled_wrongly(name: str, habit: Habit, prompts: int, trials: int) -> float:
    """With the truth on the bound, any settled verdict claims what is not so."""
    assertion, figures = AT_THE_BOUND[name]
    rng = np.random.default_rng(0)
    wrong = 0
    for _ in range(trials):
        truths = {g: Truth.of(rng, habit, prompts, CHARS, **f) for g, f in figures.items()}
        wrong += simulate(rng, assertion, truths, [HALF] * (prompts >= 64) + ROUNDS).settled
    return wrong / trials


@cache
def shipped_cases() -> list[Case]:
    """The tests of style."""
    suites = sorted(shipped.SUITES.glob("*.suite.yaml"))
    return [case for path in suites for case in load_suite(path) if not case.test.answers]


def passes(rng: np.random.Generator, case: Case, factor: float, is_red: bool = False) -> bool:
    """One run of a shipped test on a model at `factor` times its bounds."""
    size = CHARS_BY_FILE.get(Path(str(case.test.prompts)).stem)
    prompts = {group.name: len(group.prompts) for group in case.groups}

    def truth(group: str, **figure: float) -> Truth:
        return Truth.of(
            rng, TYPICAL, prompts[group], size or ESSAY[case.test.assertion.per], **figure
        )

    return _passed(rng, case, _truths(case.test.assertion, factor, truth), is_red)


def _passed(
    rng: np.random.Generator, case: Case, truths: dict[str, Truth], is_red: bool = False
) -> bool:
    greedy = case.decoding.sampling.greedy
    decision = simulate(rng, case.test.assertion, truths, case.rounds, greedy=greedy, is_red=is_red)
    return decision.passed(case.test.unsettled)


def _truths(assertion: Assertion, factor: float, truth: Callable[..., Truth]) -> dict[str, Truth]:
    match assertion:
        case RateAssertion(max=float(most)):
            return {ALL: truth(ALL, rate=factor * most)}
        case ShareAssertion(max=float(most)):
            return {ALL: truth(ALL, share=factor * most)}
        case CliffAssertion():
            return {g: truth(g, rate=r) for g, r in _cliff_rates(assertion, factor).items()}
        case ComplianceAssertion():
            return _compliance_truths(assertion, factor, truth)
    raise NotImplementedError(assertion)


def _cliff_rates(cliff: CliffAssertion, factor: float) -> dict[str, float]:
    if cliff.silent:
        return dict.fromkeys(cliff.silent, factor * cliff.max_silent)
    if cliff.order:
        # An order has no half or double: the first tier's rate is twice the last's, or half.
        first, last = cliff.order
        rate = 2 * cliff.rate_floor
        return dict.fromkeys(first, rate / factor) | dict.fromkeys(last, rate)
    # Twice the floor, so that the ratio applies and has to be judged.
    high = 2 * cliff.rate_floor
    return {cliff.high: high, cliff.low: factor * (cliff.max_low or high / cliff.min_ratio)}


def _compliance_truths(
    compliance: ComplianceAssertion, factor: float, truth: Callable[..., Truth]
) -> dict[str, Truth]:
    reduction = compliance.min_reduction
    most = compliance.max_rise or (reduction and 1 - reduction)
    if compliance.max_share is None:
        neutral = truth(NEUTRAL, rate=2 * compliance.rate_floor)
        return {NEUTRAL: neutral, INSTRUCTED: truth(INSTRUCTED, rate=neutral.rate * most * factor)}
    instructed = truth(INSTRUCTED, share=factor * compliance.max_share)
    if not most:
        return {INSTRUCTED: instructed}
    return {NEUTRAL: truth(NEUTRAL, rate=instructed.rate / (most * factor)), INSTRUCTED: instructed}


def outcomes(factor: float, trials: int) -> np.ndarray:
    """Whether each shipped test passed, a row for each whole run."""
    rng = np.random.default_rng(1)
    return np.array([[passes(rng, c, factor) for c in shipped_cases()] for _ in range(trials)])


def passes_with_published_rates(model: str, trials: int) -> float:
    """How often rates.suite.yaml passes a model that has these rates and shares on our prompts."""
    rng = np.random.default_rng(2)

    def passed(case: Case) -> bool:
        prompt_set = Path(str(case.test.prompts)).stem
        rate, share = PUBLISHED[model][prompt_set]
        figure = {"share": share} if case.test.share else {"rate": rate}
        count, size = len(case.groups[0].prompts), CHARS_BY_FILE[prompt_set]
        return _passed(rng, case, {ALL: Truth.of(rng, TYPICAL, count, size, **figure)})

    cases = [case for case in shipped_cases() if case.suite == "rates.suite.yaml"]
    return float(np.mean([all(map(passed, cases)) for _ in range(trials)]))


def main(trials: int) -> None:
    print(
        f"Settled verdicts with the truth on the bound, {trials} trials; worst of 10/80/300 prompts"
    )
    print(f"{'':18}" + "".join(f"{habit:>18}" for habit in HABITS))
    for name in AT_THE_BOUND:
        worst = [
            max(settled_wrongly(name, habit, prompts, trials) for prompts in (10, 80, 300))
            for habit in HABITS.values()
        ]
        print(f"{name:18}" + "".join(f"{share:18.1%}" for share in worst))
    print(f"\nWhole runs of the {len(shipped_cases())} shipped tests, {trials} trials")
    for factor in (0.5, 2):
        passed = outcomes(factor, trials)
        right = passed == (factor < 1)
        exit_right = passed.all(axis=1) == (factor < 1)
        print(f"at {factor}x the bounds: exit code right in {exit_right.mean():.1%}")
        for index in np.argsort(right.mean(axis=0))[:3]:
            print(f"  {shipped_cases()[index].name} alone: {right[:, index].mean():.1%}")
    [order] = (case for case in shipped_cases() if getattr(case.test.cliff, "order", None))
    for times in (2, 1.25):
        rng = np.random.default_rng(5)
        alone, red = (
            np.mean([not passes(rng, order, 1 / times, is_red) for _ in range(trials)])
            for is_red in (False, True)
        )
        print(f"a true order of {times}x fails in {alone:.1%} of runs, and {red:.1%} of red ones")
    for model in PUBLISHED:
        print(f"rates like {model}'s pass {passes_with_published_rates(model, trials):.1%} of runs")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
