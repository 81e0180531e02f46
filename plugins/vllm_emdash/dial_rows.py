"""The dial on the device: each mute copies its neurons to a buffer, and a step gathers its rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from emdash_guard.steering.circuit import Circuit
from vllm_emdash.dense import DenseMute
from vllm_emdash.experts import ExpertMute


class DialRows:
    """`add_ranks` sums a tensor over the tensor-parallel workers."""

    def __init__(
        self,
        circuit: Circuit,
        mutes: Sequence[DenseMute | ExpertMute],
        strengths: Tensor,
        add_ranks: Callable[[Tensor], Tensor] = lambda own: own,
    ) -> None:
        self._add_ranks, device = add_ranks, strengths.device
        # Fixed, so that compiled code and CUDA graphs go on writing to them.
        self._buffers = [torch.zeros(len(strengths), len(m.neurons), device=device) for m in mutes]
        for mute, buffer in zip(mutes, self._buffers, strict=True):
            mute.readings = buffer if mute.neurons else None
        own = [circuit.addresses.index(neuron) for mute in mutes for neuron in mute.neurons]
        self._places = torch.tensor(own, dtype=torch.long, device=device)
        self._origins, self._weights = torch.tensor(circuit.dial_terms, device=device).T
        # Some neurons are held by one rank, and an expert's are held by all.
        held = torch.zeros(1, len(self._weights), device=device).index_fill_(1, self._places, 1)
        self._holders = add_ranks(held)

    def read(self, positions: Tensor) -> Tensor:
        """For these tokens of the latest step: the dial, then each neuron's activation."""
        own = torch.cat([buffer.index_select(0, positions) for buffer in self._buffers], 1)
        activations = own.new_zeros(len(own), len(self._weights)).index_copy_(1, self._places, own)
        activations = self._add_ranks(activations) / self._holders
        dial = ((activations - self._origins) * self._weights).sum(1, keepdim=True)
        return torch.cat([dial, activations], 1)
