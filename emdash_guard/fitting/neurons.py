"""Choosing a few neurons, and fitting a scale to each."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.fitting.habit import HabitBatch, HabitReplay
from emdash_guard.gate.result import Stored
from emdash_guard.harm.divergence import DamageMeter
from emdash_guard.measuring.corpus import Splits, TextSample, in_rounds
from emdash_guard.measuring.options import COSTING, FITTING, Clock, Options
from emdash_guard.measuring.replay import (
    Excerpt,
    Replay,
    Slopes,
    best,
    damage_probe,
    effects,
    positions_in,
    replays,
)
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model import progress
from emdash_guard.steering.circuit import CircuitNeuron, edit_of

# Choosing neurons and their scales on a forecast of what they do. No model runs here.
#
# A change is a neuron's scale less 1. The forecast is linear in each mark's log-odds, and quadratic
# in the KL, so the best changes for a set of neurons are a small convex problem.

Floats = NDArray[np.float64]

_BOUNDS = (-2.0, 2.0)
_FIRST_PRICE, _MOST_ROUNDS = 100, 200
_GROWTH = 0.15
_NEGLIGIBLE = 0.05
"""A change this small is not worth a place in the circuit."""


@dataclass(frozen=True)
class LinearEstimate:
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


def select(forecast: LinearEstimate, goal: Goal, start: Floats) -> Floats:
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


def _objective(
    forecast: LinearEstimate, price: float, changes: Floats
) -> tuple[float, Floats, Floats]:
    """The log of the habit plus the priced KL, its gradient, and each position's curvature."""
    log_odds = forecast.log_odds + forecast.slopes @ changes
    # -log(1 - p) stands for p: it is convex, and still responds where the model is sure.
    habit = forecast.weights @ np.logaddexp(0, log_odds) + 1e-12
    chances, pull = expit(log_odds), price * (forecast.curvature @ changes)
    shares = forecast.weights * chances / habit
    value = math.log(habit) + float(changes @ pull) / 2
    return value, shares @ forecast.slopes + pull, shares * (1 - chances)


def _solved(forecast: LinearEstimate, price: float, changes: Floats, goal: Goal) -> Floats:
    """The best changes of the same neurons."""
    chosen = np.flatnonzero(changes)
    if goal.mute_only or not len(chosen):
        return changes
    curvature = forecast.curvature[np.ix_(chosen, chosen)]
    own = LinearEstimate(forecast.log_odds, forecast.slopes[:, chosen], forecast.weights, curvature)
    bounds = [_BOUNDS] * len(chosen)
    found = minimize(
        lambda x: _objective(own, price, x)[:2], changes[chosen], jac=True, bounds=bounds, tol=1e-6
    )
    solved = np.zeros_like(changes)
    solved[chosen] = np.where(abs(found.x) < _NEGLIGIBLE, 0, found.x)
    return solved


def _shape(forecast: LinearEstimate, price: float, changes: Floats) -> tuple[Floats, Floats]:
    """The objective's slope and curvature in each neuron alone."""
    _, gradient, bends = _objective(forecast, price, changes)
    return gradient, bends @ forecast.slopes**2 + price * forecast.curvature.diagonal() + 1e-12


def _grown(
    forecast: LinearEstimate, price: float, changes: Floats, goal: Goal, worth: float
) -> Floats:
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


def _without_weakest(
    forecast: LinearEstimate, price: float, changes: Floats, worth: float
) -> Floats:
    """Later neurons can make an earlier one needless."""
    slope, bend = _shape(forecast, price, changes)
    losses = np.where(changes == 0, np.inf, bend * changes**2 / 2 - slope * changes)
    return np.where((losses == losses.min()) & (losses < worth), 0, changes)


# Fitting a scale to each of a few neurons, on replays of the top layers.
#
# A forecast proposes a circuit, and a replay of other answers and text measures it. The forecast is
# then taken again from that circuit, and its goal corrected by what was measured.

_CANDIDATES = 1024
_STEPS, _MOST_STEPS = 4, 8
"""The usual number, and the most while no circuit is within the budget."""
_PASSAGE_TOKENS = 80
_OWN_TOKENS = 700
_OWN_WEIGHTS = (0.5, 0.02)
"""Against ordinary text, of a position outside the answer and of one inside it."""
_CAUTION = 0.3
"""A neuron is also charged this share of its cost on the kind of text that it harms most, with no
credit for what others cancel. Rare tokens are where damage hides, and a sample has few of each."""
_FIRST_ALLOWANCE = 4
"""In budgets. With that charge, a forecast overstates the damage about this many times."""
_MARGIN = 0.85
_SOUND = 2
"""In budgets. The slopes of a model that is harmed more say nothing of a sound one."""
_WORTH = (0.01, 0.001)
"""What a neuron must save: at first, and once a small circuit has fallen short."""


class Step(Stored):
    """A circuit, and its figures on the answers and the text for choosing."""

    entries: list[CircuitNeuron]
    """The most effective first."""
    removed: float
    """Of the habit that fell least."""
    perplexity: float
    kl: float
    """These two are of the kind of text that was harmed most."""
    cost: float


class Fit:
    """Making one takes the replays, which is most of the work.

    Neurons come from layer `lowest` up. Replays start at `top`, which is that layer if it can be.
    """

    def __init__(
        self,
        studied: StudiedModel,
        habits: tuple[HabitReplay, HabitReplay],
        lowest: int,
        top: int,
        options: Options,
    ) -> None:
        self._studied, self._options = studied, options
        self._train, self._validation = habits
        self._meter = DamageMeter(studied, top)
        self._generator = torch.Generator().manual_seed(0)
        sizes = ((batch.replay, partial(self._train.size, batch)) for batch in self._train)
        effect = effects(studied, sizes, lowest).abs()
        if not effect.any():
            raise SteeringError(
                f"No neuron from layer {lowest} up has a clear effect on the habit. Raise "
                "--layers, or give --prompts that bring out more of it."
            )
        candidates = best(effect, min(_CANDIDATES, int(effect.count_nonzero())))
        self._neurons = [studied.layout.shape.neuron_at(at) for at in candidates]
        self._slopes = Slopes(studied, self._neurons)
        self._validation.left()
        self._curvature = np.empty(0)

    def cost_on(self, text: Splits[TextSample], clock: Clock) -> None:
        """Learn what each change costs, on each kind of text and on the model's own responses."""
        slopes: dict[str, list[Tensor]] = defaultdict(list)
        each = 1 if clock.is_limited else len(text.train)
        rounds = zip(in_rounds(text.train, each), in_rounds(text.validation, each), strict=False)
        for mining, choosing in clock.within(COSTING, rounds):
            for passages, is_kept in ((mining, False), (choosing, True)):
                for replay, kinds in self._meter.batches(passages, _PASSAGE_TOKENS):
                    progress.update(f"Reading passage {sum(map(len, slopes.values())) + 1}")
                    found = self._damage_slopes(replay, kinds if is_kept else None)
                    for row, kind in enumerate(kinds):
                        slopes[kind].append(found[replay.rows == row])
        by_kind = [_mean_square(torch.cat(found)) for found in slopes.values()]
        own = self._own_responses()
        worst = torch.stack([curvature.diagonal() for curvature in by_kind]).amax(0)
        self._curvature = (sum(by_kind) / len(by_kind) + own + _CAUTION * worst.diag()).numpy()

    def steps(self, earlier: Sequence[Step], clock: Clock) -> Iterator[Step]:
        """Each new circuit as it is measured, going on from the `earlier` ones."""
        options, steps, took = self._options, list(earlier), 0.0
        odds, slopes = self._tangent(np.zeros(len(self._neurons)))
        weights = torch.cat([self._train.weights(batch) for batch in self._train]).numpy()
        weights = weights / len(self._studied.markers)
        forecast = first = LinearEstimate(odds, slopes, weights, self._curvature)
        while len(steps) < _MOST_STEPS and not is_finished(steps, options):
            if choose(steps, options) and clock.has_passed(FITTING, took):
                return
            begun = time.monotonic()
            last = steps[-1] if steps else None
            start = self._changes(last.entries if last else [])
            if last and start.any():
                forecast = self._corrected(first, start, last.cost <= _SOUND * options.budget)
            changes = select(forecast, self._goal(forecast, start, steps), start)
            if not changes.any():
                return
            steps.append(self._measured(changes, forecast))
            yield steps[-1]
            # The first step had its slopes already, which take about as long as the rest.
            took = (time.monotonic() - begun) * (1 if last else 2)

    def _own_responses(self) -> Tensor:
        """An answer is meant to change. Its reasoning, its tags and its end are not."""
        excerpts: list[Excerpt] = []
        for transcript in self._train.transcripts:
            if positions_in(excerpts) < _OWN_TOKENS:
                excerpts.append(transcript.whole_response())
        weighted = []
        for replay in replays(self._studied, excerpts):
            answers = (
                set(self._train.transcripts[index].answer_positions) for index in replay.members
            )
            rows = zip(replay.excerpts, answers, strict=True)
            weights = [_OWN_WEIGHTS[at in answer] for e, answer in rows for at in e.positions]
            slopes = self._damage_slopes(replay, is_own=True)
            weighted.append(slopes * torch.tensor(weights).sqrt()[:, None])
        return _mean_square(torch.cat(weighted))

    def _damage_slopes(
        self, replay: Replay, kinds: list[str] | None = None, *, is_own: bool = False
    ) -> Tensor:
        """With the kinds of its rows, the meter remembers the replay too."""

        def probe() -> Tensor:
            logits, hidden = replay.forward()
            if kinds:
                self._meter.remember(replay, hidden, kinds)
            if is_own:
                # Once the marks are gone, what was left beside them is all that there is.
                marks = torch.tensor(self._studied.all_mark_tokens, device=logits.device).long()
                logits = logits.index_fill(-1, marks, -1e4)
            return damage_probe(self._studied, logits, replay.written, self._generator)

        return self._slopes.of(probe, replay.where)

    def _tangent(self, changes: Floats) -> tuple[Floats, Floats]:
        """The log-odds of the marks in play under these changes, and their slopes."""
        odds: list[Tensor] = []

        def total(batch: HabitBatch) -> Tensor:
            odds.append(self._train.log_odds(batch))
            return odds[-1].sum()

        edit, found = edit_of(self._entries(changes)), []
        with edit.applied(self._studied.layout):
            for batch in self._train:
                slopes = self._slopes.of(partial(total, batch), batch.replay.where)
                # What a neuron does at an earlier position is credited to the next one in play.
                sums = slopes.double().cumsum(0)[batch.in_play]
                found.append(sums.diff(dim=0, prepend=torch.zeros_like(sums[:1])))
        return torch.cat(odds).detach().double().numpy(), torch.cat(found).numpy()

    def _corrected(self, first: LinearEstimate, changes: Floats, is_sound: bool) -> LinearEstimate:
        """With the mean of the slopes at both ends, bent so that it is exact at both."""
        now, slopes = self._tangent(changes)
        slopes = (slopes + first.slopes) / 2 if is_sound else first.slopes
        along = self._curvature @ changes
        missed = now - first.log_odds - slopes @ changes
        return replace(first, slopes=slopes + np.outer(missed, along / (changes @ along)))

    def _goal(self, forecast: LinearEstimate, changes: Floats, steps: Sequence[Step]) -> Goal:
        options, last = self._options, steps[-1] if steps else None
        left, kl = (1 - options.target) / 2, _FIRST_ALLOWANCE * options.budget
        if last and changes.any():
            # What was fitted on always looks better than what is measured.
            wanted = _MARGIN * (1 - options.target) / max(1 - last.removed, 1e-6)
            left = min(forecast.left(changes) * wanted, 1 - options.target)
            most = 2 if any(step.cost > options.budget for step in steps) else 4
            kl = forecast.kl(changes) * min(_MARGIN * options.budget / max(last.cost, 1e-9), most)
        return Goal(
            max(left, 1e-4), kl, options.most_neurons, options.mute_only, _WORTH[bool(last)]
        )

    def _measured(self, changes: Floats, forecast: LinearEstimate) -> Step:
        entries = self._entries(changes, forecast.effects(changes))
        edit = edit_of(entries)
        with edit.applied(self._studied.layout):
            left = max(self._validation.left().values())
        worst = self._meter.damage(edit).worst
        figures = {"perplexity": worst.perplexity.value, "kl": worst.kl.value, "cost": worst.cost}
        return Step(entries=entries, removed=1 - left, **figures)

    def _entries(self, changes: Floats, merit: Floats | None = None) -> list[CircuitNeuron]:
        chosen = np.flatnonzero(changes)
        chosen = chosen if merit is None else chosen[np.argsort(-merit[chosen])]
        # A scale of 0 is stored as the clamp that it equals, which format 1 can hold.
        return [
            CircuitNeuron(**asdict(self._neurons[at]), scale=round(1 + changes[at], 2) or None)
            for at in chosen
        ]

    def _changes(self, entries: Sequence[CircuitNeuron]) -> Floats:
        scales = {entry.neuron: entry.scale or 0.0 for entry in entries}
        return np.array([scales.get(neuron, 1.0) - 1 for neuron in self._neurons])


def choose(steps: Sequence[Step], options: Options) -> list[Step]:
    """Those that help and are within the budget, the one that removes most first."""
    within = [step for step in steps if step.cost <= options.budget and step.removed > 0]
    return sorted(within, key=lambda step: -step.removed)


def is_finished(steps: Sequence[Step], options: Options) -> bool:
    """A budget that is left unspent is worth two more steps."""
    if not (chosen := choose(steps, options)):
        return False
    has_room = chosen[0].cost < options.budget / 2
    return chosen[0].removed >= options.target or len(steps) >= _STEPS + 2 * has_room


def _mean_square(slopes: Tensor) -> Tensor:
    return (slopes.T @ slopes).double() / len(slopes)
