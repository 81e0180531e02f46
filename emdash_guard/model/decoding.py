"""The decode loop: scheduling requests into batches, and choosing each next token.

A `Decoder` groups sequences into batches, and a `Batch` steps them to their end. The forward passes
and the key-value cache are in `runner.py`.

Tokens are drawn from the distribution that `model.generate` would use, with one difference. Tokens
that tie with the last one inside `top_p` are all kept, where transformers keeps only some of them.
"""

import gc
import math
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

_FIRST_SHORTLIST = 64
_MOST_ROWS = 256
# On a CPU, running out of memory kills the process, so batches there are sized in advance.
_CPU_CACHE_BYTES = (2 * 2**30, 4 * 2**30)
_CACHE_SHARE = 1 / 3
"""Between those limits, a batch's cache may take this share of the size of the weights.

Each step reads all the weights, however few its rows, so a large model gains most from more rows.
"""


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


class Observer:
    """Steers or reads one batch. Row `i` of every tensor belongs to `sequences[i]`.

    A step runs the model, calls `rewrite`, samples, and calls `observe`. The new tokens are added
    only after that, so a sequence's `phase` and `tokens` describe the position being decided.
    """

    def rewrite(self, logits: Tensor, sequences: Sequence[DecodingSequence]) -> Tensor:
        """The float32 logits to sample from, before penalty and temperature. May edit in place."""
        return logits

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], sequences: Sequence[DecodingSequence]
    ) -> None:
        """See the distribution that each token was drawn from. A greedy or forced token has 1."""

    def rewinds(self, sequence: DecodingSequence) -> bool:
        """Whether the new token was taken back. If so, the sequence goes on in a later batch."""
        return False

    def reorder(self, sources: Sequence[int]) -> None:
        """Row `i` from now on is row `sources[i]` of the latest forward pass.

        This is called when finished sequences leave the batch. It is also called once before the
        first `rewrite`, since the first forward pass has only one row for each distinct prompt.
        """


class Decoder:
    """Generates from one model. After running out of memory it keeps to the smaller batch."""

    def __init__(
        self, loaded: LoadedModel, batch_size: int | None = None, cache_bytes: float = math.inf
    ) -> None:
        """`cache_bytes` lowers the limit on a batch's keys and values on a CPU."""
        self.loaded, self._cache_bytes = loaded, cache_bytes
        self.batch_size = batch_size
        self._controls = ControlTokens(
            loaded.tokenizer, loaded.model.generation_config.eos_token_id
        )

    def generate(
        self, requests: Sequence[Request], observer: Callable[[], Observer] | None = None
    ) -> Iterator[DecodingSequence]:
        """Yield each request's sequence as it finishes. `observer` is called once per batch."""
        waiting = [self.begin(request, index) for index, request in enumerate(requests)]
        pads = takes_padding(self.loaded.model)
        while waiting:
            groups: dict[tuple[Sampling, int], list[DecodingSequence]] = defaultdict(list)
            for sequence in waiting:
                groups[
                    effective(sequence.request.sampling), 0 if pads else len(sequence.known)
                ].append(sequence)
            waiting = []
            for sequences in groups.values():
                # Similar lengths need little padding, and a prompt's samples stay together.
                sequences.sort(key=lambda s: (-s.request.max_tokens, -len(s.known), s.known))
                for sequence in self._schedule(sequences, observer):
                    if sequence.finished:
                        yield sequence
                    else:
                        waiting.append(sequence)

    def begin(self, request: Request, index: int = 0) -> DecodingSequence:
        """A sequence with its prompt, and no generated token yet."""
        context = self.loaded.context
        prompt = render(self.loaded.tokenizer, request, context)
        return DecodingSequence(index, request, prompt, self._controls, context)

    def resume(self, sequence: DecodingSequence, observer: Observer | None = None) -> None:
        """Generate the rest of one sequence, after any tokens that it has kept."""
        if not sequence.finished:
            list(Batch(self.loaded.model, [sequence], observer).run())

    def _schedule(
        self, waiting: list[DecodingSequence], observer: Callable[[], Observer] | None
    ) -> Iterator[DecodingSequence]:
        while waiting:
            size = self.batch_size or self._fitting_size(waiting)
            sequences, waiting = waiting[:size], waiting[size:]
            left: set[DecodingSequence] = set()
            try:
                for sequence in Batch(
                    self.loaded.model, sequences, observer() if observer else None
                ).run():
                    left.add(sequence)
                    yield sequence
                continue
            except EmdashError:
                raise
            except Exception as error:  # a model's own code can raise almost any type
                if not _is_out_of_memory(error):
                    raise BackendError(f"The model failed while generating: {error}") from error
            # Outside the `except` block, the traceback no longer holds the batch's tensors.
            gc.collect()
            torch.cuda.empty_cache()
            if len(sequences) == 1:
                raise RequestError(
                    f"Out of memory on the one prompt {sequences[0].request.excerpt}."
                )
            self.batch_size = len(sequences) // 2
            waiting = [
                self._restarted(sequence) for sequence in sequences if sequence not in left
            ] + waiting

    def _restarted(self, sequence: DecodingSequence) -> DecodingSequence:
        return DecodingSequence(
            sequence.index, sequence.request, sequence.prompt, self._controls, self.loaded.context
        )

    def _fitting_size(self, waiting: list[DecodingSequence]) -> int:
        """A size that fits in memory and gives equal batches. A small batch is hardly faster."""
        most = _MOST_ROWS
        if self.loaded.model.device.type == "cpu":
            length = max(sequence.expected_length for sequence in waiting[:most])
            most = max(1, min(most, self._cache_room() // (length * self._cache_bytes_per_token())))
        batches = -(-len(waiting) // most)
        return -(-len(waiting) // batches)

    def _cache_room(self) -> int:
        least, most = _CPU_CACHE_BYTES
        share = _CACHE_SHARE * self.loaded.weight_bytes
        return int(min(max(share, least), most, self._cache_bytes))

    def _cache_bytes_per_token(self) -> int:
        config = self.loaded.model.config.get_text_config(decoder=True)
        # Layers may differ, as Gemma 4's do. Older transformers has one configuration for all.
        layers = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
        return int(2 * sum(map(_key_width, layers)) * self.loaded.model.dtype.itemsize)


class Batch:
    """Sequences that share their sampling parameters, generated one token at a time."""

    def __init__(
        self, model: Any, sequences: Sequence[DecodingSequence], observer: Observer | None
    ) -> None:
        self._sequences = list(sequences)
        self._sampling = sequences[0].request.sampling
        self._observer = observer
        self._runner = ModelRunner(model)
        self._seen: Tensor | None = None

    @torch.inference_mode()
    def run(self) -> Iterator[DecodingSequence]:
        """Yield each sequence in the step that finishes or rewinds it."""
        logits, total = self._prefill(), len(self._sequences)
        while True:
            for sequence, token in zip(self._sequences, self._sample(logits), strict=True):
                sequence.add(token)
            leaving = [
                self._is_rewound(sequence) or sequence.finished for sequence in self._sequences
            ]
            yield from compress(self._sequences, leaving)
            if all(leaving):
                return
            self._drop(leaving)
            length, left = len(self._sequences[0].tokens), len(self._sequences)
            progress.update(f"Generating token {length + 1:,} for {left} of a batch of {total}")
            logits = self._runner.step([sequence.tokens[-1] for sequence in self._sequences])

    def _is_rewound(self, sequence: DecodingSequence) -> bool:
        return self._observer is not None and self._observer.rewinds(sequence)

    def _prefill(self) -> Tensor:
        distinct: dict[tuple[int, ...], int] = {}
        known = [sequence.known for sequence in self._sequences]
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
            chosen = draw(probabilities, [sequence.random.random() for sequence in self._sequences])
        tokens: list[int] = chosen.tolist()
        if self._observer:
            self._observer.observe(probabilities, tokens, self._sequences)
        if self._seen is not None:
            self._seen.scatter_(1, chosen[:, None], True)
        return tokens

    def _final_logits(self, logits: Tensor) -> Tensor:
        _require_finite(logits, "The model's logits are NaN or infinite. Try a wider dtype.")
        if self._observer:
            logits = self._observer.rewrite(logits, self._sequences)
            _require_finite(logits, "Steering left no token that the model could generate.")
        if self._seen is not None:
            logits = penalise(logits, self._seen, self._sampling.repetition_penalty)
        for position, sequence in enumerate(self._sequences):
            if sequence.forced is not None:
                logits[position] = -torch.inf
                logits[position, sequence.forced] = 0
        return logits

    def _drop(self, leaving: Sequence[bool]) -> None:
        live = [i for i, leaves in enumerate(leaving) if not leaves]
        if len(live) == len(self._sequences):
            return
        # The last rows fill the gaps, so the rest of the cache stays where it is.
        sources = [live.pop() if leaving[i] else i for i in range(len(live))]
        self._sequences = [self._sequences[i] for i in sources]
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


def _require_finite(logits: Tensor, message: str) -> None:
    """A row's maximum is NaN if any of its logits is."""
    if not logits.amax(-1).isfinite().all():
        raise BackendError(message)


def _is_out_of_memory(error: Exception) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in phrases
    )
