"""Fused experts, plain and MXFP4. Weights are [experts, outputs, inputs]."""

import torch
from torch.nn import functional


def run_plain(out, hidden, w13, w2, w13_bias, w2_bias, weights, ids, activation, *_):
    total = torch.zeros(hidden.shape)
    for expert in range(len(w13)):
        both = _project(hidden, w13, w13_bias, expert)
        written = _project(_ACTIVATIONS[activation](both), w2, w2_bias, expert)
        total += (weights * (ids == expert)).sum(-1, keepdim=True) * written
    out.copy_(total)


def run_mxfp4(out, hidden, w13, w2, weights, ids, _method, w13_scale, w2_scale, *rest):
    w13_bias, w2_bias = rest[3:5]
    w13, w2 = _unpacked(w13, w13_scale), _unpacked(w2, w2_scale)
    run_plain(out, hidden, w13, w2, w13_bias, w2_bias, weights, ids, "swigluoai")


def _unpacked(packed, scales):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(packed.unflatten(-1, (-1, 16)), scales).mT


def _project(rows, weights, biases, expert):
    bias = None if biases is None else biases[expert].float()
    return functional.linear(rows.float(), weights[expert].float(), bias)


def _silu(both):
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def _swigluoai(both):
    gate, up = both[:, 0::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


_ACTIVATIONS = {"silu": _silu, "swigluoai": _swigluoai}
