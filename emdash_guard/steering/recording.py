"""Every neuron's activation and attribution in one forward pass, a layer at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Inputs
from emdash_guard.steering.hooks import require_fired


@dataclass(frozen=True)
class LayerValues:
    """A value per neuron of one layer at each recorded position, on that layer's device.

    Only routed experts are held; every other neuron's value is 0. A dense layer is one expert.
    """

    layer: int
    expert_count: int
    experts: Tensor
    """[positions, routed]. Positions come in the order of `where.nonzero()`."""
    values: Tensor
    """[positions, routed, neurons], in float32."""

    def total(self) -> Tensor:
        """The sum over positions, [experts, neurons]."""
        return self.totals(torch.zeros_like(self.experts[:, 0]), 1)[0]

    def totals(self, groups: Tensor, count: int) -> Tensor:
        """Sums within groups, [count, experts, neurons]. `groups` numbers each position.

        For sums per sequence, pass `where.nonzero()[:, 0]`.
        """
        rows = groups.to(self.experts)[:, None] * self.expert_count + self.experts
        sums = self.values.new_zeros(count * self.expert_count, self.values.shape[-1])
        sums.index_add_(0, rows.flatten(), self.values.flatten(0, 1))
        return sums.view(count, self.expert_count, -1)

    def squared(self) -> "LayerValues":
        return replace(self, values=self.values.square())


class Recording:
    """What `record` kept of a forward pass."""

    def __init__(self, model: Layout, where: Tensor, gradients: bool) -> None:
        self._model, self._where, self._gradients = model, where.bool(), gradients
        self._inputs: dict[int, Inputs] = {}
        self._watched: dict[int, Tensor] = {}

    def activations(self) -> Iterator[LayerValues]:
        """An expert's activation includes its routing weight."""
        require_fired(set(range(self._model.shape.layers)) - self._inputs.keys())
        for number, layer in enumerate(self._model.layers):
            experts, values = layer.activations(self._inputs[number])
            yield LayerValues(number, self._model.shape.grid[1], experts, values)

    def attributions(self, scalar: Tensor, keep_graph: bool = False) -> Iterator[LayerValues]:
        """Activation x gradient of `scalar`: to first order, what muting there would take off it.

        Sequences do not affect each other, so sum their scalars and group the result by sequence.
        `keep_graph` allows another call. Ignore the values of neurons that are being steered.
        """
        require_fired(set(range(self._model.shape.layers)) - self._watched.keys())
        watched = [self._watched[number] for number in sorted(self._watched)]
        return self._products(torch.autograd.grad(scalar, watched, retain_graph=keep_graph))

    def keep(self, layer: int, inputs: Inputs, watched: Tensor) -> None:
        if layer in self._inputs or inputs[0].shape[:-1] != self._where.shape:
            raise SteeringError("A recording takes one forward pass, with the shape of `where`.")
        self._inputs[layer] = tuple(self._chosen(tensor.detach()) for tensor in inputs)
        if self._gradients:
            # Starts the graph here when the weights are frozen.
            self._watched[layer] = watched if watched.requires_grad else watched.requires_grad_()

    def _products(self, gradients: tuple[Tensor, ...]) -> Iterator[LayerValues]:
        for found, gradient in zip(self.activations(), gradients, strict=True):
            layer, inputs = self._model.layers[found.layer], self._inputs[found.layer]
            slopes = layer.gradients(inputs, self._chosen(gradient))
            yield replace(found, values=found.values * slopes)

    def _chosen(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(*self._where.shape, -1)[self._where.to(tensor.device)]


@contextmanager
def record(model: Layout, where: Tensor, gradients: bool = False) -> Iterator[Recording]:
    """Record the one forward pass made in the block, at the true positions of `where`.

    `where` is [batch, positions]. With `gradients`, compute the scalar inside the block too.
    """
    recording = Recording(model, where, gradients)
    with ExitStack() as hooks, torch.set_grad_enabled(gradients):
        for number, layer in enumerate(model.layers):
            for handle in layer.watch(partial(recording.keep, number)):
                hooks.enter_context(handle)
        yield recording
