"""Markers, units, and splitting reasoning from the answer. Pure functions."""
