"""A model whose true rates are known, for measuring how often verdicts are wrong."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from emdash_guard.gate.assertions import NEUTRAL, Assertion
from emdash_guard.gate.case import HALF
from emdash_guard.gate.running import Decision, decide
from emdash_guard.stats.tally import Tally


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
        return cls(sizes, total * prone, habit.burst)

    @property
    def rate(self) -> float:
        return float(1000 * self.burst * self.bursts.sum() / self.sizes.sum())

    def sample(self, rng: np.random.Generator, samples: int) -> tuple[np.ndarray, np.ndarray]:
        """Marks and sizes, a row for each sample."""
        stretch = rng.gamma(10, 0.1, (samples, len(self.sizes)))
        bursts = rng.poisson(self.bursts, stretch.shape)
        extra = rng.negative_binomial(np.maximum(bursts, 1), 1 / self.burst) * (bursts > 0)
        return bursts + extra, self.sizes * stretch


def simulate(
    rng: np.random.Generator,
    assertion: Assertion,
    truths: Mapping[str, Truth],
    rounds: Sequence[float],
    *,
    greedy: bool = False,
) -> Decision:
    """The gate's own decision on one run. A greedy run is one draw, judged as measured."""
    drawn = {name: truth.sample(rng, int(rounds[-1])) for name, truth in truths.items()}

    # As in the gate, a half is drawn by lot, and a reference stands still unless it is compared.
    halves = {name: rng.random(len(truth.sizes)) < HALF for name, truth in truths.items()}
    references, tallies = (NEUTRAL, getattr(assertion, "high", None)), {}

    def tally(name: str, look: float) -> Tally:
        kept = halves[name] if look == HALF else slice(None)
        marks, sizes = (table[: math.ceil(look), kept] for table in drawn[name])
        prompts = np.tile(np.arange(marks.shape[1]), len(marks))
        return Tally.of(marks.ravel(), sizes.ravel(), prompts)

    def draw(look: float, compares: bool) -> dict[str, Tally] | None:
        if look == HALF and not all(half.any() for half in halves.values()):
            return None
        tallies.update({n: tally(n, look) for n in drawn if compares or n not in references})
        return tallies

    return decide(assertion, rounds, draw, greedy=greedy)
