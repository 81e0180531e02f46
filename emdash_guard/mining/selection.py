"""The default ranking: the most effect within a damage budget, measuring every step.

Estimates only propose. They are first-order, so they are taken again after each step, and they
miss some costly neurons, so a step stays only if its measured damage and effect bear them out.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.mining.contrast import Contrast
from emdash_guard.mining.damage import DamageMeter
from emdash_guard.mining.options import Options
from emdash_guard.mining.scores import effects
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript

_MOST_STEPS = 12
_MOST_MEASUREMENTS = 24
_EXCERPTS_A_STEP = 96
_EFFECT_A_STEP = 0.6
_NEURONS_A_STEP = 16
_ANSWERS_WEIGHT = 0.25
_SURPRISE = 3
"""A step may cost this many times its estimate before it is searched for the culprit."""
MOST_ANSWERS_LOST = 0.02


@dataclass(frozen=True)
class Costs:
    """Each neuron's estimated damage."""

    text: Tensor
    answers: Tensor
    """To the model's own answers. Without it, derailing them would pass for removing the mark."""


@dataclass(frozen=True)
class Step:
    neurons: int
    removed: float
    perplexity: float
    kl: float


class Selection:
    def __init__(
        self, subject: Subject, contrast: Contrast, text: DamageMeter, costs: Costs, goal: Options
    ) -> None:
        self._subject, self._contrast, self._text = subject, contrast, text
        self._costs, self._goal = costs.text, goal
        # A place in the circuit has a price too, or it would fill with harmless, feeble neurons.
        self._price = costs.text + _ANSWERS_WEIGHT * costs.answers + goal.budget / goal.most_neurons
        self._tried = torch.zeros_like(costs.text, dtype=torch.bool)
        self._measurements = 0
        self._chosen: list[int] = []
        self.steps: list[Step] = []

    def run(self, say: Callable[[str], None]) -> list[int]:
        """The circuit's positions among all neurons, in the order of choosing."""
        unsteered = self._contrast.habit()
        last = Step(0, 0.0, 0.0, 0.0)
        for number in range(_MOST_STEPS if unsteered else 0):
            proposed = self._propose(number, last)
            if not proposed or self._measurements >= _MOST_MEASUREMENTS:
                break
            chosen, (perplexity, kl) = self._admit(
                self._chosen, proposed, (last.perplexity, last.kl)
            )
            with self._subject.steered(self._subject.clamps_at(chosen)):
                removed = 1 - self._contrast.habit() / unsteered
            kept = removed > last.removed
            if kept:
                self._chosen, last = chosen, Step(len(chosen), removed, perplexity, kl)
                self.steps.append(last)
            say(
                f"step {number + 1}: {len(chosen)} neurons remove {removed:.1%}, perplexity "
                f"{perplexity:+.2%}, KL {kl:.4f}" + ("" if kept else " (no gain, so undone)")
            )
            if last.removed >= self._goal.target:
                break
        return self._chosen

    def _propose(self, number: int, last: Step) -> list[int]:
        openings = self._contrast.openings
        start = number * _EXCERPTS_A_STEP % len(openings)
        with self._subject.steered(self._subject.clamps_at(self._chosen)):
            effect = effects(
                self._subject, (openings[start:] + openings[:start])[:_EXCERPTS_A_STEP]
            )
        value = effect / self._price
        affordable = self._costs <= self._goal.budget - last.kl
        value[self._tried | ~affordable] = 0
        room = min(_NEURONS_A_STEP, self._goal.most_neurons - len(self._chosen))
        best = value.topk(min(room, int((value > 0).sum()))).indices
        needed = effect[best].cumsum(0) - effect[best] < _EFFECT_A_STEP
        within = self._costs[best].cumsum(0) <= self._goal.budget - last.kl
        proposed: list[int] = best[needed & within].tolist()
        self._tried[proposed] = True
        return proposed

    def _admit(
        self, chosen: list[int], group: list[int], damage: tuple[float, float]
    ) -> tuple[list[int], tuple[float, float]]:
        """Add as much of the group as measurement allows, halving it to find what does not."""
        if self._measurements >= _MOST_MEASUREMENTS:
            return chosen, damage
        self._measurements += 1
        with self._subject.steered(self._subject.clamps_at(chosen + group)):
            measured = self._text.damage()
        perplexity, kl = measured.perplexity.value, measured.kl.value
        allowed = _SURPRISE * float(self._costs[group].sum()) + self._goal.budget / 10
        if max(perplexity, math.expm1(kl)) <= self._goal.budget and kl - damage[1] <= allowed:
            return chosen + group, (perplexity, kl)
        if len(group) > 1:
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                chosen, damage = self._admit(chosen, half, damage)
        return chosen, damage


def steps_that_keep_answers(
    subject: Subject,
    chosen: Sequence[int],
    steps: Sequence[Step],
    unsteered: Sequence[Transcript],
    sample: Callable[[], list[Transcript]],
    say: Callable[[str], None],
) -> list[Step]:
    """Drop steps from the end until the steered model answers the prompts that `sample` asks.

    A model that says nothing writes no mark. Replayed text cannot show that, since it goes on
    where the model would have stopped.
    """
    for kept in range(len(steps), 0, -1):
        size = steps[kept - 1].neurons
        with subject.steered(subject.clamps_at(chosen[:size])):
            lost = _answered(unsteered) - _answered(sample())
        if lost <= MOST_ANSWERS_LOST * len(unsteered):
            return list(steps[:kept])
        say(f"{size} neurons empty {lost} of {len(unsteered)} answers: undone")
    raise SteeringError(
        f"The neurons that lower {subject.marker} also stop the model from answering. "
        "Try a lower --budget, or a --text that is closer to its answers."
    )


def _answered(transcripts: Sequence[Transcript]) -> int:
    return sum(bool(transcript.answer.strip()) for transcript in transcripts)
