import math

import numpy as np
import pytest
from scipy import stats

from emdash_guard.stats.rise import Pairs, PerPrompt


def run(marks, size=100.0):
    """`marks` has a row for each sample and a column for each prompt."""
    marks = np.atleast_2d(marks)
    prompts = np.tile(np.arange(marks.shape[1]), len(marks))
    return PerPrompt.of(marks.ravel(), np.full(marks.size, size), prompts, marks.shape[1])


def test_one_answer_a_side_gives_mcnemars_test():
    before, after = [0] * 30 + [1] * 10 + [1] * 500, [1] * 30 + [0] * 10 + [1] * 500
    p = Pairs.of(run(before), run(after)).p_above(1)
    assert p == pytest.approx(stats.norm.sf(20 / math.sqrt(40)), rel=0.01)


def test_one_burst_is_one_event():
    after = np.zeros((2, 50))
    after[0, 0] = 500
    assert Pairs.of(run(np.zeros((2, 50))), run(after)).p_above(1.2) > 0.1


def test_longer_answers_at_the_same_rate_are_no_rise():
    pairs = Pairs.of(run([[1] * 200] * 2), run([[3] * 200] * 2, size=300))
    assert pairs.rates() == pytest.approx((0.01, 0.01))
    assert pairs.p_above(1.2) == 1


def test_a_prompt_that_one_run_left_unanswered_is_in_neither_rate():
    before = PerPrompt.of([1], [100], [0], 2)
    after = PerPrompt.of([1, 50], [100, 100], [0, 1], 2)
    assert Pairs.of(before, after).rates() == pytest.approx((0.01, 0.01))


def test_more_samples_of_a_prone_prompt_are_no_rise():
    before = PerPrompt.of([9] + [0] * 20, [100] * 21, [0] + [1] * 20, 2)
    after = PerPrompt.of([9] * 20 + [0], [100] * 21, [0] * 20 + [1], 2)
    then, now = Pairs.of(before, after).rates()
    assert now == pytest.approx(then)


def test_two_prompts_can_show_nothing():
    assert Pairs.of(run([0, 0]), run([0, 0])).least_visible(1.2, 0.05) == math.inf


@pytest.mark.parametrize(("then", "now"), [(1, 1), (2, 16), (16, 2)])
@pytest.mark.parametrize("mean", [0.03, 3])
def test_a_rise_of_just_the_tolerance_seldom_alarms(then, now, mean):
    rng = np.random.default_rng(0)
    prone = mean * rng.gamma(0.5, 2, 60)

    def drawn(samples, factor):
        bursts = rng.poisson(prone * factor, (samples, 60))
        return run(bursts + rng.poisson(bursts))

    p = np.array([Pairs.of(drawn(then, 1), drawn(now, 1.2)).p_above(1.2) for _ in range(600)])
    assert np.mean(p <= 0.05) <= 0.065
    assert np.mean(p <= 0.002) <= 0.006
