"""The guard's state for each of an engine's request slots, advanced on the device."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
from torch import Tensor
from torch.nn.functional import pad

from emdash_guard.errors import SteeringError
from emdash_guard.steering.guard.modes import MODES
from emdash_guard.steering.guard.runner import PENALTY, Guard
from vllm_emdash.guard_kernel import guard_step
from vllm_emdash.strengths import upload

_BANS_AT_ONCE = 2048
_HEAD = 4
_FIRST_WIDTH = 64
"""Records only ever double, since Triton compiles anew for a width that 16 does not divide."""


class GuardRows:
    """Does what `Guard.after` and `Guard.apply` do, in one launch over the banned tokens.

    A slot's record holds how many tokens it was admitted with, its state after them, the state
    whose bans hold for the next token, how many tokens to avoid there, and then those tokens.
    """

    def __init__(self, guard: Guard, slots: int) -> None:
        self._guard = guard
        self._device = device = guard.masks.device
        self.guarded = np.zeros(slots, dtype=bool)
        self._admitted = torch.zeros(slots, _FIRST_WIDTH, dtype=torch.int64, device=device)
        self._admitted[:, 1:3] = guard.off
        self._followed = torch.zeros(slots, dtype=torch.int64, device=device)
        self._staged: dict[int, list[int]] = {}
        masks = guard.masks.cpu().numpy()
        ends = np.cumsum([0, *masks.sum(1)])
        spans = np.stack([ends[:-1], ends[1:]], 1)[guard.mask_number.cpu().numpy()]
        self._ban_spans = torch.tensor(spans, dtype=torch.int32, device=device)
        self._bans = torch.tensor(masks.nonzero()[1], dtype=torch.int32, device=device)
        self._require_effect(masks.shape[1])

    def admit(
        self,
        slot: int,
        mode: str | None,
        tokens: Sequence[int],
        prompt_length: int,
        avoided: Sequence[int] = (),
        retries: bool = False,
    ) -> None:
        """`tokens` go past the prompt when a preempted or a rewound request comes back.

        `avoided` and `retries` are those of its `Draft`.
        """
        guard, was_guarded = self._guard, self.guarded[slot]
        self.guarded[slot] = bool(mode or avoided)
        if not (self.guarded[slot] or was_guarded):
            return
        state = ruling = guard.off
        if mode is not None:
            state = guard.start(mode, tokens[:prompt_length], tokens[prompt_length:])
            ruling = guard.retrying(state) if retries else state
        self._staged[slot] = [len(tokens), state, ruling, len(avoided), *avoided]

    def flush(self) -> None:
        while self._staged:
            slot, record = self._staged.popitem()
            while len(record) > (width := self._admitted.shape[1]):
                self._admitted = pad(self._admitted, (0, width))
            upload(torch.tensor(record, device="cpu"), self._admitted[slot, : len(record)])

    def apply(self, logits: Tensor, slots: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """Change float32 `logits` in place. Each row was fed its token at its position.

        Gives each row's highest logit among the dashes that it banned.
        """
        guard, highest = self._guard, logits.new_empty(len(logits))
        guard_step[(len(logits),)](
            *(logits, logits.stride(0), slots, tokens, positions),
            *(self._admitted, self._followed, guard.off),
            *(guard.token_class, guard.next_state, guard.next_state.shape[1]),
            *(guard.pooled, guard.log_shares, self._ban_spans, self._bans, highest),
            self._admitted.shape[1],
            penalty=PENALTY,
            pooled=len(guard.pooled),
            pool_block=triton.next_power_of_2(len(guard.pooled)),
            ban_block=_BANS_AT_ONCE,
            head=_HEAD,
            num_warps=8,
        )
        return highest

    def _require_effect(self, width: int) -> None:
        """A kernel that cannot run here should stop the start-up, not the first request."""
        logits = torch.zeros(1, width, device=self._device)
        zero = torch.zeros(1, dtype=torch.long, device=self._device)
        self.admit(0, MODES[0], [0], 1, retries=True)
        self.flush()
        self.apply(logits, zero, zero, zero)
        self.admit(0, None, [], 0)
        if not (logits < 0).any():
            raise SteeringError("The guard's kernel ran, and banned nothing.")
