"""The guard on the device."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from emdash_guard.errors import SteeringError
from emdash_guard.steering.guard.modes import MODES
from emdash_guard.steering.guard.runner import PENALTY, Guard
from vllm_emdash.neurons import upload

# The guard's state for each of an engine's request slots, advanced on the device.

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


# One step of the guard for one row of logits.


@triton.jit  # type: ignore[untyped-decorator]
def guard_step(  # type: ignore[no-untyped-def]
    logits,
    row_stride,
    slots,
    tokens,
    positions,
    admitted,
    followed,
    off,
    token_class,
    next_state,
    classes,
    pool,
    log_shares,
    ban_spans,
    bans,
    highest,
    record,
    penalty: tl.constexpr,
    pooled: tl.constexpr,
    pool_block: tl.constexpr,
    ban_block: tl.constexpr,
    head: tl.constexpr,
):
    """`guard_rows.GuardRows` explains the arguments."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    slot = tl.load(slots + row)
    admitted += slot * record
    state, ruling = tl.load(admitted + 1), tl.load(admitted + 2)
    is_first = tl.load(positions + row) < tl.load(admitted)
    most_banned = tl.full((ban_block,), -float("inf"), tl.float32)
    if state != off:
        if is_first == 0:
            written = tl.load(token_class + tl.load(tokens + row))
            state = tl.load(next_state + tl.load(followed + slot) * classes + written).to(tl.int64)
            ruling = state
        place = tl.arange(0, pool_block)
        offered = tl.load(logits + tl.load(pool + place, place < pooled, 0))
        # Every thread has read the old state and logits before any is overwritten.
        tl.debug_barrier()
        tl.store(followed + slot, state)
        shares = tl.load(log_shares + ruling * pooled + place, place < pooled, -float("inf"))
        inherited = offered + shares
        # A comma that someone else has ruled out stays out.
        if tl.max(tl.where(place == 0, offered, -float("inf")), 0) > -float("inf"):
            most = tl.max(inherited, 0)
            tl.store(logits + tl.load(pool), most + tl.log(tl.sum(tl.exp(inherited - most), 0)))
        tl.debug_barrier()
        start, end = tl.load(ban_spans + 2 * ruling), tl.load(ban_spans + 2 * ruling + 1)
        while start < end:
            listed = start + tl.arange(0, ban_block)
            banned = logits + tl.load(bans + listed, listed < end, 0)
            values = tl.load(banned, listed < end, -float("inf"))
            tl.store(banned, values - penalty, listed < end)
            most_banned = tl.maximum(most_banned, values)
            start += ban_block
    # A dash that was taken back has been counted already.
    tl.store(highest + row, tl.where(ruling == state, tl.max(most_banned, 0), -float("inf")))
    if is_first:
        tl.debug_barrier()
        left = tl.load(admitted + 3)
        while left > 0:
            back = left - 1 - tl.arange(0, ban_block)
            spots = logits + tl.load(admitted + head + back, back >= 0, 0)
            tl.store(spots, tl.load(spots, back >= 0, 0.0) - penalty, back >= 0)
            left -= ban_block
