"""Generating many responses from a loaded model, in batches that fit its memory."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch

from emdash_guard.errors import BackendError, RequestError
from emdash_guard.model.batch import Batch, Observer
from emdash_guard.model.digests import effective
from emdash_guard.model.exchange import Request, Sampling
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.phases import Dialect
from emdash_guard.model.rendering import render
from emdash_guard.model.rows import Row

_MOST_ROWS = 256
# A CPU out of memory gets the process killed instead of raising, so its batches are sized ahead.
_CPU_CACHE_BYTES = 2 * 2**30


class Decoder:
    """Generates from one model. After running out of memory it keeps to the smaller batch."""

    def __init__(self, loaded: LoadedModel, batch_size: int | None = None) -> None:
        self.loaded = loaded
        self.batch_size = batch_size
        self._dialect = Dialect(loaded.tokenizer, loaded.model.generation_config.eos_token_id)

    def generate(
        self, requests: Sequence[Request], observer: Callable[[], Observer] | None = None
    ) -> Iterator[Row]:
        """Yield each request's row as it finishes. `observer` is called anew for every batch."""
        groups: dict[Sampling, list[Row]] = defaultdict(list)
        for index, request in enumerate(requests):
            groups[effective(request.sampling)].append(self.begin(request, index))
        for rows in groups.values():
            # Like lengths need little padding, and a prompt's samples stay together.
            rows.sort(key=lambda row: (-len(row.prompt.tokens), row.prompt.tokens))
            yield from self._in_batches(rows, observer)

    def begin(self, request: Request, index: int = 0) -> Row:
        """A row with nothing written yet."""
        context = self.loaded.context
        prompt = render(self.loaded.tokenizer, request, context)
        return Row(index, request, prompt, self._dialect, context)

    def resume(self, row: Row, observer: Observer | None = None) -> None:
        """Write the rest of one row, after any tokens that it has kept."""
        if not row.finished:
            list(Batch(self.loaded.model, [row], observer).run())

    def _in_batches(
        self, waiting: list[Row], observer: Callable[[], Observer] | None
    ) -> Iterator[Row]:
        while waiting:
            size = self.batch_size or self._fitting_size(waiting)
            rows, waiting = waiting[:size], waiting[size:]
            try:
                yield from Batch(self.loaded.model, rows, observer() if observer else None).run()
                continue
            except (RuntimeError, MemoryError, IndexError) as error:
                if not _is_out_of_memory(error):
                    raise BackendError(f"The model failed while generating: {error}") from error
            # Out here the traceback is gone, and the batch's tensors with it.
            gc.collect()
            torch.cuda.empty_cache()
            if len(rows) == 1:
                raise RequestError(f"Out of memory on the one prompt {rows[0].request.excerpt}.")
            self.batch_size = len(rows) // 2
            waiting = [self._afresh(row) for row in rows if not row.finished] + waiting

    def _afresh(self, row: Row) -> Row:
        return Row(row.index, row.request, row.prompt, self._dialect, self.loaded.context)

    def _fitting_size(self, waiting: list[Row]) -> int:
        """The size of equal batches, as a last one of a few rows would take nearly as long."""
        most = _MOST_ROWS
        if self.loaded.model.device.type == "cpu":
            length = max(len(row.prompt.tokens) + row.request.max_tokens for row in waiting[:most])
            most = max(1, min(most, _CPU_CACHE_BYTES // (length * self._cache_bytes_per_token())))
        batches = -(-len(waiting) // most)
        return -(-len(waiting) // batches)

    def _cache_bytes_per_token(self) -> int:
        config = self.loaded.model.config.get_text_config(decoder=True)
        heads = getattr(config, "num_attention_heads", 1)
        size = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = size * (getattr(config, "num_key_value_heads", None) or heads)
        return int(2 * config.num_hidden_layers * width * self.loaded.model.dtype.itemsize)


def _is_out_of_memory(error: Exception) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in phrases
    )
