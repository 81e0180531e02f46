"""What each neuron does in a replay: its activation, and the slope of a figure in its scale.

A value for every neuron is in the order of `ModelShape.position`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from emdash_guard.mining.replay import Excerpt, Replay, replays
from emdash_guard.mining.subject import Subject
from emdash_guard.model import progress
from emdash_guard.model.mlps import Mlp
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.hooks import Reader
from emdash_guard.steering.recording import record


def mean_activations(subject: Subject, excerpts: Sequence[Excerpt]) -> Tensor:
    total = torch.zeros(subject.layout.shape.size)
    for replay in replays(subject, excerpts):
        with record(subject.layout, replay.where) as recording:
            replay.hidden()
        for part in recording.activations():
            total[part.mlp.span] += part.total().cpu()
    return total / sum(len(excerpt.positions) for excerpt in excerpts)


def gaps(subject: Subject, marks: Sequence[Excerpt], contrasts: Sequence[Excerpt]) -> Tensor:
    return mean_activations(subject, marks) - mean_activations(subject, contrasts)


def effects(
    subject: Subject, habits: Iterable[tuple[Replay, Callable[[], Tensor]]], lowest: int = 0
) -> Tensor:
    """How much of a habit each neuron carries, to first order. Those below `lowest` get 0.

    Each function runs its replay, and gives the habit there. One standard error is taken off the
    size: among so many neurons, some look good by chance.
    """
    total, squares = (torch.zeros(subject.layout.shape.size) for _ in range(2))
    rows = 0
    for replay, habit in habits:
        with record(subject.layout, replay.where, gradients=True, lowest=lowest) as recording:
            scalar = habit()
        progress.update(f"Replaying answer {rows + 1}")
        rows += len(replay.members)
        for part in recording.attributions(scalar):
            per_excerpt = part.totals(replay.rows, len(replay.members))
            total[part.mlp.span] += per_excerpt.sum(0).cpu()
            squares[part.mlp.span] += per_excerpt.square().sum(0).cpu()
    error = (squares - total.square() / rows).clamp(min=0).sqrt()
    return total.sign() * (total.abs() - error).clamp(min=0)


class Slopes:
    """The slope of a figure in the scale of some neurons, position by position, steered or not."""

    def __init__(self, subject: Subject, neurons: Sequence[Neuron]) -> None:
        self._reader = Reader(subject.layout, neurons)
        groups = subject.layout.by_mlp(neurons)
        self._directions = {
            mlp: mlp.directions()[[n.expert or 0 for n in group], [n.index for n in group]].float()
            for mlp, group in groups.items()
        }
        place = {n: at for at, n in enumerate(n for group in groups.values() for n in group)}
        self._order = [place[neuron] for neuron in neurons]

    def of(self, figure: Callable[[], Tensor], where: Tensor) -> Tensor:
        """[positions, neurons]. `figure` makes one forward pass, of the shape of `where`."""
        outputs: dict[Mlp, Tensor] = {}

        def keep(mlp: Mlp) -> Callable[[Any, Any, Tensor], None]:
            return lambda _, __, output: outputs.update({mlp: output.requires_grad_()})

        with ExitStack() as hooks, self._reader, torch.enable_grad():
            for mlp in self._directions:
                hooks.enter_context(mlp.module.register_forward_hook(keep(mlp)))
            scalar = figure()
        gradients = torch.autograd.grad(scalar, [outputs[mlp] for mlp in self._directions])
        chosen = where.flatten()
        pulls = [
            (mlp.terms(gradient)[0][chosen.to(gradient.device)].float() @ directions.T).cpu()
            for (mlp, directions), gradient in zip(self._directions.items(), gradients, strict=True)
        ]
        return self._reader.activations().cpu()[where] * torch.cat(pulls, 1)[:, self._order]


def damage_probe(
    subject: Subject, logits: Tensor, written: Tensor, generator: torch.Generator
) -> Tensor:
    """A figure whose slopes, squared, average to the curvature of the damage at these logits.

    Half is the Fisher information, from a random sign on every token. The other half is from the
    written tokens' loss, which gives the rare ones the weight that they have in perplexity.
    """
    with torch.no_grad():
        chances = logits.softmax(-1)
        chances[:, subject.all_mark_tokens] = 0
        rest = chances.sum(-1, keepdim=True).clamp(min=1e-12)
        # Each row's signs are the last one's, moved along by one, which saves drawing millions.
        signs = torch.randint(2, (sum(chances.shape) - 1,), generator=generator) * 2 - 1
        pull = chances.sqrt().mul_(signs.to(chances).unfold(0, chances.shape[1], 1))
        is_other = ~torch.isin(written, written.new_tensor(subject.all_mark_tokens))
        pull[range(len(pull)), written] += is_other.to(pull)
        pull.addcmul_(chances, -pull.sum(-1, keepdim=True) / rest)
    return logits.flatten().dot(pull.flatten()) / math.sqrt(2)


def best(scores: Tensor, count: int) -> list[int]:
    positions: list[int] = scores.topk(min(count, len(scores))).indices.tolist()
    return positions
