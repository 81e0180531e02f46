"""Where each architecture keeps a layer's neurons, and how to watch and change them.

Dense and expert layers share one form: at a position, a layer runs a few experts, each with a row
of neurons. A dense layer always runs its only one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from emdash_guard.errors import SteeringError
from emdash_guard.model.shape import Neuron

Inputs = tuple[Tensor, ...]
"""What a layer's activations are computed from. Each tensor starts with the same position axes."""
Watcher = Callable[[Inputs, Tensor], None]
"""Gets a layer's inputs, and the tensor whose gradient `Layer.gradients` needs."""


class Layer(ABC):
    """The neurons of one MLP."""

    @abstractmethod
    def watch(self, watcher: Watcher) -> list[RemovableHandle]:
        """Call `watcher` in every forward pass, ahead of any change."""

    @abstractmethod
    def change(
        self, neurons: Sequence[Neuron], scale: Tensor, offset: Tensor, fired: Callable[[], None]
    ) -> RemovableHandle:
        """Replace each neuron's value v with scale * v + offset."""

    @abstractmethod
    def reader(self, neurons: Sequence[Neuron]) -> Callable[[Inputs], Tensor]:
        """A function from inputs to these neurons' activations, [..., neurons]."""

    @abstractmethod
    def activations(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The experts run, [positions, run], and their activations, [positions, run, neurons]."""

    @abstractmethod
    def gradients(self, inputs: Inputs, watched_gradient: Tensor) -> Tensor:
        """The gradient at each of `activations`."""

    @abstractmethod
    def directions(self) -> Tensor:
        """What each neuron writes per unit of activation, [experts, neurons, hidden]. A view."""


class DenseLayer(Layer):
    def __init__(self, down: nn.Module, width: int, transposed: bool) -> None:
        self._down, self._width, self._transposed = down, width, transposed

    def watch(self, watcher: Watcher) -> list[RemovableHandle]:
        def hook(_: nn.Module, args: Inputs) -> None:
            watcher(args[:1], args[0])

        return [self._down.register_forward_pre_hook(hook, prepend=True)]

    def change(
        self, neurons: Sequence[Neuron], scale: Tensor, offset: Tensor, fired: Callable[[], None]
    ) -> RemovableHandle:
        indices = [neuron.index for neuron in neurons]
        # Full-width vectors make a step one fused operation, which is exact for other neurons.
        affine = torch.stack([torch.ones(self._width), torch.zeros(self._width)])
        affine[:, indices] = torch.stack([scale, offset])

        def hook(_: nn.Module, args: Inputs) -> Inputs:
            nonlocal affine
            fired()
            affine = affine.to(args[0])
            return (torch.addcmul(affine[1], args[0], affine[0]), *args[1:])

        return self._down.register_forward_pre_hook(hook)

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
        weight = plain_weight(self._down, "weight")
        return (weight if self._transposed else weight.T)[None]


class ExpertLayer(Layer):
    """Fused experts have no module per expert to hook, so their neurons are computed again."""

    def __init__(self, mlp: Any) -> None:
        self._mlp, self._experts = mlp, mlp.experts

    @abstractmethod
    def _projections(self) -> tuple[Tensor, Tensor | None]:
        """Views of the gate and up weights, [experts, neurons, 2, hidden], and of their biases."""

    @abstractmethod
    def _combine(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def watch(self, watcher: Watcher) -> list[RemovableHandle]:
        batch_shape = torch.Size()

        def note_shape(_: nn.Module, args: Inputs) -> None:
            nonlocal batch_shape
            batch_shape = args[0].shape[:-1]

        def hook(_: nn.Module, args: Inputs, output: Tensor) -> None:
            watcher(tuple(arg.reshape(*batch_shape, -1) for arg in args), output)

        return [
            self._mlp.register_forward_pre_hook(note_shape),
            self._experts.register_forward_hook(hook, prepend=True),
        ]

    def change(
        self, neurons: Sequence[Neuron], scale: Tensor, offset: Tensor, fired: Callable[[], None]
    ) -> RemovableHandle:
        evaluate = self._evaluator(neurons)
        directions = self.directions()[_addresses(neurons)].float()
        slope, offset = (scale - 1).to(directions), offset.to(directions)

        def hook(_: nn.Module, args: Inputs, output: Tensor) -> Tensor:
            fired()
            routing, values = evaluate(args)
            difference = routing * torch.addcmul(offset, values, slope)
            return (output + difference @ directions).to(output.dtype)

        handle: RemovableHandle = self._experts.register_forward_hook(hook)
        return handle

    def reader(self, neurons: Sequence[Neuron]) -> Callable[[Inputs], Tensor]:
        evaluate = self._evaluator(neurons)
        return lambda inputs: torch.mul(*evaluate(inputs))

    def activations(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        hidden, routed, routing = inputs
        weights, biases = self._projections()

        def values(expert: int, rows: Tensor) -> Tensor:
            return self._values(rows, weights[expert], None if biases is None else biases[expert])

        return routed, self._per_expert(values, hidden, routed) * routing[..., None].float()

    def gradients(self, inputs: Inputs, watched_gradient: Tensor) -> Tensor:
        directions = self.directions()
        return self._per_expert(
            lambda expert, rows: rows @ directions[expert].T, watched_gradient, inputs[1]
        )

    def _per_expert(
        self, compute: Callable[[int, Tensor], Tensor], rows: Tensor, routed: Tensor
    ) -> Tensor:
        result = rows.new_zeros(*routed.shape, self.directions().shape[1], dtype=torch.float32)
        for expert in routed.unique().tolist():
            positions, slots = torch.where(routed == expert)
            result[positions, slots] = compute(expert, rows[positions]).float()
        return result

    def _evaluator(self, neurons: Sequence[Neuron]) -> Callable[[Inputs], tuple[Tensor, Tensor]]:
        """A function giving each neuron's routing weight (0 where not routed) and its value."""
        at = _addresses(neurons)
        all_weights, all_biases = self._projections()
        weights, biases = all_weights[at], None if all_biases is None else all_biases[at]
        experts = at[0].to(weights.device)

        def evaluate(inputs: Inputs) -> tuple[Tensor, Tensor]:
            hidden, routed, routing = inputs
            own_routing = ((routed[..., None] == experts) * routing[..., None]).sum(-2)
            return own_routing.float(), self._values(hidden, weights, biases)

        return evaluate

    def _values(self, hidden: Tensor, weights: Tensor, biases: Tensor | None) -> Tensor:
        flat_biases = None if biases is None else biases.flatten().to(hidden.dtype)
        both = nn.functional.linear(hidden, weights.flatten(0, 1), flat_biases)
        return self._combine(both[..., 0::2], both[..., 1::2]).float()


class GptOssLayer(ExpertLayer):
    def __init__(self, mlp: Any) -> None:
        if "mxfp4" in f"{type(mlp).__name__}{type(mlp.experts).__name__}".casefold():
            raise SteeringError(
                "This model's experts are packed as MXFP4, which bypasses every hook. Load it with "
                "quantization_config=Mxfp4Config(dequantize=True), or mute it with "
                "`emdash-guard export`, which keeps it packed."
            )
        super().__init__(mlp)

    def directions(self) -> Tensor:
        return plain_weight(self._experts, "down_proj")

    def _projections(self) -> tuple[Tensor, Tensor | None]:
        weights = plain_weight(self._experts, "gate_up_proj").mT.unflatten(1, (-1, 2))
        return weights, plain_weight(self._experts, "gate_up_proj_bias").unflatten(1, (-1, 2))

    def _combine(self, gate: Tensor, up: Tensor) -> Tensor:
        value: Tensor = self._experts._apply_gate(torch.stack([gate, up], -1).flatten(-2))
        return value


class Qwen3MoeLayer(ExpertLayer):
    def directions(self) -> Tensor:
        return plain_weight(self._experts, "down_proj").mT

    def _projections(self) -> tuple[Tensor, Tensor | None]:
        weights = plain_weight(self._experts, "gate_up_proj")
        return weights.unflatten(1, (2, -1)).transpose(1, 2), None

    def _combine(self, gate: Tensor, up: Tensor) -> Tensor:
        value: Tensor = self._experts.act_fn(gate) * up
        return value


def plain_weight(module: nn.Module, name: str) -> Tensor:
    """A parameter whose numbers are the ones that the module computes with."""
    weight = getattr(module, name, None)
    if hasattr(module, "base_layer"):
        problem = "has an unmerged adapter. Call merge_and_unload() first"
    elif not isinstance(weight, Tensor) or not weight.is_floating_point() or weight.itemsize < 2:
        problem = "is quantised. Load the unquantised checkpoint"
    elif weight.is_meta:
        problem = "is offloaded. Give the model enough memory to hold every layer"
    else:
        return weight.detach()
    raise SteeringError(f"Cannot read the weights of {type(module).__name__}: it {problem}.")


def _addresses(neurons: Sequence[Neuron]) -> tuple[Tensor, Tensor]:
    experts, indices = torch.tensor([(neuron.expert, neuron.index) for neuron in neurons]).T
    return experts, indices
