"""Choosing a few neurons, and fitting a scale to each.

`Fit` replays the training answers and text, and makes a `LinearEstimate` of what changing each
neuron would do. `select` proposes a circuit from that estimate, without running the model. `Fit`
then measures the circuit on the validation answers and text, corrects the estimate, and repeats.

A neuron's *change* is its scale minus 1, so a change of -1 mutes it. The estimate is linear in each
mark's log-odds and quadratic in the KL, which makes the best changes a small convex problem.
"""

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
from emdash_guard.harm.divergence import Budget, DamageMeter
from emdash_guard.measuring.corpus import Splits, TextSample, in_rounds
from emdash_guard.measuring.options import Clock, Options, Source, Stage
from emdash_guard.measuring.replay import (
    Excerpt,
    Replay,
    ScaleGradients,
    best,
    damage_probe,
    effects,
    positions_in,
    replays,
)
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model import progress
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import CircuitNeuron, edit_of

# Proposing a circuit from the estimate.

Floats = NDArray[np.float64]

_BOUNDS = (-2.0, 2.0)
_FIRST_PENALTY, _MOST_ROUNDS = 100, 200
_GROWTH = 0.15
"""One round may add this share of the circuit's size in new neurons."""
_NEGLIGIBLE = 0.05
"""A neuron whose change is smaller than this is left out of the circuit."""


@dataclass(frozen=True)
class LinearEstimate:
    """Estimates how much of the habit some changes would leave, and what KL they would cause."""

    log_odds: Floats
    """The log-odds of a mark at each counted position, in the unedited model."""
    gradients: Floats
    """The gradients of those log-odds with respect to the changes, [positions, neurons]."""
    weights: Floats
    """The factor that turns each position's probability into a share of the habit."""
    curvature: Floats
    """The KL of changes c is c @ curvature @ c / 2."""

    def left(self, changes: Floats) -> float:
        return float(self.weights @ expit(self.log_odds + self.gradients @ changes))

    def kl(self, changes: Floats) -> float:
        return float(changes @ self.curvature @ changes / 2)

    def effects(self, changes: Floats) -> Floats:
        """How far each change lowers the log-odds, on average over the habit."""
        found: Floats = -changes * ((self.weights * expit(self.log_odds)) @ self.gradients)
        return found


@dataclass(frozen=True)
class Goal:
    left: float
    """The share of the habit that may be left."""
    kl: float
    """The largest KL allowed."""
    neurons: int
    """The most neurons allowed."""
    mute_only: bool
    least_gain: float
    """A neuron is added only if it gains at least this share of the KL penalty."""


def select(estimate: LinearEstimate, goal: Goal, start: Floats) -> Floats:
    """The changes that reach the goal, or else those that come nearest within its KL.

    The KL penalty starts high, and is lowered whenever no further neuron is worth adding. So a
    circuit is not kept small by making it harmful, nor made large for a gain too small to matter.
    """
    penalty = _FIRST_PENALTY / goal.kl
    best = np.zeros_like(start)
    changes = best if goal.mute_only else _solved(estimate, penalty, start, goal)
    for _ in range(_MOST_ROUNDS):
        least_gain = penalty * estimate.kl(changes) * goal.least_gain
        kept = _without_weakest(estimate, penalty, changes, least_gain / 2)
        grown = _solved(estimate, penalty, _grown(estimate, penalty, kept, goal, least_gain), goal)
        if estimate.kl(grown) > goal.kl:
            break
        if np.count_nonzero(grown) <= np.count_nonzero(changes):
            penalty /= 1.12
        changes = best = grown
        if estimate.left(changes) <= goal.left:
            break
    return best


def _objective(
    estimate: LinearEstimate, penalty: float, changes: Floats
) -> tuple[float, Floats, Floats]:
    """The log of the habit plus the KL penalty, its gradient, and each position's curvature."""
    log_odds = estimate.log_odds + estimate.gradients @ changes
    # -log(1 - p) stands for p: it is convex, and has a gradient even near p = 1.
    habit = estimate.weights @ np.logaddexp(0, log_odds) + 1e-12
    chances, kl_gradient = expit(log_odds), penalty * (estimate.curvature @ changes)
    shares = estimate.weights * chances / habit
    value = math.log(habit) + float(changes @ kl_gradient) / 2
    return value, shares @ estimate.gradients + kl_gradient, shares * (1 - chances)


def _solved(estimate: LinearEstimate, penalty: float, changes: Floats, goal: Goal) -> Floats:
    """The best changes for the neurons that `changes` already uses."""
    chosen = np.flatnonzero(changes)
    if goal.mute_only or not len(chosen):
        return changes
    curvature = estimate.curvature[np.ix_(chosen, chosen)]
    own = LinearEstimate(
        estimate.log_odds, estimate.gradients[:, chosen], estimate.weights, curvature
    )
    bounds = [_BOUNDS] * len(chosen)
    found = minimize(
        lambda x: _objective(own, penalty, x)[:2],
        changes[chosen],
        jac=True,
        bounds=bounds,
        tol=1e-6,
    )
    solved = np.zeros_like(changes)
    solved[chosen] = np.where(abs(found.x) < _NEGLIGIBLE, 0, found.x)
    return solved


def _derivatives(
    estimate: LinearEstimate, penalty: float, changes: Floats
) -> tuple[Floats, Floats]:
    """The objective's gradient and curvature with respect to each neuron alone."""
    _, gradient, curvatures = _objective(estimate, penalty, changes)
    return (
        gradient,
        curvatures @ estimate.gradients**2 + penalty * estimate.curvature.diagonal() + 1e-12,
    )


def _grown(
    estimate: LinearEstimate, penalty: float, changes: Floats, goal: Goal, least_gain: float
) -> Floats:
    """Add the few neurons that improve the objective most, if they gain enough."""
    size, grown = int(np.count_nonzero(changes)), changes.copy()
    for _ in range(min(1 + int(_GROWTH * size), goal.neurons - size)):
        gradient, curvature = _derivatives(estimate, penalty, grown)
        steps = (
            np.full_like(gradient, -1)
            if goal.mute_only
            else np.clip(-gradient / curvature, *_BOUNDS)
        )
        is_open = (grown == 0) & (abs(steps) >= _NEGLIGIBLE)
        gains = np.where(is_open, -gradient * steps - curvature * steps**2 / 2, 0)
        if gains[best := gains.argmax()] <= max(least_gain, 1e-3):
            break
        grown[best] = steps[best]
    return grown


def _without_weakest(
    estimate: LinearEstimate, penalty: float, changes: Floats, least_gain: float
) -> Floats:
    """Drop the weakest neuron if it gains too little, as later ones can make it needless."""
    gradient, curvature = _derivatives(estimate, penalty, changes)
    losses = np.where(changes == 0, np.inf, curvature * changes**2 / 2 - gradient * changes)
    return np.where((losses == losses.min()) & (losses < least_gain), 0, changes)


# Making the estimate from replays, and measuring each circuit that it proposes.

_CANDIDATES = 1024
_STEPS, _MOST_STEPS = 4, 8
"""The usual number of steps, and the most to take while no circuit is within the budget."""
_MOST_STEPS_IN_TIME = 20
_LEAST_PROGRESS = 0.005
"""Removing this much more of a habit is not worth more damage."""
_PASSAGE_TOKENS = 80
_OWN_TOKENS = 700
_OWN_WEIGHTS = (0.5, 0.02)
"""How much damage to the model's own responses counts, where damage to ordinary text counts 1.

The first weight is for reasoning and tags, and the second for the answer, which is meant to change.
"""
_CAUTION = 0.3
"""Add this share of each neuron's damage to the kind of text that it harms most.

Other neurons cannot cancel this part. It guards against damage to rare tokens, which a sample of
text mostly misses.
"""
_FIRST_ALLOWANCE = 4
"""Let the first circuit's estimated KL be this multiple of the budget.

With `_CAUTION` added, the estimate overstates the damage by about this factor.
"""
_MARGIN = 0.85
"""Aim at this share of each limit, so that the next measurement falls within it."""
_MOST_TRUSTED_DAMAGE = 2
"""Ignore gradients taken where the damage is over this multiple of the budget."""
_LEAST_GAINS = (0.01, 0.001)
"""`Goal.least_gain` for the first step, and for the steps after a small circuit fell short."""


class Step(Stored):
    """A circuit, and its figures on the validation answers and text."""

    entries: list[CircuitNeuron]
    """The circuit's neurons, the most effective first."""
    removed: float
    """The share removed of the habit that fell least, once all have reached the target.

    Until then it is their mean, so that one habit which cannot be removed does not hide the others.
    """
    perplexity: float
    kl: float
    cost: float
    """These three figures are for the kind of text that was harmed most."""


class Fit:
    """Fits circuits step by step. Call `estimate_damage` once, and then take the `steps`.

    Making a `Fit` replays all of the answers, which is most of the work. `habits` holds the
    training and the validation answers. Neurons come from layer `lowest` and above. Replays start
    at layer `top`, which is `lowest` if the model allows it, and otherwise 0. The `earlier` neurons
    are those of the last round.
    """

    def __init__(
        self,
        studied: StudiedModel,
        habits: tuple[HabitReplay, HabitReplay],
        lowest: int,
        top: int,
        options: Options,
        earlier: Sequence[CircuitNeuron] = (),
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
        effect[[studied.layout.shape.position(entry.neuron) for entry in earlier]] = torch.inf
        self._earlier = earlier
        candidates = best(effect, min(_CANDIDATES, int(effect.count_nonzero())))
        self._neurons = [studied.layout.shape.neuron_at(at) for at in candidates]
        self._gradients = ScaleGradients(studied, self._neurons)
        self._validation.left()
        self._curvature = np.empty(0)

    def estimate_damage(self, text: Splits[TextSample], clock: Clock, stage: Stage) -> None:
        """Learn what each change costs, on each kind of text and on the model's own responses."""
        gradients: dict[str, list[Tensor]] = defaultdict(list)
        each = 1 if clock.is_limited else len(text.train)
        rounds = zip(in_rounds(text.train, each), in_rounds(text.validation, each), strict=False)
        for train, validation in clock.within(stage, rounds):
            for passages, is_kept in ((train, False), (validation, True)):
                for replay, kinds in self._meter.batches(passages, _PASSAGE_TOKENS):
                    progress.update(f"Reading passage {sum(map(len, gradients.values())) + 1}")
                    found = self._damage_gradients(replay, kinds if is_kept else None)
                    for row, kind in enumerate(kinds):
                        gradients[kind].append(found[replay.rows == row])
        by_kind = [_mean_square(torch.cat(found)) for found in gradients.values()]
        own = self._own_responses()
        if self._options.budget is None and self._options.source is Source.GENERATIONS:
            self._meter.add_answers(self._validation.transcripts)
        worst = torch.stack([curvature.diagonal() for curvature in by_kind]).amax(0)
        self._curvature = (sum(by_kind) / len(by_kind) + own + _CAUTION * worst.diag()).numpy()

    def steps(
        self, earlier: Sequence[Step], budget: Budget, clock: Clock, stage: Stage
    ) -> Iterator[Step]:
        """Yield each new circuit as it is measured, going on from the `earlier` ones."""
        options, steps, took = self._options, list(earlier), 0.0
        clock.begin(stage)
        odds, gradients = self._linearised(np.zeros(len(self._neurons)))
        weights = torch.cat([self._train.weights(batch) for batch in self._train]).numpy()
        weights = weights / len(self._studied.markers)
        estimate = first = LinearEstimate(odds, gradients, weights, self._curvature)
        if self._earlier and not steps:
            steps.append(self._measured(self._changes(self._earlier), estimate, budget))
            yield steps[-1]
        while not is_finished(steps, options, budget, clock):
            if steps and clock.has_passed(stage, took):
                return
            begun = time.monotonic()
            last = steps[-1] if steps else None
            start = self._changes(last.entries if last else [])
            if last and start.any():
                estimate = self._corrected(
                    first, start, last.cost <= _MOST_TRUSTED_DAMAGE * budget.limit
                )
            changes = select(estimate, self._goal(estimate, start, steps, budget.limit), start)
            if not changes.any():
                return
            steps.append(self._measured(changes, estimate, budget))
            yield steps[-1]
            # The first step had its gradients already, which take about as long as the rest.
            took = (time.monotonic() - begun) * (1 if last else 2)

    def _own_responses(self) -> Tensor:
        """The damage's curvature on the model's own responses, above all outside their answers."""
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
            gradients = self._damage_gradients(replay, is_own=True)
            weighted.append(gradients * torch.tensor(weights).sqrt()[:, None])
        return _mean_square(torch.cat(weighted))

    def _damage_gradients(
        self, replay: Replay, kinds: list[str] | None = None, *, is_own: bool = False
    ) -> Tensor:
        """The gradients of `damage_probe`. With `kinds`, the meter keeps the replay as well."""

        def probe() -> Tensor:
            logits, hidden = replay.forward()
            if kinds:
                self._meter.remember(replay, hidden, kinds)
            if is_own:
                # The model will write what came second to a mark, so measure the damage to that.
                marks = torch.tensor(self._studied.all_mark_tokens, device=logits.device).long()
                logits = logits.index_fill(-1, marks, -1e4)
            return damage_probe(self._studied, logits, replay.written, self._generator)

        return self._gradients.of(probe, replay.where)

    def _linearised(self, changes: Floats) -> tuple[Floats, Floats]:
        """The log-odds at the counted positions under these changes, and their gradients."""
        odds: list[Tensor] = []

        def total(batch: HabitBatch) -> Tensor:
            odds.append(self._train.log_odds(batch))
            return odds[-1].sum()

        edit, found = edit_of(self._entries(changes)), []
        with edit.applied(self._studied.layout):
            for batch in self._train:
                gradients = self._gradients.of(partial(total, batch), batch.replay.where)
                # What a neuron does at other positions is credited to the next counted one.
                sums = gradients.double().cumsum(0)[batch.counted]
                found.append(sums.diff(dim=0, prepend=torch.zeros_like(sums[:1])))
        return torch.cat(odds).detach().double().numpy(), torch.cat(found).numpy()

    def _corrected(
        self, first: LinearEstimate, changes: Floats, is_trusted: bool
    ) -> LinearEstimate:
        """An estimate that is exact both for the unedited model and for these changes.

        It starts from the mean of the gradients at those two points.
        """
        now, gradients = self._linearised(changes)
        gradients = (gradients + first.gradients) / 2 if is_trusted else first.gradients
        along = self._curvature @ changes
        missed = now - first.log_odds - gradients @ changes
        return replace(first, gradients=gradients + np.outer(missed, along / (changes @ along)))

    def _goal(
        self, estimate: LinearEstimate, changes: Floats, steps: Sequence[Step], budget: float
    ) -> Goal:
        """What to ask of the estimate next, given how far off it was for the last circuit."""
        options, last = self._options, steps[-1] if steps else None
        left, kl = (1 - options.target) / 2, _FIRST_ALLOWANCE * budget
        if last and changes.any():
            # A circuit always looks better on the training answers than on the validation ones.
            wanted = _MARGIN * (1 - options.target) / max(1 - last.removed, 1e-6)
            left = min(estimate.left(changes) * wanted, 1 - options.target)
            most = 2 if any(step.cost > budget for step in steps) else 4
            kl = estimate.kl(changes) * min(_MARGIN * budget / max(last.cost, 1e-9), most)
        return Goal(
            max(left, 1e-4), kl, options.most_neurons(), options.mute_only, _LEAST_GAINS[bool(last)]
        )

    def _measured(self, changes: Floats, estimate: LinearEstimate, budget: Budget) -> Step:
        entries = self._entries(changes, estimate.effects(changes))
        edit = edit_of(entries)
        with edit.applied(self._studied.layout):
            removed = [1 - share for share in self._validation.left().values()]
        target = self._options.target
        reached = sum(min(share, target) for share in removed) / len(removed)
        damage = self._meter.damage(edit)
        worst = budget.worst(damage)
        figures = {"perplexity": worst.perplexity.value, "kl": worst.kl.value}
        share = min(removed) if min(removed) >= target else reached
        return Step(entries=entries, removed=share, cost=budget.spent(damage), **figures)

    def _entries(self, changes: Floats, benefit: Floats | None = None) -> list[CircuitNeuron]:
        chosen = np.flatnonzero(changes)
        chosen = chosen if benefit is None else chosen[np.argsort(-benefit[chosen])]
        return [scaled(self._neurons[at], changes[at]) for at in chosen]

    def _changes(self, entries: Sequence[CircuitNeuron]) -> Floats:
        scales = {entry.neuron: entry.scale or 0.0 for entry in entries}
        return np.array([scales.get(neuron, 1.0) - 1 for neuron in self._neurons])


def scaled(neuron: Neuron, change: float) -> CircuitNeuron:
    """A scale of 0 mutes the neuron, so it is stored as a clamp of 0."""
    return CircuitNeuron(**asdict(neuron), scale=round(1 + change, 2) or None)


def best_step(steps: Sequence[Step], options: Options, budget: Budget) -> Step | None:
    """The step that removes most within the budget, or else the mildest that removes anything.

    Among steps that remove about as much, it is the one with the least damage.
    """
    helpful = [step for step in steps if step.removed > 0]
    if within := [step for step in helpful if step.cost <= budget.limit]:
        most = max(step.removed for step in within)
        enough = options.target if most >= options.target else most - _LEAST_PROGRESS
        helpful = [step for step in within if step.removed >= enough]
    return min(helpful, key=lambda step: step.cost, default=None)


def has_levelled_off(steps: Sequence[Step], budget: Budget) -> bool:
    """Whether the last three steps were within the budget, and removed about the same."""
    last = [step.removed for step in steps[-3:] if step.cost <= budget.limit]
    return len(last) == 3 and max(last) - min(last) < _LEAST_PROGRESS


def is_finished(steps: Sequence[Step], options: Options, budget: Budget, clock: Clock) -> bool:
    """Whether to stop fitting. While half of the budget is unused, two more steps are allowed."""
    chosen = best_step(steps, options, budget)
    if not chosen or chosen.cost > budget.limit:
        most = _MOST_STEPS
    elif chosen.removed >= options.target or has_levelled_off(steps, budget):
        return True
    else:
        most = _STEPS + 2 * (chosen.cost < budget.limit / 2)
    return len(steps) >= (_MOST_STEPS_IN_TIME if clock.is_limited else most)


def _mean_square(gradients: Tensor) -> Tensor:
    return (gradients.T @ gradients).double() / len(gradients)
