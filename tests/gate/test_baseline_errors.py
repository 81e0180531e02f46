"""A short, seeded run of benchmarks/baseline_errors.py."""

import pytest

from benchmarks.baseline_errors import RATE, Scenario, alarms, doubling
from benchmarks.verdict_errors import shipped_cases


def test_an_unchanged_model_seldom_fails_its_baseline():
    assert alarms(Scenario(), trials=8).any(axis=1).mean() <= 0.05


def shipped(name):
    return next(case for case in shipped_cases() if case.name == f"{name}[sampled]")


@pytest.mark.parametrize(
    "name", ["conversational rate", "general share", "prohibition", "lively categories come first"]
)
def test_a_plain_run_is_a_baseline_that_catches_a_doubling_in_one_test(name):
    caught, _ = doubling(shipped(name), trials=50)
    assert caught >= 0.9


@pytest.mark.parametrize("name", ["conversational rate", "Japanese essay dashes"])
def test_a_doubling_that_is_too_rare_to_catch_is_not_missed_in_silence(name):
    caught, silent = doubling(shipped(name), trials=50, rate=RATE / 4)
    assert caught < 0.9
    assert silent <= 0.1
