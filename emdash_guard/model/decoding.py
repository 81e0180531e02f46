"""The decode loop: scheduling requests into batches, and choosing each next token."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from emdash_guard.errors import BackendError, EmdashError, RequestError
from emdash_guard.model import progress
from emdash_guard.model.digests import effective
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.phases import ControlTokens
from emdash_guard.model.request import Request, Sampling
from emdash_guard.model.runner import ModelRunner, takes_padding
from emdash_guard.model.sequence import DecodingSequence, render

# Choosing the next tokens, from the distribution that `model.generate` would use.
#
# The one departure: tokens tied with the last one inside `top_p` are all kept, where transformers
# keeps whichever its sort put first.

_FIRST_SHORTLIST = 64


def penalise(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Make the tokens marked in `seen`, those of the prompt included, less likely."""
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """Each row's probabilities after temperature, top-k, top-p and min-p, in that order."""
    if sampling.greedy:
        return torch.zeros_like(logits).scatter_(1, logits.argmax(-1, keepdim=True), 1.0)
    logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    probabilities = logits.softmax(-1)
    if sampling.top_p >= 1 and sampling.min_p <= 0:
        return probabilities
    floor = sampling.min_p * probabilities.amax(-1, keepdim=True)
    if sampling.top_p < 1:
        floor = floor.maximum(_nucleus_floor(probabilities, sampling.top_p, _FIRST_SHORTLIST))
    probabilities.mul_(probabilities >= floor)
    return probabilities.div_(probabilities.sum(-1, keepdim=True))


def draw(probabilities: Tensor, uniforms: Sequence[float]) -> Tensor:
    """One token per row, decided by that row's own number in [0, 1)."""
    cumulative = probabilities.cumsum(-1)
    targets = cumulative.new_tensor(uniforms)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, targets, right=True)
    tokens.clamp_(max=probabilities.shape[-1] - 1)
    # Rounding must never pick a token that was ruled out.
    impossible = probabilities.gather(1, tokens)[:, 0] == 0
    tokens[impossible, 0] = probabilities[impossible].argmax(-1)
    return tokens[:, 0]


def _nucleus_floor(probabilities: Tensor, top_p: float, shortlist: int) -> Tensor:
    """The probability of the last token inside `top_p`.

    Sorting a whole vocabulary costs as much as a small model's forward pass, so only rows whose
    nucleus outgrows the shortlist get a longer one.
    """
    shortlist = min(shortlist, probabilities.shape[-1])
    best = probabilities.topk(shortlist).values
    short_of_it = (best.cumsum(-1) < top_p).sum(-1, keepdim=True)
    floor = best.gather(1, short_of_it.clamp(max=shortlist - 1))
    wider = short_of_it[:, 0] == shortlist
    if shortlist < probabilities.shape[-1] and wider.any():
        floor[wider] = _nucleus_floor(probabilities[wider], top_p, shortlist * 16)
    return floor


# The decode loop. A `Decoder` schedules rows into batches, and a `Batch` steps them to their end.
#
# `runner.py` has the forward passes and the cache, and `sampling.py` the choice of a token.

_MOST_ROWS = 256
# A CPU out of memory gets the process killed instead of raising, so its batches are sized ahead.
_CPU_CACHE_BYTES = 2 * 2**30


class Observer:
    """Steers or reads one batch. Row `i` of every tensor belongs to `rows[i]`.

    A step is: the model's forward pass, `rewrite`, sampling, `observe`. The rows take their
    tokens after that, so `row.phase` and `row.tokens` describe the position being decided.
    """

    def rewrite(self, logits: Tensor, rows: Sequence[DecodingSequence]) -> Tensor:
        """The float32 logits to sample from, before penalty and temperature. May edit in place."""
        return logits

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[DecodingSequence]
    ) -> None:
        """See what each token was drawn from: all on one token, if greedy or forced."""

    def rewinds(self, row: DecodingSequence) -> bool:
        """Called once a row has its token. One that is rewound goes on in a later batch."""
        return False

    def reorder(self, sources: Sequence[int]) -> None:
        """Row `i` from now on is row `sources[i]` of the latest forward pass.

        Called when finished rows are dropped, and once before the first `rewrite`: the prompts'
        forward pass has one row for each distinct prompt.
        """


class Decoder:
    """Generates from one model. After running out of memory it keeps to the smaller batch."""

    def __init__(self, loaded: LoadedModel, batch_size: int | None = None) -> None:
        self.loaded = loaded
        self.batch_size = batch_size
        self._controls = ControlTokens(
            loaded.tokenizer, loaded.model.generation_config.eos_token_id
        )

    def generate(
        self, requests: Sequence[Request], observer: Callable[[], Observer] | None = None
    ) -> Iterator[DecodingSequence]:
        """Yield each request's row as it finishes. `observer` is called anew for every batch."""
        waiting = [self.begin(request, index) for index, request in enumerate(requests)]
        pads = takes_padding(self.loaded.model)
        while waiting:
            groups: dict[tuple[Sampling, int], list[DecodingSequence]] = defaultdict(list)
            for row in waiting:
                groups[effective(row.request.sampling), 0 if pads else len(row.known)].append(row)
            waiting = []
            for rows in groups.values():
                # Like lengths need little padding, and a prompt's samples stay together.
                rows.sort(key=lambda row: (-len(row.known), row.known))
                for row in self._schedule(rows, observer):
                    if row.finished:
                        yield row
                    else:
                        waiting.append(row)

    def begin(self, request: Request, index: int = 0) -> DecodingSequence:
        """A row with no tokens yet."""
        context = self.loaded.context
        prompt = render(self.loaded.tokenizer, request, context)
        return DecodingSequence(index, request, prompt, self._controls, context)

    def resume(self, row: DecodingSequence, observer: Observer | None = None) -> None:
        """Generate the rest of one row, after any tokens that it has kept."""
        if not row.finished:
            list(Batch(self.loaded.model, [row], observer).run())

    def _schedule(
        self, waiting: list[DecodingSequence], observer: Callable[[], Observer] | None
    ) -> Iterator[DecodingSequence]:
        while waiting:
            size = self.batch_size or self._fitting_size(waiting)
            rows, waiting = waiting[:size], waiting[size:]
            left: set[DecodingSequence] = set()
            try:
                for row in Batch(self.loaded.model, rows, observer() if observer else None).run():
                    left.add(row)
                    yield row
                continue
            except EmdashError:
                raise
            except Exception as error:  # a model's own code can raise almost any type
                if not _is_out_of_memory(error):
                    raise BackendError(f"The model failed while generating: {error}") from error
            # Out here the traceback is gone, and the batch's tensors with it.
            gc.collect()
            torch.cuda.empty_cache()
            if len(rows) == 1:
                raise RequestError(f"Out of memory on the one prompt {rows[0].request.excerpt}.")
            self.batch_size = len(rows) // 2
            waiting = [self._restarted(row) for row in rows if row not in left] + waiting

    def _restarted(self, row: DecodingSequence) -> DecodingSequence:
        return DecodingSequence(
            row.index, row.request, row.prompt, self._controls, self.loaded.context
        )

    def _fitting_size(self, waiting: list[DecodingSequence]) -> int:
        """The size of equal batches, as a last one of a few rows would take nearly as long."""
        most = _MOST_ROWS
        if self.loaded.model.device.type == "cpu":
            length = max(row.expected_length for row in waiting[:most])
            most = max(1, min(most, _CPU_CACHE_BYTES // (length * self._cache_bytes_per_token())))
        batches = -(-len(waiting) // most)
        return -(-len(waiting) // batches)

    def _cache_bytes_per_token(self) -> int:
        config = self.loaded.model.config.get_text_config(decoder=True)
        # Layers may differ, as Gemma 4's do. Older transformers has one configuration for all.
        layers = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
        return int(2 * sum(map(_key_width, layers)) * self.loaded.model.dtype.itemsize)


class Batch:
    """Rows that share their sampling parameters, generated one token at a time."""

    def __init__(
        self, model: Any, rows: Sequence[DecodingSequence], observer: Observer | None
    ) -> None:
        self._rows = list(rows)
        self._sampling = rows[0].request.sampling
        self._observer = observer
        self._runner = ModelRunner(model)
        self._seen: Tensor | None = None

    @torch.inference_mode()
    def run(self) -> Iterator[DecodingSequence]:
        """Yield each row in the step that finishes or rewinds it."""
        logits, total = self._prefill(), len(self._rows)
        while True:
            for row, token in zip(self._rows, self._sample(logits), strict=True):
                row.add(token)
            leaving = [self._is_rewound(row) or row.finished for row in self._rows]
            yield from compress(self._rows, leaving)
            if all(leaving):
                return
            self._drop(leaving)
            length, left = len(self._rows[0].tokens), len(self._rows)
            progress.update(f"Generating token {length + 1:,} for {left} of a batch of {total}")
            logits = self._runner.step([row.tokens[-1] for row in self._rows])

    def _is_rewound(self, row: DecodingSequence) -> bool:
        return self._observer is not None and self._observer.rewinds(row)

    def _prefill(self) -> Tensor:
        distinct: dict[tuple[int, ...], int] = {}
        known = [row.known for row in self._rows]
        sources = [distinct.setdefault(tokens, len(distinct)) for tokens in known]
        logits = self._runner.prefill(list(distinct))[sources]
        self._reorder(sources)
        if self._sampling.repetition_penalty != 1:
            self._seen = torch.zeros_like(logits, dtype=torch.bool)
            for seen, tokens in zip(self._seen, known, strict=True):
                seen[list(tokens)] = True
        return logits

    def _sample(self, logits: Tensor) -> list[int]:
        logits = self._final_logits(logits)
        if self._sampling.greedy and self._observer is None:
            chosen = logits.argmax(-1)
        else:
            probabilities = distribution(logits, self._sampling)
            chosen = draw(probabilities, [row.random.random() for row in self._rows])
        tokens: list[int] = chosen.tolist()
        if self._observer:
            self._observer.observe(probabilities, tokens, self._rows)
        if self._seen is not None:
            self._seen.scatter_(1, chosen[:, None], True)
        return tokens

    def _final_logits(self, logits: Tensor) -> Tensor:
        _require_finite(logits, "The model's logits are NaN or infinite. Try a wider dtype.")
        if self._observer:
            logits = self._observer.rewrite(logits, self._rows)
            _require_finite(logits, "Steering left no token that the model could generate.")
        if self._seen is not None:
            logits = penalise(logits, self._seen, self._sampling.repetition_penalty)
        for position, row in enumerate(self._rows):
            if row.forced is not None:
                logits[position] = -torch.inf
                logits[position, row.forced] = 0
        return logits

    def _drop(self, leaving: Sequence[bool]) -> None:
        live = [i for i, leaves in enumerate(leaving) if not leaves]
        if len(live) == len(self._rows):
            return
        # The last rows fill the gaps, so the rest of the cache stays where it is.
        sources = [live.pop() if leaving[i] else i for i in range(len(live))]
        self._rows = [self._rows[i] for i in sources]
        if self._seen is not None:
            self._seen = self._seen[sources]
        self._reorder(sources)

    def _reorder(self, sources: list[int]) -> None:
        self._runner.reorder(sources)
        if self._observer:
            self._observer.reorder(sources)


def _key_width(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(size * (getattr(config, "num_key_value_heads", None) or heads))


def _require_finite(logits: Tensor, complaint: str) -> None:
    """A row's maximum is NaN if any of its logits is."""
    if not logits.amax(-1).isfinite().all():
        raise BackendError(complaint)


def _is_out_of_memory(error: Exception) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in phrases
    )
