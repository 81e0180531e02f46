"""A short, seeded run of benchmarks/baseline_errors.py."""

from benchmarks.baseline_errors import Scenario, alarms, caught_at_the_visible_rise
from benchmarks.verdict_errors import shipped_cases


def test_an_unchanged_model_seldom_fails_its_baseline():
    assert alarms(Scenario(), trials=40).any(axis=1).mean() <= 0.05


def test_a_doubled_rate_is_caught():
    assert alarms(Scenario(factor=2), trials=20).any(axis=1).mean() >= 0.9


def test_the_rise_that_it_says_it_could_see_is_caught():
    case = next(case for case in shipped_cases() if case.name == "general rate[sampled]")
    _, caught = caught_at_the_visible_rise(case, trials=60)
    assert caught >= 0.85
