"""Generating with a circuit applied, the guard on, and readings taken."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from copy import copy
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
from emdash_guard.model.digests import digest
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

DRAWN = "drawn"
"""In `Response.probabilities`, the key of the probability that each written token had.

Every other key names a set of tokens. It gives a pair for each position: the set's probability as
the model gave it, and its probability in the distribution that was sampled from.
"""


class Together(Observer):
    """Several observers as one, each seeing the logits that the one before it left."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers

    def rewrite(self, logits: Tensor, sequences: Sequence[DecodingSequence]) -> Tensor:
        for observer in self._observers:
            logits = observer.rewrite(logits, sequences)
        return logits

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], sequences: Sequence[DecodingSequence]
    ) -> None:
        for observer in self._observers:
            observer.observe(probabilities, tokens, sequences)

    def rewinds(self, sequence: DecodingSequence) -> bool:
        return any(observer.rewinds(sequence) for observer in self._observers)

    def reorder(self, sources: Sequence[int]) -> None:
        for observer in self._observers:
            observer.reorder(sources)


class Guarding(Observer):
    """The guard. One serves all batches, since a rewound sequence goes on in another batch."""

    def __init__(
        self, guard: Guard, mode: str | None, begin: Callable[[DecodingSequence], Draft]
    ) -> None:
        self._guard, self._mode, self._begin = guard, mode, begin
        self._drafts: WeakKeyDictionary[DecodingSequence, Draft] = WeakKeyDictionary()

    def rewrite(self, logits: Tensor, sequences: Sequence[DecodingSequence]) -> Tensor:
        drafts = [self._draft(sequence) for sequence in sequences]
        if self._mode:
            offset = self._guard.offset(self._mode)
            states = torch.tensor([draft.state + offset for draft in drafts], device=logits.device)
            self._guard.apply(logits, states, redirects=self._mode == "redirect")
        for at, draft in enumerate(drafts):
            if avoided := draft.avoided:
                logits[at, avoided] -= PENALTY
        return logits

    def rewinds(self, sequence: DecodingSequence) -> bool:
        draft = self._drafts[sequence]
        if not draft.add(sequence.tokens[-1], is_last=sequence.finished):
            return False
        sequence.rewind(len(draft))
        return True

    def _draft(self, sequence: DecodingSequence) -> Draft:
        if sequence not in self._drafts:
            self._drafts[sequence] = self._begin(sequence)
        return self._drafts[sequence]


def guarding(
    loaded: LoadedModel, mode: str | None, words: Sequence[Marker] = (), *, bare: bool = False
) -> Callable[[], Observer]:
    """Build the guard once, for all batches. A `bare` guard only bans, and takes nothing back."""
    model, listed = loaded.model, joined_words(words)
    width = len(model.get_output_embeddings().weight)
    guard = Guard(read_vocabulary(loaded.tokenizer), width, model.device, bare=bare)
    ends = ControlTokens(loaded.tokenizer, model.generation_config.eos_token_id).ends
    dashes, ends = bool(mode) and not bare, {token for token in ends if token < width}

    def begin(sequence: DecodingSequence) -> Draft:
        return Draft(
            guard, sequence.prompt.tokens, sequence.tokens, dashes=dashes, words=listed, ends=ends
        )

    observer = Guarding(guard, mode, begin)
    return lambda: observer


class ExpectedMarks(Observer):
    """Records in `readings["expected"]` the probability of each marker at each step."""

    def __init__(self, tokens: Mapping[str, Sequence[int]]) -> None:
        self._names = list(tokens)
        self._columns = torch.tensor(sorted({token for ids in tokens.values() for token in ids}))
        spells = [torch.isin(self._columns, torch.tensor(ids)) for ids in tokens.values()]
        self._spells = torch.stack(spells, 1).float()

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], sequences: Sequence[DecodingSequence]
    ) -> None:
        self._columns, self._spells = (
            tensor.to(probabilities.device) for tensor in (self._columns, self._spells)
        )
        sums = (probabilities[:, self._columns] @ self._spells).tolist()
        for sequence, values in zip(sequences, sums, strict=True):
            sequence.readings.setdefault("expected", []).append(
                dict(zip(self._names, values, strict=True))
            )


class DialReadings(Observer):
    """Records in `readings["dial"]` the dial's reading at each step."""

    def __init__(self, circuit: Circuit, reader: Reader) -> None:
        self._circuit, self._reader = circuit, reader
        self._prompt_rows: Sequence[int] | None = None
        self._started = False

    def reorder(self, sources: Sequence[int]) -> None:
        # Sequences share rows only in the first pass. Later passes run after the reordering.
        self._prompt_rows = None if self._started else sources

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], sequences: Sequence[DecodingSequence]
    ) -> None:
        readings = dial_reading(self._circuit, self._reader.activations()[:, -1]).tolist()
        for sequence, source in zip(
            sequences, self._prompt_rows or range(len(sequences)), strict=True
        ):
            sequence.readings.setdefault("dial", []).append(readings[source])
        self._prompt_rows, self._started = None, True


class TokenProbabilities(Observer):
    """Records `Response.probabilities` for the sets of tokens in `tracked`. It must come first."""

    def __init__(self, tracked: Mapping[str, Sequence[int]]) -> None:
        self._tracked = tracked
        self._own = torch.empty(0)

    def rewrite(self, logits: Tensor, sequences: Sequence[DecodingSequence]) -> Tensor:
        self._own = logits.softmax(-1)
        return logits

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], sequences: Sequence[DecodingSequence]
    ) -> None:
        found = token_probabilities(self._own, probabilities, tokens, self._tracked)
        for name, values in found.items():
            for sequence, value in zip(sequences, values, strict=True):
                sequence.readings.setdefault("probabilities", {}).setdefault(name, []).append(value)


def tracking_name(tokens: Sequence[int]) -> str:
    """The key of a set of tokens in `Response.probabilities`."""
    return digest(tokens)[:16]


def token_probabilities(
    own: Tensor, sampled: Tensor, tokens: Sequence[int], tracked: Mapping[str, Sequence[int]]
) -> dict[str, list[Any]]:
    """`Response.probabilities` from two distributions, each of [positions, vocabulary]."""
    found = {DRAWN: own[range(len(tokens)), list(tokens)].tolist()}
    for name, columns in tracked.items():
        found[name] = torch.stack([p[:, columns].sum(-1) for p in (own, sampled)], 1).tolist()
    return found


class SteeredDecoder:
    """Turns requests into responses, with steering applied and readings taken.

    The caller has checked that the circuit may steer this model. With `tracked`, each response
    carries the probabilities of those sets of tokens. Pass a `layout` that is already known.
    """

    def __init__(
        self,
        decoder: Decoder,
        steering: Steering,
        tracked: Mapping[str, Sequence[int]] | None = None,
        layout: Layout | None = None,
    ) -> None:
        self.decoder, self.steering, self.tracked = decoder, steering, tracked
        self._known_layout = layout
        self._expected_tokens = _expected_tokens(decoder.loaded.tokenizer)
        self._guard: Callable[[], Observer] | None = None
        self._watchers: Sequence[Callable[[], Observer]] = ()

    def with_steering(
        self, steering: Steering, watchers: Sequence[Callable[[], Observer]] = ()
    ) -> "SteeredDecoder":
        """A copy that steers differently. It is far quicker to make than a new one.

        `watchers` make observers that only read, so that the responses stay the same.
        """
        other = copy(self)
        other.steering, other._guard, other._watchers = steering, None, watchers
        return other

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        by_dial: dict[str | None, list[int]] = defaultdict(list)
        for position, request in enumerate(requests):
            if request.replay and request.dial:
                yield position, self._replayed(request.replay, request.dial)
            else:
                by_dial[request.dial.digest() if request.dial else None].append(position)
        for positions in by_dial.values():
            for sequence in self._decode([requests[position] for position in positions]):
                yield positions[sequence.index], self._response(sequence)

    @cached_property
    def _layout(self) -> Layout:
        return self._known_layout or Layout(self.decoder.loaded.model)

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

    def _decode(self, requests: Sequence[Request]) -> Iterator[DecodingSequence]:
        observers = list(self._observers())
        with ExitStack() as hooks:
            if dial := requests[0].dial:
                observers.append(
                    partial(DialReadings, dial, hooks.enter_context(self._reader(dial)))
                )
            hooks.enter_context(self._steered())
            yield from self.decoder.generate(requests, lambda: Together([o() for o in observers]))

    def _observers(self) -> Iterator[Callable[[], Observer]]:
        loaded, steering = self.decoder.loaded, self.steering
        if self.tracked is not None:
            yield partial(TokenProbabilities, self.tracked)
        yield from self._watchers
        if steering.guards:
            self._guard = self._guard or guarding(loaded, steering.guard, steering.words)
            yield self._guard
        if self._expected_tokens:
            yield partial(ExpectedMarks, self._expected_tokens)

    def _steered(self) -> AbstractContextManager[None]:
        edit = self.steering.edit
        return edit.applied(self._layout, self.steering.strength) if edit else nullcontext()

    def _reader(self, dial: Circuit) -> Reader:
        try:
            check_readable(dial, self._layout.shape, self.decoder.loaded.names)
        except SteeringError as error:
            # One test's circuit does not fit: the others can still run.
            raise RequestError(str(error)) from error
        return Reader(self._layout, dial.addresses)

    def _response(self, sequence: DecodingSequence) -> Response:
        answered = [step for step, phase in enumerate(sequence.phases) if phase is Phase.ANSWER]
        response = sequence.response()
        if steps := sequence.readings.get("expected"):
            # The step that ended the turn could have drawn a mark too.
            open_steps = answered + [len(steps) - 1] * bool(answered and not sequence.truncated)
            sums = {name: sum(steps[step][name] for step in open_steps) for name in steps[0]}
            if self.steering.guard:  # it bans each dash that counts, or takes it back
                sums |= {name: 0.0 for name in sums if BUILT_IN[name].guarded}
            response = replace(response, expected={k: round(v, 8) for k, v in sums.items()})
        if recorded := sequence.readings.get("probabilities"):
            kept = {name: [values[step] for step in answered] for name, values in recorded.items()}
            response = replace(response, probabilities=kept)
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
