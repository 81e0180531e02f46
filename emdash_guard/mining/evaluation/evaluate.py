"""An evaluation from start to finish."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from scipy.stats import spearmanr

from emdash_guard.mining.clock import Clock
from emdash_guard.mining.contrast import FEWEST_MARKS, decisions, fewer_decisions, gather
from emdash_guard.mining.corpus import prompt_parts, text_parts
from emdash_guard.mining.damage import DamageMeter
from emdash_guard.mining.evaluation import controls
from emdash_guard.mining.options import Asking, Options
from emdash_guard.mining.outcome import Evaluation, NeuronEffect, Outcome
from emdash_guard.mining.replay import lowest_replayed
from emdash_guard.mining.scores import gaps
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.trial import Trial
from emdash_guard.model.progress import announce
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.modes import DEFAULT_MODE, MODES
from emdash_guard.steering.steering import Steering


class Evaluator:
    """Reads its files when it is made, so that a mistake in one shows before a model loads."""

    def __init__(
        self,
        asking: Asking,
        prompts: Path | None = None,
        text: Path | None = None,
        samples: int = 1,
    ) -> None:
        self._prompts, self._text = prompt_parts(prompts), text_parts(text)
        self._asking, self._samples = asking, samples

    def evaluate(
        self, subject: Subject, circuit: Circuit, model_name: str, *, with_controls: bool = True
    ) -> Evaluation:
        announce(f"Sampling unsteered responses to {len(self._prompts.final)} held-out prompts")
        lowest = 0 if with_controls else min(entry.layer for entry in circuit.neurons)
        text = DamageMeter(subject, lowest_replayed(subject, lowest))
        trial = Trial(subject, self._prompts.final, text, self._asking, self._samples)
        announce("Measuring the circuit")
        text.add(self._text.final)
        outcome, examples = trial.run("circuit", Steering(circuit), literal=True)
        unwritten = (each.marker for each in trial.unsteered.markers if not each.marks)
        notes = [f"The unsteered model wrote no {name} here." for name in unwritten]
        notes += ["The circuit spoils the model's answers."] * trial.spoils_answers(outcome)
        compared, effects = (
            self._controls(subject, circuit, trial, notes) if with_controls else ({}, [])
        )
        return Evaluation(
            model=model_name,
            marker=subject.marker,
            responses=len(trial.transcripts),
            passages=len(text),
            unsteered=trial.unsteered,
            circuit=outcome,
            controls=_run_all(trial, compared),
            ladder=_run_all(trial, controls.ladder(circuit) if with_controls else {}),
            neurons=effects,
            correlation=_correlation(effects),
            examples=examples,
            notes=notes,
            markers=circuit.markers,
        )

    def _controls(
        self, subject: Subject, circuit: Circuit, trial: Trial, notes: list[str]
    ) -> tuple[dict[str, Steering], list[NeuronEffect]]:
        announce("Choosing the controls' neurons, on the prompts for mining")
        mined = gather(subject, self._prompts, self._asking, Options.samples, Clock()).mining
        compared = {
            "random, same layers": controls.random_neurons(circuit, subject.layout.shape),
            "circuit at its mean": controls.mean_clamp(subject, circuit, mined),
            "circuit doubled": Steering.of_neurons({}, dict.fromkeys(circuit.addresses, 2.0)),
        }
        if circuit.scales:
            # Some of its neurons are turned up already, so doubling them all would show nothing.
            del compared["circuit doubled"]
            compared["circuit reversed"] = controls.reversed_circuit(circuit)
        if subject.markers[0].guarded:
            compared |= {f"guard alone: {mode}": Steering(guard=mode) for mode in MODES}
            compared["circuit and guard"] = Steering(circuit, guard=DEFAULT_MODE)
        held_out, sides = decisions(trial.transcripts)[0], decisions(mined)
        if not subject.mark_tokens:
            notes.append(f"No token is {subject.marker} by itself, so it has no gap x push.")
            return compared, []
        if fewer_decisions(*sides) < FEWEST_MARKS or not any(d.positions for d in held_out):
            notes.append("There were too few decisions for the controls that need a gap.")
            return compared, []
        gap = gaps(subject, *sides)
        announce(f"Steering each of the {len(circuit.neurons)} neurons alone")
        effects = controls.neuron_effects(subject, circuit, gap, held_out)
        return controls.published(subject, gap) | compared, effects


def _run_all(trial: Trial, steerings: Mapping[str, Steering]) -> list[Outcome]:
    outcomes = []
    for number, (name, steering) in enumerate(steerings.items(), start=1):
        announce(f"Measuring {number}/{len(steerings)}: {name}")
        outcomes.append(trial.run(name, steering)[0])
    return outcomes


def _correlation(effects: Sequence[NeuronEffect]) -> float | None:
    scores, changes = [found.score for found in effects], [found.effect.value for found in effects]
    if min(len(set(scores)), len(set(changes))) < 3:
        return None
    return float(spearmanr(scores, changes).statistic)
