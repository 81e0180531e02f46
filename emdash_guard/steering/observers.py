"""Observers of the decode loop: the guard, and the readings that a response can carry."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from emdash_guard.model.decoding import Observer
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.rows import Row
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.runner import Guard
from emdash_guard.steering.hooks import Reader, dial_reading
from emdash_guard.steering.vocabulary import read_vocabulary


class Together(Observer):
    """Several observers as one, each seeing the logits that the one before it left."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers

    def rewrite(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        for observer in self._observers:
            logits = observer.rewrite(logits, rows)
        return logits

    def observe(self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[Row]) -> None:
        for observer in self._observers:
            observer.observe(probabilities, tokens, rows)

    def reorder(self, sources: Sequence[int]) -> None:
        for observer in self._observers:
            observer.reorder(sources)


class Guarding(Observer):
    def __init__(self, guard: Guard, mode: str) -> None:
        self._guard, self._mode = guard, mode
        self._states: Tensor | None = None

    def rewrite(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        if self._states is None:
            starts = [self._guard.start(self._mode, row.prompt.tokens, row.tokens) for row in rows]
            self._states = torch.tensor(starts, device=logits.device)
        return self._guard.apply(logits, self._states, redirects=self._mode == "redirect")

    def observe(self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[Row]) -> None:
        assert self._states is not None
        self._states = self._guard.advance(self._states, self._states.new_tensor(tokens))

    def reorder(self, sources: Sequence[int]) -> None:
        if self._states is not None:
            self._states = self._states[list(sources)]


def guarding(loaded: LoadedModel, mode: str) -> Callable[[], Observer]:
    """Builds the guard's tables once, for every batch."""
    head = loaded.model.get_output_embeddings().weight
    guard = Guard(read_vocabulary(loaded.tokenizer), len(head), loaded.model.device)
    return partial(Guarding, guard, mode)


class Expecting(Observer):
    """Notes, in `readings["expected"]`, each marker's probability as each token was drawn."""

    def __init__(self, tokens: Mapping[str, Sequence[int]]) -> None:
        self._names = list(tokens)
        self._columns = torch.tensor(sorted({token for ids in tokens.values() for token in ids}))
        spells = [torch.isin(self._columns, torch.tensor(ids)) for ids in tokens.values()]
        self._spells = torch.stack(spells, 1).float()

    def observe(self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[Row]) -> None:
        self._columns, self._spells = (
            tensor.to(probabilities.device) for tensor in (self._columns, self._spells)
        )
        sums = (probabilities[:, self._columns] @ self._spells).tolist()
        for row, values in zip(rows, sums, strict=True):
            row.readings.setdefault("expected", []).append(
                dict(zip(self._names, values, strict=True))
            )


class Dialling(Observer):
    """Notes, in `readings["dial"]`, the reading that decided each token."""

    def __init__(self, circuit: Circuit, reader: Reader) -> None:
        self._circuit, self._reader = circuit, reader
        self._prompt_rows: Sequence[int] | None = None
        self._started = False

    def reorder(self, sources: Sequence[int]) -> None:
        # Only the prompts' pass is shared between rows; later ones run after the reordering.
        self._prompt_rows = None if self._started else sources

    def observe(self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[Row]) -> None:
        readings = dial_reading(self._circuit, self._reader.activations()[:, -1]).tolist()
        for row, source in zip(rows, self._prompt_rows or range(len(rows)), strict=True):
            row.readings.setdefault("dial", []).append(readings[source])
        self._prompt_rows, self._started = None, True
