"""Probing whether a habit's circuit is already present in other checkpoints."""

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

# What a probe found.


class Written(BaseModel):
    """What a model wrote when it answered the prompts itself."""

    answers: int
    unanswered: int
    marks: int
    rate: Estimate | None
    """Per 1,000 characters. None if it gave no answer."""


class Probed(BaseModel):
    model: str
    separation: Estimate
    change: Estimate | None
    """From the first model, paired by context."""
    dial_at_mark: float
    dial_at_contrast: float
    probability: float
    """Its mean probability of the mark, where the reference wrote one."""
    written: Written


class Probe(BaseModel):
    reference: str
    marker: str
    contrast: str
    mark_contexts: int
    contrast_contexts: int
    prompts: int
    models: list[Probed]
    notes: list[str]


# Whether checkpoints can read each other's contexts, checked before any weights load.


def require_family(
    checkpoints: Sequence[Checkpoint], circuit: Circuit, saved: Contexts | None
) -> None:
    """The reference is the one that wrote the saved contexts, or else the first checkpoint."""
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


def spelt_marker(circuit: Circuit) -> Marker:
    """The instruments read a mark's probability anywhere, so it must have tokens of its own."""
    marker = circuit.dial_marker()
    if not marker.spellings:
        raise InputError(f"This works on punctuation, and the circuit's dial reads {marker.name}.")
    return marker


# One loaded model's part in a probe: writing contexts, reading them, and its own rate.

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
            f"Too few contexts. In {len(transcripts):,} responses {name} made "
            f"{positions_in(marks)} clear {choice.marker.name} decisions and "
            f"{positions_in(contrasts)} clear {choice.contrast} ones; each kind needs "
            f"{FEWEST_DECISIONS}, from "
            f"{FEWEST_PROMPTS} prompts or more. Name the model with the habit first, give "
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
    """A claim about the model at large, so a prompt's samples count as one answer."""
    totals: dict[str, tuple[int, int]] = {}
    for transcript in transcripts:
        document = Document(transcript.answer)
        marks, size = totals.get(transcript.prompt, (0, 0))
        totals[transcript.prompt] = marks + document.count(marker), size + document.size("chars")
    counts, sizes = zip(*totals.values(), strict=True)
    return Tally.of(counts, sizes, range(len(totals)))


def written(marker: Marker, transcripts: Sequence[Transcript]) -> Written:
    tally = tally_by_prompt(marker, transcripts)
    unanswered = sum(not transcript.answer.strip() for transcript in transcripts)
    return Written(
        answers=len(transcripts) - unanswered,
        unanswered=unanswered,
        marks=round(tally.marks),
        rate=intervals.rate(tally, ERROR_RATE) if tally.size else None,
    )


# A probe from start to finish, with one model in memory at a time.


@dataclass(frozen=True)
class _Visit:
    name: str
    contexts: Contexts
    dials: Floats
    probabilities: Floats
    written: Written
    has_template: bool


@dataclass(frozen=True)
class Prober:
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
        visits: list[_Visit] = []
        for checkpoint in checkpoints:
            visits.append(self._visit(checkpoint, visits[0].contexts if visits else saved))
            gc.collect()
            torch.cuda.empty_cache()
        return _result(visits), visits[0].contexts

    def _visit(self, checkpoint: Checkpoint, contexts: Contexts | None) -> _Visit:
        circuit, name = self.circuit, checkpoint.name
        self.say(f"Loading {name}")
        marker = spelt_marker(circuit)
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
        return _Visit(
            name,
            contexts,
            *read_dial(choice, circuit, excerpts_of(contexts)),
            written(marker, transcripts),
            bool(studied.loaded.tokenizer.chat_template),
        )


def _result(visits: Sequence[_Visit]) -> Probe:
    first, saved = visits[0], visits[0].contexts
    contexts, marked = saved.contexts, at_marks(saved.contexts)
    return Probe(
        reference=saved.model,
        marker=saved.marker,
        contrast=saved.contrast,
        mark_contexts=marked.sum(),
        contrast_contexts=(~marked).sum(),
        prompts=len({context.prompt for context in contexts}),
        models=[
            Probed(
                model=visit.name,
                separation=separation(contexts, visit.dials),
                change=None if visit is first else separation(contexts, visit.dials - first.dials),
                dial_at_mark=visit.dials[marked].mean(),
                dial_at_contrast=visit.dials[~marked].mean(),
                probability=visit.probabilities[marked].mean(),
                written=visit.written,
            )
            for visit in visits
        ],
        notes=[note for visit in visits for note in _notes(visit)],
    )


def _notes(visit: _Visit) -> list[str]:
    notes = []
    if not visit.has_template:
        notes.append(f"{visit.name} has no chat template: its rate is of continuing the prompts.")
    if visit.written.unanswered:
        notes.append(f"{visit.name}: {visit.written.unanswered} responses hold no answer.")
    return notes
