"""One step of the guard for one row of logits."""

import triton
import triton.language as tl


@triton.jit
def guard_step(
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
