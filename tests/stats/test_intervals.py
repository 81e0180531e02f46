import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import ASSUMED_BURST, Estimate, Tally, agreement
from emdash_guard.stats.means import pooled_mean
from emdash_guard.stats.verdicts import Bound, Standing, judge, rounds


def tally(marks, size=500, samples=1):
    return Tally.of(marks, [size] * len(marks), np.arange(len(marks)) // samples)


def test_rates_are_pooled_and_not_averaged():
    assert intervals.rate(Tally.of([1, 0], [100, 900], [0, 1]), None) == Estimate(1, 1, 1)


def test_zero_seen_bounds_the_rate_by_an_unseen_burst():
    estimate = intervals.rate(tally([0] * 100), 0.05)
    assert estimate.low == estimate.value == 0
    assert estimate.high == pytest.approx(ASSUMED_BURST * -math.log(0.025) / 50)


def test_one_burst_says_less_than_as_many_separate_marks():
    burst = intervals.rate(tally([20] + [0] * 99), 0.05)
    spread = intervals.rate(tally([1] * 20 + [0] * 80), 0.05)
    assert burst.value == spread.value
    assert burst.low < spread.low / 5
    assert burst.high > spread.high * 2


def test_differences_between_prompts_are_not_sampling_noise():
    by_prompt = tally([8, 8, 0, 0] * 20, samples=2)
    by_sample = tally([8, 0, 8, 0] * 20, samples=2)
    assert by_prompt.variance == by_prompt.marks
    assert by_sample.variance > 5 * by_prompt.variance


def test_share_is_clopper_pearson():
    estimate = intervals.share(tally([3] * 7 + [0] * 93), 0.05)
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(7, 100).proportion_ci())


def test_ratio_with_nothing_below_has_only_a_lower_limit():
    estimate = intervals.ratio(tally([1] * 100), tally([0] * 100), 0.05)
    assert estimate.value == estimate.high == math.inf
    assert 3 < estimate.low < 10


counts = st.lists(st.integers(0, 30), min_size=1, max_size=30)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(counts, counts, st.sampled_from([None, 0.05, 0.001]), st.integers(1, 4))
def test_every_interval_holds_its_estimate(top, bottom, alpha, samples):
    a, b = tally(top, samples=samples), tally(bottom, 300, samples)
    for each in intervals.rate(a, alpha), intervals.share(a, alpha), intervals.ratio(a, b, alpha):
        assert 0 <= each.low <= each.value <= each.high


@pytest.mark.parametrize(
    ("estimate", "bound", "exact", "standing"),
    [
        (Estimate(1, 0.5, 1.5), Bound(max=2), False, Standing(True, True)),
        (Estimate(1, 0.5, 2.5), Bound(max=2), False, Standing(True, False)),
        (Estimate(3, 1.5, 4), Bound(max=2), False, Standing(False, False)),
        (Estimate(3, 2.5, 4), Bound(max=2), False, Standing(False, True)),
        (Estimate(1, 0.5, 1.5), Bound(min=2), False, Standing(False, True)),
        (Estimate(0.2, 0.2, 0.2), Bound(max=1 - 0.8), True, Standing(True, True)),
        (Estimate(0, 0, 0.1), Bound(max=0), True, Standing(True, True)),
        (Estimate(0, 0, 0.1), Bound(max=0), False, Standing(True, False)),
        (Estimate(0, 0, 3), Bound(max=2), True, Standing(True, False)),
    ],
)
def test_judging(estimate, bound, exact, standing):
    assert judge(estimate, bound, exact=exact) == standing


def test_rounds_double_and_end_on_the_most():
    assert rounds(2, 16) == [2, 4, 8, 16]
    assert rounds(3, 10) == [3, 6, 10]
    assert rounds(4, 4) == [4]


def test_agreement_leaves_out_pairs_under_the_floor():
    high, low, none = Estimate(5, 4, 6), Estimate(2, 1, 4.5), Estimate(0, 0, 0.1)
    assert agreement([[high], [none], [none]], floor=1) == Estimate(1, 1, 1)
    assert agreement([[none], [high]], floor=1) == Estimate(0, 0, 0)
    assert agreement([[high], [low], [none]], floor=1) == Estimate(1, 2 / 3, 1)
    assert agreement([[none], [none]], floor=1) is None


def test_pooled_mean_of_equal_units_is_the_t_interval():
    values = [1.0, 4.0, 2.5, 3.0, 7.0]
    estimate = pooled_mean(values, [1] * 5)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(expected)
