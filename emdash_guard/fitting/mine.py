"""Mining a circuit from start to finish: sample, fit, calibrate the dial, and confirm."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from emdash_guard.config.markers import definitions_of
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.fitting.habit import HabitReplay
from emdash_guard.fitting.neurons import Fit, Step, choose, is_finished
from emdash_guard.harm.divergence import DamageMeter
from emdash_guard.harm.outcome import Mined
from emdash_guard.harm.trial import Trial
from emdash_guard.measuring.answers import (
    Answers,
    answers_from_pairs,
    marks_written,
    require_marks,
    sample_answers,
)
from emdash_guard.measuring.contrast import FEWEST_MARKS, UNLIKELY, Decisions, MarkChoice
from emdash_guard.measuring.corpus import in_rounds, pair_splits, prompt_splits, text_splits
from emdash_guard.measuring.options import (
    FITTING,
    HELD_OUT_PROMPTS,
    HELD_OUT_TEXT,
    Clock,
    Options,
    Ranking,
    Source,
)
from emdash_guard.measuring.replay import best, lowest_replayed, positions_in, read_neurons
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import generate, in_batches
from emdash_guard.model.digests import digest
from emdash_guard.model.progress import announce
from emdash_guard.model.request import Response
from emdash_guard.records.prompts import Prompt
from emdash_guard.steering.circuit import Circuit, CircuitNeuron, Dial
from emdash_guard.steering.hooks import dial_reading
from emdash_guard.steering.steering import Steering

_FEWEST_LAYERS = 4


@dataclass(frozen=True)
class _Found:
    """The neurons that fitting or ranking found."""

    candidates: list[list[CircuitNeuron]]
    """Possible circuits, the best first. The next is tried only if one degrades the answers."""
    habits: tuple[HabitReplay, HabitReplay] | None
    """The replays of the model's training and validation answers, if fitting made them."""
    steps: Sequence[Step] = ()
    stopped: str = "this ranking takes a fixed number of neurons"


class Miner:
    """Reads the prompts and text at once, so that a mistake in them shows before a model loads."""

    def __init__(self, options: Options, clock: Clock | None = None) -> None:
        self._options, self._clock = options, clock or Clock()
        self._prompts = prompt_splits(options.prompts, options.gate_prompts)
        self._text = text_splits(options.text)
        self._pairs = pair_splits(options.pairs) if options.source is Source.PAIRS else None

    def mine(
        self, studied: StudiedModel, model_name: str, dial: MarkChoice
    ) -> tuple[Circuit, Mined]:
        """Find one circuit for all of the markers. Its dial reads the one that `dial` names."""
        options = self._options
        announce("Sampling responses")
        samples = 1 if self._pairs else options.samples
        answers = sample_answers(studied, self._prompts, options.generation, samples, self._clock)
        if not self._pairs:
            require_marks(studied, answers, self._clock)
        fitted = options.ranking is Ranking.EFFECT
        found = self._fit(studied, answers, dial) if fitted else self._rank(dial, answers)
        for entries in found.candidates:
            circuit = self._circuit(dial, model_name, entries, answers, found)
            if mined := self._confirm(studied, circuit, found):
                if studied.cache and FITTING.name not in self._clock.cut_short:
                    studied.cache[0].discard(self._progress_key(studied), time.time())
                evidence = self._evidence(dial, answers, found, mined)
                return circuit.model_copy(update={"evidence": evidence}), mined
            found = replace(
                found, stopped="the circuits that removed more also degraded the answers"
            )
        raise SteeringError(
            f"The neurons that lower {_names(studied)} also degrade the model's answers. "
            "Try a lower --budget, or a --text that is closer to its answers."
        )

    def _fit(self, studied: StudiedModel, own: Answers, dial: MarkChoice) -> _Found:
        """Fit scales that remove every marker, within the damage budget."""
        options, layers = self._options, studied.layout.shape.layers
        answers = answers_from_pairs(dial, self._pairs) if self._pairs else own
        lowest = max(0, layers - (options.layers or max(_FEWEST_LAYERS, math.ceil(layers / 3))))
        top = lowest_replayed(studied, lowest)
        habits = (
            HabitReplay(studied, answers.train, top, dial),
            HabitReplay(studied, answers.validation, top, dial),
        )
        if steps := self._saved_steps(studied):
            announce(f"Going on from step {len(steps)} of an earlier run")
        if not is_finished(steps, options):
            written = marks_written(studied, answers.train)
            counts = " and ".join(f"{count} marks of {name}" for name, count in written.items())
            announce(f"Replaying {counts} in {len(answers.train)} answers, from layer {lowest}")
            fit = Fit(studied, habits, lowest, top, options)
            announce("Reading ordinary text, to estimate the damage of changing each neuron")
            fit.estimate_damage(self._text, self._clock)
            announce("Fitting the neurons' scales")
            for step in fit.steps(steps, self._clock):
                steps.append(step)
                self._save_steps(studied, steps)
                announce(
                    f"Step {len(steps)}: {len(step.entries)} neurons remove {step.removed:.1%}. On "
                    f"the worst kind of text, perplexity changes by {step.perplexity:+.2%} and the "
                    f"KL is {step.kl:.4f}."
                )
        if not (chosen := choose(steps, options)):
            raise SteeringError(
                f"No circuit lowered {_names(studied)} within a damage budget of "
                f"{options.budget:.2%}. Raise --budget."
            )
        candidates, mildest = [step.entries for step in chosen], chosen[-1].entries
        # If even the mildest circuit degrades the answers, try its strongest half and quarter.
        candidates += [part for share in (2, 4) if (part := mildest[: len(mildest) // share])]
        return _Found(
            candidates, None if self._pairs else habits, steps, self._why_stopped(chosen, steps)
        )

    def _why_stopped(self, chosen: Sequence[Step], steps: Sequence[Step]) -> str:
        options = self._options
        so_far = f"with {chosen[0].removed:.1%} removed on the validation answers"
        if chosen[0].removed >= options.target:
            return f"it reached the target of {options.target * 100:g}% on the validation answers"
        if FITTING.name in self._clock.cut_short:
            return f"the time ran out, {so_far}. Raise --minutes"
        if max(chosen[0].cost, steps[-1].cost) > options.budget / 2:
            return f"it used up the damage budget, {so_far}. Raise --budget"
        if len(chosen[0].entries) >= 0.9 * options.most_neurons:
            return f"it reached the most neurons allowed, {so_far}. Raise --size"
        return f"more steps gained too little, {so_far}. Raise --layers, or give more --prompts"

    def _rank(self, dial: MarkChoice, answers: Answers) -> _Found:
        """Mute the neurons that score highest for the dial's marker, whatever the damage."""
        studied = dial.studied
        sides = self._decisions(dial, answers)
        if (fewer := sides.fewest) < FEWEST_MARKS:
            raise InputError(
                f"This ranking needs at least {FEWEST_MARKS} clear choices of {dial.marker.name}, "
                f"and as many of {dial.contrast}, but one of them has only {fewer}. Raise "
                "--samples, or leave out --ranking."
            )
        announce(f"Scoring {studied.layout.shape.size:,} neurons")
        gap = dial.gaps(sides)
        by_push = self._options.ranking is Ranking.PUSH
        scores = gap * _push(dial, answers) if by_push else gap.abs()
        neurons = map(studied.layout.shape.neuron_at, best(scores, self._options.most_neurons))
        return _Found([[CircuitNeuron(**asdict(neuron)) for neuron in neurons]], None)

    def _decisions(self, dial: MarkChoice, answers: Answers) -> Decisions:
        if self._pairs:
            return dial.in_pairs(self._pairs.train)
        return dial.decisions(answers.train)

    def _circuit(
        self,
        dial: MarkChoice,
        model_name: str,
        entries: Sequence[CircuitNeuron],
        answers: Answers,
        found: _Found,
    ) -> Circuit:
        announce("Calibrating the dial")
        studied = dial.studied
        shape, push = studied.layout.shape, _push(dial, answers)
        pushes = [rounded(float(push[shape.position(entry.neuron)])) for entry in entries]
        circuit = Circuit(
            model=model_name,
            marker=dial.marker.name,
            contrast=dial.contrast,
            other_markers=tuple(m.name for m in studied.markers if m.name != dial.marker.name),
            markers=definitions_of(studied.markers),
            shape=shape,
            fingerprint=studied.loaded.fingerprint,
            neurons=tuple(
                e.model_copy(update={"push": p}) for e, p in zip(entries, pushes, strict=True)
            ),
        )
        habits = found.habits
        if habits is None:
            top = _top(studied, circuit)
            habits = (
                HabitReplay(studied, answers.train, top, dial),
                HabitReplay(studied, answers.validation, top, dial),
            )
        return with_dial(dial, circuit, *habits)

    def _confirm(self, studied: StudiedModel, circuit: Circuit, found: _Found) -> Mined | None:
        """Measure the circuit on the test split. Returns None if it degrades the answers.

        The circuit of a fixed ranking is returned even then, since the user asked for just that.
        """
        announce("Measuring on held-out text")
        clock, generation, steering = self._clock, self._options.generation, Steering(circuit)
        text, passages = DamageMeter(studied, _top(studied, circuit)), self._text.test
        each = 1 if clock.is_limited else len(passages)
        for batch in clock.within(HELD_OUT_TEXT, in_rounds(passages, each)):
            text.add(batch)
        damage = text.damage(circuit.edit)
        announce("Sampling held-out prompts, without and with the circuit")
        trial = Trial(studied, self._prompts_in_time(studied, steering), text, generation)
        outcome, examples = trial.run("circuit", steering, damage=damage, literal=True)
        degraded = trial.degrades_answers(outcome)
        if degraded and found.steps:
            announce(f"Dropping these {outcome.neurons} neurons: they degrade the model's answers")
            return None
        return Mined(
            responses=len(trial.transcripts),
            unsteered=trial.unsteered,
            circuit=outcome,
            degrades_answers=degraded,
            examples=examples,
            stopped=found.stopped,
            cut_short=clock.cut_short,
        )

    def _prompts_in_time(self, studied: StudiedModel, steering: Steering) -> list[Prompt]:
        """The held-out prompts that there was time for. Their responses are left in the cache."""
        prompts, done = self._prompts.test, []
        if not self._clock.is_limited:
            return prompts
        for batch in self._clock.within(
            HELD_OUT_PROMPTS, in_batches(studied, prompts, self._clock)
        ):
            generate(studied, batch, self._options.generation)
            generate(studied, batch, self._options.generation, steering=steering)
            done += batch
        return done

    def _evidence(
        self, dial: MarkChoice, answers: Answers, found: _Found, mined: Mined
    ) -> dict[str, Any]:
        """How the circuit was mined and what it does, for the `evidence` of its file."""
        options, sides = self._options, self._decisions(dial, answers)
        figures = {"removed", "perplexity", "kl"}
        evidence = {
            "source": str(options.source),
            "ranking": str(options.ranking),
            "asked": options.generation.as_data(),
            "decisions": {
                side: positions_in(excerpts)
                for side, excerpts in zip(("mark", "contrast"), sides, strict=True)
            },
            "steps": [
                {"neurons": len(step.entries), **step.model_dump(include=figures)}
                for step in found.steps
            ],
            "stopped": mined.stopped,
            "held_out": mined.held_out(),
        }
        return {key: _all_rounded(value) for key, value in evidence.items()}

    def _progress_key(self, studied: StudiedModel) -> str:
        """The steps' cache key. It omits the time limit, so that a longer run can resume them."""
        options = replace(self._options, gate_prompts=frozenset())
        markers = [(marker.name, marker.fingerprint) for marker in studied.markers]
        inputs = [self._prompts, self._text, self._pairs]
        return digest(["mining", studied.cache and studied.cache[1], options, markers, inputs])

    def _saved_steps(self, studied: StudiedModel) -> list[Step]:
        key = self._progress_key(studied)
        saved = studied.cache[0].get(key, ["steps"]) if studied.cache else {}
        return [Step(**step) for stored in saved.values() for step in stored.details["steps"]]

    def _save_steps(self, studied: StudiedModel, steps: Sequence[Step]) -> None:
        if studied.cache:
            details = {"steps": [step.model_dump() for step in steps]}
            studied.cache[0].put(
                self._progress_key(studied), "steps", Response("", details=details)
            )


def _push(dial: MarkChoice, answers: Answers) -> Tensor:
    """If no token is a mark by itself, measure the push towards those that began written marks."""
    if dial.mark_tokens:
        return dial.push
    name = dial.marker.name
    began = [t.tokens[at + 1] for t in answers.train for at in t.marks[name].written]
    return dial.push_towards(began)


def _names(studied: StudiedModel) -> str:
    return " and ".join(marker.name for marker in studied.markers)


def _top(studied: StudiedModel, circuit: Circuit) -> int:
    return lowest_replayed(studied, min(entry.layer for entry in circuit.neurons))


def _all_rounded(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _all_rounded(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_all_rounded, data))
    return rounded(data) if isinstance(data, float) else data


# Calibrating the dial.

_LEAST_SEPARATION = 0.5
"""A neuron joins the dial if its gap is at least this many standard deviations.

The dial divides by the gap, so a smaller one would only add noise.
"""
_TAIL = 0.05


@dataclass(frozen=True)
class _Written:
    """The positions at which the mark or its contrast was written."""

    activations: Tensor
    is_mark: Tensor
    likely: Tensor
    very_unlikely: Tensor


def with_dial(
    dial: MarkChoice, circuit: Circuit, train: HabitReplay, validation: HabitReplay
) -> Circuit:
    """The circuit with a calibrated dial, or as it was if the answers hold too few decisions.

    The neurons' means and the two thresholds come from the training answers, and the AUC from the
    validation answers. 95% of the likely marks read above one threshold, and 95% of the unlikely
    ones read below the other.
    """
    threshold = dial.threshold(train.transcripts)
    written = _written(dial, circuit, train, threshold)
    at_mark = written.activations[written.is_mark & written.likely]
    at_contrast = written.activations[~written.is_mark & written.very_unlikely]
    if min(len(at_mark), len(at_contrast)) < FEWEST_MARKS:
        return circuit
    circuit = _with_constants(circuit, at_mark, at_contrast)
    if not circuit.has_dial:
        return circuit
    likely, unlikely = _readings(circuit, written)
    low, high = sorted([np.quantile(likely, _TAIL), np.quantile(unlikely, 1 - _TAIL)])
    likely, unlikely = _readings(circuit, _written(dial, circuit, validation, threshold))
    enough = min(len(likely), len(unlikely)) >= FEWEST_MARKS
    pairs = len(likely) * len(unlikely)
    auc = rounded(mannwhitneyu(likely, unlikely).statistic / pairs) if enough else None
    return circuit.model_copy(update={"dial": Dial(low=rounded(low), high=rounded(high), auc=auc)})


def rounded(value: float) -> float:
    """Four significant digits, for a file that people read."""
    return float(f"{value:.4g}")


def _with_constants(circuit: Circuit, at_mark: Tensor, at_contrast: Tensor) -> Circuit:
    """Add the mean activations at both kinds of decision, for the neurons that tell them apart."""
    spread = ((at_mark.var(0) + at_contrast.var(0)) / 2).sqrt()
    separation = ((at_mark.mean(0) - at_contrast.mean(0)).abs() / spread).nan_to_num(0)
    counted = (separation >= min(_LEAST_SEPARATION, float(separation.max()))) & (separation > 0)
    means = zip(at_mark.mean(0).tolist(), at_contrast.mean(0).tolist(), strict=True)
    neurons = tuple(
        entry.model_copy(update={"at_mark": rounded(mark), "at_contrast": rounded(contrast)})
        if counts
        else entry
        for entry, counts, (mark, contrast) in zip(circuit.neurons, counted, means, strict=True)
    )
    return circuit.model_copy(update={"neurons": neurons})


def _written(dial: MarkChoice, circuit: Circuit, habit: HabitReplay, threshold: float) -> _Written:
    activations = read_neurons(dial.studied, circuit.addresses, (batch.replay for batch in habit))
    rows = []
    for transcript, excerpt in zip(habit.transcripts, habit.excerpts, strict=True):
        marks = transcript.marks[dial.marker.name]
        either = {*marks.written, *dial.written_contrasts(transcript)}
        for at in excerpt.positions:
            chance = marks.chances[at]
            rows.append(
                (at in either, at in marks.written, chance >= threshold, chance <= UNLIKELY)
            )
    is_written, *kinds = torch.tensor(rows, dtype=torch.bool).view(-1, 4).T
    return _Written(activations[is_written], *(kind[is_written] for kind in kinds))


def _readings(circuit: Circuit, written: _Written) -> tuple[Tensor, Tensor]:
    """The dial where the mark was likely, and where it was not."""
    readings = dial_reading(circuit, written.activations)
    return readings[written.likely], readings[~written.likely]
