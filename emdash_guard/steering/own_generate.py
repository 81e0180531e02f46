"""Applying a circuit in users' own Python code, as `with steer(model, circuit):`."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from emdash_guard.errors import InputError, SteeringError
from emdash_guard.model.checkpoint import Checkpoint, local_checkpoints
from emdash_guard.model.layout import Layout
from emdash_guard.model.saving import WeightSample
from emdash_guard.steering.circuit import Circuit, check_steerable, load_circuit
from emdash_guard.steering.steering import parse_strength

_CONSENT = "to steer with it anyway, pass other_weights=True"
# Reading a checkpoint is slow, and `steer` may be called for every request.
_samples: dict[object, WeightSample] = {}


def steer(
    model: Any, circuit: str | Path, strength: float = 1.0, *, other_weights: bool = False
) -> AbstractContextManager[None]:
    """Apply a circuit to a loaded transformers model, inside a `with` block.

    `circuit` is a file or a shipped name, and `strength` goes from 0 (no change) to 1. The model
    must have the weights that the circuit was mined on, unless `other_weights` is true. Its weights
    are never changed.
    """
    loaded, strength = load_circuit(circuit), parse_strength(strength, "The strength")
    network = _unwrapped(model)
    with _uncompiled():
        layout = Layout(network)
    # A model in memory has no fingerprint of its own, so its weights are checked afterwards.
    names, fingerprint = [network.name_or_path or ""], loaded.fingerprint or ""
    check_steerable(loaded, layout.shape, names, fingerprint, other_weights=other_weights)
    if loaded.fingerprint and not other_weights:
        _require_mined_weights(loaded, layout, Path(circuit).parent)

    @contextmanager
    def block() -> Iterator[None]:
        never_entered.detach()
        finished = False
        try:
            with _uncompiled(), loaded.edit.applied(layout, strength):
                yield
                finished = True
        except SteeringError:
            if not finished:
                raise
            warnings.warn("Nothing was steered: the model did not run in this block.", stacklevel=3)

    manager = block()
    warning = "Nothing was steered: steer() works only as `with steer(model, circuit):`."
    never_entered = weakref.finalize(manager, warnings.warn, warning, stacklevel=3)
    return manager


def _require_mined_weights(circuit: Circuit, layout: Layout, folder: Path) -> None:
    """Find the files that have the circuit's fingerprint, and compare the model with them."""
    key = circuit.fingerprint, circuit.edit.digest(), type(layout.model)
    if key not in _samples:
        # An exported model differs from its base only in what the circuit's neurons write.
        columns = {
            f"{layout.names[mlp.module]}.{'down_proj' if mlp.experts else 'weight'}": [
                neuron.index for neuron in neurons
            ]
            for mlp, neurons in layout.by_mlp(circuit.addresses).items()
        }
        mined_on = _mined_on(circuit, [str(folder / circuit.model), layout.model.name_or_path])
        _samples[key] = WeightSample(mined_on, layout.model, columns)
    if differing := _samples[key].difference(layout.model):
        raise SteeringError(
            f"The circuit was mined on other weights ({circuit.model}): this model differs in "
            f"{differing}, so the circuit's neurons may do something else here. Mine a circuit for "
            f"this model, or, {_CONSENT}."
        )


def _mined_on(circuit: Circuit, other_names: list[str]) -> Checkpoint:
    for checkpoint in local_checkpoints([circuit.model, *filter(None, other_names)]):
        if checkpoint.fingerprint() == circuit.fingerprint:
            return checkpoint
    raise SteeringError(
        f"The circuit was mined on other weights ({circuit.model}) than any that can be found on "
        "this machine, so this model cannot be compared with them. If they have moved, put their "
        f"folder in the circuit's `model` line. Or, {_CONSENT}."
    )


def _unwrapped(model: Any) -> PreTrainedModel:
    """The transformers model inside whatever PEFT, `torch.compile` or a trainer put around it."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise InputError(f"steer() needs a loaded transformers model, not {type(model).__name__}.")


def _uncompiled() -> Any:
    """Turn off compilation, which would either skip the hooks or keep them after the block."""
    return torch.compiler.set_stance("force_eager")
