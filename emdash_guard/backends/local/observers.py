"""Observers of the decode loop: the guard, and the readings that a response can carry."""

from collections.abc import Sequence

from torch import Tensor

from emdash_guard.backends.local.batch import Observer
from emdash_guard.backends.local.rows import Row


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
