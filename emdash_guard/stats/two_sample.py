"""The stylometry study's test of two independent samples."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


def mann_whitney(a: ArrayLike, b: ArrayLike) -> tuple[float, float]:
    """The two-sided p of Mann and Whitney (1947), and the rank-biserial effect of Cureton (1956).

    The effect runs from -1 to 1, and is positive when `b` tends to be higher. The test takes
    every value as independent, which samples of one prompt are not.
    """
    first, second = np.asarray(a, dtype=float), np.asarray(b, dtype=float)
    if np.ptp(np.concatenate([first, second])) == 0:
        return 1.0, 0.0
    result = stats.mannwhitneyu(second, first, alternative="two-sided")
    return float(result.pvalue), float(2 * result.statistic / (len(first) * len(second)) - 1)
