"""A batch's forward passes and its key-value cache."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_layers import GradientCheckpointingLayer

from emdash_guard.model import onednn, progress

Tokens = tuple[int, ...]

_SPARE_POSITIONS = 48
# Packing the weights costs what it saves in about ten steps, so short batches go without.
_PACK_AT_STEP = 8
# This many tokens in one pass keep the device busy. More would only take memory.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 512, 16_384


def takes_padding(model: Any) -> bool:
    """Whether padding is safe. A model that takes no `position_ids` may count the padding."""
    # GIT shifts its mask by the tokens of an image, even when there is none.
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    return takes_positions and model.config.model_type != "git"


class ModelRunner:
    """Feeds a model its prompts, then one token a row at a time. Rows are padded on the left."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._accepted = inspect.signature(model.forward).parameters
        # Renamed between the releases of transformers that this runs on.
        self._cache_argument = "cache" if "cache" in self._accepted else "past_key_values"
        # Training turns on this loss over the experts, which cannot be computed with a cache.
        text_config = model.config.get_text_config(decoder=True)
        self._has_router_loss = getattr(text_config, "output_router_logits", False)
        self._cache = self._new_cache()
        self._mask = torch.empty(0)
        self._steps = 0
        self._packed: onednn.Packed = {}

    def prefill(self, prompts: Sequence[Tokens]) -> Tensor:
        """The logits that follow each prompt.

        The last forward pass has a row for each prompt, and ends on its last token. A single
        prompt is read whole in that pass.
        """
        width, device = max(map(len, prompts)), self._model.device
        tokens = torch.tensor([(0,) * (width - len(p)) + p for p in prompts], device=device)
        padding = torch.tensor([width - len(p) for p in prompts], device=device)
        self._mask = (torch.arange(width, device=device) >= padding[:, None]).long()
        if len(prompts) > 1 and self._can_join_caches():
            self._fill_cache([prompt[:-1] for prompt in prompts])
            return self._forward(tokens[:, -1:], self._mask, self._cache)
        with self._reporting("Reading prompts"):
            return self._forward(tokens, self._mask, self._cache)

    @property
    def keeps_context(self) -> bool:
        """Whether `read_context` works for this model."""
        return takes_padding(self._model) and self._can_join_caches()

    @torch.no_grad()
    def read_context(self, prompts: Sequence[Tokens]) -> "PromptStates":
        self.prefill(prompts)
        # A layer that attends to an image holds nothing after text alone.
        layers = enumerate(self._cache.layers)
        states = {at: (one.keys, one.values) for at, one in layers if one.get_seq_length()}
        return PromptStates(self._model.config, self._cache_argument, states, self._mask)

    def step(self, tokens: Sequence[int]) -> Tensor:
        """The logits that follow one more token in each row."""
        self._mask = pad(self._mask, (0, 1), value=1)
        self._steps += 1
        if self._steps == _PACK_AT_STEP and len(tokens) > 1:
            self._packed = onednn.pack(self._model, len(tokens))
        with onednn.multiplying_by(self._packed):
            return self._forward(self._mask.new_tensor(tokens)[:, None], self._mask, self._cache)

    def extend(self, tokens: Sequence[int]) -> Tensor:
        """The logits that follow each of several more tokens in the only row."""
        self._mask = pad(self._mask, (0, len(tokens)), value=1)
        return self._forward(self._mask.new_tensor([tokens]), self._mask, self._cache, len(tokens))

    def reorder(self, sources: Sequence[int]) -> None:
        """Row `i` becomes what row `sources[i]` was, which may repeat or drop rows."""
        index = self._mask.new_tensor(sources)
        self._mask = self._mask[index]
        self._cache.reorder_cache(index)

    def _new_cache(self) -> Any:
        cache = DynamicCache(config=self._model.config)
        # A sliding window's size is already fixed, and other kinds of layer hold other state.
        cache.layers = [PreallocatedLayer() if type(x) is DynamicLayer else x for x in cache.layers]
        return cache

    def _can_join_caches(self) -> bool:
        """Whether the cache holds only keys and values, which are the same in any batch."""
        layers = self._cache.layers
        if not layers or any(type(layer) is not PreallocatedLayer for layer in layers):
            return False
        # Long and dynamic RoPE encode a position by the length of the whole input.
        rope = str(getattr(self._model.config.get_text_config(decoder=True), "rope_parameters", ""))
        return "longrope" not in rope and "dynamic" not in rope

    def _fill_cache(self, prompts: Sequence[Tokens]) -> None:
        """Read the prompts in passes of their own, and copy the results into the batch's cache."""
        width, done = max(map(len, prompts)), 0
        budget = _CPU_PASS_TOKENS if self._model.device.type == "cpu" else _GPU_PASS_TOKENS
        passes = list(_plan_passes(dict(enumerate(prompts)), 0, budget))
        prefixes: dict[int, Any] = {0: None}
        for plan in passes:
            with self._reporting(f"Reading prompts: {done} of {len(prompts)} done"):
                cache = self._read(plan, prefixes[plan.start])
            if not plan.rows:
                prefixes[len(plan.tokens[0])] = cache
            for source, (row, tokens) in enumerate(zip(plan.rows, plan.tokens, strict=False)):
                for layer, read in zip(self._cache.layers, cache.layers, strict=True):
                    layer.put(row, read, source, len(tokens), (len(prompts), width))
            done += len(plan.rows)

    def _read(self, plan: "_Pass", prefix: Any) -> Any:
        """A cache of the pass's rows. Padding is on the right, where no token attends to it."""
        cache, rows = self._new_cache(), len(plan.tokens)
        for layer, known in zip(cache.layers, prefix.layers if prefix else (), strict=False):
            if known.get_seq_length():
                layer.update(*(x.expand(rows, -1, -1, -1) for x in (known.keys, known.values)))
        width = max(map(len, plan.tokens))
        if width > plan.start:
            tokens = self._mask.new_tensor([t + (0,) * (width - len(t)) for t in plan.tokens])
            self._forward(tokens[:, plan.start :], torch.ones_like(tokens), cache)
        return cache

    def _forward(self, tokens: Tensor, mask: Tensor, cache: Any, last: int = 1) -> Tensor:
        """The logits at each row's `last` positions, one row after another."""
        optional = {"position_ids": _positions(mask, tokens), "logits_to_keep": last}
        arguments = {name: value for name, value in optional.items() if name in self._accepted}
        arguments[self._cache_argument] = cache
        if self._has_router_loss:
            arguments["output_router_logits"] = False
        with _without_cudnn_attention():
            output = self._model(input_ids=tokens, attention_mask=mask, use_cache=True, **arguments)
        if not any(value is cache for value in output.values()):
            raise NotImplementedError("it does not use transformers' key-value cache")
        logits: Tensor = output.logits[:, -last:].flatten(0, 1).float()
        return logits

    @contextmanager
    def _reporting(self, line: str) -> Iterator[None]:
        """Report each layer, since one pass of a large model can take minutes on a CPU."""
        modules = self._model.get_decoder().modules()
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        with ExitStack() as hooks:
            for number, layer in enumerate(layers, 1):
                status = f"{line}, layer {number} of {len(layers)}"
                hook = layer.register_forward_pre_hook(lambda *_, s=status: progress.update(s))
                hooks.enter_context(hook)
            yield


@dataclass(frozen=True)
class PromptStates:
    """The keys and values of some prompts, for any number of passes that go on from them."""

    config: Any
    argument: str
    states: Mapping[int, tuple[Tensor, Tensor]]
    """By layer."""
    mask: Tensor

    def before(self, tokens: Tensor) -> dict[str, Any]:
        """The model's arguments for a pass over `tokens`, which may be padded on the right."""
        cache: Any = DynamicCache(config=self.config)
        for layer, states in self.states.items():
            cache.layers[layer].update(*states)
        mask = pad(self.mask, (0, tokens.shape[1]), value=1)
        positions = _positions(mask, tokens)
        return {self.argument: cache, "attention_mask": mask, "position_ids": positions}

    def of_rows(self, rows: slice) -> "PromptStates":
        states = {at: (keys[rows], values[rows]) for at, (keys, values) in self.states.items()}
        return replace(self, states=states, mask=self.mask[rows])

    def without_layers_below(self, top: int) -> "PromptStates":
        """Drop the states below layer `top`. Their length is kept, since it sizes the mask."""

        def kept(layer: int, states: Tensor) -> Tensor:
            return (states if layer >= top else states[:, :1, :, :1]).clone()

        states = {at: (kept(at, k), kept(at, v)) for at, (k, v) in self.states.items()}
        return replace(self, states=states)


def _positions(mask: Tensor, tokens: Tensor) -> Tensor:
    return (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN makes a new plan for each length, and so at every step. It can also crash."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


@dataclass(frozen=True)
class _Pass:
    """One forward pass of a prefill. It goes on from the latest prefix of `start` tokens."""

    start: int
    tokens: Sequence[Tokens]
    rows: Sequence[int] = ()
    """The row of the batch that each of `tokens` is, or none if this pass reads a prefix."""


def _plan_passes(prompts: dict[int, Tokens], start: int, budget: int) -> Iterator[_Pass]:
    """Plan passes that read each shared prefix, such as a system prompt, only once."""
    worth_a_pass = budget // 8  # the tokens that an extra pass must save
    shared = _shared_prefix(list(prompts.values()))
    if len(shared) > start:
        yield _Pass(start, [shared])
        start = len(shared)
    branches: dict[Tokens, dict[int, Tokens]] = defaultdict(dict)
    for row, prompt in prompts.items():
        branches[prompt[start : start + 1]][row] = prompt
    rest: list[int] = []
    for branch in branches.values():
        if len(branches) > 1 and _repeated_tokens(list(branch.values()), start) > worth_a_pass:
            yield from _plan_passes(branch, start, budget)
        else:
            rest += branch
    rest.sort(key=lambda row: -len(prompts[row]))
    while rest:
        longest = len(prompts[rest[0]])
        # Each row of a pass also holds a copy of the prefix, which is cheaper but not free.
        most = max(1, budget // max(1, longest - start, longest // 8))
        paddings = accumulate(longest - len(prompts[row]) for row in rest[:most])
        count = sum(padding <= worth_a_pass for padding in paddings)
        rows, rest = rest[:count], rest[count:]
        yield _Pass(start, [prompts[row] for row in rows], rows)


def _shared_prefix(prompts: Sequence[Tokens]) -> Tokens:
    first, last = min(prompts), max(prompts)
    return first[: next((i for i, token in enumerate(first) if token != last[i]), len(first))]


def _repeated_tokens(prompts: Sequence[Tokens], start: int) -> int:
    """How many tokens after `start` are part of a prefix that another prompt has too."""
    ordered = sorted(prompts)
    return sum(len(_shared_prefix(pair)) - start for pair in pairwise(ordered))


class PreallocatedLayer(DynamicLayer):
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

    def put(self, row: int, read: Any, source: int, length: int, size: tuple[int, int]) -> None:
        """End `row` with the first `length` positions of another layer's row `source`.

        The first call makes this layer's `size`: its rows and positions.
        """
        if not length or not read.get_seq_length():
            return
        rows, width = size
        if not self.is_initialized:
            pair = read.keys, read.values
            self.update(*(x.new_zeros(rows, x.shape[1], width, x.shape[3]) for x in pair))
        for store, states in zip(self._stores, (read.keys, read.values), strict=True):
            store[row, :, width - length : width] = states[source, :, :length]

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
