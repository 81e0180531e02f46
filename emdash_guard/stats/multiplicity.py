"""Correcting p-values for the number of tests."""

from collections.abc import Sequence
from itertools import count


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's (1979) step-down adjustment, which holds under any dependence between the tests."""
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, p_values[index] * (len(p_values) - rank))
        adjusted[index] = min(highest, 1.0)
    return adjusted


def tarone_factor(least_p_values: Sequence[float], alpha: float) -> int:
    """The Bonferroni factor of Tarone (1990), from the least p that each test could give.

    A test too small ever to be significant cannot raise a false alarm, so it costs nothing.
    """
    return next(k for k in count(1) if sum(p * k <= alpha for p in least_p_values) <= k)
