import pytest

from benchmarks.compare_errors import simulate

RUNS = 80


@pytest.mark.parametrize("scenario", [{"samples": (1, 8, 8)}, {"shared": False, "length": 0.2}])
def test_ten_prompts_hold_the_error_rate_where_mann_whitney_does_not(scenario):
    shares = simulate(RUNS, **scenario)
    two_standard_errors = 2 * (0.05 * 0.95 / RUNS) ** 0.5
    assert shares["any verdict"] <= 0.05 + two_standard_errors
    assert shares["any MW p"] > 0.3
    assert shares["covered"] >= 0.9


def test_ten_prompts_find_a_large_rise():
    assert simulate(20, rise=10)["em dash up"] >= 0.7
