"""Mining a circuit from start to finish: sample, fit, calibrate the dial, and check for harm."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from emdash_guard.config.markers import definitions_of
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.fitting.habit import HabitReplay
from emdash_guard.fitting.neurons import Fit, Step, best_step, has_levelled_off, is_finished, scaled
from emdash_guard.harm.divergence import Budget
from emdash_guard.harm.outcome import Ability, Fitted, Harm, Writing
from emdash_guard.harm.trial import Trial, TrialInputs
from emdash_guard.measuring.answers import (
    Answers,
    answers_from_pairs,
    marks_written,
    require_marks,
    sample_answers,
)
from emdash_guard.measuring.contrast import FEWEST_MARKS, UNLIKELY, Decisions, MarkChoice
from emdash_guard.measuring.corpus import pair_splits, prompt_splits, text_splits
from emdash_guard.measuring.options import (
    FITTING,
    Clock,
    Options,
    Ranking,
    Source,
)
from emdash_guard.measuring.replay import best, lowest_replayed, positions_in, read_neurons
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model.digests import digest
from emdash_guard.model.progress import announce
from emdash_guard.model.request import Response
from emdash_guard.steering.circuit import Circuit, CircuitNeuron, Dial, edit_of
from emdash_guard.steering.hooks import dial_reading
from emdash_guard.steering.steering import Steering

_FEWEST_LAYERS = 4
_MOST_TRIES = 6
_STEP_BACK = 0.7
"""A circuit that harms the answers is tried again at this share of its strength."""


@dataclass(frozen=True)
class _Found:
    """The neurons that fitting or ranking found, the most effective first."""

    entries: list[CircuitNeuron]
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
        self._held_out = TrialInputs.of(
            self._prompts, self._text, options.generation, options.questions
        )

    def mine(
        self, studied: StudiedModel, model_name: str, dial: MarkChoice
    ) -> tuple[Circuit, Fitted]:
        """Find one circuit for all of the markers. Its dial reads the one that `dial` names."""
        options, layers = self._options, studied.layout.shape.layers
        announce("Sampling responses")
        samples = 1 if self._pairs else options.samples
        answers = sample_answers(studied, self._prompts, options.generation, samples, self._clock)
        if not self._pairs:
            require_marks(studied, answers, self._clock)
        is_fitted = options.ranking is Ranking.EFFECT
        searched = options.layers or max(_FEWEST_LAYERS, math.ceil(layers / 3))
        lowest = max(0, layers - searched) if is_fitted else 0
        trial = Trial(studied, self._held_out, options.budget, lowest_replayed(studied, lowest))
        budget = trial.read_text(self._clock)
        found = self._fit(dial, answers, lowest, budget) if is_fitted else self._rank(dial, answers)
        circuit, mined = self._harmless(trial, dial, model_name, answers, found)
        if studied.cache and FITTING.name not in self._clock.cut_short:
            studied.cache[0].discard(self._progress_key(studied), time.time())
        evidence = self._evidence(dial, answers, found, mined)
        return circuit.model_copy(update={"evidence": evidence}), mined

    def _harmless(
        self, trial: Trial, dial: MarkChoice, model_name: str, answers: Answers, found: _Found
    ) -> tuple[Circuit, Fitted]:
        """The circuit that was found, made milder until it no longer fails the harm verdict.

        A check that has failed once must then pass. Otherwise the tries would end as soon as the
        same harm was merely too faint to prove.
        """
        rejected: list[str] = []
        failed: set[Hashable] = set()
        strength, reasons = 1.0, list[str]()
        while len(rejected) < _MOST_TRIES and (entries := self._milder(found.entries, strength)):
            measured = _, divergence = trial.divergence(Steering.of(edit_of(entries)))
            if divergence.status == "fail":
                # The KL grows with the square of an edit's strength.
                factor = min(max(0.9 * math.sqrt(divergence.budget / divergence.spent), 0.3), 0.9)
                reasons = [divergence.reason]
            else:
                circuit = self._circuit(dial, model_name, entries, answers, found)
                trial.keep_to(self._clock, steering := Steering(circuit))
                evaluation = trial.evaluate(model_name, steering, measured=measured)
                factor, reasons = _STEP_BACK, _objections(evaluation.harm, failed)
                if not reasons:
                    stopped = "a stronger circuit harmed the model" if rejected else found.stopped
                    return circuit, Fitted(
                        evaluation=evaluation,
                        stopped=stopped,
                        cut_short=self._clock.cut_short,
                        rejected=rejected,
                    )
            at = f" at {strength:.0%} of the fitted strength" * (strength < 1 and self._scales)
            rejected.append(f"A circuit of {len(entries)} neurons{at} failed. {' '.join(reasons)}")
            announce(rejected[-1])
            strength *= factor
        raise SteeringError(
            f"No circuit was written, because each of the {len(rejected)} that were tried for "
            f"{_names(trial.studied)} harmed the model. The mildest failed for this reason: "
            f"{' '.join(reasons)} Try other --layers, a lower --target, or fewer habits."
        )

    @property
    def _scales(self) -> bool:
        return self._options.ranking is Ranking.EFFECT and not self._options.mute_only

    def _milder(self, entries: Sequence[CircuitNeuron], strength: float) -> list[CircuitNeuron]:
        """Every neuron changed less or, where neurons may only be muted, the strongest of them."""
        if not self._scales:
            return list(entries[: int(len(entries) * strength)])
        return [scaled(each.neuron, strength * ((each.scale or 0) - 1)) for each in entries]

    def _fit(self, dial: MarkChoice, own: Answers, lowest: int, budget: Budget) -> _Found:
        """Fit scales that remove every marker, within the damage budget."""
        studied, options = dial.studied, self._options
        answers = answers_from_pairs(dial, self._pairs) if self._pairs else own
        top = lowest_replayed(studied, lowest)
        habits = (
            HabitReplay(studied, answers.train, top, dial),
            HabitReplay(studied, answers.validation, top, dial),
        )
        if steps := self._saved_steps(studied):
            announce(f"Going on from step {len(steps)} of an earlier run")
        if not is_finished(steps, options, budget, self._clock):
            written = marks_written(studied, answers.train)
            counts = " and ".join(f"{count} marks of {name}" for name, count in written.items())
            announce(f"Replaying {counts} in {len(answers.train)} answers, from layer {lowest}")
            fit = Fit(studied, habits, lowest, top, options)
            announce("Reading ordinary text, to estimate the damage of changing each neuron")
            fit.estimate_damage(self._text, self._clock)
            announce("Fitting the neurons' scales")
            for step in fit.steps(steps, budget, self._clock):
                steps.append(step)
                self._save_steps(studied, steps)
                announce(
                    f"Step {len(steps)}: {len(step.entries)} neurons should remove about "
                    f"{step.removed:.0%}, and use {step.cost / budget.limit:.0%} of the budget"
                )
        if not (chosen := best_step(steps, options, budget)):
            raise SteeringError(
                f"No circuit lowered {_names(studied)} within the damage budget. Raise --layers, "
                "or give a larger --budget."
            )
        stopped = self._why_stopped(chosen, steps, budget)
        return _Found(chosen.entries, None if self._pairs else habits, steps, stopped)

    def _why_stopped(self, chosen: Step, steps: Sequence[Step], budget: Budget) -> str:
        options = self._options
        if chosen.removed >= options.target:
            return "it reached its target on the answers that it uses to compare circuits"
        if FITTING.name in self._clock.cut_short:
            return "the time ran out. Raise --minutes"
        is_level = has_levelled_off(steps, budget)
        if max(chosen.cost, steps[-1].cost) > budget.limit / 2 and not is_level:
            return "it used up the damage budget. A larger --budget would allow more"
        if len(chosen.entries) >= 0.9 * options.most_neurons:
            return "it reached the most neurons allowed. Raise --size"
        return "more steps gained too little. Raise --layers, or give more --prompts"

    def _rank(self, dial: MarkChoice, answers: Answers) -> _Found:
        """Mute the neurons that score highest for the dial's marker."""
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
        return _Found([CircuitNeuron(**asdict(neuron)) for neuron in neurons], None)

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

    def _evidence(
        self, dial: MarkChoice, answers: Answers, found: _Found, mined: Fitted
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


def _objections(harm: Harm, failed: set[Hashable]) -> list[str]:
    """The reasons to reject a circuit. `failed` holds the checks that earlier ones failed."""
    checks: dict[Hashable, Ability | Writing] = {(c.name, c.decoding): c for c in harm.writing}
    checks |= {each.name: each for each in harm.ability if not each.part_of}
    failed |= {key for key, check in checks.items() if check.status == "fail"}
    unproven = [c.reason for key, c in checks.items() if key in failed and c.status != "pass"]
    return list(dict.fromkeys([*harm.reasons("fail"), *unproven]))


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
