"""The decode loop for one batch, and the seam through which it is steered and read."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from emdash_guard.errors import BackendError
from emdash_guard.model.forward import Forward
from emdash_guard.model.rows import Row
from emdash_guard.model.sampling import distribution, draw, penalise


class Observer:
    """Steers or reads one batch. Row `i` of every tensor belongs to `rows[i]`.

    A step is: the model's forward pass, `rewrite`, sampling, `observe`. The rows take their
    tokens after that, so `row.phase` and `row.tokens` describe the position being decided.
    """

    def rewrite(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        """The float32 logits to sample from, before penalty and temperature. May edit in place."""
        return logits

    def observe(self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[Row]) -> None:
        """See what each token was drawn from: all on one token, if greedy or forced."""

    def reorder(self, sources: Sequence[int]) -> None:
        """Row `i` from now on is row `sources[i]` of the latest forward pass.

        Called when finished rows are dropped, and once before the first `rewrite`: the prompts'
        forward pass has one row for each distinct prompt.
        """


class Batch:
    """Rows that share their sampling parameters, written one token at a time."""

    def __init__(self, model: Any, rows: Sequence[Row], observer: Observer | None) -> None:
        self._rows = list(rows)
        self._sampling = rows[0].request.sampling
        self._observer = observer
        self._forward = Forward(model)
        self._seen: Tensor | None = None

    @torch.inference_mode()
    def run(self) -> Iterator[Row]:
        """Yield each row in the step that finishes it."""
        logits = self._prefill()
        while True:
            for row, token in zip(self._rows, self._choose(logits), strict=True):
                row.add(token)
            yield from (row for row in self._rows if row.finished)
            if all(row.finished for row in self._rows):
                return
            self._drop_finished()
            logits = self._forward.step([row.tokens[-1] for row in self._rows])

    def _prefill(self) -> Tensor:
        distinct: dict[tuple[int, ...], int] = {}
        known = [(*row.prompt.tokens, *row.tokens) for row in self._rows]
        sources = [distinct.setdefault(tokens, len(distinct)) for tokens in known]
        logits = self._forward.prefill(list(distinct))[sources]
        self._reorder(sources)
        if self._sampling.repetition_penalty != 1:
            self._seen = torch.zeros_like(logits, dtype=torch.bool)
            for seen, tokens in zip(self._seen, known, strict=True):
                seen[list(tokens)] = True
        return logits

    def _choose(self, logits: Tensor) -> list[int]:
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
            _require_finite(logits, "Steering left no token that the model could write.")
        if self._seen is not None:
            logits = penalise(logits, self._seen, self._sampling.repetition_penalty)
        for position, row in enumerate(self._rows):
            if row.forced is not None:
                logits[position] = -torch.inf
                logits[position, row.forced] = 0
        return logits

    def _drop_finished(self) -> None:
        live = [i for i, row in enumerate(self._rows) if not row.finished]
        if len(live) == len(self._rows):
            return
        # The last rows fill the gaps, so the rest of the cache stays where it is.
        sources = [live.pop() if self._rows[i].finished else i for i in range(len(live))]
        self._rows = [self._rows[i] for i in sources]
        if self._seen is not None:
            self._seen = self._seen[sources]
        self._reorder(sources)

    def _reorder(self, sources: list[int]) -> None:
        self._forward.reorder(sources)
        if self._observer:
            self._observer.reorder(sources)


def _require_finite(logits: Tensor, complaint: str) -> None:
    """A row's maximum is NaN if any of its logits is."""
    if not logits.amax(-1).isfinite().all():
        raise BackendError(complaint)
