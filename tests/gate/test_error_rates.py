"""A short, seeded run of benchmarks/verdict_errors.py."""

import numpy as np
import pytest

from benchmarks.simulated_model import Truth, simulate
from benchmarks.verdict_errors import (
    AT_THE_BOUND,
    HABITS,
    TYPICAL,
    outcomes,
    passes_with_published_rates,
    settled_wrongly,
)
from emdash_guard.gate.assertions import RateAssertion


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
