"""An evaluation from start to finish."""

from collections.abc import Callable, Sequence
from pathlib import Path

from scipy.stats import spearmanr

from emdash_guard.mining.contrast import decisions, enough_decisions, gather
from emdash_guard.mining.corpus import prompt_parts, text_parts
from emdash_guard.mining.evaluation import controls
from emdash_guard.mining.evaluation.outcome import BeforeAfter, Evaluation, NeuronEffect, Outcome
from emdash_guard.mining.evaluation.trial import Steering, Trial
from emdash_guard.mining.options import Options
from emdash_guard.mining.scores import gaps
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.modes import DEFAULT_MODE, MODES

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
        outcome, after = trial.run(Steering("circuit", circuit.clamps))
        unsteered = trial.run(Steering("unsteered"))[0]
        notes = [] if unsteered.marks else [f"The unsteered model wrote no {subject.marker} here."]
        compared, effects = (
            self._controls(subject, circuit, trial, notes) if with_controls else ([], [])
        )
        return Evaluation(
            model=model_name,
            marker=subject.marker,
            responses=len(after),
            passages=len(self._text.final),
            unsteered=unsteered,
            circuit=outcome,
            controls=self._run_each(trial, compared),
            ladder=self._run_each(trial, controls.ladder(circuit) if with_controls else []),
            neurons=effects,
            correlation=_correlation(effects),
            examples=_examples(trial.unsteered, after),
            notes=notes,
        )

    def _controls(
        self, subject: Subject, circuit: Circuit, trial: Trial, notes: list[str]
    ) -> tuple[list[Steering], list[NeuronEffect]]:
        self._say("Choosing the controls' neurons, on the prompts for mining")
        mined = gather(subject, self._prompts.mining, self._max_tokens, Options.samples)
        compared = [
            controls.random_neurons(circuit, subject.layout.shape),
            controls.mean_clamp(subject, circuit, mined),
            controls.doubled(circuit),
        ]
        if subject.marker in ("em_dash", "en_dash", "dash", "horizontal_bar", "double_hyphen"):
            compared += [Steering(f"guard alone: {mode}", guard=mode) for mode in MODES]
            compared.append(Steering("circuit and guard", circuit.clamps, guard=DEFAULT_MODE))
        held_out = decisions(trial.unsteered)[0]
        if not enough_decisions(*decisions(mined)) or not any(d.positions for d in held_out):
            notes.append("There were too few decisions for the controls that need a gap.")
            return compared, []
        gap = gaps(subject, *decisions(mined))
        self._say(f"Clamping each of the {len(circuit.neurons)} neurons alone")
        effects = controls.neuron_effects(subject, circuit, gap, held_out)
        return controls.published(subject, gap) + compared, effects

    def _run_each(self, trial: Trial, steerings: Sequence[Steering]) -> list[Outcome]:
        outcomes = []
        for number, steering in enumerate(steerings, start=1):
            self._say(f"Measuring {number}/{len(steerings)}: {steering.name}")
            outcomes.append(trial.run(steering)[0])
        return outcomes


def _correlation(effects: Sequence[NeuronEffect]) -> float | None:
    scores, changes = [each.score for each in effects], [each.effect.value for each in effects]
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
