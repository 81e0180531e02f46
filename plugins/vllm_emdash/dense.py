"""Steering a dense layer's neurons token by token, on the way into its down projection."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.steering.circuit import CircuitNeuron


class DenseMute(nn.Module):
    """Elementwise over the whole width, so torch.compile folds it into the activation's kernel."""

    chosen: Tensor
    clamps: Tensor
    scales: Tensor
    strengths: Tensor
    indices: Tensor
    readings: Tensor | None
    tokens_seen: Tensor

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
        self.register_buffer("tokens_seen", self.indices.new_zeros(1), persistent=False)

    def forward(self, activations: Tensor) -> Tensor:
        """`activations` are [tokens, width], or [1, tokens, width]."""
        tokens = activations.shape[-2]
        self.tokens_seen.fill_(tokens)
        if self.readings is not None:
            self.readings[:tokens] = activations.index_select(-1, self.indices).flatten(0, -2)
        shares = self.strengths[:tokens, None] * self.chosen
        return torch.lerp(activations, self.clamps + self.scales * activations, shares)


def shard_of(neurons: int, rank: int, ranks: int) -> range:
    """The neurons that one tensor-parallel rank computes."""
    width = neurons // ranks
    return range(rank * width, (rank + 1) * width)


def mute_dense(
    down: Any, width: int, entries: Sequence[CircuitNeuron], strengths: Tensor
) -> DenseMute:
    """Attach a mute to vLLM's down projection. Its `neurons` are those that this rank holds."""
    # A projection that splits its own input gets every neuron.
    split = getattr(down, "input_is_parallel", False)
    shard = shard_of(width, *((down.tp_rank, down.tp_size) if split else (0, 1)))
    # Otherwise FP8 and NVFP4 models quantise the neurons as they compute them, ahead of the mute.
    down.requires_unquantized_input = True
    return attach(down, DenseMute(entries, shard, strengths))


def attach(down: nn.Module, mute: DenseMute) -> DenseMute:
    down.emdash_mute = mute
    down.register_forward_pre_hook(_run_mute)
    return mute


def _run_mute(down: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not isinstance(inputs[0], Tensor):
        raise SteeringError(
            "This model's MLP quantises its neurons before they can be muted. Run `emdash-guard "
            "export` on the unquantised checkpoint, then quantise the result."
        )
    return (down.emdash_mute(inputs[0]), *inputs[1:])
