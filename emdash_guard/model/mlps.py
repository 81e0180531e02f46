"""How to watch and change the neurons of a dense MLP, and of a layer's routed experts.

Both share one form: at a position, an MLP runs a few experts, each with a row of neurons. A dense
MLP always runs its only one. Positions are those of a whole batch, one sequence after another.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.pytorch_utils import Conv1D

from emdash_guard.errors import SteeringError
from emdash_guard.model.shape import Neuron

Inputs = tuple[Tensor, ...]
"""What activations are computed from. Each tensor has a row for each position."""
Watcher = Callable[[Inputs, Tensor], None]
"""Gets an MLP's inputs, and the tensor whose gradient `Mlp.gradients` needs."""


class Mlp(ABC):
    width: int
    experts: int | None = None

    def __init__(self, layer: int, module: Any) -> None:
        self.layer = layer
        self.module = module
        """Its output is what the neurons write: the down projection, or all the experts."""

    @abstractmethod
    def watch(self, watcher: Watcher) -> RemovableHandle:
        """Call `watcher` in every forward pass, before any edit applies."""

    @abstractmethod
    def change(
        self, neurons: Sequence[Neuron], scale: Tensor, offset: Tensor, fired: Callable[[], None]
    ) -> RemovableHandle:
        """Replace each neuron's value v with scale * v + offset."""

    @abstractmethod
    def reader(self, neurons: Sequence[Neuron]) -> Callable[[Inputs], Tensor]:
        """A function from inputs to these neurons' activations, [positions, neurons]."""

    @abstractmethod
    def activations(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The experts run, [positions, run], and their activations, [positions, run, neurons]."""

    @abstractmethod
    def gradients(self, inputs: Inputs, watched_gradient: Tensor) -> Tensor:
        """The gradient at each of `activations`."""

    @abstractmethod
    def directions(self) -> Tensor:
        """What each neuron writes per unit of activation, [experts, neurons, hidden]. A view."""

    @abstractmethod
    def explains(self, args: Inputs, output: Tensor) -> bool:
        """Whether a call of `module` gave what its activations and directions imply."""

    def terms(self, output: Tensor) -> Tensor:
        """An output of `module` as the terms that the model adds up, [terms, positions, size]."""
        return output.reshape(1, -1, output.shape[-1])


class DenseMlp(Mlp):
    def __init__(self, layer: int, down: nn.Module, ups: Sequence[nn.Module]) -> None:
        super().__init__(layer, down)
        self.ups = ups
        """The projections that its neurons are computed from."""
        self.width = linear_sizes(down)[0]

    def watch(self, watcher: Watcher) -> RemovableHandle:
        def hook(_: nn.Module, args: Inputs) -> None:
            watcher((args[0].flatten(0, -2),), args[0])

        handle: RemovableHandle = self.module.register_forward_pre_hook(hook, prepend=True)
        return handle

    def change(
        self, neurons: Sequence[Neuron], scale: Tensor, offset: Tensor, fired: Callable[[], None]
    ) -> RemovableHandle:
        indices = [neuron.index for neuron in neurons]
        # Full-width vectors make a step one fused operation, which is exact for other neurons.
        affine = torch.stack([torch.ones(self.width), torch.zeros(self.width)])
        affine[:, indices] = torch.stack([scale, offset])

        def hook(_: nn.Module, args: Inputs) -> Inputs:
            nonlocal affine
            fired()
            affine = affine.to(args[0])
            return (torch.addcmul(affine[1], args[0], affine[0]), *args[1:])

        handle: RemovableHandle = self.module.register_forward_pre_hook(hook)
        return handle

    def reader(self, neurons: Sequence[Neuron]) -> Callable[[Inputs], Tensor]:
        indices = torch.tensor([neuron.index for neuron in neurons])

        def read(inputs: Inputs) -> Tensor:
            nonlocal indices
            indices = indices.to(inputs[0].device)
            return inputs[0].index_select(-1, indices).float()

        return read

    def activations(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        [values] = inputs
        return values.new_zeros(len(values), 1, dtype=torch.long), values[:, None].float()

    def gradients(self, inputs: Inputs, watched_gradient: Tensor) -> Tensor:
        return watched_gradient[:, None].float()

    def directions(self) -> Tensor:
        return by_output(self.module, plain_weight(self.module, "weight")).T[None]

    def explains(self, args: Inputs, output: Tensor) -> bool:
        # Hooks need no weights, so a quantised or adapted projection can still be steered.
        if _unreadable(self.module, "weight"):
            return True
        bias = self.module.bias
        return alike(args[0] @ self.directions()[0] + (0 if bias is None else bias), output)


class Experts(Mlp):
    """Experts in transformers' common form, whose attributes say how their weights are laid out.

    They have no module each to hook, so the neurons that are wanted are computed again.
    """

    experts: int

    def __init__(self, layer: int, module: Any) -> None:
        super().__init__(layer, module)
        self.experts, self.width, self.hidden = self.by_neuron(module.down_proj).shape
        self.up_name = "gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj"
        self.has_bias = getattr(module, "has_bias", False)

    @property
    def transposed(self) -> bool:
        """Whether a weight is [experts, inputs, outputs]."""
        return bool(self.module.is_transposed)

    @property
    def interleaved(self) -> bool:
        """Whether each neuron's gate and up rows are side by side."""
        return not self.module.is_concatenated

    def by_neuron(self, down: Tensor) -> Tensor:
        """A view of down weights as [..., neurons, hidden]."""
        return down if self.transposed else down.mT

    def up_rows(self, parameter: str, tensor: Tensor) -> Tensor:
        """A view of one expert's part of a parameter as [neurons, gate and up, ...]."""
        rows = tensor.T if self.transposed and parameter == self.up_name else tensor
        if self.interleaved:
            return torch.unflatten(rows, 0, (self.width, -1))
        return torch.unflatten(rows, 0, (-1, self.width)).transpose(0, 1)

    def activation(self, pairs: Tensor) -> Tensor:
        """The model's own activation, from [..., neurons, gate and up] to [..., neurons]."""
        rows = (pairs if self.interleaved else pairs.mT).flatten(-2)
        # transformers' kernels call these two, whatever the family.
        activate = self.module._apply_gate if pairs.shape[-1] == 2 else self.module.act_fn
        values: Tensor = activate(rows.flatten(0, -2))
        return values.reshape(pairs.shape[:-1])

    def watch(self, watcher: Watcher) -> RemovableHandle:
        def hook(_: nn.Module, args: Inputs, output: Tensor) -> None:
            watcher(self._inputs(args), output)

        handle: RemovableHandle = self.module.register_forward_hook(hook, prepend=True)
        return handle

    def change(
        self, neurons: Sequence[Neuron], scale: Tensor, offset: Tensor, fired: Callable[[], None]
    ) -> RemovableHandle:
        evaluate = self._evaluator(neurons)
        directions = self.directions()[_addresses(neurons)].float()
        slope, offset = (scale - 1).to(directions), offset.to(directions)

        def hook(_: nn.Module, args: Inputs, output: Tensor) -> Tensor:
            fired()
            routing, values = evaluate(self._inputs(args))
            difference = (routing * torch.addcmul(offset, values, slope)).sum(1)
            changed = output.clone(memory_format=torch.contiguous_format)
            self.terms(changed)[0].add_(difference @ directions)
            return changed

        handle: RemovableHandle = self.module.register_forward_hook(hook)
        return handle

    def reader(self, neurons: Sequence[Neuron]) -> Callable[[Inputs], Tensor]:
        evaluate = self._evaluator(neurons)
        return lambda inputs: torch.mul(*evaluate(inputs)).sum(1)

    def activations(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        hidden, routed, routing = inputs
        values = _per_expert(
            lambda e, rows: self._values(rows, *self._projections(e)), hidden, routed
        )
        return routed, values * routing[..., None].float()

    def gradients(self, inputs: Inputs, watched_gradient: Tensor) -> Tensor:
        directions = self.directions()
        return _per_expert(
            lambda expert, rows: rows @ directions[expert].T, watched_gradient[:, None], inputs[1]
        )

    def directions(self) -> Tensor:
        return self.by_neuron(plain_weight(self.module, "down_proj"))

    def explains(self, args: Inputs, output: Tensor) -> bool:
        inputs, directions = self._inputs(args), self.directions()
        routed, activations = self.activations(inputs)
        written = _per_expert(
            lambda e, rows: rows.to(directions) @ directions[e], activations, routed
        )
        if self.has_bias:
            written += inputs[2][..., None] * self.module.down_proj_bias[routed]
        return alike(written.sum(1), self.terms(output).sum(0))

    def _inputs(self, args: Inputs) -> Inputs:
        """Hidden states [positions, 1 or run, hidden], then the experts run and their weights."""
        hidden, routed, routing = args
        return hidden.flatten(0, -2)[:, None], routed.flatten(0, -2), routing.flatten(0, -2)

    def _projections(self, expert: int) -> tuple[Tensor, Tensor]:
        """One expert's weights, [neurons, gate and up, hidden], and their biases."""

        def rows(name: str) -> Tensor:
            return self.up_rows(name, plain_weight(self.module, name)[expert])

        weights = rows(self.up_name)
        biases = (
            rows(f"{self.up_name}_bias") if self.has_bias else weights.new_zeros(weights.shape[:2])
        )
        return weights, biases

    def _evaluator(self, neurons: Sequence[Neuron]) -> Callable[[Inputs], tuple[Tensor, Tensor]]:
        """A function giving each neuron's routing weight (0 where not routed) and its value."""
        own = [[part[n.index] for part in self._projections(n.expert or 0)] for n in neurons]
        weights, biases = map(torch.stack, zip(*own, strict=True))
        experts = _addresses(neurons)[0].to(weights.device)

        def evaluate(inputs: Inputs) -> tuple[Tensor, Tensor]:
            hidden, routed, routing = inputs
            own_routing = (routed[..., None] == experts) * routing[..., None]
            return own_routing.float(), self._values(hidden, weights, biases)

        return evaluate

    def _values(self, hidden: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
        rows = nn.functional.linear(
            hidden, weights.flatten(0, 1), biases.flatten().to(hidden.dtype)
        )
        return self.activation(rows.unflatten(-1, weights.shape[:2])).float()


class InputWeightedExperts(Experts):
    """Each expert gets every position times its routing weight, and so zeros where not routed."""

    transposed, interleaved = True, False

    def activation(self, pairs: Tensor) -> Tensor:
        values: Tensor = self.module.act_fn(pairs[..., 0]) * pairs[..., 1]
        return values

    def terms(self, output: Tensor) -> Tensor:
        return output.reshape(self.experts, -1, output.shape[-1])

    def _inputs(self, args: Inputs) -> Inputs:
        hidden = self.terms(args[0]).transpose(0, 1)
        used = hidden.any(-1)
        routing, routed = used.float().topk(max(1, int(used.sum(-1).max())))
        return hidden.take_along_dim(routed[..., None], 1), routed, routing


def linear_sizes(module: Any) -> tuple[int, int]:
    """A projection's inputs and outputs, even if quantised or adapted. Zeros for other modules."""
    if isinstance(module, Conv1D):
        return module.nx, module.nf
    return getattr(module, "in_features", 0), getattr(module, "out_features", 0)


def by_output(linear: nn.Module, weight: Tensor) -> Tensor:
    """A view of a projection's weight as [outputs, inputs]."""
    return weight.T if isinstance(linear, Conv1D) else weight


def alike(computed: Tensor, actual: Tensor) -> bool:
    """Equal but for rounding, which in bfloat16 reaches a few parts in a hundred."""
    return bool((computed.float() - actual.float()).norm() <= 0.05 * actual.float().norm())


def plain_weight(module: nn.Module, name: str) -> Tensor:
    """A parameter whose numbers are the ones that the module computes with."""
    if problem := _unreadable(module, name):
        raise SteeringError(f"Cannot read the weights of {type(module).__name__}: it {problem}.")
    weight: Tensor = getattr(module, name).detach()
    return weight


def _unreadable(module: nn.Module, name: str) -> str | None:
    weight = getattr(module, name, None)
    if hasattr(module, "base_layer"):
        return "has an unmerged adapter. Call merge_and_unload() first"
    if not isinstance(weight, Tensor) or not weight.is_floating_point() or weight.itemsize < 2:
        return "is quantised. Load the unquantised checkpoint"
    if weight.is_meta:
        return "is offloaded. Give the model enough memory to hold every layer"
    return None


def _per_expert(compute: Callable[[int, Tensor], Tensor], rows: Tensor, routed: Tensor) -> Tensor:
    """`rows` are [positions, 1 or run, ...], and the result is [positions, run, ...] in float32."""
    rows = rows.expand(*routed.shape, -1)
    size = compute(0, rows[:0, 0]).shape[-1]
    result = rows.new_zeros(*routed.shape, size, dtype=torch.float32)
    for expert in routed.unique().tolist():
        at = torch.where(routed == expert)
        result[at] = compute(expert, rows[at]).float()
    return result


def _addresses(neurons: Sequence[Neuron]) -> tuple[Tensor, Tensor]:
    experts, indices = torch.tensor([(neuron.expert, neuron.index) for neuron in neurons]).T
    return experts, indices
