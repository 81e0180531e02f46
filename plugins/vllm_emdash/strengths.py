"""Each token's strength, in one buffer that compiled code and CUDA graphs keep reading."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Strengths:
    def __init__(self, slots: int, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self.per_token = torch.zeros(tokens, dtype=dtype, device=device)
        self._per_slot = np.zeros(slots, dtype=np.float32)
        self._uploaded = self._per_slot[:0]

    def admit(self, slot: int, strength: float) -> None:
        self._per_slot[slot] = strength

    def lay_out(self, slots: NDArray[np.integer], token_counts: NDArray[np.integer]) -> None:
        """Fill the buffer for one step. Most decode steps repeat the last, and cost no copy."""
        wanted = np.repeat(self._per_slot[slots], token_counts)
        if not np.array_equal(wanted, self._uploaded[: len(wanted)]):
            upload(torch.from_numpy(wanted), self.per_token[: len(wanted)])
            self._uploaded = wanted


def upload(values: Tensor, target: Tensor) -> None:
    """Copy to the device without waiting. Earlier steps may still be running there."""
    values = values.to(target.dtype)
    target.copy_(values.pin_memory() if target.is_cuda else values, non_blocking=True)
