"""Paged causal attention. Caches are [blocks, key-value heads, block size, head size]."""

from itertools import pairwise

import torch


def write_cache(key, value, key_cache, value_cache, slot_mapping, *_, **__):
    slots = slot_mapping[: len(key)]
    real = slots >= 0
    block_size = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[real] // block_size, :, slots[real] % block_size] = new[: len(slots)][real]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **how):
    if not how["causal"] or how["alibi_slopes"] is not None:
        raise NotImplementedError("Only causal attention without ALiBi runs here.")
    spans = pairwise(query_start_loc.tolist())
    for (start, end), length, blocks in zip(spans, seq_lens.tolist(), block_table, strict=False):
        if start < end:
            keys = _history(key_cache, blocks, length, query.shape[1])
            values = _history(value_cache, blocks, length, query.shape[1])
            weights = _weights(query[start:end].float(), keys, **how)
            output[start:end] = torch.einsum("hqk,khd->qhd", weights, values)


def _history(cache, blocks, length, heads):
    positions, block_size = torch.arange(length), cache.shape[2]
    history = cache[blocks[positions // block_size].long(), :, positions % block_size]
    return history.repeat_interleave(heads // cache.shape[1], 1).float()


def _weights(queries, keys, *, scale, softcap, sliding_window, s_aux, **_):
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    past = len(keys) - len(queries)
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(past)
    if sliding_window and sliding_window > 0:
        visible = visible.triu(past - sliding_window + 1)
    scores = scores.where(visible, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if s_aux is not None:  # gpt-oss's sinks take a share of the attention
        total = total.logaddexp(s_aux.float().view(-1, 1, 1))
    return (scores - total).exp()
