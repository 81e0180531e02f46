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
    endings,
    pool,
    log_shares,
    ban_spans,
    bans,
    highest,
    penalty: tl.constexpr,
    heirs: tl.constexpr,
    pooled: tl.constexpr,
    pool_block: tl.constexpr,
    ban_block: tl.constexpr,
    record: tl.constexpr,
    most_avoided: tl.constexpr,
    most_exempt: tl.constexpr,
    context_mask: tl.constexpr,
):
    """`guard_rows.GuardRows` explains the arguments."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    slot = tl.load(slots + row)
    admitted += slot * record
    followed += slot * 2
    state, context = tl.load(admitted + 1), tl.load(admitted + 2)
    is_first = tl.load(positions + row) < tl.load(admitted)
    most_banned = tl.full((ban_block,), -float("inf"), tl.float32)
    if state != off:
        if is_first == 0:
            token = tl.load(tokens + row)
            written = tl.load(token_class + token)
            state = tl.load(next_state + tl.load(followed) * classes + written)
            shifted = tl.load(followed + 1) << tl.load(endings + 2 * token + 1)
            context = (shifted | tl.load(endings + 2 * token)) & context_mask
        exempt = admitted + 3 + most_avoided + 2 * tl.arange(0, most_exempt)
        lifts = tl.sum(((context & tl.load(exempt + 1)) == tl.load(exempt)).to(tl.int32), 0)
        place = tl.arange(0, pool_block)
        offered = tl.load(logits + tl.load(pool + place, place < pooled, 0))
        # Every thread has read the old state and logits before any is overwritten.
        tl.debug_barrier()
        tl.store(followed, state)
        tl.store(followed + 1, context)
        if lifts == 0:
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
                values = tl.load(banned, listed < end, -float("inf"))
                tl.store(banned, values - penalty, listed < end)
                most_banned = tl.maximum(most_banned, values)
                start += ban_block
    tl.store(highest + row, tl.max(most_banned, 0))
    if is_first:
        tl.debug_barrier()
        avoided = tl.load(admitted + 3 + tl.arange(0, most_avoided))
        spots = logits + tl.maximum(avoided, 0)
        tl.store(spots, tl.load(spots, avoided >= 0, 0.0) - penalty, avoided >= 0)
