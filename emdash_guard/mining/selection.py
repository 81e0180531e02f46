"""Choosing neurons and their scales on a forecast of what they do. No model runs here.

A change is a neuron's scale less 1. The forecast is linear in each mark's log-odds, and quadratic
in the KL, so the best changes for a set of neurons are a small convex problem.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

Floats = NDArray[np.float64]

_BOUNDS = (-2.0, 2.0)
_FIRST_PRICE, _MOST_ROUNDS = 100, 200
_GROWTH = 0.15
_NEGLIGIBLE = 0.05
"""A change this small is not worth a place in the circuit."""


@dataclass(frozen=True)
class Forecast:
    log_odds: Floats
    """At each position where a mark is in play, with no change."""
    slopes: Floats
    """Of those, [positions, neurons]."""
    weights: Floats
    """What turns a position's probability into a share of the habit."""
    curvature: Floats
    """The KL of changes c is c @ curvature @ c / 2."""

    def left(self, changes: Floats) -> float:
        return float(self.weights @ expit(self.log_odds + self.slopes @ changes))

    def kl(self, changes: Floats) -> float:
        return float(changes @ self.curvature @ changes / 2)

    def effects(self, changes: Floats) -> Floats:
        """How far each change lowers the log-odds, on average over the habit."""
        found: Floats = -changes * ((self.weights * expit(self.log_odds)) @ self.slopes)
        return found


@dataclass(frozen=True)
class Goal:
    left: float
    kl: float
    """The most that may be spent."""
    neurons: int
    mute_only: bool
    worth: float
    """The share of the KL that a neuron must save to have a place."""


def select(forecast: Forecast, goal: Goal, start: Floats) -> Floats:
    """The changes that reach the goal, or else those that come nearest within its KL.

    KL starts at a high price, which comes down whenever no further neuron earns a place. So a
    circuit is not made small by making it harmful, nor large for a gain too small to matter.
    """
    price = _FIRST_PRICE / goal.kl
    best = np.zeros_like(start)
    changes = best if goal.mute_only else _solved(forecast, price, start, goal)
    for _ in range(_MOST_ROUNDS):
        worth = price * forecast.kl(changes) * goal.worth
        kept = _without_weakest(forecast, price, changes, worth / 2)
        grown = _solved(forecast, price, _grown(forecast, price, kept, goal, worth), goal)
        if forecast.kl(grown) > goal.kl:
            break
        if np.count_nonzero(grown) <= np.count_nonzero(changes):
            price /= 1.12
        changes = best = grown
        if forecast.left(changes) <= goal.left:
            break
    return best


def _objective(forecast: Forecast, price: float, changes: Floats) -> tuple[float, Floats, Floats]:
    """The log of the habit plus the priced KL, its gradient, and each position's curvature."""
    log_odds = forecast.log_odds + forecast.slopes @ changes
    # -log(1 - p) stands for p: it is convex, and still responds where the model is sure.
    habit = forecast.weights @ np.logaddexp(0, log_odds) + 1e-12
    chances, pull = expit(log_odds), price * (forecast.curvature @ changes)
    shares = forecast.weights * chances / habit
    value = math.log(habit) + float(changes @ pull) / 2
    return value, shares @ forecast.slopes + pull, shares * (1 - chances)


def _solved(forecast: Forecast, price: float, changes: Floats, goal: Goal) -> Floats:
    """The best changes of the same neurons."""
    chosen = np.flatnonzero(changes)
    if goal.mute_only or not len(chosen):
        return changes
    curvature = forecast.curvature[np.ix_(chosen, chosen)]
    own = Forecast(forecast.log_odds, forecast.slopes[:, chosen], forecast.weights, curvature)
    bounds = [_BOUNDS] * len(chosen)
    found = minimize(
        lambda x: _objective(own, price, x)[:2], changes[chosen], jac=True, bounds=bounds, tol=1e-6
    )
    solved = np.zeros_like(changes)
    solved[chosen] = np.where(abs(found.x) < _NEGLIGIBLE, 0, found.x)
    return solved


def _shape(forecast: Forecast, price: float, changes: Floats) -> tuple[Floats, Floats]:
    """The objective's slope and curvature in each neuron alone."""
    _, gradient, bends = _objective(forecast, price, changes)
    return gradient, bends @ forecast.slopes**2 + price * forecast.curvature.diagonal() + 1e-12


def _grown(forecast: Forecast, price: float, changes: Floats, goal: Goal, worth: float) -> Floats:
    size, grown = int(np.count_nonzero(changes)), changes.copy()
    for _ in range(min(1 + int(_GROWTH * size), goal.neurons - size)):
        slope, bend = _shape(forecast, price, grown)
        steps = np.full_like(slope, -1) if goal.mute_only else np.clip(-slope / bend, *_BOUNDS)
        is_open = (grown == 0) & (abs(steps) >= _NEGLIGIBLE)
        gains = np.where(is_open, -slope * steps - bend * steps**2 / 2, 0)
        if gains[best := gains.argmax()] <= max(worth, 1e-3):
            break
        grown[best] = steps[best]
    return grown


def _without_weakest(forecast: Forecast, price: float, changes: Floats, worth: float) -> Floats:
    """Later neurons can make an earlier one needless."""
    slope, bend = _shape(forecast, price, changes)
    losses = np.where(changes == 0, np.inf, bend * changes**2 / 2 - slope * changes)
    return np.where((losses == losses.min()) & (losses < worth), 0, changes)
