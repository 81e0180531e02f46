"""An evaluation from start to finish."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

from emdash_guard.errors import BackendError
from emdash_guard.files.prompts import Prompt
from emdash_guard.markers.built_in import BUILT_IN, token_marker
from emdash_guard.markers.document import Document
from emdash_guard.mining.contrast import decisions, enough_decisions, gather
from emdash_guard.mining.corpus import prompt_parts, text_parts
from emdash_guard.mining.damage import DamageMeter, excerpts_of
from emdash_guard.mining.evaluation import controls
from emdash_guard.mining.evaluation.outcome import BeforeAfter, Evaluation, NeuronEffect, Outcome
from emdash_guard.mining.options import Options
from emdash_guard.mining.scores import gaps
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript, generate
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.means import pooled_mean
from emdash_guard.stats.tally import Tally
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.modes import DEFAULT_MODE, MODES
from emdash_guard.steering.observers import guarding
from emdash_guard.steering.steering import UNSTEERED, Steering

_EXAMPLES = 4


class Evaluator:
    """Reads its files when it is made, so that a mistake in one shows before a model loads."""

    def __init__(
        self,
        prompts: Path | None = None,
        text: Path | None = None,
        max_tokens: int = Options.max_tokens,
        samples: int = 1,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._prompts, self._text = prompt_parts(prompts), text_parts(text)
        self._max_tokens, self._samples, self._say = max_tokens, samples, say

    def evaluate(
        self, subject: Subject, circuit: Circuit, model_name: str, *, with_controls: bool = True
    ) -> Evaluation:
        self._say(f"Sampling unsteered responses to {len(self._prompts.final)} held-out prompts")
        trial = Trial(
            subject, self._prompts.final, self._text.final, self._max_tokens, self._samples
        )
        self._say("Measuring the circuit")
        outcome, after = trial.run("circuit", Steering(circuit))
        unsteered = trial.run("unsteered", UNSTEERED)[0]
        notes = [] if unsteered.marks else [f"The unsteered model wrote no {subject.marker} here."]
        compared, effects = (
            self._controls(subject, circuit, trial, notes) if with_controls else ({}, [])
        )
        return Evaluation(
            model=model_name,
            marker=subject.marker,
            responses=len(after),
            passages=len(self._text.final),
            unsteered=unsteered,
            circuit=outcome,
            controls=self._run_all(trial, compared),
            ladder=self._run_all(trial, controls.ladder(circuit) if with_controls else {}),
            neurons=effects,
            correlation=_correlation(effects),
            examples=_examples(trial.unsteered, after),
            notes=notes,
        )

    def _controls(
        self, subject: Subject, circuit: Circuit, trial: "Trial", notes: list[str]
    ) -> tuple[dict[str, Steering], list[NeuronEffect]]:
        self._say("Choosing the controls' neurons, on the prompts for mining")
        mined = gather(subject, self._prompts.mining, self._max_tokens, Options.samples)
        compared = {
            "random, same layers": controls.random_neurons(circuit, subject.layout.shape),
            "circuit at its mean": controls.mean_clamp(subject, circuit, mined),
            "circuit doubled": Steering(scales=dict.fromkeys(circuit.clamps, 2.0)),
        }
        if token_marker(subject.marker).guarded:
            compared |= {f"guard alone: {mode}": Steering(guard=mode) for mode in MODES}
            compared["circuit and guard"] = Steering(circuit, guard=DEFAULT_MODE)
        held_out = decisions(trial.unsteered)[0]
        if not enough_decisions(*decisions(mined)) or not any(d.positions for d in held_out):
            notes.append("There were too few decisions for the controls that need a gap.")
            return compared, []
        gap = gaps(subject, *decisions(mined))
        self._say(f"Clamping each of the {len(circuit.neurons)} neurons alone")
        effects = controls.neuron_effects(subject, circuit, gap, held_out)
        return controls.published(subject, gap) | compared, effects

    def _run_all(self, trial: "Trial", steerings: Mapping[str, Steering]) -> list[Outcome]:
        outcomes = []
        for number, (name, steering) in enumerate(steerings.items(), start=1):
            self._say(f"Measuring {number}/{len(steerings)}: {name}")
            outcomes.append(trial.run(name, steering)[0])
        return outcomes


class Trial:
    """Measures one kind of steering against the unsteered model, on the same prompts and seeds."""

    def __init__(
        self,
        subject: Subject,
        prompts: Sequence[Prompt],
        passages: Sequence[str],
        max_tokens: int,
        samples: int,
    ) -> None:
        self._subject, self._prompts = subject, prompts
        self._max_tokens, self._samples = max_tokens, samples
        self._text = DamageMeter(subject, excerpts_of(subject, passages))
        self.unsteered = generate(subject, prompts, max_tokens, range(samples))
        self._baseline = self._tally(self.unsteered)
        if not self._baseline.size:
            raise BackendError(
                "The unsteered model gave no answers, so there is nothing to measure."
            )

    def run(self, name: str, steering: Steering) -> tuple[Outcome, list[Transcript]]:
        subject, damage = self._subject, None
        if not (steering.neurons or steering.guard):
            transcripts = self.unsteered
        else:
            guard = guarding(subject.loaded, steering.guard) if steering.guard else None
            hooks = subject.steered(steering.clamps, steering.scales)
            with hooks if steering.neurons else nullcontext():
                samples = range(self._samples)
                transcripts = generate(subject, self._prompts, self._max_tokens, samples, guard)
                damage = self._text.damage() if steering.neurons else None
        tally = self._tally(transcripts)
        documents = [Document(t.answer) for t in transcripts]
        lengths = self._per_prompt([len(t.answer) for t in transcripts])
        outcome = Outcome(
            name=name,
            neurons=len(steering.neurons),
            marks=round(tally.marks),
            rate=intervals.rate(tally, ERROR_RATE) if tally.size else None,
            suppression=self._suppression(tally) if transcripts is not self.unsteered else None,
            substitutes={
                marker.name: sum(document.count(marker) for document in documents)
                for marker in token_marker(subject.marker).substitutes
            },
            length=pooled_mean(lengths, [self._samples] * len(lengths)),
            unanswered=sum(not t.answer.strip() for t in transcripts),
            perplexity=damage.perplexity if damage else None,
            kl=damage.kl if damage else None,
        )
        return outcome, transcripts

    def _suppression(self, tally: Tally) -> Estimate | None:
        if not (self._baseline.marks and tally.size):
            return None
        # The unsteered responses show how large a burst can be, so none has to be assumed.
        burst = max(tally.largest, self._baseline.largest)
        left = intervals.ratio(
            replace(tally, assumed_burst=burst),
            replace(self._baseline, assumed_burst=burst),
            ERROR_RATE,
        )
        return Estimate(1 - left.value, 1 - left.high, 1 - left.low)

    def _tally(self, transcripts: Sequence[Transcript]) -> Tally:
        """A claim about the model at large, so the prompt is the unit."""
        documents = [Document(t.answer) for t in transcripts]
        marker = BUILT_IN.get(self._subject.marker)
        marks = (
            [d.count(marker) for d in documents]
            if marker
            else [len(t.wrote_mark) for t in transcripts]
        )
        sizes = self._per_prompt([document.size("chars") for document in documents])
        return Tally.of(self._per_prompt(marks), sizes, range(len(sizes)))

    def _per_prompt(self, values: Sequence[int]) -> list[int]:
        totals: list[int] = np.reshape(values, (-1, self._samples)).sum(1).tolist()
        return totals


def _correlation(effects: Sequence[NeuronEffect]) -> float | None:
    scores, changes = [found.score for found in effects], [found.effect.value for found in effects]
    if min(len(set(scores)), len(set(changes))) < 3:
        return None
    return float(spearmanr(scores, changes).statistic)


def _examples(before: Sequence[Transcript], after: Sequence[Transcript]) -> list[BeforeAfter]:
    """The first that had the mark, whatever became of it."""
    marked = {b.prompt: (b, a) for b, a in zip(before, after, strict=True) if b.wrote_mark}
    return [
        BeforeAfter(prompt=b.prompt, before=b.answer, after=a.answer)
        for b, a in list(marked.values())[:_EXAMPLES]
    ]
