"""A batch's forward passes and its key-value cache."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

_SPARE_POSITIONS = 48


class RoomyLayer(DynamicLayer):
    """A cache layer with room to grow. transformers' own copies itself for every new token."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stores: tuple[Tensor, ...] = ()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._stores = (key_states[:, :, :0], value_states[:, :, :0])
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if end > self._stores[0].shape[2]:
            self._stores = tuple(_widened(store[:, :, :start], end) for store in self._stores)
        for store, states in zip(self._stores, (key_states, value_states), strict=True):
            store[:, :, start:end] = states
        return self._expose(end)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Row `i` becomes what row `beam_idx[i]` was. Only rows that move are copied."""
        length = self.get_seq_length()
        if not length:
            return
        sources = beam_idx.to(self._stores[0].device)
        if len(sources) > len(self._stores[0]):
            self._stores = tuple(
                _widened(store[sources, :, :length], length) for store in self._stores
            )
        else:
            moved = (sources != torch.arange(len(sources), device=sources.device)).nonzero()[:, 0]
            for store in self._stores:
                store[moved, :, :length] = store[sources[moved], :, :length]
            self._stores = tuple(store[: len(sources)] for store in self._stores)
        self._expose(length)

    def _expose(self, length: int) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (store[:, :, :length] for store in self._stores)
        return self.keys, self.values


def _widened(states: Tensor, needed: int) -> Tensor:
    rows, heads, length, size = states.shape
    store = states.new_empty(rows, heads, needed + max(_SPARE_POSITIONS, needed // 8), size)
    store[:, :, :length] = states
    return store


class Forward:
    """Feeds left-padded prompts to a model, then one token a row at a time."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._accepted = inspect.signature(model.forward).parameters
        self._cache = self._new_cache()
        self._mask = torch.empty(0)

    def prefill(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        """The logits that follow each prompt."""
        width, device = max(map(len, prompts)), self._model.device
        tokens = torch.tensor([(0,) * (width - len(p)) + p for p in prompts], device=device)
        padding = torch.tensor([width - len(p) for p in prompts], device=device)
        self._mask = (torch.arange(width, device=device) >= padding[:, None]).long()
        known = self._reuse_opening(prompts, padding)
        return self._run(tokens[:, known:], self._mask, self._cache)

    def step(self, tokens: Sequence[int]) -> Tensor:
        """The logits that follow one more token in each row."""
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._run(self._mask.new_tensor(tokens)[:, None], self._mask, self._cache)

    def extend(self, tokens: Sequence[int]) -> Tensor:
        """The logits that follow each of several more tokens in the only row."""
        self._mask = torch.nn.functional.pad(self._mask, (0, len(tokens)), value=1)
        return self._run(self._mask.new_tensor([tokens]), self._mask, self._cache, len(tokens))

    def reorder(self, sources: Sequence[int]) -> None:
        """Row `i` becomes what row `sources[i]` was, which may repeat or drop rows."""
        index = self._mask.new_tensor(sources)
        self._mask = self._mask[index]
        self._cache.reorder_cache(index)

    def _new_cache(self) -> Any:
        cache = DynamicCache(config=self._model.config)
        # Sliding windows are bounded already, and other kinds hold state that is their own affair.
        cache.layers = [RoomyLayer() if type(x) is DynamicLayer else x for x in cache.layers]
        return cache

    def _reuse_opening(self, prompts: Sequence[tuple[int, ...]], padding: Tensor) -> int:
        """Compute once what all prompts begin with, such as a system prompt.

        Fills as many columns of the cache as the opening has tokens, and returns that number.
        In those columns each row holds its padding and then the start of the opening.
        """
        plain = self._cache.layers and all(type(x) is RoomyLayer for x in self._cache.layers)
        length = _shared_length(prompts)
        # Long RoPE and its kin encode a position by the length of the whole input.
        rope = str(getattr(self._model.config, "rope_parameters", ""))
        if not plain or len(prompts) < 2 or not length or "longrope" in rope or "dynamic" in rope:
            return 0
        opening, single = padding.new_tensor([prompts[0][:length]]), self._new_cache()
        self._run(opening, torch.ones_like(opening), single)
        columns = (torch.arange(length, device=padding.device) - padding[:, None]).clamp(min=0)
        for layer, computed in zip(self._cache.layers, single.layers, strict=True):
            if computed.get_seq_length():
                pair, index = (computed.keys, computed.values), columns.to(computed.keys.device)
                layer.update(*(states[0][:, index].transpose(0, 1) for states in pair))
        return length

    def _run(self, tokens: Tensor, mask: Tensor, cache: Any, last: int = 1) -> Tensor:
        """The logits at each row's `last` positions, one row after another."""
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": last}
        arguments = {name: value for name, value in optional.items() if name in self._accepted}
        # Renamed between the releases of transformers that this runs on.
        arguments["cache" if "cache" in self._accepted else "past_key_values"] = cache
        output = self._model(input_ids=tokens, attention_mask=mask, use_cache=True, **arguments)
        if not any(value is cache for value in output.values()):
            raise NotImplementedError("it does not use transformers' key-value cache")
        logits: Tensor = output.logits[:, -last:].flatten(0, 1).float()
        return logits


def _shared_length(prompts: Sequence[tuple[int, ...]]) -> int:
    """How many tokens all prompts begin with, leaving each at least its last."""
    limit = min(map(len, prompts)) - 1
    first, last = min(prompts), max(prompts)
    return next((i for i in range(limit) if first[i] != last[i]), limit)
