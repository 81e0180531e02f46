"""Changing what is done to the neurons, and turning that into a circuit file."""

from collections.abc import Collection
from dataclasses import replace

from emdash_guard.dial.inspection import Setup
from emdash_guard.errors import InputError
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit, CircuitNeuron
from emdash_guard.steering.guard.modes import MODES
from emdash_guard.steering.steering import Steering


def mute(steering: Steering, entries: Collection[CircuitNeuron]) -> Steering:
    clamps = steering.clamps | {entry.neuron: entry.clamp for entry in entries}
    scales = {neuron: by for neuron, by in steering.scales.items() if neuron not in clamps}
    return Steering.of_neurons(clamps, scales, steering.guard)


def scale(steering: Steering, neuron: Neuron, factor: float) -> Steering:
    """A factor of 1 restores the neuron."""
    clamps = {other: clamp for other, clamp in steering.clamps.items() if other != neuron}
    scales = {other: by for other, by in {**steering.scales, neuron: factor}.items() if by != 1}
    return Steering.of_neurons(clamps, scales, steering.guard)


def next_guard(steering: Steering) -> Steering:
    modes = [None, *MODES, None]
    return replace(steering, guard=modes[modes.index(steering.guard) + 1])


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
