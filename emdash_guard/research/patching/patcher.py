"""Copying activations out of one forward pass and into others."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from emdash_guard.mining.subject import Subject
from emdash_guard.model.replaying import require_room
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
        decoder = subject.layout.decoder
        self._is_gpt2 = subject.layout.shape.architecture == "gpt2"
        self._blocks = decoder.h if self._is_gpt2 else decoder.layers
        self.heads: int = decoder.config.num_attention_heads
        # Renamed between the releases of transformers that this runs on.
        renamed = "cache" in inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"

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
        cache = DynamicCache(config=self._model.config)
        self._run([tokens[:start]], cache)
        size = max(1, _TOKENS_A_BATCH // len(tokens))
        for first in range(0, len(parts), size):
            batch, copies = parts[first : first + size], deepcopy(cache)
            copies.batch_repeat_interleave(len(batch))
            rows: dict[Site, dict[int, Part]] = defaultdict(dict)
            for row, part in enumerate(batch):
                rows[part.site][row] = part
            edits = {site: partial(self._copy, source[site], rows[site]) for site in rows}
            with self._rewriting(edits):
                logits = self._run([tokens[start:]] * len(batch), copies)
            yield self._log_odds(logits)

    def _copy(self, source: Tensor, rows: Mapping[int, Part], values: Tensor) -> Tensor:
        values, width = values.clone(), source.shape[-1] // self.heads
        for row, part in rows.items():
            head = part.head
            columns = slice(None) if head is None else slice(head * width, (head + 1) * width)
            values[row, :, columns] = source[:, columns].to(values)
        return values

    def _run(self, rows: Sequence[Sequence[int]], cache: DynamicCache | None = None) -> Tensor:
        tokens = torch.tensor(rows, device=self._model.device)
        caching = {self._cache_argument: cache, "use_cache": cache is not None}
        logits: Tensor = self._model(input_ids=tokens, logits_to_keep=1, **caching).logits
        return logits

    def _log_odds(self, logits: Tensor) -> Tensor:
        return self._subject.log_odds(logits[:, -1].float()).cpu()

    @contextmanager
    def _rewriting(self, edits: Mapping[Site, Callable[[Tensor], Tensor]]) -> Iterator[None]:
        silent = set(edits)

        def rewrite(site: Site, _: Any, *passed: Any) -> Any:
            # The last argument is a pre-hook's inputs or a hook's output: a tensor, or led by one.
            silent.discard(site)
            edit, values = edits[site], passed[-1]
            return (edit(values[0]), *values[1:]) if isinstance(values, tuple) else edit(values)

        with ExitStack() as hooks:
            for site in edits:
                hooks.enter_context(self._hook(site)(partial(rewrite, site)))
            yield
        require_fired({layer for _, layer in silent})

    def _hook(self, site: Site) -> Any:
        kind, block = site[0], self._blocks[site[1]]
        if kind == "attention":
            projection = block.attn.c_proj if self._is_gpt2 else block.self_attn.o_proj
            return projection.register_forward_pre_hook
        return (block.mlp if kind == "mlp" else block).register_forward_hook
