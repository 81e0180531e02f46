"""What a set of responses says about one marker, reduced to what the intervals need."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

ASSUMED_BURST = 5
"""Marks that one response not yet drawn may hold, however few the drawn ones held."""


@dataclass(frozen=True)
class Tally:
    answers: int
    carrying: int
    """Answers with at least one mark."""
    marks: float
    size: float
    variance: float
    """Of `marks`, were the same prompts sampled again."""
    largest: float
    """The most marks in one answer."""
    assumed_burst: float

    @property
    def burst(self) -> float:
        """The most marks that one more response is taken to add."""
        return max(self.largest, self.assumed_burst)

    @classmethod
    def of(
        cls, marks: ArrayLike, sizes: ArrayLike, prompts: ArrayLike, *, counted: bool = True
    ) -> "Tally":
        """Tally responses, each given by its marks, its size and the index of its prompt.

        `counted=False` is for summed probabilities, which are steadier than counts.
        """
        per_answer = np.asarray(marks, dtype=float)
        lengths = np.asarray(sizes, dtype=float)
        total, size = float(per_answer.sum()), float(lengths.sum())
        residuals = per_answer - lengths * (total / size if size else 0.0)
        variance = _variance_within_prompts(residuals, np.asarray(prompts, dtype=int))
        return cls(
            answers=len(per_answer),
            carrying=int(np.count_nonzero(per_answer)),
            marks=total,
            size=size,
            # A few samples often agree by chance, so counts get at least a Poisson's variance.
            variance=max(variance, total if counted else total**2 / max(len(per_answer), 1) ** 2),
            largest=float(per_answer.max(initial=0.0)),
            assumed_burst=ASSUMED_BURST if counted else 1,
        )

    def times(self, factor: int) -> "Tally":
        """The tally that `factor` times the samples would give, if they looked like these."""
        return replace(
            self,
            answers=self.answers * factor,
            carrying=self.carrying * factor,
            marks=self.marks * factor,
            size=self.size * factor,
            variance=self.variance * factor,
        )


def _variance_within_prompts(residuals: NDArray[np.float64], prompts: NDArray[np.int_]) -> float:
    """Variance of a total under stratified sampling (Cochran, Sampling Techniques, ch. 5).

    A prompt with one sample shows no spread of its own, so its whole residual counts as noise.
    When a few prompts hold most of the spread, the estimate is itself unsure, so its standard
    error under normal theory is added.
    """
    samples = np.bincount(prompts)
    sums = np.bincount(prompts, residuals)
    squares = np.bincount(prompts, residuals**2)
    freedom = np.maximum(samples - 1, 1)
    spread = (samples * squares - sums**2) / freedom
    per_prompt = np.where(samples > 1, spread, squares)
    return float(per_prompt.sum() + np.sqrt((2 * per_prompt**2 / freedom).sum()))
