"""Changing what is done to the neurons, and turning that into a circuit file."""

from collections.abc import Collection

from emdash_guard.dial.readings import Edits, Setup
from emdash_guard.errors import InputError
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.modes import MODES


def restore(edits: Edits, names: Collection[str]) -> Edits:
    muted = tuple(name for name in edits.muted if name not in names)
    scales = {name: factor for name, factor in edits.scales.items() if name not in names}
    return Edits(muted=muted, scales=scales, guard=edits.guard)


def mute(edits: Edits, names: Collection[str]) -> Edits:
    others = restore(edits, names)
    return others.model_copy(update={"muted": (*others.muted, *names)})


def scale(edits: Edits, name: str, factor: float) -> Edits:
    others = restore(edits, [name])
    scaled = {} if factor == 1 else {name: factor}
    return others.model_copy(update={"scales": others.scales | scaled})


def next_guard(edits: Edits) -> Edits:
    modes = [None, *MODES, None]
    return edits.model_copy(update={"guard": modes[modes.index(edits.guard) + 1]})


def edited_circuit(setup: Setup, names: Collection[str]) -> Circuit:
    """A circuit that mutes these neurons. It drops what was measured on other neurons."""
    neurons = tuple(entry for name, entry in setup.neurons.items() if name in names)
    if not neurons:
        raise InputError("There is no neuron to save.")
    if (original := setup.circuit) is None:
        fields = {"model", "marker", "contrast", "shape", "fingerprint"}
        return Circuit(**setup.model_dump(include=fields), neurons=neurons)
    same_dial = all(entry in neurons for entry in original.neurons if entry.gap)
    changes = {
        "neurons": neurons,
        "dial": original.dial if same_dial else None,
        "evidence": original.evidence if neurons == original.neurons else {},
    }
    return original.model_copy(update=changes)
