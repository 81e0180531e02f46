"""Every neuron's activation and attribution in one forward pass, an MLP at a time."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Inputs, Mlp
from emdash_guard.model.shape import MlpShape
from emdash_guard.steering.hooks import require_fired


@dataclass(frozen=True)
class MlpValues:
    """A value per neuron of one MLP at each recorded position, on that MLP's device.

    Only routed experts are held; every other neuron's value is 0. A dense MLP is one expert.
    """

    mlp: MlpShape
    experts: Tensor
    """[positions, routed]. Positions come in the order of `where.nonzero()`."""
    values: Tensor
    """[positions, routed, neurons], in float32."""

    def total(self) -> Tensor:
        """The sum over positions, for the neurons in `mlp.span`."""
        return self.totals(torch.zeros_like(self.experts[:, 0]), 1)[0]

    def totals(self, groups: Tensor, count: int) -> Tensor:
        """Sums within groups, [count, neurons in `mlp.span`]. `groups` numbers each position.

        For sums per sequence, pass `where.nonzero()[:, 0]`.
        """
        experts = self.mlp.experts or 1
        rows = groups.to(self.experts)[:, None] * experts + self.experts
        sums = self.values.new_zeros(count * experts, self.mlp.width)
        sums.index_add_(0, rows.flatten(), self.values.flatten(0, 1))
        return sums.view(count, -1)


class Recording:
    """What `record` kept of a forward pass."""

    def __init__(self, layout: Layout, where: Tensor, gradients: bool, lowest: int) -> None:
        self._where, self._gradients = where.bool(), gradients
        shapes = zip(layout.mlps, layout.shape.mlps(), strict=True)
        self.mlps = {mlp: shape for mlp, shape in shapes if mlp.layer >= lowest}
        self._inputs: dict[Mlp, Inputs] = {}
        self._watched: dict[Mlp, Tensor] = {}

    def activations(self) -> Iterator[MlpValues]:
        """An expert's activation includes its routing weight."""
        require_fired([mlp.layer for mlp in self.mlps if mlp not in self._inputs])
        for mlp, shape in self.mlps.items():
            yield MlpValues(shape, *mlp.activations(self._inputs[mlp]))

    def attributions(self, scalar: Tensor, keep_graph: bool = False) -> Iterator[MlpValues]:
        """Activation x gradient of `scalar`: to first order, what muting there would take off it.

        Sequences do not affect each other, so sum their scalars and group the result by sequence.
        `keep_graph` allows another call. Ignore the values of neurons that are being steered.
        """
        require_fired([mlp.layer for mlp in self.mlps if mlp not in self._watched])
        watched = [self._watched[mlp] for mlp in self.mlps]
        return self._products(torch.autograd.grad(scalar, watched, retain_graph=keep_graph))

    def begin(self, batch: torch.Size) -> None:
        if self._inputs or batch != self._where.shape:
            raise SteeringError("A recording takes one forward pass, with the shape of `where`.")

    def keep(self, mlp: Mlp, inputs: Inputs, watched: Tensor) -> None:
        self._inputs[mlp] = tuple(self._chosen(tensor.detach()) for tensor in inputs)
        if self._gradients:
            # Starts the graph here when the weights are frozen.
            self._watched[mlp] = watched if watched.requires_grad else watched.requires_grad_()

    def _products(self, gradients: tuple[Tensor, ...]) -> Iterator[MlpValues]:
        for mlp, found, gradient in zip(self.mlps, self.activations(), gradients, strict=True):
            slopes = mlp.gradients(self._inputs[mlp], self._chosen(mlp.terms(gradient)[0]))
            yield replace(found, values=found.values * slopes)

    def _chosen(self, tensor: Tensor) -> Tensor:
        return tensor[self._where.flatten().to(tensor.device)]


@contextmanager
def record(
    layout: Layout, where: Tensor, gradients: bool = False, lowest: int = 0
) -> Iterator[Recording]:
    """Record the one forward pass made in the block, at the true positions of `where`.

    `where` is [batch, positions]. With `gradients`, compute the scalar inside the block too.
    Layers below `lowest` are left out.
    """
    recording = Recording(layout, where, gradients, lowest)
    with ExitStack() as hooks, torch.set_grad_enabled(gradients):
        hooks.enter_context(layout.on_pass(recording.begin))
        for mlp in recording.mlps:
            hooks.enter_context(mlp.watch(partial(recording.keep, mlp)))
        yield recording
