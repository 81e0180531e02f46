"""Instruments for studying a habit, and inducing one to study."""
