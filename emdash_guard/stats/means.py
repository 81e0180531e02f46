"""Intervals for means and ratios of means, where each unit (a prompt, a passage) is independent."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.verdicts import ERROR_RATE


def pooled_mean(totals: ArrayLike, sizes: ArrayLike, alpha: float = ERROR_RATE) -> Estimate:
    """All totals over all sizes, with the ratio estimator's t interval.

    See Cochran, Sampling Techniques, ch. 6. One unit alone gives no interval.
    """
    tops, bottoms = np.asarray(totals, dtype=float), np.asarray(sizes, dtype=float)
    units, value = len(tops), float(tops.sum() / bottoms.sum())
    if units < 2:
        return Estimate(value, -math.inf, math.inf)
    error = np.sqrt(((tops - value * bottoms) ** 2).sum() * units / (units - 1)) / bottoms.sum()
    margin = float(special.stdtrit(units - 1, 1 - alpha / 2) * error)
    return Estimate(value, value - margin, value + margin)
