"""What the dial shows of a position's logits, as one row of numbers that can leave a device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ALTERNATIVES = 8


class Figures(NamedTuple):
    probability: float
    p_mark: float
    p_contrast: float
    alternatives: list[tuple[int, float]]

    @classmethod
    def of(cls, row: Sequence[float]) -> "Figures":
        tokens, chances = row[3 : 3 + ALTERNATIVES], row[3 + ALTERNATIVES :]
        return cls(row[0], row[1], row[2], list(zip(map(int, tokens), chances, strict=True)))


def figure_rows(probabilities: Tensor, written: Tensor, marks: Tensor, contrasts: Tensor) -> Tensor:
    """A row for `Figures.of` for each row of float32 `probabilities`, which holds any token id."""
    best = probabilities.topk(ALTERNATIVES)
    sums = [probabilities.index_select(1, ids).sum(1, keepdim=True) for ids in (marks, contrasts)]
    own = probabilities.gather(1, written.long().view(-1, 1))
    return torch.cat([own, *sums, best.indices.float(), best.values], 1)
