"""How much of an instruction's effect is in the residual stream after each layer."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from emdash_guard.mining.subject import Subject
from emdash_guard.research.patching.alignment import Twins
from emdash_guard.research.patching.patcher import Part, Patcher
from emdash_guard.research.patching.result import LayerEffect, Shift
from emdash_guard.stats.means import pooled_mean

Floats = NDArray[np.float64]


def patch_layers(subject: Subject, twins: Sequence[Twins]) -> tuple[Floats, Floats, Floats]:
    """The mark's log-odds: plain, instructed, and plain with each layer patched, [twins, layers].

    The copy goes into the plain run, whose later layers have no instruction to attend to.
    """
    patcher = Patcher(subject)
    parts = [Part("stream", layer) for layer in range(subject.layout.shape.layers)]
    rows = []
    for each in twins:
        plain = patcher.capture(each.plain, each.shared, [])[1]
        states, instructed = patcher.capture(each.instructed, each.shared, parts)
        patched = patcher.patch_each(each.plain, parts, states)
        rows.append(torch.cat([plain[None], instructed[None], *patched]))
    table = torch.stack(rows).double().numpy()
    return table[:, 0], table[:, 1], table[:, 2:]


def shift(plain: ArrayLike, instructed: ArrayLike) -> Shift:
    before, after = np.asarray(plain), np.asarray(instructed)
    change = pooled_mean(after - before, np.ones(len(before)))
    return Shift(plain=before.mean(), instructed=after.mean(), change=change)


def layer_effects(plain: Floats, instructed: Floats, patched: Floats) -> list[LayerEffect]:
    whole = shift(plain, instructed).change
    clear, sign = whole.low > 0 or whole.high < 0, np.sign(whole.value)
    wholes = sign * (instructed - plain)
    return [
        LayerEffect(
            layer=layer,
            change=shift(plain, odds).change,
            share=pooled_mean(sign * (odds - plain), wholes) if clear else None,
        )
        for layer, odds in enumerate(patched.T)
    ]


def halfway(effects: Sequence[LayerEffect]) -> int | None:
    found = None
    for effect in reversed(effects):
        if effect.share is None or effect.share.value < 0.5:
            break
        found = effect.layer
    return found
