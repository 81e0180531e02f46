"""The dial: each neuron's constants, two thresholds, and how well they hold on new responses."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from emdash_guard.mining.contrast import decisions, enough_decisions
from emdash_guard.mining.replay import Excerpt, read_neurons
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import MEANT, Transcript
from emdash_guard.steering.circuit import Circuit, CircuitNeuron, Dial
from emdash_guard.steering.hooks import dial_reading

_LEAST_SEPARATION = 0.5
"""In standard deviations. The dial divides by the gap, so a smaller one would only add noise."""
_TAIL = 0.05


def with_constants(
    subject: Subject, entries: Sequence[CircuitNeuron], transcripts: Sequence[Transcript]
) -> list[CircuitNeuron]:
    """Add the mean activations at both kinds of decision, for the neurons that tell them apart."""
    sides = decisions(transcripts)
    if not enough_decisions(*sides):
        return list(entries)
    neurons = [entry.neuron for entry in entries]
    at_mark, at_contrast = (read_neurons(subject, neurons, side) for side in sides)
    spread = ((at_mark.var(0) + at_contrast.var(0)) / 2).sqrt()
    separation = ((at_mark.mean(0) - at_contrast.mean(0)).abs() / spread).nan_to_num(0)
    counted = (separation >= min(_LEAST_SEPARATION, float(separation.max()))) & (separation > 0)
    means = zip(at_mark.mean(0).tolist(), at_contrast.mean(0).tolist(), strict=True)
    return [
        entry.model_copy(update={"at_mark": short(mark), "at_contrast": short(contrast)})
        if counts
        else entry
        for entry, counts, (mark, contrast) in zip(entries, counted, means, strict=True)
    ]


def calibrate(
    subject: Subject, circuit: Circuit, choosing: Sequence[Transcript], final: Sequence[Transcript]
) -> Dial | None:
    """Thresholds from one set of responses, and the AUC from another.

    One threshold has 95% of likely marks above it, the other 95% of unlikely ones below it.
    """
    if not circuit.has_dial:
        return None
    likely, unlikely = _readings(subject, circuit, choosing)
    if not (len(likely) and len(unlikely)):
        return None
    low, high = sorted([np.quantile(likely, _TAIL), np.quantile(unlikely, 1 - _TAIL)])
    likely, unlikely = _readings(subject, circuit, final)
    pairs = len(likely) * len(unlikely)
    auc = short(mannwhitneyu(likely, unlikely).statistic / pairs) if pairs else None
    return Dial(low=short(low), high=short(high), auc=auc)


def short(value: float) -> float:
    """Four significant digits, for a file that people read."""
    return float(f"{value:.4g}")


def _readings(
    subject: Subject, circuit: Circuit, transcripts: Sequence[Transcript]
) -> tuple[Tensor, Tensor]:
    """The dial wherever either mark was written, split by whether the mark was likely there."""
    excerpts = [Excerpt(t.tokens, sorted(t.wrote_mark + t.wrote_contrast)) for t in transcripts]
    p_mark = [
        t.p_mark[at] for t, e in zip(transcripts, excerpts, strict=True) for at in e.positions
    ]
    readings = dial_reading(circuit, read_neurons(subject, list(circuit.clamps), excerpts))
    likely = torch.tensor(p_mark) >= MEANT
    return readings[likely], readings[~likely]
