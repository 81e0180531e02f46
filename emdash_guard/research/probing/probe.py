"""A probe from start to finish, with one model in memory at a time."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from emdash_guard.files.prompts import Prompt
from emdash_guard.gate.contexts import Contexts
from emdash_guard.gate.separation import Floats, at_marks, separation
from emdash_guard.mining.options import Asking
from emdash_guard.mining.subject import load_subject
from emdash_guard.mining.transcripts import generate
from emdash_guard.model.checkpoint import Checkpoint, find_checkpoint
from emdash_guard.research.probing.family import require_family, spelt_marker
from emdash_guard.research.probing.reading import contexts_of, excerpts_of, read_dial, written
from emdash_guard.research.probing.result import Probe, Probed, Written
from emdash_guard.steering.circuit import Circuit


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
    asking: Asking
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
        subject = load_subject(
            checkpoint,
            [spelt_marker(circuit)],
            circuit.contrast,
            device=self.device,
            dtype=self.dtype,
            cache=self.cache,
        )
        self.say(f"Sampling its responses to {len(self.prompts)} prompts")
        transcripts = generate(subject, self.prompts, self.asking, range(self.samples))
        contexts = contexts or contexts_of(subject, name, transcripts)
        self.say(f"Replaying {len(contexts.contexts)} responses of {contexts.model}")
        return _Visit(
            name,
            contexts,
            *read_dial(subject, circuit, excerpts_of(contexts)),
            written(subject.markers[0], transcripts),
            bool(subject.loaded.tokenizer.chat_template),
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
