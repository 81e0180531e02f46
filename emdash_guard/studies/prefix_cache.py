"""Running the tokens that all rows of a batch begin with only once, through a key-value cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer


def read_prefix(model: Any, prefix: Sequence[int]) -> DynamicCache | None:
    """A cache of the prefix, for one row. None if it is empty or the cache cannot be copied."""
    cache = DynamicCache(config=model.config)
    if not prefix or {*map(type, cache.layers)} - {DynamicLayer, DynamicSlidingWindowLayer}:
        return None
    logits_after(model, cache, torch.tensor([prefix]), logits_to_keep=1)
    return cache


def logits_after(model: Any, cache: DynamicCache | None, tokens: Tensor, **options: int) -> Tensor:
    # transformers renamed this argument, and ignores a name that it does not know.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    caching = {name: cache, "use_cache": cache is not None}
    logits: Tensor = model(input_ids=tokens.to(model.device), **caching, **options).logits
    return logits
