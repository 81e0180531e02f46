"""Reading chosen neurons, and the dial, while a transformers model runs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Inputs, Mlp
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.edit import require_fired


class Reader:
    """Reads chosen neurons inside its `with` block, as they are before any edit changes them."""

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
