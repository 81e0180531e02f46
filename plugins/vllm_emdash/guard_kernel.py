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
    states,
    off,
    token_class,
    next_state,
    classes,
    pool,
    log_shares,
    ban_spans,
    bans,
    penalty: tl.constexpr,
    heirs: tl.constexpr,
    pooled: tl.constexpr,
    pool_block: tl.constexpr,
    ban_block: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    slot = tl.load(slots + row)
    state = tl.load(admitted + 2 * slot + 1)
    if state != off:
        if tl.load(positions + row) >= tl.load(admitted + 2 * slot):
            written = tl.load(token_class + tl.load(tokens + row))
            state = tl.load(next_state + tl.load(states + slot) * classes + written).to(tl.int32)
        place = tl.arange(0, pool_block)
        givers = tl.load(pool + place, place < pooled, 0)
        offered = tl.load(logits + givers)
        # Every thread has read the old state and logits before any is overwritten.
        tl.debug_barrier()
        tl.store(states + slot, state)
        for heir in tl.static_range(heirs):
            shares = log_shares + (state * heirs + heir) * pooled
            inherited = offered + tl.load(shares + place, place < pooled, -float("inf"))
            # An heir that someone else has ruled out stays out.
            if tl.max(tl.where(place == heir, offered, -float("inf")), 0) > -float("inf"):
                most = tl.max(inherited, 0)
                total = most + tl.log(tl.sum(tl.exp(inherited - most), 0))
                tl.store(logits + tl.load(pool + heir), total)
        tl.debug_barrier()
        start, end = tl.load(ban_spans + 2 * state), tl.load(ban_spans + 2 * state + 1)
        while start < end:
            listed = start + tl.arange(0, ban_block)
            banned = logits + tl.load(bans + listed, listed < end, 0)
            tl.store(banned, tl.load(banned, listed < end, 0.0) - penalty, listed < end)
            start += ban_block
