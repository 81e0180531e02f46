"""Patching: the layer at which an instruction takes effect, and what feeds a circuit."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.special import expit

from emdash_guard.errors import InputError
from emdash_guard.mining.replay import Excerpt
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import MEANT, Transcript
from emdash_guard.research.patching.alignment import Twins, twins_of
from emdash_guard.research.patching.patcher import Part, Patcher, States
from emdash_guard.research.patching.result import Feeder, LayerEffect, Patching, Shift
from emdash_guard.research.probing.reading import read_dial
from emdash_guard.stats.means import pooled_mean
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.hooks import Reader, dial_reading

FEWEST_CONTEXTS = 5
Floats = NDArray[np.float64]


def patch(
    subject: Subject,
    name: str,
    written: Sequence[Transcript],
    instruction: str,
    circuit: Circuit | None,
    limit: int,
    say: Callable[[str], None] = lambda _: None,
) -> Patching:
    """`written` holds the model's responses without the instruction. `limit` of them are used."""
    twins = twins_of(subject, written, instruction)[:limit]
    if len(twins) < FEWEST_CONTEXTS:
        raise InputError(
            f"Too few answers to patch: {len(twins)} of {len(written):,} hold {subject.marker} "
            f"with a probability of at least {MEANT}, and it takes {FEWEST_CONTEXTS}. Give "
            "--prompts that bring the habit out."
        )
    say(f"Patching {subject.layout.shape.layers} layers in {len(twins)} half-written answers")
    plain, instructed, patched = patch_layers(subject, twins)
    layers = layer_effects(plain, instructed, patched)
    notes, upstream = [], []
    if layers[0].share is None:
        notes.append("The instruction has no clear effect here, so no layer has a share of it.")
    contrasts = _first_contrasts(written)[:limit]
    if circuit and len(contrasts) >= FEWEST_CONTEXTS:
        say("Patching each component upstream of the circuit")
        upstream = feeders(subject, circuit, [pair.plain for pair in twins], contrasts)
    elif circuit:
        notes.append(f"Too few {subject.contrast} decisions to tell what feeds the circuit.")
    return Patching(
        model=name,
        marker=subject.marker,
        contrast=subject.contrast,
        instruction=instruction,
        contexts=len(twins),
        log_odds=shift(plain, instructed),
        probability=shift(expit(plain), expit(instructed)),
        dial=_dial_shift(subject, circuit, twins) if circuit else None,
        layers=layers,
        halfway=halfway(layers),
        circuit_layers=sorted({entry.layer for entry in circuit.neurons}) if circuit else [],
        upstream=upstream,
        notes=notes,
    )


def patch_layers(subject: Subject, twins: Sequence[Twins]) -> tuple[Floats, Floats, Floats]:
    """The mark's log-odds: plain, instructed, and plain with each layer patched, [twins, layers].

    The copy goes into the plain run, whose later layers have no instruction to attend to.
    """
    patcher = Patcher(subject)
    parts = [Part("stream", layer) for layer in range(subject.layout.shape.layers)]
    rows = []
    for pair in twins:
        plain = patcher.capture(pair.plain, pair.shared, [])[1]
        states, instructed = patcher.capture(pair.instructed, pair.shared, parts)
        patched = patcher.patch_each(pair.plain, parts, states)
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
            change=shift(plain, log_odds).change,
            share=pooled_mean(sign * (log_odds - plain), wholes) if clear else None,
        )
        for layer, log_odds in enumerate(patched.T)
    ]


def halfway(effects: Sequence[LayerEffect]) -> int | None:
    found = None
    for effect in reversed(effects):
        if effect.share is None or effect.share.value < 0.5:
            break
        found = effect.layer
    return found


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
    with Reader(subject.layout, circuit.addresses) as reader:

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
        site: torch.stack([state[site] for state in states]).float().mean(0) for site in states[0]
    }


def at_end(tokens: Sequence[int]) -> Excerpt:
    return Excerpt(tokens, [len(tokens) - 1])


def _dial_shift(subject: Subject, circuit: Circuit, twins: Sequence[Twins]) -> Shift:
    plain = read_dial(subject, circuit, [at_end(pair.plain) for pair in twins])[0]
    return shift(plain, read_dial(subject, circuit, [at_end(pair.instructed) for pair in twins])[0])


def _first_contrasts(transcripts: Sequence[Transcript]) -> list[Sequence[int]]:
    excerpts = [transcript.for_contrast() for transcript in transcripts]
    return [e.tokens[: e.positions[0] + 1] for e in excerpts if e.positions]
