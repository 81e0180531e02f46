"""Steering for people's own `generate` code: a circuit as a block."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from emdash_guard.errors import InputError, SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.steering import hooks
from emdash_guard.steering.circuit import load_circuit
from emdash_guard.steering.fit import check_readable
from emdash_guard.steering.steering import parse_strength


def steer(model: Any, circuit: str | Path, strength: float = 1.0) -> AbstractContextManager[None]:
    """Apply a circuit to a loaded transformers model, inside a `with` block.

    `circuit` is a file or a shipped name, and `strength` goes from 0 (no change) to 1. The model's
    shape is checked against the circuit's. Its weights cannot be, and are never changed.
    """
    loaded, strength = load_circuit(circuit), parse_strength(strength, "The strength")
    network = _unwrapped(model)
    with _uncompiled():
        layout = Layout(network)
    check_readable(loaded, layout.shape, [network.name_or_path or ""])

    @contextmanager
    def block() -> Iterator[None]:
        never_entered.detach()
        finished = False
        try:
            with _uncompiled(), hooks.steer(layout, loaded.clamps, loaded.scales, strength):
                yield
                finished = True
        except SteeringError:
            if not finished:
                raise
            warnings.warn("Nothing was steered: the model did not run in this block.", stacklevel=3)

    manager = block()
    complaint = "Nothing was steered: steer() works only as `with steer(model, circuit):`."
    never_entered = weakref.finalize(manager, warnings.warn, complaint, stacklevel=3)
    return manager


def _unwrapped(model: Any) -> PreTrainedModel:
    """The transformers model inside whatever PEFT, `torch.compile` or a trainer put around it."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise InputError(f"steer() needs a loaded transformers model, not {type(model).__name__}.")


def _uncompiled() -> Any:
    """Code compiled earlier would skip the hooks, and code compiled now would keep them."""
    return torch.compiler.set_stance("force_eager")
