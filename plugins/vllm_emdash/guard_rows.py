"""The guard on the device: its state for each request, and the Triton kernel that applies it."""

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
from vllm_emdash.buffers import upload

_BANS_AT_ONCE = 2048
_HEAD = 4
"""How many numbers come before the avoided tokens in a slot's record."""
_FIRST_WIDTH = 64
"""Records grow by doubling, since Triton recompiles for a width that is no multiple of 16."""


class GuardRows:
    """Does the work of `Guard.after` and `Guard.apply` for a whole batch in one kernel launch.

    vLLM keeps each running request in a numbered slot. Each slot has a record on the device, with:

    0. the number of tokens that the request had when it was admitted;
    1. the guard's state after those tokens;
    2. the state whose bans apply to the next token, which is stricter on a retry;
    3. the number of tokens to avoid at that position, followed by those tokens.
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
        """Prepare a slot's record, which `flush` then copies to the device.

        `tokens` go past the prompt when a preempted or rewound request resumes. `avoided` and
        `retries` come from the request's `Draft`.
        """
        guard, was_guarded = self._guard, self.guarded[slot]
        self.guarded[slot] = bool(mode or avoided)
        if not (self.guarded[slot] or was_guarded):
            return
        state = ban_state = guard.off
        if mode is not None:
            state = guard.start(mode, tokens[:prompt_length], tokens[prompt_length:])
            ban_state = guard.retrying(state) if retries else state
        self._staged[slot] = [len(tokens), state, ban_state, len(avoided), *avoided]

    def flush(self) -> None:
        while self._staged:
            slot, record = self._staged.popitem()
            while len(record) > (width := self._admitted.shape[1]):
                self._admitted = pad(self._admitted, (0, width))
            upload(torch.tensor(record, device="cpu"), self._admitted[slot, : len(record)])

    def apply(self, logits: Tensor, slots: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """Guard float32 `logits` in place. Each row's last input was its token at its position.

        Returns the highest logit that a banned dash had in each row.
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
        """Run the kernel once, so that a failure stops the start-up and not the first request."""
        logits = torch.zeros(1, width, device=self._device)
        zero = torch.zeros(1, dtype=torch.long, device=self._device)
        self.admit(0, MODES[0], [0], 1, retries=True)
        self.flush()
        self.apply(logits, zero, zero, zero)
        self.admit(0, None, [], 0)
        if not (logits < 0).any():
            raise SteeringError(
                "The guard does not work on this device: a trial run banned nothing."
            )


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
    """Advance the guard by one token for one row of logits, and apply its bans there.

    `admitted` holds the records that `GuardRows` describes, and `followed` holds each slot's
    current state. The other tables are those of `Guard`.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    slot = tl.load(slots + row)
    admitted += slot * record
    state, ban_state = tl.load(admitted + 1), tl.load(admitted + 2)
    is_first = tl.load(positions + row) < tl.load(admitted)
    most_banned = tl.full((ban_block,), -float("inf"), tl.float32)
    if state != off:
        if is_first == 0:
            written = tl.load(token_class + tl.load(tokens + row))
            state = tl.load(next_state + tl.load(followed + slot) * classes + written).to(tl.int64)
            ban_state = state
        place = tl.arange(0, pool_block)
        offered = tl.load(logits + tl.load(pool + place, place < pooled, 0))
        # Every thread has read the old state and logits before any is overwritten.
        tl.debug_barrier()
        tl.store(followed + slot, state)
        shares = tl.load(log_shares + ban_state * pooled + place, place < pooled, -float("inf"))
        inherited = offered + shares
        # If another processor has banned the comma, it stays banned.
        if tl.max(tl.where(place == 0, offered, -float("inf")), 0) > -float("inf"):
            most = tl.max(inherited, 0)
            tl.store(logits + tl.load(pool), most + tl.log(tl.sum(tl.exp(inherited - most), 0)))
        tl.debug_barrier()
        start, end = tl.load(ban_spans + 2 * ban_state), tl.load(ban_spans + 2 * ban_state + 1)
        while start < end:
            listed = start + tl.arange(0, ban_block)
            banned = logits + tl.load(bans + listed, listed < end, 0)
            values = tl.load(banned, listed < end, -float("inf"))
            tl.store(banned, values - penalty, listed < end)
            most_banned = tl.maximum(most_banned, values)
            start += ban_block
    # On a retry, the metrics have already counted the dash that was taken back.
    tl.store(highest + row, tl.where(ban_state == state, tl.max(most_banned, 0), -float("inf")))
    if is_first:
        tl.debug_barrier()
        left = tl.load(admitted + 3)
        while left > 0:
            back = left - 1 - tl.arange(0, ban_block)
            spots = logits + tl.load(admitted + head + back, back >= 0, 0)
            tl.store(spots, tl.load(spots, back >= 0, 0.0) - penalty, back >= 0)
            left -= ban_block
