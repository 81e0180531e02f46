"""Choosing neurons on an estimate whose best answer is known."""

import numpy as np
import pytest

from emdash_guard.fitting.neurons import Goal, LinearEstimate, Step, best_step, is_finished, select
from emdash_guard.harm.divergence import Budget
from emdash_guard.measuring.options import Clock, Options

ACCELERATOR, BRAKE, HARMFUL = 0, 1, 2


@pytest.fixture
def estimate():
    """Two neurons carry the habit cheaply, one at a high cost, and the rest are noise."""
    gradients = np.random.default_rng(0).normal(0, 0.02, (200, 50))
    gradients[:, :3] += [2, -2, 6]
    costs = np.array([0.001, 0.001, 10, *[0.01] * 47])
    return LinearEstimate(np.full(200, -1.0), gradients, np.full(200, 1 / 53.8), np.diag(costs))


def chosen(estimate, left=0.01, kl=0.02, neurons=20, mute_only=False):
    return select(estimate, Goal(left, kl, neurons, mute_only, 0.01), np.zeros(50))


def test_it_releases_the_accelerator_presses_the_brake_and_takes_no_more(estimate):
    changes = chosen(estimate)
    assert np.flatnonzero(changes).tolist() == [ACCELERATOR, BRAKE]
    assert changes[ACCELERATOR] < -1 < 1 < changes[BRAKE]
    assert 0.005 < estimate.left(changes) <= 0.01


def test_muting_only_cannot_press_the_brake_and_does_not_buy_the_harmful_one(estimate):
    changes = chosen(estimate, mute_only=True)
    assert set(changes) == {0, -1}
    assert changes[:3].tolist() == [-1, 0, 0]


@pytest.mark.parametrize("limits", [{"kl": 1e-4}, {"neurons": 1}])
def test_a_limit_wins_over_the_goal(estimate, limits):
    changes = chosen(estimate, left=1e-4, **limits)
    assert estimate.kl(changes) <= limits.get("kl", 0.02)
    assert 0 < np.count_nonzero(changes) <= limits.get("neurons", 20)
    assert 1e-4 < estimate.left(changes) < 0.7


def steps_of(*figures):
    return [Step(entries=[], removed=r, cost=cost, kl=cost, perplexity=0) for r, cost in figures]


def test_more_damage_is_not_spent_on_a_gain_too_small_to_matter():
    level, budget = steps_of((0.972, 0.2), (0.973, 0.3), (0.975, 0.9)), Budget(1)
    assert best_step(level, Options(), budget) is level[0]
    assert best_step(level, Options(target=0.975), budget) is level[2]
    assert is_finished(level, Options(), budget, Clock(60))
    rising = steps_of((0.5, 0.2), (0.99, 3), (0.6, 0.3), (0.7, 0.9))
    assert best_step(rising, Options(), budget) is rising[3]
    assert is_finished(rising, Options(), budget, Clock())
    assert not is_finished(rising, Options(), budget, Clock(60))
