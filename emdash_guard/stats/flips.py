"""Comparing two models' right answers to the same questions, question by question."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.verdicts import ERROR_RATE

_MARGIN = 0.05
_MARGIN_OF_SCORE = 0.2
_TRIVIAL = 0.2
"""A loss of up to this part of the margin is too small to fail, however clear it is."""


@dataclass(frozen=True)
class Flips:
    """The questions that went from right to wrong, and those that went from wrong to right.

    A question with several samples counts by its share of right answers. If it goes from four
    right in four to one in four, it adds 0.75 to `lost`.
    """

    questions: float
    before: float
    """How many were right before."""
    lost: float
    gained: float
    p: float
    """The exact chance of so large a net loss, if the two models were equally good."""

    @classmethod
    def of(
        cls, before: ArrayLike, after: ArrayLike, samples: tuple[ArrayLike, ArrayLike] = (1, 1)
    ) -> "Flips":
        """From each question's number of right answers, and of samples, on the two sides."""
        table = np.array(np.broadcast_arrays(before, after, *samples), dtype=int)
        old, new = table[:2] / table[2:]
        lost, gained = np.maximum(old - new, 0).sum(), np.maximum(new - old, 0).sum()
        return cls(len(old), float(old.sum()), float(lost), float(gained), _exact_p(*table))

    @property
    def net_loss(self) -> float:
        """The fall in the share of right answers."""
        return (self.lost - self.gained) / self.questions

    @property
    def after(self) -> float:
        return self.before - self.lost + self.gained

    def times(self, factor: float) -> "Flips":
        """What `factor` times the questions would give, with one sample of each."""
        lost, gained = self.lost * factor, self.gained * factor
        p = float(special.betainc(lost, gained + 1, 0.5)) if lost else 1.0
        return Flips(self.questions * factor, self.before * factor, lost, gained, p)

    def loss(self, alpha: float = ERROR_RATE) -> Estimate:
        """The net loss, with the score interval of Tango (1998).

        It is wider than it need be for questions with several samples.
        """
        lost, gained, n = self.lost, self.gained, self.questions
        low, high = -_upper_limit(gained, lost, n, alpha), _upper_limit(lost, gained, n, alpha)
        return Estimate(self.net_loss, low, high)

    def margin(self, chance: float = 0) -> float:
        """The largest loss that counts as no harm: 5 points, or less for a low score.

        A model that scores 8 points above `chance` would lose most of its skill with 5 points, so
        the margin is at most a fifth of what it has above chance.
        """
        return min(_MARGIN, _MARGIN_OF_SCORE * max(self.before / self.questions - chance, 0))

    def is_trivial(self, chance: float = 0) -> bool:
        """Whether the loss is too small to fail: at most 1 point, or less for a low score."""
        return self.net_loss <= _TRIVIAL * self.margin(chance)


def _upper_limit(lost: float, gained: float, n: float, alpha: float) -> float:
    """The largest true loss that the score test does not reject, found by bisection."""
    z = float(special.ndtri(1 - alpha / 2))
    low, high = (lost - gained) / n, 1.0
    for _ in range(50):
        loss = (low + high) / 2
        # The likeliest share of gained questions, if the true loss were `loss`.
        b, c = (2 * n - lost + gained) * loss - lost - gained, gained * loss * (1 - loss)
        gain = (math.sqrt(max(b * b + 8 * n * c, 0)) - b) / (4 * n)
        variance = max(n * (2 * gain + loss * (1 - loss)), 0)
        is_rejected = n * loss - (lost - gained) > z * math.sqrt(variance)
        low, high = (low, loss) if is_rejected else (loss, high)
    return high


def _exact_p(
    before: np.ndarray, after: np.ndarray, old_samples: np.ndarray, new_samples: np.ndarray
) -> float:
    """The exact test for 2 x 2 tables in strata (Birch, 1964), with a question as a stratum.

    If the models are equal, each question's right answers fall among its samples at random. With
    one sample on each side, this is McNemar's exact test.
    """
    right = before + after
    varies = (right > 0) & (right < old_samples + new_samples)
    strata = Counter(zip(old_samples[varies], new_samples[varies], right[varies], strict=True))
    size = int(old_samples[varies].sum()) + 2
    transform = np.ones(size // 2 + 1, dtype=complex)
    for (old, new, total), count in strata.items():
        x = np.arange(min(old, total) + 1)
        # The hypergeometric chances, from factorials that would overflow outside logarithms.
        cells = np.array([x, old - x, total - x, new - total + x])
        transform *= np.fft.rfft(special.softmax(-special.gammaln(cells + 1).sum(0)), size) ** count
    chances = np.fft.irfft(transform, size)
    return float(np.clip(chances[before[varies].sum() :].sum(), 0, 1))
