"""`probe`: whether a habit's circuit is already present in other checkpoints of a family.

A reference model answers some prompts. The places where it wrote the mark or its contrast are the
*contexts*. Every checkpoint then reads the same tokens. Its *separation* is its mean dial reading
before the marks minus that before the contrasts.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import BaseModel

from emdash_guard.errors import InputError
from emdash_guard.gate.separation import (
    FEWEST_PROMPTS,
    Context,
    Contexts,
    Floats,
    at_marks,
    fewer_prompts,
    separation,
)
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.replay import Excerpt, positions_in, replays
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.measuring.transcripts import Transcript, generate
from emdash_guard.model.checkpoint import Checkpoint, find_checkpoint
from emdash_guard.model.loading import load_tokenizer, require_room, vocabulary_digest
from emdash_guard.records.prompts import Prompt
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate, Tally
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.circuit import Circuit, check_readable, stored_shape
from emdash_guard.steering.hooks import Reader, dial_reading

# `probe --json` prints these three classes, so the names of their fields must not change.


class OwnAnswers(BaseModel):
    """What a model wrote when it answered the prompts itself."""

    answers: int
    unanswered: int
    marks: int
    rate: Estimate | None
    """Marks per 1,000 characters. None if the model gave no answer."""


class ProbedModel(BaseModel):
    model: str
    separation: Estimate
    change: Estimate | None
    """Its separation minus the first model's, paired by context."""
    dial_at_mark: float
    dial_at_contrast: float
    probability: float
    """Its mean probability of the mark, where the reference wrote one."""
    written: OwnAnswers


class Probe(BaseModel):
    reference: str
    marker: str
    contrast: str
    mark_contexts: int
    contrast_contexts: int
    prompts: int
    models: list[ProbedModel]
    notes: list[str]


def require_family(
    checkpoints: Sequence[Checkpoint], circuit: Circuit, saved: Contexts | None
) -> None:
    """Raise unless every checkpoint has the reference's shape and vocabulary. No weights load.

    The reference is the model that wrote the saved contexts, or else the first checkpoint.
    """
    reference = saved and (saved.model, saved.shape, saved.vocabulary)
    for checkpoint in checkpoints:
        shape = stored_shape(checkpoint)
        own_vocabulary = vocabulary_digest(load_tokenizer(checkpoint))
        reference = reference or (checkpoint.name, shape, own_vocabulary)
        name, wanted_shape, vocabulary = reference
        if shape != wanted_shape:
            raise InputError(
                f"{checkpoint.name} ({shape}) has another shape than {name} ({wanted_shape}). "
                "A probe compares checkpoints of one family."
            )
        if own_vocabulary != vocabulary:
            raise InputError(
                f"{checkpoint.name} has another vocabulary than {name}, so it cannot read that "
                "model's tokens."
            )
        check_readable(circuit, shape, [name, *checkpoint.names])


def punctuation_marker(circuit: Circuit) -> Marker:
    """The dial's marker. It must be punctuation, whose probability can be read at any position."""
    marker = circuit.dial_marker()
    if not marker.spellings:
        raise InputError(
            f"This command works only on punctuation, but the circuit is for {marker.name}."
        )
    return marker


FEWEST_DECISIONS = 20


def contexts_of(choice: MarkChoice, name: str, transcripts: Sequence[Transcript]) -> Contexts:
    studied, decisions = choice.studied, choice.decisions(transcripts)
    marks, contrasts = decisions
    found = tuple(
        Context(
            prompt=transcript.prompt,
            answer=transcript.answer,
            marks=tuple(mark.positions),
            contrasts=tuple(contrast.positions),
            tokens=tuple(transcript.tokens[: max([*mark.positions, *contrast.positions]) + 1]),
        )
        for transcript, mark, contrast in zip(transcripts, marks, contrasts, strict=True)
        if mark.positions or contrast.positions
    )
    if decisions.fewest < FEWEST_DECISIONS or fewer_prompts(found) < FEWEST_PROMPTS:
        raise InputError(
            f"Too few contexts. In {len(transcripts):,} responses, {name} clearly chose "
            f"{choice.marker.name} {positions_in(marks)} times and {choice.contrast} "
            f"{positions_in(contrasts)} times. Each is needed at least {FEWEST_DECISIONS} times, "
            f"from {FEWEST_PROMPTS} prompts or more. Name the model with the habit first, give "
            "--prompts that bring it out, or raise --samples."
        )
    return Contexts(
        model=name,
        marker=choice.marker.name,
        contrast=choice.contrast,
        shape=studied.layout.shape,
        vocabulary=vocabulary_digest(studied.loaded.tokenizer),
        contexts=found,
    )


@torch.no_grad()
def read_dial(
    choice: MarkChoice, circuit: Circuit, excerpts: Sequence[Excerpt]
) -> tuple[Floats, Floats]:
    """The dial and the mark's probability at every position, in the order of the excerpts."""
    studied = choice.studied
    for excerpt in excerpts:
        require_room(studied.loaded, excerpt.tokens)
    found: dict[int, torch.Tensor] = {}
    with Reader(studied.layout, circuit.addresses) as reader:
        for replay in replays(studied, excerpts):
            p_mark = choice.log_odds(replay.logits()).sigmoid().cpu()
            dial = dial_reading(circuit, reader.activations()).cpu()[replay.where]
            both = torch.stack([dial, p_mark], 1).split(replay.where.sum(1).tolist())
            found |= dict(zip(replay.members, both, strict=True))
    dials, probabilities = torch.cat([found[index] for index in sorted(found)]).double().numpy().T
    return dials, probabilities


def excerpts_of(contexts: Contexts) -> list[Excerpt]:
    return [Excerpt(context.tokens, context.positions) for context in contexts.contexts]


def tally_by_prompt(marker: Marker, transcripts: Sequence[Transcript]) -> Tally:
    """Pool each prompt's samples, so that an interval reflects the differences between prompts."""
    totals: dict[str, tuple[int, int]] = {}
    for transcript in transcripts:
        document = Document(transcript.answer)
        marks, size = totals.get(transcript.prompt, (0, 0))
        totals[transcript.prompt] = marks + document.count(marker), size + document.size("chars")
    counts, sizes = zip(*totals.values(), strict=True)
    return Tally.of(counts, sizes, range(len(totals)))


def written(marker: Marker, transcripts: Sequence[Transcript]) -> OwnAnswers:
    tally = tally_by_prompt(marker, transcripts)
    unanswered = sum(not transcript.answer.strip() for transcript in transcripts)
    return OwnAnswers(
        answers=len(transcripts) - unanswered,
        unanswered=unanswered,
        marks=round(tally.marks),
        rate=intervals.rate(tally, ERROR_RATE) if tally.size else None,
    )


@dataclass(frozen=True)
class _ModelReadings:
    name: str
    contexts: Contexts
    dials: Floats
    probabilities: Floats
    written: OwnAnswers
    has_template: bool


@dataclass(frozen=True)
class Prober:
    """Runs a probe, with one model in memory at a time."""

    circuit: Circuit
    prompts: Sequence[Prompt]
    generation: GenerationSettings
    samples: int = 1
    device: str = "auto"
    dtype: str = "auto"
    say: Callable[[str], None] = lambda _: None
    cache: Path | None = None

    def probe(
        self,
        models: Sequence[str],
        saved: Contexts | None = None,
        *,
        trust_remote_code: bool = False,
    ) -> tuple[Probe, Contexts]:
        """Without saved contexts, the first model writes them."""
        checkpoints = [
            find_checkpoint(model, trust_remote_code=trust_remote_code) for model in models
        ]
        require_family(checkpoints, self.circuit, saved)
        readings: list[_ModelReadings] = []
        for checkpoint in checkpoints:
            readings.append(
                self._read_model(checkpoint, readings[0].contexts if readings else saved)
            )
            gc.collect()
            torch.cuda.empty_cache()
        return _result(readings), readings[0].contexts

    def _read_model(self, checkpoint: Checkpoint, contexts: Contexts | None) -> _ModelReadings:
        circuit, name = self.circuit, checkpoint.name
        self.say(f"Loading {name}")
        marker = punctuation_marker(circuit)
        studied = load_studied_model(
            checkpoint,
            [marker],
            device=self.device,
            dtype=self.dtype,
            cache=self.cache,
        )
        choice = MarkChoice(studied, marker, circuit.contrast)
        self.say(f"Sampling its responses to {len(self.prompts)} prompts")
        transcripts = generate(studied, self.prompts, self.generation, range(self.samples))
        contexts = contexts or contexts_of(choice, name, transcripts)
        self.say(f"Replaying {len(contexts.contexts)} responses of {contexts.model}")
        return _ModelReadings(
            name,
            contexts,
            *read_dial(choice, circuit, excerpts_of(contexts)),
            written(marker, transcripts),
            bool(studied.loaded.tokenizer.chat_template),
        )


def _result(readings: Sequence[_ModelReadings]) -> Probe:
    first, saved = readings[0], readings[0].contexts
    contexts, marked = saved.contexts, at_marks(saved.contexts)
    return Probe(
        reference=saved.model,
        marker=saved.marker,
        contrast=saved.contrast,
        mark_contexts=marked.sum(),
        contrast_contexts=(~marked).sum(),
        prompts=len({context.prompt for context in contexts}),
        models=[
            ProbedModel(
                model=reading.name,
                separation=separation(contexts, reading.dials),
                change=None
                if reading is first
                else separation(contexts, reading.dials - first.dials),
                dial_at_mark=reading.dials[marked].mean(),
                dial_at_contrast=reading.dials[~marked].mean(),
                probability=reading.probabilities[marked].mean(),
                written=reading.written,
            )
            for reading in readings
        ],
        notes=[note for reading in readings for note in _notes(reading)],
    )


def _notes(reading: _ModelReadings) -> list[str]:
    notes = []
    if not reading.has_template:
        notes.append(
            f"{reading.name} has no chat template, so it continued the prompts as plain text."
        )
    if reading.written.unanswered:
        notes.append(f"{reading.name} gave no answer in {reading.written.unanswered} responses.")
    return notes
