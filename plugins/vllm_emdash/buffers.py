"""The device buffers through which a worker controls its mutes and reads from them.

A mute is the module that edits a circuit's neurons in one layer (see `neurons`). Compiled code and
CUDA graphs run no Python, so a mute can only read and write tensors that stay at a fixed address.
It reads each token's strength, and it writes its activations and the number of tokens that it saw.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.steering.circuit import Circuit

if TYPE_CHECKING:  # vLLM's front end imports this module, and does not need the model's code
    from vllm_emdash.neurons import Mute


class Strengths:
    """How strongly the circuit applies to each token of a step, from 0 (off) to 1 (on).

    vLLM keeps each running request in a numbered slot, and a slot has one strength.
    """

    def __init__(self, slots: int, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self.per_token = torch.zeros(tokens, dtype=dtype, device=device)
        self._per_slot = np.zeros(slots, dtype=np.float32)
        self._uploaded = self._per_slot[:0]

    def admit(self, slot: int, strength: float) -> None:
        self._per_slot[slot] = strength

    def lay_out(self, slots: NDArray[np.integer], token_counts: NDArray[np.integer]) -> None:
        """Fill the buffer for one step. Most decode steps repeat the last one and need no copy."""
        wanted = np.repeat(self._per_slot[slots], token_counts)
        if not np.array_equal(wanted, self._uploaded[: len(wanted)]):
            upload(torch.from_numpy(wanted), self.per_token[: len(wanted)])
            self._uploaded = wanted


def upload(values: Tensor, target: Tensor) -> None:
    """Copy to the device without waiting for earlier steps that may still be running there."""
    values = values.to(target.dtype)
    target.copy_(values.pin_memory() if target.is_cuda else values, non_blocking=True)


class BypassCheck:
    """Checks that vLLM's forward passes really run every mute, on all of a step's tokens.

    vLLM's models have many fast paths that read a projection's weight directly, or give a layer
    only some of the tokens. They depend on the model family, the GPU and the batch size, so no list
    of options could cover them. Instead, each mute records how many tokens it was given. Reading
    those counts waits for the device, so each kind of step is checked only once.
    """

    def __init__(self, mutes: Sequence["Mute"], remedy: str) -> None:
        self._mutes, self._remedy = [mute for mute in mutes if mute.neurons], remedy
        self._checked: set[Hashable] = set()
        self._waiting: tuple[Hashable, int] | None = None

    def before_step(self, kind: Hashable, tokens: int) -> None:
        """Expect each mute to see at least `tokens`. Steps of the same `kind` run the same code."""
        self.after_step()  # a pipeline stage that does not sample has no earlier chance
        if self._mutes and kind not in self._checked:
            self._waiting = kind, tokens
            for mute in self._mutes:
                mute.tokens_seen.zero_()

    def after_step(self) -> None:
        if self._waiting is None:
            return
        kind, tokens = self._waiting
        counts = torch.stack([mute.tokens_seen for mute in self._mutes]).flatten().tolist()
        for mute, count in zip(self._mutes, counts, strict=True):
            if count < tokens:
                raise SteeringError(
                    f"vLLM bypassed the circuit in layer {mute.neurons[0].layer}, which got "
                    f"{count} of a step's {tokens} tokens, so answers would not be steered. "
                    f"{self._remedy}"
                )
        self._checked.add(kind)
        self._waiting = None

    def before_capture(self) -> None:
        """Check every kind of step again, since a captured CUDA graph may take another path."""
        self.after_step()
        self._checked.clear()


class DialReader:
    """Computes the dial from the activations that the mutes copy to a buffer at every step.

    `sum_over_ranks` adds a tensor up over the tensor-parallel workers.
    """

    def __init__(
        self,
        circuit: Circuit,
        mutes: Sequence["Mute"],
        strengths: Tensor,
        sum_over_ranks: Callable[[Tensor], Tensor] = lambda own: own,
    ) -> None:
        self._sum_over_ranks, device = sum_over_ranks, strengths.device
        self._buffers = [torch.zeros(len(strengths), len(m.neurons), device=device) for m in mutes]
        for mute, buffer in zip(mutes, self._buffers, strict=True):
            mute.readings = buffer if mute.neurons else None
        own = [circuit.addresses.index(neuron) for mute in mutes for neuron in mute.neurons]
        self._columns = torch.tensor(own, dtype=torch.long, device=device)
        self._origins, self._weights = torch.tensor(circuit.dial_terms, device=device).T
        # A dense neuron lives on one rank and an expert's neuron on all, so the sum is averaged.
        held = torch.zeros(1, len(self._weights), device=device).index_fill_(1, self._columns, 1)
        self._holders = sum_over_ranks(held)

    def read(self, positions: Tensor) -> Tensor:
        """A row for each of these tokens of the latest step: the dial, then each activation."""
        own = torch.cat([buffer.index_select(0, positions) for buffer in self._buffers], 1)
        activations = own.new_zeros(len(own), len(self._weights)).index_copy_(1, self._columns, own)
        activations = self._sum_over_ranks(activations) / self._holders
        dial = ((activations - self._origins) * self._weights).sum(1, keepdim=True)
        return torch.cat([dial, activations], 1)
