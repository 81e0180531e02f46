"""Intervals and verdicts. Pure functions."""
