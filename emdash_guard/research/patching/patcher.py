"""Copying activations out of one forward pass and into others."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from emdash_guard.mining.subject import Subject
from emdash_guard.model.loading import require_room
from emdash_guard.research.prefix_cache import logits_after, read_prefix
from emdash_guard.steering.hooks import require_fired

Kind = Literal["stream", "attention", "mlp"]
Site = tuple[Kind, int]
"""The residual stream after a layer, its heads' outputs side by side, or its MLP's output."""
States = Mapping[Site, Tensor]
"""Each is [positions, width], for the last positions of a sequence."""

# Each row of a batch has its own copy of the key-value cache: this is about 1 GB of it at 8B.
_TOKENS_A_BATCH = 8192


@dataclass(frozen=True)
class Part:
    kind: Kind
    layer: int
    head: int | None = None

    @property
    def site(self) -> Site:
        return self.kind, self.layer

    def __str__(self) -> str:
        what = {"mlp": "MLP"}.get(self.kind, self.kind)
        return f"L{self.layer} {what if self.head is None else f'head {self.head}'}"


class Patcher:
    def __init__(self, subject: Subject) -> None:
        self._subject, self._model = subject, subject.loaded.model
        self._layout = subject.layout

    def parts(self, layer: int) -> list[Part]:
        """A layer's attention, each of its heads, and its MLP, as far as it has them."""
        heads = [None, *range(self._heads(layer))] if self._module(("attention", layer)) else []
        mlp = [Part("mlp", layer)] if self._module(("mlp", layer)) else []
        return [*(Part("attention", layer, head) for head in heads), *mlp]

    @torch.no_grad()
    def capture(
        self, tokens: Sequence[int], last: int, parts: Sequence[Part]
    ) -> tuple[States, Tensor]:
        """These parts' states at the `last` positions, and the mark's log-odds at the end."""
        require_room(self._subject.loaded, tokens)
        states = {}

        def keep(site: Site, values: Tensor) -> Tensor:
            states[site] = values[0, -last:].clone()
            return values

        with self._rewriting({part.site: partial(keep, part.site) for part in parts}):
            logits = self._run([tokens])
        return states, self._log_odds(logits)[0]

    @torch.no_grad()
    def patch_each(
        self, tokens: Sequence[int], parts: Sequence[Part], source: States
    ) -> Iterator[Tensor]:
        """Run once for each part, with it alone copied in, and yield batches of log-odds.

        A patch cannot change what comes before it, so that is computed once for all the runs.
        """
        start = len(tokens) - len(next(iter(source.values())))
        cache = read_prefix(self._model, tokens[:start])
        tokens_left = tokens if cache is None else tokens[start:]
        size = max(1, _TOKENS_A_BATCH // len(tokens))
        for first in range(0, len(parts), size):
            batch, copies = parts[first : first + size], deepcopy(cache)
            if copies is not None:
                copies.batch_repeat_interleave(len(batch))
            rows: dict[Site, dict[int, Part]] = defaultdict(dict)
            for row, part in enumerate(batch):
                rows[part.site][row] = part
            edits = {site: partial(self._copy, source[site], rows[site]) for site in rows}
            with self._rewriting(edits):
                logits = self._run([tokens_left] * len(batch), copies)
            yield self._log_odds(logits)

    def _copy(self, source: Tensor, rows: Mapping[int, Part], values: Tensor) -> Tensor:
        values = values.clone()
        for row, part in rows.items():
            target, copied = values[row, -len(source) :], source
            if part.head is not None:
                heads = self._heads(part.layer)
                target, copied = (x.chunk(heads, -1)[part.head] for x in (target, source))
            target.copy_(copied)
        return values

    def _run(self, rows: Sequence[Sequence[int]], cache: DynamicCache | None = None) -> Tensor:
        return logits_after(self._model, cache, torch.tensor(rows), logits_to_keep=1)

    def _log_odds(self, logits: Tensor) -> Tensor:
        return self._subject.log_odds(logits[:, -1].float()).cpu()

    @contextmanager
    def _rewriting(self, edits: Mapping[Site, Callable[[Tensor], Tensor]]) -> Iterator[None]:
        silent, batch = set(edits), [torch.Size()]

        def edit(site: Site, values: Tensor) -> Tensor:
            silent.discard(site)
            if values.ndim == 2:
                return edits[site](values.unflatten(0, batch[-1])).flatten(0, 1)
            if values.shape[:2] != batch[-1]:
                self._layout.refuse("its residual streams are not in a form that can be patched")
            return edits[site](values)

        def rewrite(site: Site, _: Any, *passed: Any) -> Any:
            # The last argument is a pre-hook's inputs or a hook's output: a tensor, or led by one.
            values = passed[-1]
            if isinstance(values, Tensor):
                return edit(site, values)
            return (edit(site, values[0]), *values[1:])

        with ExitStack() as hooks:
            hooks.enter_context(self._layout.on_pass(batch.append))
            for site in edits:
                module: Any = self._module(site)
                before = site[0] == "attention"
                hook = module.register_forward_pre_hook if before else module.register_forward_hook
                hooks.enter_context(hook(partial(rewrite, site)))
            yield
        require_fired({layer for _, layer in silent})

    def _module(self, site: Site) -> nn.Module | None:
        kind, layer = site
        if kind == "stream":
            return self._layout.blocks[layer]
        return (
            self._layout.attention_output if kind == "attention" else self._layout.feed_forward
        )(layer)

    def _heads(self, layer: int) -> int:
        """None are told apart in a recurrence or convolution that stands in for attention."""
        output = self._layout.attention_output(layer)
        # transformers' attention modules all say whether they are causal.
        if output is None or not hasattr(self._layout.parent(output), "is_causal"):
            return 0
        return int(self._layout.config.num_attention_heads)
