"""A short, seeded run of benchmarks/verdict_errors.py."""

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.simulated_model import Truth, simulate
from benchmarks.verdict_errors import (
    AT_THE_BOUND,
    HABITS,
    TYPICAL,
    outcomes,
    passes_with_published_rates,
    settled_wrongly,
)
from emdash_guard.gate.assertions import ComplianceAssertion, RateAssertion
from emdash_guard.gate.decision import decide
from emdash_guard.stats.intervals import Tally

PROHIBITION = ComplianceAssertion(instruction="-", max_share=0.03, min_reduction=0.8, floor=2)
ROUNDS = [0.5, 1, 2, 4, 8, 16]


@pytest.mark.parametrize("habit", ["even", "both"])
@pytest.mark.parametrize("name", AT_THE_BOUND)
def test_settled_verdicts_are_seldom_wrong_at_the_bound(name, habit):
    assert settled_wrongly(name, HABITS[habit], prompts=80, trials=400) <= 0.05


@pytest.mark.parametrize(("factor", "green"), [(0.5, True), (2, False)])
def test_the_exit_code_is_right_away_from_the_bounds(factor, green):
    assert np.mean(outcomes(factor, trials=100).all(axis=1) == green) >= 0.95


@pytest.mark.parametrize(("model", "green"), [("Phi-4", 1), ("Qwen3-8B", 0), ("gpt-oss-20b", 0)])
def test_the_shipped_bounds_part_the_published_models(model, green):
    assert passes_with_published_rates(model, trials=40) == pytest.approx(green, abs=0.05)


@pytest.mark.parametrize("rate", [0, 3])
def test_a_clear_model_is_settled_in_the_first_round(rate):
    rng = np.random.default_rng(0)
    truths = {"all": Truth.of(rng, TYPICAL, 300, 400, rate=rate)}
    decision = simulate(rng, RateAssertion(max=0.5), truths, [2, 4, 8, 16])
    assert (decision.settled, decision.samples) == (True, 2)
    assert decision.passed("fail") == (rate == 0)


def settles_as_a_pass(size, answers, marked):
    """In this round alone, where every answer without the instruction has marks."""

    def tally(marks):
        return Tally.of(marks, [2000] * answers, range(answers))

    instructed = tally([1] * marked + [0] * (answers - marked))
    tallies = {"neutral": tally([20] * answers), "instructed": instructed}
    decision = decide(PROHIBITION, tallies, ROUNDS, size, greedy=False)
    return decision.settled and decision.passed("fail")


def test_a_model_with_no_mark_passes_on_fewer_answers_in_a_later_round():
    def fewest(size):
        return next(n for n in range(10, 400) if settles_as_a_pass(size, n, 0))

    needed = list(map(fewest, ROUNDS))
    assert needed == sorted(set(needed), reverse=True)


@pytest.mark.parametrize("prompts", [10, 16, 22, 34, 36, 72, 80, 158, 360])
def test_the_exact_chance_of_a_wrong_pass_is_within_half_the_error_rate(prompts):
    """The sizes include those at which some round only just passes on no marks."""
    still_open, asked, wrong = np.array([1.0]), 0, 0.0
    for size in ROUNDS:
        answers = int(size * prompts)
        new = binom.pmf(range(answers - asked + 1), answers - asked, PROHIBITION.max_share)
        still_open, asked = np.convolve(still_open, new), answers
        passing = next(k for k in range(answers) if not settles_as_a_pass(size, answers, k))
        wrong += still_open[:passing].sum()
        still_open[:passing] = 0
    assert 0 < wrong <= 0.025
