"""Steering a dense layer's neurons token by token, on the way into its down projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from emdash_guard.steering.circuit import CircuitNeuron


class DenseMute(nn.Module):
    """Elementwise over the whole width, so torch.compile folds it into the activation's kernel."""

    chosen: Tensor
    clamps: Tensor
    scales: Tensor
    strengths: Tensor
    indices: Tensor
    readings: Tensor | None

    def __init__(self, entries: Sequence[CircuitNeuron], shard: range, strengths: Tensor) -> None:
        super().__init__()
        own = [entry for entry in entries if entry.index in shard]
        self.neurons = [entry.neuron for entry in own]
        table = torch.zeros(3, len(shard))
        for entry in own:
            table[:, entry.index - shard.start] = torch.tensor([1, entry.clamp, entry.scale or 0])
        for name, values in zip(("chosen", "clamps", "scales"), table, strict=True):
            self.register_buffer(name, values.to(strengths, copy=True), persistent=False)
        self.register_buffer("strengths", strengths, persistent=False)
        indices = torch.tensor([entry.index - shard.start for entry in own]).long()
        self.register_buffer("indices", indices.to(strengths.device), persistent=False)
        self.register_buffer("readings", None, persistent=False)

    def forward(self, activations: Tensor) -> Tensor:
        """`activations` are [tokens, width], or [1, tokens, width]."""
        tokens = activations.shape[-2]
        if self.readings is not None:
            self.readings[:tokens] = activations.index_select(-1, self.indices).flatten(0, -2)
        shares = self.strengths[:tokens, None] * self.chosen
        return torch.lerp(activations, self.clamps + self.scales * activations, shares)


def shard_of(neurons: int, rank: int, ranks: int) -> range:
    """The neurons that one tensor-parallel rank computes."""
    width = neurons // ranks
    return range(rank * width, (rank + 1) * width)


def mute_dense(
    mlp: nn.Module, down: Any, width: int, entries: Sequence[CircuitNeuron], strengths: Tensor
) -> DenseMute:
    """Attach a mute to one of vLLM's MLPs. Its `neurons` are those that this rank holds."""
    # A projection that splits its own input gets every neuron.
    split = getattr(down, "input_is_parallel", False)
    shard = shard_of(width, *((down.tp_rank, down.tp_size) if split else (0, 1)))
    _keep_activations_unquantised(mlp)
    return attach(down, DenseMute(entries, shard, strengths))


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
