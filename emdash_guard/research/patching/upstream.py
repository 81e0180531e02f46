"""Which attention blocks, heads and MLP blocks the circuit's reading depends on."""

from collections.abc import Sequence

import numpy as np
import torch

from emdash_guard.mining.subject import Subject
from emdash_guard.research.patching.patcher import Part, Patcher, States
from emdash_guard.research.patching.result import Feeder
from emdash_guard.stats.means import pooled_mean
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.hooks import Reader, dial_reading


def feeders(
    subject: Subject,
    circuit: Circuit,
    marks: Sequence[Sequence[int]],
    contrasts: Sequence[Sequence[int]],
) -> list[Feeder]:
    """Give each component, at a mark's decision, its mean output at the contrast's decisions.

    Each sequence ends at its decision. The intervals hold for all components at once, since the
    largest of hundreds are the ones that get read.
    """
    patcher = Patcher(subject)
    parts = _upstream(circuit, patcher)
    source = _mean([patcher.capture(tokens, 1, parts)[0] for tokens in contrasts])
    drops = []
    with Reader(subject.layout, list(circuit.clamps)) as reader:

        def dial() -> torch.Tensor:
            return dial_reading(circuit, reader.activations()[:, -1]).cpu()

        for tokens in marks:
            patcher.capture(tokens, 1, [])
            untouched = dial()
            patched = [dial() for _ in patcher.patch_each(tokens, parts, source)]
            drops.append(untouched - torch.cat(patched))
    ones, alpha = np.ones(len(marks)), ERROR_RATE / len(parts)
    found = [
        Feeder(component=str(part), drop=pooled_mean(column, ones, alpha))
        for part, column in zip(parts, torch.stack(drops).T.numpy(), strict=True)
    ]
    return sorted(found, key=lambda feeder: -abs(feeder.drop.value))


def _upstream(circuit: Circuit, patcher: Patcher) -> list[Part]:
    last = max(entry.layer for entry in circuit.neurons if entry.gap)
    parts = [part for layer in range(last + 1) for part in patcher.parts(layer)]
    return [part for part in parts if part != Part("mlp", last)]


def _mean(states: Sequence[States]) -> States:
    return {
        site: torch.stack([each[site] for each in states]).float().mean(0) for site in states[0]
    }
