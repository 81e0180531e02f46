"""Observers of the decode loop: the guard, and the readings that a response can carry."""

from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from emdash_guard.markers.marker import Marker
from emdash_guard.model.decoding import Observer
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.phases import ControlTokens
from emdash_guard.model.rows import Row
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.drafts import Draft, joined_words
from emdash_guard.steering.guard.runner import PENALTY, Guard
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

    def rewinds(self, row: Row) -> bool:
        return any(observer.rewinds(row) for observer in self._observers)

    def reorder(self, sources: Sequence[int]) -> None:
        for observer in self._observers:
            observer.reorder(sources)


class Guarding(Observer):
    """The guard. One serves every batch, since a row that is rewound changes batches."""

    def __init__(self, guard: Guard, mode: str | None, begin: Callable[[Row], Draft]) -> None:
        self._guard, self._mode, self._begin = guard, mode, begin
        self._drafts: WeakKeyDictionary[Row, Draft] = WeakKeyDictionary()

    def rewrite(self, logits: Tensor, rows: Sequence[Row]) -> Tensor:
        drafts = [self._draft(row) for row in rows]
        if self._mode:
            offset = self._guard.offset(self._mode)
            states = torch.tensor([draft.state + offset for draft in drafts], device=logits.device)
            self._guard.apply(logits, states, redirects=self._mode == "redirect")
        for at, draft in enumerate(drafts):
            if avoided := draft.avoided:
                logits[at, avoided] -= PENALTY
        return logits

    def rewinds(self, row: Row) -> bool:
        draft = self._drafts[row]
        if not draft.add(row.tokens[-1], is_last=row.finished):
            return False
        row.rewind(len(draft))
        return True

    def _draft(self, row: Row) -> Draft:
        if row not in self._drafts:
            self._drafts[row] = self._begin(row)
        return self._drafts[row]


def guarding(
    loaded: LoadedModel, mode: str | None, words: Sequence[Marker] = (), *, bare: bool = False
) -> Callable[[], Observer]:
    """Builds the guard's tables once, for every batch. A `bare` guard takes nothing back."""
    model, listed = loaded.model, joined_words(words)
    width = len(model.get_output_embeddings().weight)
    guard = Guard(read_vocabulary(loaded.tokenizer), width, model.device, bare=bare)
    ends = ControlTokens(loaded.tokenizer, model.generation_config.eos_token_id).ends
    dashes, ends = bool(mode) and not bare, {token for token in ends if token < width}

    def begin(row: Row) -> Draft:
        return Draft(guard, row.prompt.tokens, row.tokens, dashes=dashes, words=listed, ends=ends)

    observer = Guarding(guard, mode, begin)
    return lambda: observer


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
