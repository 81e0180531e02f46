"""Generation with a circuit muted, the guard on, and readings taken."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from emdash_guard.errors import RequestError, SteeringError
from emdash_guard.markers.built_in import BUILT_IN, EXPECTED_MARKERS
from emdash_guard.model.decoding import Decoder, Observer
from emdash_guard.model.exchange import Request, Response, SavedTokens
from emdash_guard.model.layout import Layout
from emdash_guard.model.loading import require_room, vocabulary_digest
from emdash_guard.model.phases import Phase
from emdash_guard.model.rows import Row
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.fit import check_readable
from emdash_guard.steering.hooks import Reader, dial_reading, steer
from emdash_guard.steering.observers import Dialling, Expecting, Together, guarding
from emdash_guard.steering.steering import Steering
from emdash_guard.steering.vocabulary import read_vocabulary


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

    def _rows(self, requests: Sequence[Request]) -> Iterator[Row]:
        observers = list(self._observers)
        with ExitStack() as hooks:
            if dial := requests[0].dial:
                observers.append(partial(Dialling, dial, hooks.enter_context(self._reader(dial))))
            hooks.enter_context(self._steered())
            yield from self.decoder.generate(requests, lambda: Together([o() for o in observers]))

    def _steered(self) -> AbstractContextManager[None]:
        steering = self._steering
        if not steering.neurons:
            return nullcontext()
        return steer(self._layout, steering.clamps, steering.scales, steering.strength)

    def _reader(self, dial: Circuit) -> Reader:
        try:
            check_readable(dial, self._layout.shape, self.decoder.loaded.names)
        except SteeringError as error:
            # One test's circuit does not fit: the others can still run.
            raise RequestError(str(error)) from error
        return Reader(self._layout, dial.addresses)

    def _response(self, row: Row) -> Response:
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
