from itertools import product

import numpy as np
import pytest
from scipy import stats

from emdash_guard.stats.flips import Flips


def flips(questions, lost, gained):
    rest = [1] * (questions - lost - gained)
    return Flips.of([1] * lost + [0] * gained + rest, [0] * lost + [1] * gained + rest)


@pytest.mark.parametrize(("lost", "gained"), [(0, 0), (7, 0), (0, 7), (9, 9), (30, 12), (400, 350)])
def test_one_sample_a_side_gives_mcnemars_exact_test(lost, gained):
    seen, exact = flips(1000, lost, gained), stats.binom.sf(lost - 1, lost + gained, 0.5)
    assert (seen.lost, seen.gained, seen.after) == (lost, gained, 1000 - lost)
    assert seen.p == pytest.approx(exact)
    assert seen.times(1).p == pytest.approx(exact)


def test_one_question_with_many_samples_gives_fishers_exact_test():
    exact = stats.fisher_exact([[1500, 500], [700, 300]], alternative="greater").pvalue
    assert Flips.of([1500], [700], samples=([2000], [1000])).p == pytest.approx(exact)


def test_with_no_flips_the_bound_is_wilsons():
    limit = stats.binomtest(0, 100).proportion_ci(method="wilson").high
    loss = flips(100, 0, 0).loss()
    assert (loss.low, loss.value, loss.high) == pytest.approx((-limit, 0, limit))


def test_losing_or_gaining_everything_stays_within_range():
    assert flips(20, 20, 0).loss().high == 1
    assert -1 == flips(20, 0, 20).loss().low < flips(20, 0, 20).loss().high < -0.6


@pytest.mark.parametrize("questions", [40, 210])
def test_the_bound_is_too_low_about_one_time_in_forty(questions):
    counts = np.array([pair for pair in product(range(45), range(25)) if sum(pair) <= questions])
    bounds = np.array([Flips(questions, 0, *pair, 1).loss().high for pair in counts.tolist()])
    table = np.column_stack([counts, questions - counts.sum(1)])
    for lose, gain in product([0.005, 0.02, 0.05, 0.1], [0, 0.01, 0.04]):
        chances = stats.multinomial.pmf(table, questions, [lose, gain, 1 - lose - gain])
        assert chances[bounds >= lose - gain].sum() > 0.965


@pytest.mark.parametrize("samples", [(4, 4), (8, 1), (1, 4)])
def test_several_samples_keep_the_error_rates(samples):
    random, alarms, misses = np.random.default_rng(0), 0, 0
    for _ in range(200):
        skill = random.beta(1, 0.5, 50)
        before, same = (random.binomial(count, skill) for count in samples)
        alarms += Flips.of(before, same, samples).p <= 0.05
        worse = Flips.of(before, random.binomial(samples[1], 0.9 * skill), samples)
        misses += worse.loss().high < 0.1 * 2 / 3
    assert alarms <= 14
    assert misses <= 7
