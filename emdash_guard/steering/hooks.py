"""Steer chosen neurons, or read them, while a transformers model runs."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Inputs, Mlp
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit


@contextmanager
def steer(
    layout: Layout,
    clamps: Mapping[Neuron, float] | None = None,
    scales: Mapping[Neuron, float] | None = None,
    strength: float = 1.0,
) -> Iterator[None]:
    """Hold some neurons at a value and multiply others, `strength` of the way.

    An expert's neuron is changed before its routing weight applies, so only where it is routed.
    Raises if any forward pass leaves a hook silent, or if the block runs none.
    """
    changes = _affine_changes(clamps or {}, scales or {}, strength)
    groups = layout.by_mlp(changes)
    silent, passed = set(groups), False

    def end_pass(*_: object) -> None:
        nonlocal passed
        require_fired([mlp.layer for mlp in silent])
        silent.update(groups)
        passed = True

    with ExitStack() as hooks:
        for mlp, neurons in groups.items():
            scale, offset = torch.tensor([changes[neuron] for neuron in neurons]).T
            hooks.enter_context(mlp.change(neurons, scale, offset, partial(silent.discard, mlp)))
        hooks.enter_context(layout.decoder.register_forward_hook(end_pass))
        yield
    if not passed:
        end_pass()


class Reader:
    """Reads chosen neurons, ahead of any clamp, in the forward passes inside its `with` block."""

    def __init__(self, layout: Layout, neurons: Sequence[Neuron]) -> None:
        self._layout = layout
        self._groups = layout.by_mlp(neurons)
        grouped = {n: at for at, n in enumerate(chain.from_iterable(self._groups.values()))}
        self._order = torch.tensor([grouped[neuron] for neuron in neurons])
        self._batch = torch.Size()
        self._latest: dict[Mlp, Tensor] = {}
        self._hooks = ExitStack()

    def __enter__(self) -> "Reader":
        with ExitStack() as hooks:
            hooks.enter_context(self._layout.on_pass(self._begin))
            for mlp, neurons in self._groups.items():
                hooks.enter_context(mlp.watch(partial(self._keep, mlp, mlp.reader(neurons))))
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def activations(self) -> Tensor:
        """The latest pass, [batch, positions, neurons]. Position t decides token t + 1."""
        require_fired([mlp.layer for mlp in self._groups if mlp not in self._latest])
        parts = [self._latest[mlp] for mlp in self._groups]
        self._order = self._order.to(parts[0].device)
        joined = torch.cat([part.to(parts[0].device) for part in parts], -1)
        return torch.unflatten(joined.index_select(-1, self._order), 0, self._batch)

    def _begin(self, batch: torch.Size) -> None:
        self._batch = batch
        self._latest.clear()

    def _keep(self, mlp: Mlp, read: Callable[[Inputs], Tensor], inputs: Inputs, _: Tensor) -> None:
        self._latest[mlp] = read(inputs).detach()


def dial_reading(circuit: Circuit, activations: Tensor) -> Tensor:
    """The mean of the circuit's neurons, each scaled so that the contrast is 0 and the mark is 1.

    The last axis of `activations` follows `circuit.neurons`. Neurons with no gap are left out.
    """
    if not circuit.has_dial:
        raise SteeringError(
            "This circuit has no dial: no neuron has different `at_mark` and `at_contrast` values. "
            "`emdash-guard mine` measures them."
        )
    origin, weight = torch.tensor(circuit.dial_terms, device=activations.device).T
    return torch.matmul(activations.float() - origin, weight)


def require_fired(silent_layers: Collection[int]) -> None:
    if silent_layers:
        raise SteeringError(
            f"The hook on layer {min(silent_layers)} did not fire. Either the model did not run, "
            "or it runs through fused or compiled code that bypasses its MLP modules."
        )


def _affine_changes(
    clamps: Mapping[Neuron, float], scales: Mapping[Neuron, float], strength: float
) -> dict[Neuron, tuple[float, float]]:
    if not 0 <= strength <= 1:
        raise SteeringError(f"The strength must be from 0 to 1, not {strength}.")
    if both := clamps.keys() & scales.keys():
        raise SteeringError(f"Neuron {both.pop()} cannot be both clamped and scaled.")
    kept = 1.0 - strength
    return {neuron: (kept, strength * value) for neuron, value in clamps.items()} | {
        neuron: (kept + strength * factor, 0.0) for neuron, factor in scales.items()
    }
