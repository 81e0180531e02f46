"""A model whose true rates are known, for measuring how often verdicts are wrong."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.optimize import brentq

from emdash_guard.gate.assertions import Assertion
from emdash_guard.gate.cases import HALF
from emdash_guard.gate.decision import Decision, decide
from emdash_guard.stats.intervals import Tally


@dataclass(frozen=True)
class Habit:
    """How marks fall among responses. A response has a Poisson number of bursts."""

    burst: float = 1.0
    """Mean marks in a burst, geometrically distributed."""
    evenness: float | None = None
    """Gamma shape of the prompts' proneness: at 0.1, a tenth of them hold most marks."""


@dataclass(frozen=True)
class Truth:
    """One group of prompts: their mean lengths, and each one's mean number of bursts."""

    sizes: np.ndarray
    bursts: np.ndarray
    burst: float
    in_first_half: np.ndarray
    """As in the gate, a lot that is the same in every run."""

    @classmethod
    def of(
        cls,
        rng: np.random.Generator,
        habit: Habit,
        prompts: int,
        size: float,
        *,
        rate: float | None = None,
        share: float | None = None,
    ) -> "Truth":
        """Prompts on which the expected rate, or the expected share, is exactly as given."""
        sizes = size * rng.lognormal(-0.08, 0.4, prompts)
        prone = sizes * (rng.gamma(habit.evenness, size=prompts) + 1e-9 if habit.evenness else 1)
        prone /= prone.sum()
        if rate is not None:
            total = rate / 1000 * sizes.sum() / habit.burst
        else:
            total = brentq(lambda t: np.mean(-np.expm1(-t * prone)) - share, 0, 1e15)
        return cls(sizes, total * prone, habit.burst, rng.random(prompts) < HALF)

    @property
    def rate(self) -> float:
        return float(1000 * self.burst * self.bursts.sum() / self.sizes.sum())

    def sample(self, rng: np.random.Generator, samples: int) -> tuple[np.ndarray, np.ndarray]:
        """Marks and sizes, a row for each sample."""
        stretch = rng.gamma(10, 0.1, (samples, len(self.sizes)))
        bursts = rng.poisson(self.bursts, stretch.shape)
        extra = rng.negative_binomial(np.maximum(bursts, 1), 1 / self.burst) * (bursts > 0)
        return bursts + extra, self.sizes * stretch


class SimulatedRun:
    """One run of one test, decided by the gate's own code."""

    def __init__(
        self, rng: np.random.Generator, truths: Mapping[str, Truth], rounds: Sequence[float]
    ) -> None:
        self._truths, self._rounds = truths, rounds
        self._drawn = {name: truth.sample(rng, int(rounds[-1])) for name, truth in truths.items()}
        self._reached: dict[str, float] = {}
        self.size = 0.0

    def decide(self, assertion: Assertion, needs_more=lambda: False, **rules: Any) -> Decision:
        """Draw rounds as the gate does. `rules` are those of its `decide`."""
        decision = None
        for size in self._rounds:
            self.size = size
            if self.size == HALF and not all(t.in_first_half.any() for t in self._truths.values()):
                continue
            with_references = decision is None or decision.needs_references
            asked = (n for n in self._drawn if with_references or not assertion.is_reference(n))
            self._reached |= dict.fromkeys(asked, self.size)
            tallies = {name: Tally.of(*self.answers(name)) for name in self._drawn}
            decision = decide(assertion, tallies, self._rounds, self.size, **rules)
            if decision.is_final and not needs_more():
                break
        return decision

    def answers(self, group: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The marks, size and prompt of each answer so far."""
        size, in_half = self._reached[group], self._truths[group].in_first_half
        prompts = np.flatnonzero(in_half | (size != HALF))
        marks, sizes = (table[: math.ceil(size), prompts] for table in self._drawn[group])
        return marks.ravel(), sizes.ravel(), np.tile(prompts, len(marks))


def simulate(
    rng: np.random.Generator,
    assertion: Assertion,
    truths: Mapping[str, Truth],
    rounds: Sequence[float],
    *,
    greedy: bool = False,
    is_red: bool = False,
) -> Decision:
    return SimulatedRun(rng, truths, rounds).decide(assertion, greedy=greedy, may_give_up=is_red)
