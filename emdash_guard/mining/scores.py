"""A score for every neuron. Sums are accumulated, so memory does not grow with the text.

Each result is in the order of `ModelShape.position`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from emdash_guard.mining.contrast import positions_in
from emdash_guard.mining.replay import Excerpt, Replay, replays
from emdash_guard.mining.subject import Subject
from emdash_guard.steering.recording import record


def mean_activations(subject: Subject, excerpts: Sequence[Excerpt]) -> Tensor:
    total = torch.zeros(subject.layout.shape.size)
    for replay in replays(excerpts):
        with record(subject.layout, replay.where) as recording:
            replay.logits(subject.loaded.model)
        for part in recording.activations():
            total[part.mlp.span] += part.total().cpu()
    return total / positions_in(excerpts)


def gaps(subject: Subject, marks: Sequence[Excerpt], contrasts: Sequence[Excerpt]) -> Tensor:
    return mean_activations(subject, marks) - mean_activations(subject, contrasts)


def effects(subject: Subject, excerpts: Sequence[Excerpt]) -> Tensor:
    """The share of the habit that muting each neuron removes, to first order.

    The habit is the sum of -log(1 - P(mark)), which unlike P(mark) still responds when the model
    is sure. One standard error is taken off: among so many neurons, some look good by chance.
    """
    total, squares = (torch.zeros(subject.layout.shape.size) for _ in range(2))
    habit = 0.0
    for replay in replays(excerpts):
        upstream = _up_to_last_chosen(replay)
        with record(subject.layout, upstream, gradients=True) as recording:
            log_odds = subject.log_odds(replay.logits(subject.loaded.model))
            scalar = torch.nn.functional.softplus(log_odds).sum()
        habit += scalar.item()
        for part in recording.attributions(scalar):
            per_excerpt = part.totals(upstream.nonzero()[:, 0], len(upstream))
            total[part.mlp.span] += per_excerpt.sum(0).cpu()
            squares[part.mlp.span] += per_excerpt.square().sum(0).cpu()
    error = (squares - total.square() / len(excerpts)).clamp(min=0).sqrt()
    return (total - error) / habit


def costs(subject: Subject, excerpts: Sequence[Excerpt]) -> Tensor:
    """The KL that muting each neuron adds to a text, in nats a token, to second order.

    This is half the diagonal of the Fisher information, from tokens that the model itself draws.
    """
    total = torch.zeros(subject.layout.shape.size)
    generator = torch.Generator().manual_seed(0)
    for replay in replays(excerpts):
        with record(subject.layout, _up_to_last_chosen(replay), gradients=True) as recording:
            logits = subject.without_mark(replay.logits(subject.loaded.model))
            drawn = logits.detach().softmax(-1).cpu().multinomial(1, generator=generator)[:, 0]
            loss = torch.nn.functional.cross_entropy(
                logits, drawn.to(logits.device), reduction="sum"
            )
        for part in recording.attributions(loss):
            total[part.mlp.span] += part.squared().total().cpu()
    return total / (2 * max(positions_in(excerpts), 1))


def best(scores: Tensor, count: int) -> list[int]:
    positions: list[int] = scores.topk(min(count, len(scores))).indices.tolist()
    return positions


def _up_to_last_chosen(replay: Replay) -> Tensor:
    """A muted neuron is muted at every earlier position too, and attention carries that on."""
    return replay.where.flip(1).cummax(1).values.flip(1)
