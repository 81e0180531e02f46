"""Whether a rate has risen between two runs of the same prompts.

The test is the score test of a common rate ratio with each prompt as its own stratum (Breslow and
Day, 1987, ch. 3). It departs from theirs in taking the variance from the answers' own spread, since
marks come in bursts, and in allowing for skew. With one answer on each side and a ratio of 1, its
statistic is that of the paired sign-flip test.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

POWER = 0.9
"""A rise counts as visible when it would be caught this often."""
_PLANNED_POWER = 0.97
"""Above POWER, since a run that stops on reaching a count has overestimated its rate a little."""
_LEAST_SKEW = 1e-3

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class PerPrompt:
    """Sums over each prompt's answers."""

    answers: Floats
    marks: Floats
    squares: Floats
    """Of each answer's marks."""
    sizes: Floats

    @classmethod
    def of(cls, marks: ArrayLike, sizes: ArrayLike, prompts: ArrayLike, count: int) -> "PerPrompt":
        """Sum answers, each given by its marks, its size and which of `count` prompts it is to."""
        values, index = np.asarray(marks, dtype=float), np.asarray(prompts, dtype=int)
        columns = np.ones(len(values)), values, values**2, np.asarray(sizes, dtype=float)
        return cls(*(np.bincount(index, column, count).astype(float) for column in columns))

    @classmethod
    def joined(cls, groups: Sequence["PerPrompt"]) -> "PerPrompt":
        return cls(*map(np.concatenate, zip(*map(astuple, groups), strict=True)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PerPrompt) and np.array_equal(astuple(self), astuple(other))

    def only(self, kept: NDArray[np.bool_]) -> "PerPrompt":
        return PerPrompt(self.answers[kept], self.marks[kept], self.squares[kept], self.sizes[kept])

    def bursts(self) -> float:
        """How many independent marks would be as noisy as these, which come several at a time."""
        return float(self.marks.sum() / _dispersion(self))


def bursts_to_show_doubling(ratio: float, alpha: float) -> float:
    """What one run needs for a second of its size, at twice its rate, to be shown above `ratio`.

    This solves `Pairs.least_visible` for the earlier marks.
    """
    due = ratio / (1 + ratio)
    errors = special.ndtri(1 - alpha) + special.ndtri(_PLANNED_POWER)
    return float(3 * errors**2 * due * (1 - due) / (2 - 3 * due) ** 2) if ratio < 2 else math.inf


def most_bursts(seen: float) -> float:
    """The upper 99.5% limit of a Poisson count."""
    return float(special.gammaincinv(seen + 1, 0.995))


def _dispersion(*runs: PerPrompt) -> float:
    """Variance for each mark, from each run alone. A lone answer is all noise."""
    spread = marks = squares = 0.0
    for side in runs:
        within = (side.answers * side.squares - side.marks**2) / np.maximum(side.answers - 1, 1)
        spread += np.where(side.answers > 1, within, side.squares).sum()
        marks, squares = marks + side.marks.sum(), squares + side.squares.sum()
    # Answers that happen to agree still get a Poisson's variance, or a reading's own size.
    return max(spread, min(marks, squares)) / marks if marks else 1.0


@dataclass(frozen=True)
class Pairs:
    """The prompts that have text in both runs. Rates are per single unit."""

    before: PerPrompt
    after: PerPrompt

    @classmethod
    def of(cls, before: PerPrompt, after: PerPrompt) -> "Pairs":
        shared = (before.sizes > 0) & (after.sizes > 0)
        return cls(before.only(shared), after.only(shared))

    def __len__(self) -> int:
        return len(self.before.answers)

    def reversed(self) -> "Pairs":
        return Pairs(self.after, self.before)

    def rates(self) -> tuple[float, float]:
        before, after = self._means(self.before), self._means(self.after)
        return before[0] / before[1], after[0] / after[1]

    def p_above(self, ratio: float) -> float:
        """The one-sided p of a later rate that is at most `ratio` times the earlier."""
        before, after = self.before, self.after
        weight = ratio * self._stretch()
        due = weight * after.answers / (before.answers + weight * after.answers)
        marks, squares = before.marks + after.marks, before.squares + after.squares
        excess = (after.marks - due * marks).sum()
        variances = due * (1 - due) * self._spread(weight)
        if excess <= 0 or variances.sum() <= 0:
            return 1.0
        bursts = squares / np.where(marks > 0, marks, 1)
        skew = (variances * (1 - 2 * due) * bursts).sum() / variances.sum() ** 1.5
        # A gamma's tail. Skew that would make a rise look surer is ignored.
        shape = 4 / max(skew, _LEAST_SKEW) ** 2
        return float(special.gammaincc(shape, shape + excess * math.sqrt(shape / variances.sum())))

    def least_visible(self, ratio: float, alpha: float) -> float:
        """The later rate at which `p_above(ratio)` would fall under `alpha` with chance POWER."""
        if self._swamped().p_above(ratio) > alpha:
            return math.inf
        before, after = self.before, self.after
        due = ratio * after.sizes.sum() / (before.sizes.sum() + ratio * after.sizes.sum())
        errors = special.ndtri(1 - alpha) + special.ndtri(POWER)
        margin = errors * math.sqrt(due * (1 - due) * _dispersion(before, after))
        # Solves (1 - due) * total - earlier = margin * sqrt(total) for both runs' total marks.
        earlier = before.marks.sum()
        root = (margin + math.sqrt(margin**2 + 4 * (1 - due) * earlier)) / (2 * (1 - due))
        return float((root**2 - earlier) / after.sizes.sum())

    def _means(self, side: PerPrompt) -> tuple[float, float]:
        """Marks and size of an answer, with a prompt weighing the same in both runs."""
        weights = 1 / (1 / self.before.answers + 1 / self.after.answers)
        weights = weights / weights.sum() / side.answers
        return float(weights @ side.marks), float(weights @ side.sizes)

    def _stretch(self) -> float:
        """How much longer the later answers are."""
        return self._means(self.after)[1] / self._means(self.before)[1]

    def _spread(self, weight: float) -> Floats:
        """The variance of each prompt's marks, were a later answer worth `weight` earlier ones.

        Pearson's estimate is low when marks are rare, and the unbiased one can be negative.
        """
        before, after = self.before, self.after
        marks, squares = before.marks + after.marks, before.squares + after.squares
        worth = before.answers + weight * after.answers
        worth_squared = before.answers + weight**2 * after.answers
        unbiased = squares - worth_squared * (marks**2 - squares) / (worth**2 - worth_squared)
        pearson = worth * (before.squares + after.squares / weight) - marks**2
        return np.maximum(unbiased, pearson / (before.answers + after.answers - 1))

    def _swamped(self) -> "Pairs":
        """The clearest rise that these answers could show."""
        most, answers = 1000 * max(self.before.marks.max(), 1), self.after.answers
        return Pairs(
            self.before, replace(self.after, marks=answers * most, squares=answers * most**2)
        )
