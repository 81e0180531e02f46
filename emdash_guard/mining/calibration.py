"""The dial: each neuron's constants, two thresholds, and how well they hold on new responses."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from emdash_guard.mining.contrast import FEWEST_MARKS, least_decisive
from emdash_guard.mining.habit import HabitReplay
from emdash_guard.mining.replay import read_neurons
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import NEVER_IN_PLAY
from emdash_guard.steering.circuit import Circuit, Dial
from emdash_guard.steering.hooks import dial_reading

_LEAST_SEPARATION = 0.5
"""In standard deviations. The dial divides by the gap, so a smaller one would only add noise."""
_TAIL = 0.05


@dataclass(frozen=True)
class _Breaks:
    """The positions at which the mark or its contrast was written."""

    activations: Tensor
    is_mark: Tensor
    likely: Tensor
    never_in_play: Tensor


def with_dial(
    subject: Subject, circuit: Circuit, mining: HabitReplay, choosing: HabitReplay
) -> Circuit:
    """Constants and thresholds from one set of answers, and the AUC from another.

    One threshold has 95% of likely marks above it, the other 95% of unlikely ones below it.
    """
    least = least_decisive(mining.transcripts)
    breaks = _breaks(subject, circuit, mining, least)
    at_mark = breaks.activations[breaks.is_mark & breaks.likely]
    at_contrast = breaks.activations[~breaks.is_mark & breaks.never_in_play]
    if min(len(at_mark), len(at_contrast)) < FEWEST_MARKS:
        return circuit
    circuit = _with_constants(circuit, at_mark, at_contrast)
    if not circuit.has_dial:
        return circuit
    likely, unlikely = _readings(circuit, breaks)
    low, high = sorted([np.quantile(likely, _TAIL), np.quantile(unlikely, 1 - _TAIL)])
    likely, unlikely = _readings(circuit, _breaks(subject, circuit, choosing, least))
    enough = min(len(likely), len(unlikely)) >= FEWEST_MARKS
    pairs = len(likely) * len(unlikely)
    auc = short(mannwhitneyu(likely, unlikely).statistic / pairs) if enough else None
    return circuit.model_copy(update={"dial": Dial(low=short(low), high=short(high), auc=auc)})


def short(value: float) -> float:
    """Four significant digits, for a file that people read."""
    return float(f"{value:.4g}")


def _with_constants(circuit: Circuit, at_mark: Tensor, at_contrast: Tensor) -> Circuit:
    """Add the mean activations at both kinds of decision, for the neurons that tell them apart."""
    spread = ((at_mark.var(0) + at_contrast.var(0)) / 2).sqrt()
    separation = ((at_mark.mean(0) - at_contrast.mean(0)).abs() / spread).nan_to_num(0)
    counted = (separation >= min(_LEAST_SEPARATION, float(separation.max()))) & (separation > 0)
    means = zip(at_mark.mean(0).tolist(), at_contrast.mean(0).tolist(), strict=True)
    neurons = tuple(
        entry.model_copy(update={"at_mark": short(mark), "at_contrast": short(contrast)})
        if counts
        else entry
        for entry, counts, (mark, contrast) in zip(circuit.neurons, counted, means, strict=True)
    )
    return circuit.model_copy(update={"neurons": neurons})


def _breaks(subject: Subject, circuit: Circuit, habit: HabitReplay, least_likely: float) -> _Breaks:
    activations = read_neurons(subject, circuit.addresses, (batch.replay for batch in habit))
    rows = [
        (
            at in t.wrote_mark or at in t.wrote_contrast,
            at in t.wrote_mark,
            t.p_mark[at] >= least_likely,
            t.p_mark[at] <= NEVER_IN_PLAY,
        )
        for t, excerpt in zip(habit.transcripts, habit.excerpts, strict=True)
        for at in excerpt.positions
    ]
    is_break, *kinds = torch.tensor(rows, dtype=torch.bool).view(-1, 4).T
    return _Breaks(activations[is_break], *(kind[is_break] for kind in kinds))


def _readings(circuit: Circuit, breaks: _Breaks) -> tuple[Tensor, Tensor]:
    readings = dial_reading(circuit, breaks.activations)
    return readings[breaks.likely], readings[~breaks.likely]
