"""Responses from the model under study, with the positions at which it decided on its marks."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

from emdash_guard.markers.document import deciding_tokens
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.options import Clock, GenerationSettings
from emdash_guard.measuring.replay import Excerpt
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model.decoding import Observer
from emdash_guard.model.digests import digest, request_key
from emdash_guard.model.phases import Phase
from emdash_guard.model.request import DEFAULT_SAMPLING, Request, Response
from emdash_guard.model.sequence import DecodingSequence
from emdash_guard.records.prompts import Message, Prompt
from emdash_guard.steering.decoding import Together, guarding
from emdash_guard.steering.guard.modes import RULES
from emdash_guard.steering.steering import UNSTEERED, Steering

_CPU_BATCH, _GPU_BATCH = 36, 252
T = TypeVar("T")


@dataclass(frozen=True)
class Marks:
    """One marker in one answer. Positions index the tokens, and position t decides token t + 1."""

    chances: dict[int, float]
    """The model's own probability of the mark, at each position that decided an answer token.

    For a mark that takes several tokens, such as a phrase, it is known only where one was written.
    """
    written: list[int]
    """The positions that decided the marks which the answer holds."""
    expected: float
    """The number of marks to expect: their summed probability under the sampling settings.

    A mark that takes several tokens counts as 1 each time that it was written.
    """


@dataclass(frozen=True)
class Transcript:
    """A response with its tokens, the prompt's included, and the marks found in its answer."""

    request: Request
    answer: str
    tokens: Sequence[int]
    marks: dict[str, Marks]
    """By the marker's name."""
    answer_positions: list[int]
    """The positions that decided the answer's tokens, without reasoning or tags."""
    truncated: bool = False
    prompt_tokens: int = 1

    @property
    def prompt(self) -> str:
        return self.request.prompt

    def whole_response(self) -> Excerpt:
        """The answer together with its reasoning, its tags and the end of its turn."""
        return Excerpt(self.tokens, range(self.prompt_tokens - 1, len(self.tokens) - 1))

    def whole_answer(self) -> Excerpt:
        return Excerpt(self.tokens, self.answer_positions)


def request_for(
    studied: StudiedModel, prompt: Prompt, generation: GenerationSettings, sample: int = 0
) -> Request:
    chat = generation.format == "chat" and bool(studied.loaded.tokenizer.chat_template)
    turns = prompt.turns
    if generation.system and turns[0].role != "system":
        turns = (Message("system", generation.system), *turns)
    return Request(
        turns if chat else turns[-1:],
        "chat" if chat else "raw",
        DEFAULT_SAMPLING,
        generation.max_tokens,
        generation.reasoning_effort if chat else None,
        generation.reasoning_tokens,
        generation.template_args,
        sample=sample,
    )


def generate(
    studied: StudiedModel,
    prompts: Sequence[Prompt],
    generation: GenerationSettings,
    samples: range = range(1),
    steering: Steering = UNSTEERED,
) -> list[Transcript]:
    """Each prompt's samples in turn. The same sample of a prompt always has the same seed."""
    requests = [request_for(studied, p, generation, sample) for p in prompts for sample in samples]
    return respond(studied, requests, steering)


def in_batches(studied: StudiedModel, items: Sequence[T], clock: Clock) -> Iterator[list[T]]:
    """Under a time limit, about as many prompts at a time as keep the device busy."""
    busy = _CPU_BATCH if studied.loaded.model.device.type == "cpu" else _GPU_BATCH
    size = busy if clock.is_limited else len(items)
    return (list(items[at : at + size]) for at in range(0, len(items), size))


def respond(
    studied: StudiedModel, requests: Sequence[Request], steering: Steering = UNSTEERED
) -> list[Transcript]:
    """From the subject's cache where it can. Each new response is stored as it ends."""
    keys = [request_key(request) for request in requests]
    watched = {digest(tokens)[:16]: tokens for tokens in studied.tokens_of.values() if tokens}
    cache, identity = studied.cache or (None, None)
    circuit = steering.circuit and steering.circuit.digest()
    scope = digest(["transcripts", identity, circuit, steering.guard and [steering.guard, RULES]])
    stored = cache.get(scope, keys) if cache else {}
    # One that was stored for other markers is drawn again, with the same seed.
    known = {k: r for k, r in stored.items() if r.details["chances"].keys() >= watched.keys()}
    missing = {key: r for key, r in zip(keys, requests, strict=True) if key not in known}
    for row in _rows(studied, list(missing.values()), steering, watched) if missing else ():
        known[key := request_key(row.request)] = _as_stored(row)
        if cache:
            cache.put(scope, key, known[key])
    return [_transcript(studied, r, known[key]) for key, r in zip(keys, requests, strict=True)]


def _rows(
    studied: StudiedModel,
    requests: Sequence[Request],
    steering: Steering,
    watched: dict[str, list[int]],
) -> Iterator[DecodingSequence]:
    guard = guarding(studied.loaded, steering.guard) if steering.guard else None

    def observer() -> Observer:
        return Together([_Chances(watched), *([guard()] if guard else [])])

    with steering.edit.applied(studied.layout):
        yield from studied.decoder.generate(requests, observer)


class _Chances(Observer):
    """Notes the probability of each drawn token, and of each set of tokens that is watched."""

    def __init__(self, watched: dict[str, list[int]]) -> None:
        self._watched = watched
        self._own: Any = None

    def rewrite(self, logits: Tensor, rows: Sequence[DecodingSequence]) -> Tensor:
        self._own = logits.softmax(-1)
        return logits

    def observe(
        self, probabilities: Tensor, tokens: Sequence[int], rows: Sequence[DecodingSequence]
    ) -> None:
        drawn = self._own[range(len(rows)), list(tokens)].tolist()
        for row, chance in zip(rows, drawn, strict=True):
            row.readings.setdefault("drawn", []).append(chance)
        for name, columns in self._watched.items():
            own, sampled = (p[:, columns].sum(-1).tolist() for p in (self._own, probabilities))
            for row, *both in zip(rows, own, sampled, strict=True):
                row.readings.setdefault("chances", {}).setdefault(name, []).append(both)


def _as_stored(row: DecodingSequence) -> Response:
    steps = [step for step, phase in enumerate(row.phases) if phase is Phase.ANSWER]
    first, chances = len(row.prompt.tokens) - 1, row.readings.get("chances", {})
    details = {
        "tokens": [*row.prompt.tokens, *row.tokens],
        "positions": [first + step for step in steps],
        "drawn": [row.readings["drawn"][step] for step in steps],
        "chances": {name: [both[step] for step in steps] for name, both in chances.items()},
    }
    return replace(row.response(), details=details)


def _transcript(studied: StudiedModel, request: Request, response: Response) -> Transcript:
    tokens, positions = response.details["tokens"], response.details["positions"]
    characters = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = [characters.decode(studied.vocabulary.spelling(tokens[at + 1])) for at in positions]
    marks = {m.name: _marks(studied, m, pieces, response.details) for m in studied.markers}
    return Transcript(
        request=request,
        answer=response.answer,
        tokens=tokens,
        marks=marks,
        answer_positions=positions,
        truncated=response.truncated,
        prompt_tokens=len(tokens) - (response.tokens or 0),
    )


def _marks(studied: StudiedModel, marker: Marker, pieces: Sequence[str], details: Any) -> Marks:
    whole, positions = studied.tokens_of[marker.name], details["positions"]
    both = details["chances"][digest(whole)[:16]] if whole else [(0.0, 0.0)] * len(positions)
    is_whole = [details["tokens"][at + 1] in whole for at in positions]
    # A row of dashes is one mark, and a runaway one would outweigh all the rest.
    repeats = [bool(marker.spellings) and found for found in [False, *is_whole]]
    both = [(0.0, 0.0) if repeat else pair for pair, repeat in zip(both, repeats, strict=False)]
    chances, expected = [own for own, _ in both], sum(sampled for _, sampled in both)
    steps = set(deciding_tokens(marker, pieces))
    if marker.spellings:
        steps |= {step for step, found in enumerate(is_whole) if found and not repeats[step]}
    for step in steps:
        if not is_whole[step]:
            chances[step] += details["drawn"][step]
            expected += 1
    written = [positions[step] for step in sorted(steps)]
    return Marks(dict(zip(positions, chances, strict=True)), written, expected)
