"""Random low-rank adapters."""

import torch

from emdash_guard.model.mlps import linear_sizes
from emdash_guard.steering.lora import Lora

FIXED = ("v_proj", "o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
"""The layers that `fix` changes."""


def random_lora(model, ends=FIXED, rank=3, layers=None, seed=0, size=0.1):
    """An adapter on the linear layers whose names have these ends."""
    generator, factors = torch.Generator().manual_seed(seed), {}
    for name, module in model.named_modules():
        inputs, outputs = linear_sizes(module)
        in_layers = layers is None or any(f".{layer}." in name for layer in layers)
        if inputs and name.endswith(ends) and in_layers:
            shapes = (rank, inputs), (outputs, rank)
            factors[name] = tuple(size * torch.randn(s, generator=generator) for s in shapes)
    return Lora(factors)
