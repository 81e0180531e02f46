"""A decode step at Qwen3-8B's sizes with random weights, run as vLLM runs one.

The pieces between attentions are compiled for any batch size, and the whole forward pass is one
CUDA graph. The output projection and the sampler are launched outside it.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

# One compilation for each kind of mute and of batch.
torch._dynamo.config.recompile_limit = 32


@dataclass(frozen=True)
class Sizes:
    layers: int = 36
    hidden: int = 4096
    neurons: int = 12288
    heads: int = 32
    kv_heads: int = 8
    head: int = 128
    vocabulary: int = 151_936


def activation(gate_and_up, mute=None):
    gate, up = gate_and_up.chunk(2, -1)
    return silu(gate) * up if mute is None else mute(silu(gate) * up)


def _norm(values, weight):
    return rms_norm(values, weight.shape, weight, 1e-6)


def _rotate(heads, angles):
    first, second = heads.chunk(2, -1)
    cos, sin = angles.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@torch.compile(fullgraph=True)
def _before_attention(update, residual, angles, weights, kv_heads):
    residual = residual + update
    heads = linear(_norm(residual, weights["norm"]), weights["qkv"])
    heads = heads.unflatten(-1, (-1, len(weights["head_norm"])))
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    queries, keys = (_rotate(_norm(x, weights["head_norm"]), angles) for x in (queries, keys))
    return residual, queries, torch.stack([keys, values])


@torch.compile(fullgraph=True)
def _after_attention(attended, residual, weights, mute):
    residual = residual + linear(attended, weights["out"])
    gate_and_up = linear(_norm(residual, weights["norm"]), weights["gate_up"])
    return linear(activation(gate_and_up, mute), weights["down"]), residual


class RandomModel:
    def __init__(self, sizes, batch, context, device):
        def normal(*shape, scale=0.02):
            return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, scale)

        self.sizes, hidden = sizes, sizes.hidden
        self._embedding, self._output = (normal(sizes.vocabulary, hidden) for _ in range(2))
        self._angles = normal(1, 1, sizes.head, scale=0.7)
        self._layers = [
            {
                "norm": 1 + normal(hidden),
                "head_norm": 1 + normal(sizes.head),
                "qkv": normal((sizes.heads + 2 * sizes.kv_heads) * sizes.head, hidden),
                "out": normal(hidden, sizes.heads * sizes.head),
                "gate_up": normal(2 * sizes.neurons, hidden),
                "down": normal(hidden, sizes.neurons),
            }
            for _ in range(sizes.layers)
        ]
        cache_shape = (2, batch, sizes.kv_heads, context, sizes.head)
        self._caches = [normal(*cache_shape, scale=1) for _ in self._layers]

    def forward(self, tokens, mutes):
        """`mutes` maps a layer's number to its mute."""
        sizes, batch = self.sizes, len(tokens)
        update = self._embedding[tokens]
        residual = torch.zeros_like(update)
        for number, (weights, cache) in enumerate(zip(self._layers, self._caches, strict=True)):
            residual, queries, written = _before_attention(
                _any_batch(update), _any_batch(residual), self._angles, weights, sizes.kv_heads
            )
            cache[:, :batch, :, -1] = written
            # A group's query heads act as positions, so each key is read once.
            grouped = queries.view(batch, sizes.kv_heads, -1, sizes.head)
            attended = scaled_dot_product_attention(grouped, *cache[:, :batch]).reshape(batch, -1)
            update, residual = _after_attention(
                _any_batch(attended), _any_batch(residual), weights, mutes.get(number)
            )
        return _norm(residual + update, weights["norm"])

    def captured(self, tokens, mutes):
        """A function that replays the forward pass on what `tokens` then holds, giving logits."""
        self.forward(tokens, mutes)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            hidden = self.forward(tokens, mutes)

        def logits():
            graph.replay()
            return linear(hidden, self._output)

        return logits


def _any_batch(rows):
    torch._dynamo.maybe_mark_dynamic(rows, 0)
    return rows
