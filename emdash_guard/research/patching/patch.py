"""Patching from start to finish."""

from collections.abc import Callable, Sequence

from scipy.special import expit

from emdash_guard.errors import InputError
from emdash_guard.files.prompts import Prompt
from emdash_guard.mining.replay import Excerpt
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import MEANT, Transcript
from emdash_guard.research.patching.alignment import Twins, twins_of
from emdash_guard.research.patching.layers import halfway, layer_effects, patch_layers, shift
from emdash_guard.research.patching.result import Patching, Shift
from emdash_guard.research.patching.upstream import feeders
from emdash_guard.research.probing.reading import read_dial
from emdash_guard.steering.circuit import Circuit

FEWEST_CONTEXTS = 5


def patch(
    subject: Subject,
    name: str,
    written: Sequence[tuple[Prompt, Transcript]],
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
    contrasts = _first_contrasts([transcript for _, transcript in written])[:limit]
    if circuit and len(contrasts) >= FEWEST_CONTEXTS:
        say("Patching each component upstream of the circuit")
        upstream = feeders(subject, circuit, [each.plain for each in twins], contrasts)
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


def at_end(tokens: Sequence[int]) -> Excerpt:
    return Excerpt(tokens, [len(tokens) - 1])


def _dial_shift(subject: Subject, circuit: Circuit, twins: Sequence[Twins]) -> Shift:
    plain = read_dial(subject, circuit, [at_end(each.plain) for each in twins])[0]
    return shift(plain, read_dial(subject, circuit, [at_end(each.instructed) for each in twins])[0])


def _first_contrasts(transcripts: Sequence[Transcript]) -> list[Sequence[int]]:
    excerpts = [transcript.for_contrast() for transcript in transcripts]
    return [each.tokens[: each.positions[0] + 1] for each in excerpts if each.positions]
