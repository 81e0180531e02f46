import numpy as np
import pytest
from scipy import stats

from emdash_guard.stats import intervals
from emdash_guard.stats.significance import (
    MAX_DISTINCT,
    Differences,
    clustered_tally,
    holm,
    mann_whitney,
    paired_test,
    tarone_factor,
    unpaired_test,
)


def differences_of(values):
    differences = Differences()
    for value in values:
        differences.add(float(value))
    return differences


def test_holm_steps_down_and_never_falls():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_tests_that_cannot_be_significant_cost_nothing():
    assert tarone_factor([0.002, 0.002, 0.0625, 1], 0.05) == 2
    assert tarone_factor([0.5], 0.05) == 1


def test_rank_biserial_is_positive_when_b_is_higher():
    assert mann_whitney([1, 2, 3], [4, 5, 6]) == pytest.approx((0.1, 1))
    assert mann_whitney([0, 0], [0, 0, 0]) == (1, 0)


@pytest.mark.parametrize(
    ("test", "kind"), [(paired_test, "samples"), (unpaired_test, "independent")]
)
def test_permutation_p_is_scipys(test, kind):
    a, b = np.random.default_rng(0).gamma(2, [[[1]], [[2]]], (2, 6, 1))
    expected = stats.permutation_test(
        (a[:, 0], b[:, 0]),
        lambda x, y, axis: x.mean(axis) - y.mean(axis),
        permutation_type=kind,
        vectorized=True,
    )
    assert test(a, b).p == pytest.approx([expected.pvalue])


@pytest.mark.parametrize("test", [paired_test, unpaired_test])
@pytest.mark.parametrize("prompts", [6, 40])
def test_repeated_and_absent_markers_cost_nothing(test, prompts):
    a, b = np.random.default_rng(1).gamma(2, [[[1]], [[1.6]]], (2, prompts, 1))
    [alone] = test(a, b).p
    padded = test(np.hstack([a, a, 0 * a]), np.hstack([b, b, 0 * b]))
    assert 0 < alone < 1
    assert padded.corrected_p == pytest.approx([alone, alone, 1])


def test_the_least_p_is_reached_by_a_change_in_every_prompt():
    a = np.zeros((5, 1))
    for test, least in ((paired_test, 2 / 32), (unpaired_test, 2 / 252)):
        result = test(a, a + 1)
        assert result.p[0] == result.least_p == pytest.approx(least)


def test_the_clustered_rate_is_the_mean_of_the_answers_own():
    tally = clustered_tally(np.array([1.0, 0, 4]), np.array([100.0, 50, 200]), np.array([0, 0, 1]))
    assert intervals.rate(tally, 0.05).value == pytest.approx(10)


@pytest.mark.parametrize("size", [12, 50, 400])
def test_wilcoxon_is_scipys(size):
    values = np.random.default_rng(size).normal(0.3, 1, size)
    values = values.round(1) if size > 50 else values
    p, effect = differences_of(values).wilcoxon()
    assert p == pytest.approx(stats.wilcoxon(values).pvalue)
    assert effect > 0


def test_wilcoxon_is_exact_with_ties():
    assert differences_of([1, 1, 1, 1, 1, 0, 0]).wilcoxon() == (2 / 32, 1)


def test_rounding_keeps_memory_flat_and_p_close():
    values = np.random.default_rng(2).normal(0.02, 1, 20_000)
    differences = differences_of(values)
    assert len(differences._times) <= MAX_DISTINCT
    assert differences.wilcoxon()[0] == pytest.approx(stats.wilcoxon(values).pvalue, rel=0.02)
    mean = differences.mean(len(values), 0.05)
    assert (mean.low, mean.high) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
