"""`evaluate`: loading the two models to compare, one after the other, and putting them on trial."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from emdash_guard.errors import InputError
from emdash_guard.harm.controls import with_controls
from emdash_guard.harm.outcome import Evaluation
from emdash_guard.harm.tasks import Tasks
from emdash_guard.harm.trial import Trial, TrialInputs
from emdash_guard.harm.writing import compare_habits
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.answers import sample_answers
from emdash_guard.measuring.corpus import fixing_splits, prompt_splits, text_splits
from emdash_guard.measuring.options import BRIEF, Clock, GenerationSettings, Options
from emdash_guard.measuring.replay import lowest_replayed
from emdash_guard.measuring.studied_model import StudiedModel, load_studied_model
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.loading import load_tokenizer, vocabulary_digest
from emdash_guard.model.progress import announce
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import Steering


@dataclass(frozen=True)
class EvaluationOptions:
    generation: GenerationSettings = BRIEF
    prompts: Path | None = None
    text: Path | None = None
    questions: Sequence[Path] = ()
    tasks: Tasks | None = None
    samples: int = 1
    limit: int | None = None
    budget: float | None = None
    device: str = "auto"
    dtype: str = "auto"
    cache: Path | None = None
    is_fix: bool = False
    """Whether `fix` made the edit. It holds out other prompts than `mine` does."""


class Evaluator:
    """Reads the prompts and text at once, so that a mistake in them shows before a model loads."""

    def __init__(self, options: EvaluationOptions) -> None:
        splits = fixing_splits if options.is_fix else prompt_splits
        self._options, self._prompts = options, splits(options.prompts)
        text, generation = text_splits(options.text), options.generation
        inputs = TrialInputs.of(self._prompts, text, generation, options.questions, options.limit)
        self._inputs = replace(inputs, samples=options.samples, tasks=options.tasks)

    def circuit(
        self, model: Checkpoint, circuit: Circuit, markers: Sequence[Marker], *, controls: bool
    ) -> Evaluation:
        """A model with a circuit, against the same model without it."""
        studied, options = self._load(model, markers), self._options
        lowest = 0 if controls else min(entry.layer for entry in circuit.neurons)
        trial = Trial(studied, self._inputs, options.budget, lowest_replayed(studied, lowest))
        trial.read_text()
        evaluation = trial.evaluate(model.name, Steering(circuit))
        if not controls:
            return evaluation
        announce("Choosing the controls' neurons, on the training prompts")
        found = sample_answers(studied, self._prompts, options.generation, Options.samples, Clock())
        return with_controls(evaluation, trial, circuit, found.train)

    def against(
        self,
        model: Checkpoint,
        base: Checkpoint,
        circuit: Circuit | None,
        markers: Sequence[Marker],
    ) -> Evaluation:
        """One model against another. Only one of them is in memory at a time.

        With no `markers`, the removed habits are taken to be the built-in ones that clearly fell.
        """
        _require_one_vocabulary(model, base)
        steering, is_named = Steering(circuit), bool(markers)
        sampled = None
        if not is_named:
            announce(f"Sampling {model.name}, to see which habits it has lost")
            sampled = self._inputs.sample(self._load(model), steering)
        studied = self._load(base)
        if sampled:
            habits = compare_habits("sampled", self._inputs.sample(studied), sampled)
            markers = [BUILT_IN[habit.marker] for habit in habits if habit.change == "fell"]
        trial = Trial(studied.with_markers(markers), self._inputs, self._options.budget)
        trial.read_text()
        trial.release_model()
        evaluation = trial.evaluate(model.name, steering, self._load(model).with_markers(markers))
        is_adapter = model.adapter and not (base.adapter or circuit) and model.base == base.base
        kind = "adapter" if is_adapter else "model"
        return evaluation.model_copy(
            update={"base": base.name, "edit": kind, "habits_named": is_named}
        )

    def _load(self, checkpoint: Checkpoint, markers: Sequence[Marker] = ()) -> StudiedModel:
        gc.collect()
        torch.cuda.empty_cache()
        announce(f"Loading {checkpoint.name}")
        options = self._options
        return load_studied_model(
            checkpoint, markers, device=options.device, dtype=options.dtype, cache=options.cache
        )


def _require_one_vocabulary(model: Checkpoint, base: Checkpoint) -> None:
    if len({vocabulary_digest(load_tokenizer(each)) for each in (model, base)}) > 1:
        raise InputError(
            f"{model.name} and {base.name} have different vocabularies, so their predictions "
            "cannot be compared token by token. `emdash-guard compare` compares the habits of any "
            "two models."
        )
