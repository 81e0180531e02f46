"""Turning logits into the fields that the dial shows for a token, locally and in a server."""

import codecs
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from emdash_guard.dial.inspection import DIGITS
from emdash_guard.model.phases import Phase
from emdash_guard.steering.vocabulary import Vocabulary

ALTERNATIVES = 8


class TokenProbabilities(NamedTuple):
    probability: float
    p_mark: float
    p_contrast: float
    alternatives: list[tuple[int, float]]

    @classmethod
    def of(cls, row: Sequence[float]) -> "TokenProbabilities":
        tokens, chances = row[3 : 3 + ALTERNATIVES], row[3 + ALTERNATIVES :]
        return cls(row[0], row[1], row[2], list(zip(map(int, tokens), chances, strict=True)))


def probability_rows(
    probabilities: Tensor, written: Tensor, marks: Tensor, contrasts: Tensor
) -> Tensor:
    """For each position, one row of numbers that `TokenProbabilities.of` can unpack.

    A single tensor is cheap to copy off a device. It is float32, which holds any token id exactly.
    """
    best = probabilities.topk(ALTERNATIVES)
    sums = [probabilities.index_select(1, ids).sum(1, keepdim=True) for ids in (marks, contrasts)]
    own = probabilities.gather(1, written.long().view(-1, 1))
    return torch.cat([own, *sums, best.indices.float(), best.values], 1)


class TokenDescriber:
    """Builds the fields of a `Token`. Give it the tokens of one response in order."""

    def __init__(self, vocabulary: Vocabulary, tokenizer: Any, neurons: Sequence[str]) -> None:
        self._vocabulary, self._tokenizer, self._neurons = vocabulary, tokenizer, neurons
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def brief_fields(self, token: int, phase: Phase, dial: float | None) -> dict[str, Any]:
        spelling = self._vocabulary.spelling(token)
        markup = not spelling or phase is Phase.MARKUP
        return {
            "id": token,
            "text": "" if markup else self._characters.decode(spelling),
            "phase": "markup" if markup else phase.value,
            "dial": None if dial is None else round(dial, DIGITS),
        }

    def full_fields(
        self, token: int, figures: TokenProbabilities, activations: Sequence[float]
    ) -> dict[str, Any]:
        """The fields that `brief_fields` leaves out."""
        return {
            "label": self._label(token),
            "probability": as_probability(figures.probability),
            "p_mark": as_probability(figures.p_mark),
            "p_contrast": as_probability(figures.p_contrast),
            "alternatives": [
                {"label": self._label(other), "probability": as_probability(chance)}
                for other, chance in figures.alternatives
            ],
            "activations": dict(zip(self._neurons, rounded(activations), strict=True)),
        }

    def _label(self, token: int) -> str:
        label = self._vocabulary.label(token)
        return label or self._tokenizer.decode([token]) or f"<unused {token}>"


def rounded(values: Sequence[float]) -> list[float]:
    return [round(value, DIGITS) for value in values]


def as_probability(value: float) -> float:
    return min(1.0, round(value, DIGITS))
