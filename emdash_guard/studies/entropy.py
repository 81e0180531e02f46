"""`entropy`: how uncertain a model is about the next few tokens after each punctuation mark."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from emdash_guard.model.decoding import Decoder, Observer
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.request import Request
from emdash_guard.model.sequence import DecodingSequence
from emdash_guard.records.prompts import Message
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.means import pooled_mean
from emdash_guard.stats.significance import Differences, holm

STEPS = 5
Floats = NDArray[np.float64]


class MeanEntropy(BaseModel):
    mark: str
    token: int
    """The token's number, where 1 is the token straight after the mark."""
    contexts: int
    """The number of contexts in which the text had not ended before this token."""
    bits: Estimate


class EntropyDifference(MeanEntropy):
    """The entropy after the first mark minus that after this one, in the same contexts."""

    p: float
    corrected_p: float = 1.0


class Entropy(BaseModel):
    model: str
    marks: list[str]
    contexts: int
    levels: list[MeanEntropy]
    gaps: list[EntropyDifference]


def measure_entropy(
    loaded: LoadedModel, name: str, contexts: Sequence[str], marks: Sequence[str]
) -> Entropy:
    bits = entropies(loaded, contexts, marks)
    levels, gaps = [], []
    for number, mark in enumerate(marks):
        for step in range(STEPS):
            own, first = bits[number, :, step], bits[0, :, step]
            if len(values := _reached(own)):
                levels.append(_level(mark, step, values))
            if number and len(values := _reached(first - own)):
                gaps.append(
                    EntropyDifference(**dict(_level(mark, step, values)), p=_wilcoxon(values))
                )
    for gap, corrected in zip(gaps, holm([gap.p for gap in gaps]), strict=True):
        gap.corrected_p = corrected
    return Entropy(model=name, marks=list(marks), contexts=len(contexts), levels=levels, gaps=gaps)


def entropies(loaded: LoadedModel, contexts: Sequence[str], marks: Sequence[str]) -> Floats:
    """Bits of entropy along the greedy continuation, as [marks, contexts, steps].

    A value is NaN if the text ended before that step.
    """
    requests = [
        Request((Message("user", context + mark),), "raw", max_tokens=STEPS)
        for mark in marks
        for context in contexts
    ]
    bits = np.full((len(requests), STEPS), np.nan)
    for row in Decoder(loaded).generate(requests, _Entropies):
        seen = row.readings["entropy"][:STEPS]
        bits[row.index, : len(seen)] = seen
    return bits.reshape(len(marks), len(contexts), STEPS)


class _Entropies(Observer):
    def rewrite(self, logits: Tensor, rows: Sequence[DecodingSequence]) -> Tensor:
        bits = torch.special.entr(logits.softmax(-1)).sum(-1) / math.log(2)
        for row, value in zip(rows, bits.tolist(), strict=True):
            row.readings.setdefault("entropy", []).append(value)
        return logits


def _reached(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _level(mark: str, step: int, values: Floats) -> MeanEntropy:
    bits = pooled_mean(values, np.ones(len(values)))
    return MeanEntropy(mark=mark, token=step + 1, contexts=len(values), bits=bits)


def _wilcoxon(values: Floats) -> float:
    differences = Differences()
    for value in values.tolist():
        differences.add(value)
    return differences.wilcoxon()[0]
