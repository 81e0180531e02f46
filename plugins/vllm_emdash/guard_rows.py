"""The guard's state for each of an engine's request slots, advanced on the device."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.steering.guard.modes import MODES
from emdash_guard.steering.guard.runner import PENALTY, Guard
from vllm_emdash.guard_kernel import guard_step
from vllm_emdash.strengths import upload

_BANS_AT_ONCE = 2048


class GuardRows:
    """Does what `Guard.advance` and `Guard.apply` do, in one launch over the banned tokens."""

    def __init__(self, guard: Guard, slots: int) -> None:
        self._guard = guard
        self._device = device = guard.masks.device
        self.guarded = np.zeros(slots, dtype=bool)
        # For each slot, how many tokens it was admitted with and its state after them.
        self._admitted = np.tile(np.array([0, guard.off], dtype=np.int32), (slots, 1))
        self._admitted_on_device = torch.tensor(self._admitted, device=device)
        self._states = torch.full((slots,), guard.off, dtype=torch.int32, device=device)
        self._stale = False
        masks = guard.masks.cpu().numpy()
        ends = np.cumsum([0, *masks.sum(1)])
        spans = np.stack([ends[:-1], ends[1:]], 1)[guard.mask_number.cpu().numpy()]
        self._ban_spans = torch.tensor(spans, dtype=torch.int32, device=device)
        self._bans = torch.tensor(masks.nonzero()[1], dtype=torch.int32, device=device)
        self._require_effect(masks.shape[1])

    def admit(self, slot: int, mode: str | None, tokens: Sequence[int], prompt_length: int) -> None:
        """`tokens` go past the prompt when a preempted request comes back."""
        state = self._guard.off
        if mode is not None:
            state = self._guard.start(mode, tokens[:prompt_length], tokens[prompt_length:])
        self._stale |= mode is not None or bool(self.guarded[slot])
        self.guarded[slot] = mode is not None
        self._admitted[slot] = len(tokens), state

    def flush(self) -> None:
        if self._stale:
            upload(torch.from_numpy(self._admitted), self._admitted_on_device)
            self._stale = False

    def apply(self, logits: Tensor, slots: Tensor, tokens: Tensor, positions: Tensor) -> None:
        """Change float32 `logits` in place. Each row was fed its token at its position."""
        guard = self._guard
        guard_step[(len(logits),)](
            *(logits, logits.stride(0), slots, tokens, positions),
            *(self._admitted_on_device, self._states, guard.off),
            *(guard.token_class, guard.next_state, guard.next_state.shape[1]),
            *(guard.pooled, guard.log_shares, self._ban_spans, self._bans),
            penalty=PENALTY,
            heirs=len(guard.heirs),
            pooled=len(guard.pooled),
            pool_block=triton.next_power_of_2(len(guard.pooled)),
            ban_block=_BANS_AT_ONCE,
            num_warps=8,
        )

    def _require_effect(self, width: int) -> None:
        """A kernel that cannot run here should stop the start-up, not the first request."""
        logits = torch.zeros(1, width, device=self._device)
        zero = torch.zeros(1, dtype=torch.long, device=self._device)
        self.admit(0, MODES[0], [0], 1)
        self.flush()
        self.apply(logits, zero, zero, zero)
        self.admit(0, None, [], 0)
        if not (logits < 0).any():
            raise SteeringError("The guard's kernel ran, and banned nothing.")
