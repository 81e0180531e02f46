"""The edits that a user makes in the app, and the circuit that they can be saved as."""

from collections.abc import Collection
from dataclasses import replace

from emdash_guard.dial.inspection import Setup
from emdash_guard.errors import InputError
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit, CircuitNeuron, edit_of
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.guard.modes import MODES
from emdash_guard.steering.steering import UNSTEERED, Steering


def mute(steering: Steering, entries: Collection[CircuitNeuron]) -> Steering:
    clamps = dict(steering.edit.clamps) | {entry.neuron: entry.clamp for entry in entries}
    scales = {neuron: by for neuron, by in steering.edit.scales.items() if neuron not in clamps}
    return Steering.of(Edit(clamps, scales), steering.guard)


def apply_all(steering: Steering, setup: Setup) -> Steering:
    """Edit every listed neuron as its circuit file says, and mute those that the user added."""
    return Steering.of(edit_of(setup.neurons.values()), steering.guard)


def scale(steering: Steering, neuron: Neuron, factor: float) -> Steering:
    """Multiply one neuron by `factor`. A factor of 1 restores it."""
    clamps = {other: clamp for other, clamp in steering.edit.clamps.items() if other != neuron}
    scales = {
        other: by for other, by in {**steering.edit.scales, neuron: factor}.items() if by != 1
    }
    return Steering.of(Edit(clamps, scales), steering.guard)


def next_guard(steering: Steering) -> Steering:
    modes = [None, *MODES, None]
    return replace(steering, guard=modes[modes.index(steering.guard) + 1])


def edited_circuit(setup: Setup, names: Collection[str], edits: Steering = UNSTEERED) -> Circuit:
    """A circuit of the named neurons, with the user's edits in place of their original ones.

    The dial and the evidence are kept only if the changes leave them valid.
    """
    scales = {**dict.fromkeys(edits.edit.clamps), **edits.edit.scales}
    neurons = tuple(
        _with_scale(entry, scales.get(entry.neuron, entry.scale))
        for name, entry in setup.neurons.items()
        if name in names
    )
    if not neurons:
        raise InputError("There is no neuron to save.")
    if (original := setup.circuit) is None:
        fields = {"model", "marker", "contrast", "shape", "fingerprint", "markers"}
        return Circuit(**setup.model_dump(include=fields), neurons=neurons)
    same_dial = all(str(entry.neuron) in names for entry in original.neurons if entry.gap)
    changes = {
        "neurons": neurons,
        "dial": original.dial if same_dial else None,
        "evidence": original.evidence if neurons == original.neurons else {},
    }
    return original.model_copy(update=changes)


def _with_scale(entry: CircuitNeuron, scale: float | None) -> CircuitNeuron:
    return entry.model_copy(update={"scale": scale, "clamp": entry.clamp if scale is None else 0.0})
