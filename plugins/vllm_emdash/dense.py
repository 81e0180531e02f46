"""Muting a dense layer's neurons token by token, on the way into its down projection."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from emdash_guard.model.shape import Neuron


class DenseMute(nn.Module):
    """Elementwise over the whole width, so torch.compile folds it into the activation's kernel."""

    chosen: Tensor
    clamps: Tensor
    strengths: Tensor

    def __init__(self, clamps: Mapping[Neuron, float], shard: range, strengths: Tensor) -> None:
        super().__init__()
        self.neurons = [neuron for neuron in clamps if neuron.index in shard]
        chosen, values = torch.zeros(2, len(shard))
        for neuron in self.neurons:
            chosen[neuron.index - shard.start] = 1
            values[neuron.index - shard.start] = clamps[neuron]
        self.register_buffer("chosen", chosen.to(strengths, copy=True), persistent=False)
        self.register_buffer("clamps", values.to(strengths, copy=True), persistent=False)
        self.register_buffer("strengths", strengths, persistent=False)

    def forward(self, activations: Tensor) -> Tensor:
        """`activations` are [tokens, width], or [1, tokens, width]."""
        shares = self.strengths[: activations.shape[-2], None] * self.chosen
        return torch.lerp(activations, self.clamps, shares)


def shard_of(neurons: int, rank: int, ranks: int) -> range:
    """The neurons that one tensor-parallel rank computes."""
    width = neurons // ranks
    return range(rank * width, (rank + 1) * width)


def mute_dense(
    mlp: nn.Module, down: Any, width: int, clamps: Mapping[Neuron, float], strengths: Tensor
) -> list[Neuron]:
    """Attach a mute to one of vLLM's MLPs, and return the neurons that this rank holds."""
    # A projection that splits its own input gets every neuron.
    split = getattr(down, "input_is_parallel", False)
    shard = shard_of(width, *((down.tp_rank, down.tp_size) if split else (0, 1)))
    _keep_activations_unquantised(mlp)
    return attach(down, DenseMute(clamps, shard, strengths)).neurons


def attach(down: nn.Module, mute: DenseMute) -> DenseMute:
    down.emdash_mute = mute
    down.register_forward_pre_hook(_run_mute)
    return mute


def _run_mute(down: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (down.emdash_mute(inputs[0]), *inputs[1:])


class _PlainActivation(nn.Module):
    def __init__(self, act: nn.Module) -> None:
        super().__init__()
        self.act = act

    def forward(self, gate_and_up: Tensor, _down: nn.Module) -> Any:
        return self.act(gate_and_up)


def _keep_activations_unquantised(mlp: Any) -> None:
    """vLLM may fuse quantisation into the activation. Without that, the projection does its own."""
    for name, child in list(mlp.named_children()):
        if type(child).__name__ == "ActAndMulQuant":
            setattr(mlp, name, _PlainActivation(child.act))
