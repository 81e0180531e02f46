"""Suites, assertions, sampling, the response cache, run records and baselines."""
