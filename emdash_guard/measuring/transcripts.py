"""Responses from the model under study, with their tokens and the positions of their marks.

They come from `backends.generate`, as the gate's do. A new response carries the probabilities of
the markers that are being studied. A cached one may lack some, which a replay then measures.
"""

import codecs
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeVar

import torch

from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.markers.document import Document, deciding_tokens, marked_tokens
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.replay import Excerpt, replays
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model import progress
from emdash_guard.model.decoding import Observer, distribution
from emdash_guard.model.phases import Phase
from emdash_guard.model.request import DEFAULT_SAMPLING, Request, Response, Sampling
from emdash_guard.records.prompts import Message, Prompt
from emdash_guard.steering.decoding import DRAWN, token_probabilities, tracking_name
from emdash_guard.steering.steering import UNSTEERED, Steering

_CPU_BATCH, _GPU_BATCH = 36, 252
T = TypeVar("T")
Probabilities = Mapping[str, Sequence[Any]]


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
    """All samples of the first prompt, then of the second, and so on. Each has a fixed seed."""
    requests = [request_for(studied, p, generation, sample) for p in prompts for sample in samples]
    return respond(studied, requests, steering)


def generate_greedily(
    studied: StudiedModel,
    prompts: Sequence[Prompt],
    generation: GenerationSettings,
    steering: Steering,
) -> list[Transcript]:
    asked = (request_for(studied, p, generation) for p in prompts)
    return respond(studied, [replace(request, sampling=Sampling()) for request in asked], steering)


def in_batches(studied: StudiedModel, items: Sequence[T], times: int = 1) -> Iterator[list[T]]:
    """Batches that just keep the device busy, so that a time limit can stop between them."""
    size = times * (_CPU_BATCH if studied.loaded.model.device.type == "cpu" else _GPU_BATCH)
    return (list(items[at : at + size]) for at in range(0, len(items), size))


def respond(
    studied: StudiedModel,
    requests: Sequence[Request],
    steering: Steering = UNSTEERED,
    watchers: Sequence[Callable[[], Observer]] = (),
) -> list[Transcript]:
    """A transcript for each request. Only what the cache lacks is generated, and watched."""
    folder = studied.cache[0].path.parent if studied.cache else None
    backend = studied.backend.with_steering(steering, watchers)
    with closing(ResponseGenerator(backend, folder)) as generator:
        responses = generator.respond(requests)
        answers = [_answer(studied, *pair) for pair in zip(requests, responses, strict=True)]
        recorded = [_recorded(*pair) for pair in zip(responses, answers, strict=True)]
        needed = {DRAWN, *studied.tracked}
        lacking = {
            index: answer
            for index, answer in enumerate(answers)
            if answer.positions and not recorded[index].keys() >= needed
        }
        for index, found in _replayed(studied, requests, lacking, steering):
            recorded[index] = {**recorded[index], **found}
            generator.keep_probabilities(requests[index], recorded[index])
    parts = zip(requests, responses, answers, recorded, strict=True)
    return [_transcript(studied, *part) for part in parts]


def _answer(studied: StudiedModel, request: Request, response: Response) -> Excerpt:
    """The tokens of the prompt and the response, and the positions that decided the answer."""
    sequence = studied.decoder.begin(request)
    for token in response.token_ids or ():
        sequence.add(token)
    phases = enumerate(sequence.phases, start=len(sequence.prompt.tokens) - 1)
    positions = [at for at, phase in phases if phase is Phase.ANSWER and not response.fault]
    return Excerpt(list(sequence.known), positions)


def _recorded(response: Response, answer: Excerpt) -> Probabilities:
    """An earlier release may have drawn the line between reasoning and answer elsewhere."""
    stored = (response.probabilities or {}).items()
    return {name: values for name, values in stored if len(values) == len(answer.positions)}


@torch.no_grad()
def _replayed(
    studied: StudiedModel,
    requests: Sequence[Request],
    answers: Mapping[int, Excerpt],
    steering: Steering,
) -> Iterator[tuple[int, Probabilities]]:
    """Measure the probabilities of answers, which are given by the index of their request."""
    if not answers:
        return
    indices, done = list(answers), 0
    with studied.edited(steering.edit, steering.strength):
        for replay in replays(studied, list(answers.values())):
            progress.update(f"Reading cached responses: {done} of {len(answers)} done")
            lengths = [len(answer.positions) for answer in replay.excerpts]
            for member, logits in zip(replay.members, replay.logits().split(lengths), strict=True):
                index = indices[member]
                answer, sampling = answers[index], requests[index].sampling
                # Only a suite sets one, and mining makes its own requests.
                assert sampling.repetition_penalty == 1
                own, sampled = logits.softmax(-1), distribution(logits, sampling)
                written = [answer.tokens[at + 1] for at in answer.positions]
                yield index, token_probabilities(own, sampled, written, studied.tracked)
            done += len(lengths)


def _transcript(
    studied: StudiedModel,
    request: Request,
    response: Response,
    answer: Excerpt,
    probabilities: Probabilities,
) -> Transcript:
    tokens, positions = answer.tokens, list(answer.positions)
    pieces = pieces_of(studied, answer)
    marks = {m.name: _marks(studied, m, answer, pieces, probabilities) for m in studied.markers}
    prompt_tokens = len(tokens) - (response.tokens or 0)
    return Transcript(
        request, response.answer, tokens, marks, positions, response.truncated, prompt_tokens
    )


def pieces_of(studied: StudiedModel, answer: Excerpt) -> list[str]:
    """The text of each of the answer's tokens."""
    characters, spelling = (
        codecs.getincrementaldecoder("utf-8")("replace"),
        studied.vocabulary.spelling,
    )
    return [characters.decode(spelling(answer.tokens[at + 1])) for at in answer.positions]


def inside_marks(studied: StudiedModel, transcript: Transcript) -> set[int]:
    """The positions that decided any token of a written mark."""
    pieces = pieces_of(studied, transcript.whole_answer())
    document, ends = Document("".join(pieces)), list(accumulate(map(len, pieces)))
    found = (mark for marker in studied.markers for mark in marked_tokens(document, marker, ends))
    inside = {transcript.answer_positions[step] for mark in found for step in mark}
    return inside.union(*(marks.written for marks in transcript.marks.values()))


def meant_to_fall(studied: StudiedModel, transcripts: Sequence[Transcript]) -> list[int]:
    """The tokens that are a mark by themselves, or that began one in these answers."""
    began = (t.tokens[at + 1] for t in transcripts for m in t.marks.values() for at in m.written)
    return sorted({*studied.all_mark_tokens, *began})


def _marks(
    studied: StudiedModel,
    marker: Marker,
    answer: Excerpt,
    pieces: Sequence[str],
    probabilities: Probabilities,
) -> Marks:
    whole, positions = studied.tokens_of[marker.name], answer.positions
    nothing = [(0.0, 0.0)] * len(positions)
    pairs = (
        probabilities[tracking_name(whole)]
        if whole and positions and studied.tracks(marker)
        else nothing
    )
    is_whole = [answer.tokens[at + 1] in whole for at in positions]
    # A run of dashes is one mark. Otherwise a model that repeats them would outweigh all the rest.
    repeats = [bool(marker.spellings) and found for found in [False, *is_whole]]
    pairs = [(0.0, 0.0) if repeat else pair for pair, repeat in zip(pairs, repeats, strict=False)]
    chances, expected = [own for own, _ in pairs], sum(sampled for _, sampled in pairs)
    steps = set(deciding_tokens(marker, pieces))
    if marker.spellings:
        steps |= {step for step, found in enumerate(is_whole) if found and not repeats[step]}
    for step in steps:
        if not is_whole[step]:
            chances[step] += probabilities[DRAWN][step]
            expected += 1
    written = [positions[step] for step in sorted(steps)]
    return Marks(dict(zip(positions, chances, strict=True)), written, expected)
