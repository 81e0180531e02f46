"""Choosing the next tokens, from the distribution that `model.generate` would use.

The one departure: tokens tied with the last one inside `top_p` are all kept, where transformers
keeps whichever its sort put first.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from emdash_guard.model.exchange import Sampling

_FIRST_SHORTLIST = 64


def penalise(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Make the tokens marked in `seen`, those of the prompt included, less likely."""
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """Each row's probabilities after temperature, top-k, top-p and min-p, in that order."""
    if sampling.greedy:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(-1, keepdim=True), 1.0)
    logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    probabilities = logits.softmax(-1)
    if sampling.top_p >= 1 and sampling.min_p <= 0:
        return probabilities
    floor = sampling.min_p * probabilities.amax(-1, keepdim=True)
    if sampling.top_p < 1:
        floor = floor.maximum(_nucleus_floor(probabilities, sampling.top_p, _FIRST_SHORTLIST))
    probabilities.mul_(probabilities >= floor)
    return probabilities.div_(probabilities.sum(-1, keepdim=True))


def draw(probabilities: Tensor, uniforms: Sequence[float]) -> Tensor:
    """One token per row, decided by that row's own number in [0, 1)."""
    cumulative = probabilities.cumsum(-1)
    targets = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, right=True)
    tokens.clamp_(max=probabilities.shape[-1] - 1)
    # Rounding must never pick a token that was ruled out.
    impossible = probabilities.gather(1, tokens)[:, 0] == 0
    tokens[impossible, 0] = probabilities[impossible].argmax(-1)
    return tokens[:, 0]


def _nucleus_floor(probabilities: Tensor, top_p: float, shortlist: int) -> Tensor:
    """The probability of the last token inside `top_p`.

    Sorting a whole vocabulary costs as much as a small model's forward pass, so only rows whose
    nucleus outgrows the shortlist get a longer one.
    """
    shortlist = min(shortlist, probabilities.shape[-1])
    best = probabilities.topk(shortlist).values
    short_of_it = (best.cumsum(-1) < top_p).sum(-1, keepdim=True)
    floor = best.gather(1, short_of_it.clamp(max=shortlist - 1))
    wider = short_of_it[:, 0] == shortlist
    if shortlist < probabilities.shape[-1] and wider.any():
        floor[wider] = _nucleus_floor(probabilities[wider], top_p, shortlist * 16)
    return floor
