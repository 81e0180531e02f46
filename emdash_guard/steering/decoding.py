"""Generating with a circuit applied, the guard on, and readings taken."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from emdash_guard.errors import RequestError, SteeringError
from emdash_guard.markers.built_in import BUILT_IN, EXPECTED_MARKERS
from emdash_guard.markers.marker import Marker
from emdash_guard.model.decoding import Decoder, Observer
from emdash_guard.model.layout import Layout
from emdash_guard.model.loading import LoadedModel, require_room, vocabulary_digest
from emdash_guard.model.phases import ControlTokens, Phase
from emdash_guard.model.request import Request, Response, SavedTokens
from emdash_guard.model.sequence import DecodingSequence
from emdash_guard.steering.circuit import Circuit, check_readable
from emdash_guard.steering.guard.drafts import Draft, joined_words
from emdash_guard.steering.guard.runner import PENALTY, Guard
from emdash_guard.steering.hooks import Reader, dial_reading
from emdash_guard.steering.steering import Steering
from emdash_guard.steering.vocabulary import read_vocabulary

# Observers of the decode loop: the guard, and the readings that a response can carry.


class Together(Observer):
    """Several observers as one, each seeing the logits that the one before it left."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers

    def rewrite(self, logits: Tensor, rows: Sequence[DecodingSequence]) -> Tensor:
        for observer in self._observers:
            logits = observer.rewrite(logits, rows)
        return logits

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[DecodingSequence]
    ) -> None:
        for observer in self._observers:
            observer.observe(probabilities, tokens, rows)

    def rewinds(self, row: DecodingSequence) -> bool:
        return any(observer.rewinds(row) for observer in self._observers)

    def reorder(self, sources: Sequence[int]) -> None:
        for observer in self._observers:
            observer.reorder(sources)


class Guarding(Observer):
    """The guard. One serves every batch, since a row that is rewound changes batches."""

    def __init__(
        self, guard: Guard, mode: str | None, begin: Callable[[DecodingSequence], Draft]
    ) -> None:
        self._guard, self._mode, self._begin = guard, mode, begin
        self._drafts: WeakKeyDictionary[DecodingSequence, Draft] = WeakKeyDictionary()

    def rewrite(self, logits: Tensor, rows: Sequence[DecodingSequence]) -> Tensor:
        drafts = [self._draft(row) for row in rows]
        if self._mode:
            offset = self._guard.offset(self._mode)
            states = torch.tensor([draft.state + offset for draft in drafts], device=logits.device)
            self._guard.apply(logits, states, redirects=self._mode == "redirect")
        for at, draft in enumerate(drafts):
            if avoided := draft.avoided:
                logits[at, avoided] -= PENALTY
        return logits

    def rewinds(self, row: DecodingSequence) -> bool:
        draft = self._drafts[row]
        if not draft.add(row.tokens[-1], is_last=row.finished):
            return False
        row.rewind(len(draft))
        return True

    def _draft(self, row: DecodingSequence) -> Draft:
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

    def begin(row: DecodingSequence) -> Draft:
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

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[DecodingSequence]
    ) -> None:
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

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[DecodingSequence]
    ) -> None:
        readings = dial_reading(self._circuit, self._reader.activations()[:, -1]).tolist()
        for row, source in zip(rows, self._prompt_rows or range(len(rows)), strict=True):
            row.readings.setdefault("dial", []).append(readings[source])
        self._prompt_rows, self._started = None, True


# Generation with a circuit muted, the guard on, and readings taken.


class SteeredDecoder:
    """The caller has checked that the circuit may steer this model."""

    def __init__(self, decoder: Decoder, steering: Steering) -> None:
        self.decoder = decoder
        self._steering = steering
        self._observers: list[Callable[[], Observer]] = []
        if steering.guards:
            self._observers.append(guarding(decoder.loaded, steering.guard, steering.words))
        if tokens := _expected_tokens(decoder.loaded.tokenizer):
            self._observers.append(partial(Expecting, tokens))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        by_dial: dict[str | None, list[int]] = defaultdict(list)
        for position, request in enumerate(requests):
            if request.replay and request.dial:
                yield position, self._replayed(request.replay, request.dial)
            else:
                by_dial[request.dial.digest() if request.dial else None].append(position)
        for positions in by_dial.values():
            for row in self._rows([requests[position] for position in positions]):
                yield positions[row.index], self._response(row)

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.decoder.loaded.model)

    @cached_property
    def _vocabulary(self) -> str:
        return vocabulary_digest(self.decoder.loaded.tokenizer)

    @torch.no_grad()
    def _replayed(self, saved: SavedTokens, dial: Circuit) -> Response:
        loaded, reader = self.decoder.loaded, self._reader(dial)
        if saved.vocabulary != self._vocabulary:
            raise RequestError("The contexts were saved from a model with another vocabulary.")
        require_room(loaded, saved.tokens)
        with reader, self._steered():
            tokens = torch.tensor([saved.tokens], device=loaded.model.device)
            loaded.model(input_ids=tokens, use_cache=False, logits_to_keep=1)
        readings = dial_reading(dial, reader.activations()[0, list(saved.positions)])
        return Response("", dial=tuple(readings.tolist()))

    def _rows(self, requests: Sequence[Request]) -> Iterator[DecodingSequence]:
        observers = list(self._observers)
        with ExitStack() as hooks:
            if dial := requests[0].dial:
                observers.append(partial(Dialling, dial, hooks.enter_context(self._reader(dial))))
            hooks.enter_context(self._steered())
            yield from self.decoder.generate(requests, lambda: Together([o() for o in observers]))

    def _steered(self) -> AbstractContextManager[None]:
        steering = self._steering
        if not steering.edit:
            return nullcontext()
        return steering.edit.applied(self._layout, steering.strength)

    def _reader(self, dial: Circuit) -> Reader:
        try:
            check_readable(dial, self._layout.shape, self.decoder.loaded.names)
        except SteeringError as error:
            # One test's circuit does not fit: the others can still run.
            raise RequestError(str(error)) from error
        return Reader(self._layout, dial.addresses)

    def _response(self, row: DecodingSequence) -> Response:
        answered = [step for step, phase in enumerate(row.phases) if phase is Phase.ANSWER]
        response = row.response()
        if steps := row.readings.get("expected"):
            # The step that ended the turn could have drawn a mark too.
            open_steps = answered + [len(steps) - 1] * bool(answered and not row.truncated)
            sums = {name: sum(steps[step][name] for step in open_steps) for name in steps[0]}
            if self._steering.guard:  # a dash that it does not ban, it takes back if it counts
                sums |= {name: 0.0 for name in sums if BUILT_IN[name].guarded}
            response = replace(response, expected={k: round(v, 8) for k, v in sums.items()})
        return response


def _expected_tokens(tokenizer: Any) -> dict[str, list[int]]:
    """A marker that no token spells has no expected rate, and a test that asks for it says so."""
    tokens = {}
    with suppress(SteeringError):
        vocabulary = read_vocabulary(tokenizer)
        for marker in EXPECTED_MARKERS:
            with suppress(SteeringError):
                tokens[marker] = vocabulary.marker_tokens(marker)
    return tokens
