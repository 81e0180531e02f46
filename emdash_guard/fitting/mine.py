"""Mining a circuit from start to finish: sample, fit, calibrate the dial, and check for harm."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu
from torch import Tensor

from emdash_guard.config.markers import definitions_of
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.fitting.habit import HabitReplay
from emdash_guard.fitting.loop import OUT_OF_TIME, Fitter, SavedRounds, fit_in_rounds
from emdash_guard.fitting.neurons import Fit, Step, best_step, has_levelled_off, is_finished, scaled
from emdash_guard.harm.divergence import Budget
from emdash_guard.harm.outcome import Fitted
from emdash_guard.harm.trial import Trial, TrialInputs
from emdash_guard.measuring.answers import (
    Answers,
    answers_from_pairs,
    marks_written,
    require_marks,
    sample_answers,
)
from emdash_guard.measuring.contrast import FEWEST_MARKS, UNLIKELY, Decisions, MarkChoice
from emdash_guard.measuring.corpus import (
    Pair,
    Splits,
    TextSample,
    pair_splits,
    prompt_splits,
    text_splits,
)
from emdash_guard.measuring.options import (
    FITTING,
    ORDINARY_TEXT,
    Clock,
    Options,
    Ranking,
    Source,
)
from emdash_guard.measuring.replay import best, lowest_replayed, positions_in, read_neurons
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript, generate
from emdash_guard.model.progress import announce
from emdash_guard.records.prompts import Prompt
from emdash_guard.steering.circuit import Circuit, CircuitNeuron, Dial
from emdash_guard.steering.hooks import dial_reading
from emdash_guard.steering.steering import Steering

_FEWEST_LAYERS = 4
_MOST_ROUNDS, _LEAST_GAIN = 3, 0.03
"""A round is followed by another only if it removed this much more than the one before."""
_TIME_FOR_A_ROUND = 1.5
"""Under a time limit, another round needs this multiple of the time that the last one took."""


class Miner:
    """Reads the prompts and text at once, so that a mistake in them shows before a model loads."""

    def __init__(self, options: Options, clock: Clock | None = None) -> None:
        self._options, self._clock = options, clock or Clock()
        prompts, text = (
            prompt_splits(options.prompts, options.gate_prompts),
            text_splits(options.text),
        )
        pairs = pair_splits(options.pairs) if options.source is Source.PAIRS else None
        self._inputs = _Inputs(prompts, text, pairs)
        self._held_out = TrialInputs.of(prompts, text, options.generation, options.questions)

    def mine(
        self, studied: StudiedModel, model_name: str, dial: MarkChoice
    ) -> tuple[Circuit, Fitted]:
        """Find one circuit for all of the markers. Its dial reads the one that `dial` names."""
        fitter = CircuitFitter(dial, model_name, self._options, self._inputs, self._clock)
        trial = Trial(studied, self._held_out, self._options.budget, fitter.top, self._clock)
        steering, mined = fit_in_rounds(fitter, trial, model_name)
        assert steering.circuit
        if FITTING.name not in self._clock.cut_short:
            fitter.saved.forget()
        return steering.circuit.model_copy(update={"evidence": fitter.evidence(mined)}), mined


@dataclass(frozen=True)
class _Inputs:
    prompts: Splits[Prompt]
    text: Splits[TextSample]
    pairs: Splits[Pair] | None


class CircuitFitter(Fitter):
    noun = "circuit"

    def __init__(
        self, dial: MarkChoice, model_name: str, options: Options, inputs: _Inputs, clock: Clock
    ) -> None:
        self._dial, self._model_name, self._options = dial, model_name, options
        self._inputs, self._clock, self.target = inputs, clock, options.target
        studied = self._studied = dial.studied
        layers = studied.layout.shape.layers
        searched = options.layers or max(_FEWEST_LAYERS, math.ceil(layers / 3))
        self._lowest = max(0, layers - searched) if options.ranking is Ranking.EFFECT else 0
        self.top = lowest_replayed(studied, self._lowest)
        self._answers: list[Answers] = []
        """Those of each round. The first are the unedited model's."""
        self._steps: list[list[Step]] = []
        self._entries: list[CircuitNeuron] = []
        """The circuit so far, the most effective neuron first."""
        self._habits: tuple[HabitReplay, HabitReplay] | None = None
        self._round_begun = time.monotonic()
        # The time limit is left out, so that a longer run can go on from a shorter one's steps.
        self.saved = SavedRounds(studied, options, inputs)

    def sample(self, number: int, steering: Steering) -> Sequence[Transcript]:
        studied, options, prompts = self._studied, self._options, self._inputs.prompts
        self._round_begun = time.monotonic()
        if number:
            # With the seeds of the first round, most answers would only be the same again.
            seeds = range(options.samples * number, options.samples * number + 1)
            splits = prompts.train, prompts.validation[: math.ceil(len(prompts.train) / 2)]
            found = Answers(
                *(generate(studied, s, options.generation, seeds, steering) for s in splits)
            )
        else:
            samples = 1 if self._inputs.pairs else options.samples
            found = sample_answers(studied, prompts, options.generation, samples, self._clock)
            if not self._inputs.pairs:
                require_marks(studied, found, self._clock)
        self._answers.append(found)
        return found.train

    def fit(self, number: int, budget: Budget) -> None:
        if self._options.ranking is not Ranking.EFFECT:
            self._entries = self._ranked()
        elif not number or self._has_marks_left:
            self._steps.append(steps := self._fitted(number, budget))
            if chosen := best_step(steps, self._options, budget):
                self._entries = chosen.entries
        if not self._entries:
            names = " or ".join(marker.name for marker in self._studied.markers)
            raise SteeringError(
                f"No circuit lowered {names} within the damage budget. Raise --layers, give a "
                "larger --budget, or fit an adapter with `emdash-guard fix`."
            )

    def why_stop(self, rounds: int, budget: Budget) -> str | None:
        options, clock = self._options, self._clock
        if options.ranking is not Ranking.EFFECT:
            return "this ranking takes a fixed number of neurons"
        if not self._has_marks_left:
            return "too few marks were left in the edited model's answers to learn more from"
        steps = self._steps[-1]
        chosen = best_step(steps, options, budget) or steps[0]
        # A mark of several tokens may have been replaced by another, which only sampling shows.
        is_exact = all(marker.spellings for marker in self._studied.markers)
        is_last = bool(self._inputs.pairs) or rounds == _MOST_ROUNDS
        is_late = clock.seconds_left < _TIME_FOR_A_ROUND * (time.monotonic() - self._round_begun)
        if chosen.removed >= options.target:
            reached = "it reached its target on the answers that it uses to compare circuits"
            return reached if is_exact or is_last or is_late else None
        if FITTING.name in clock.cut_short or is_late:
            return OUT_OF_TIME
        if not is_last and (rounds == 1 or chosen.removed - steps[0].removed >= _LEAST_GAIN):
            return None
        if max(chosen.cost, steps[-1].cost) > budget.limit / 2 and not has_levelled_off(
            steps, budget
        ):
            return "it used up the damage budget. A larger --budget would allow more"
        if len(chosen.entries) >= 0.9 * options.most_neurons(rounds - 1):
            return "it reached the most neurons allowed. Raise --size"
        return "more steps gained too little. Raise --layers, or give more --prompts"

    def steering(self, strength: float = 1.0) -> Steering | None:
        entries = self._milder(strength)
        return (
            Steering(Circuit(model=self._model_name, neurons=tuple(entries))) if entries else None
        )

    def describe(self, strength: float) -> str:
        at = f" at {strength:.0%} of the fitted strength" * (strength < 1 and self._scales)
        return f"A circuit of {len(self._milder(strength))} neurons{at}"

    def finished(self, steering: Steering) -> Steering:
        announce("Calibrating the dial")
        assert steering.circuit
        dial, studied, own = self._dial, self._studied, self._answers[0]
        shape, push = studied.layout.shape, _push(dial, own)
        circuit = Circuit(
            model=self._model_name,
            marker=dial.marker.name,
            contrast=dial.contrast,
            other_markers=tuple(m.name for m in studied.markers if m.name != dial.marker.name),
            markers=definitions_of(studied.markers),
            shape=shape,
            fingerprint=studied.loaded.fingerprint,
            neurons=tuple(
                entry.model_copy(
                    update={"push": rounded(float(push[shape.position(entry.neuron)]))}
                )
                for entry in steering.circuit.neurons
            ),
        )
        habits = self._habits or self._replays(own, _top(studied, circuit))
        return Steering(with_dial(dial, circuit, *habits))

    def evidence(self, mined: Fitted) -> dict[str, Any]:
        """How the circuit was mined and what it does, for the `evidence` of its file."""
        options, figures = self._options, {"removed", "perplexity", "kl"}
        evidence = {
            "source": str(options.source),
            "ranking": str(options.ranking),
            "asked": options.generation.as_data(),
            "decisions": {
                side: positions_in(excerpts)
                for side, excerpts in zip(("mark", "contrast"), self._decisions(), strict=True)
            },
            "steps": [
                {"neurons": len(step.entries), **step.model_dump(include=figures)}
                for step in chain.from_iterable(self._steps)
            ],
            "stopped": mined.stopped,
            "held_out": mined.held_out(),
        }
        return {key: _all_rounded(value) for key, value in evidence.items()}

    @property
    def _has_marks_left(self) -> bool:
        latest = marks_written(self._studied, self._answers[-1].train)
        return len(self._answers) == 1 or sum(latest.values()) >= FEWEST_MARKS

    @property
    def _scales(self) -> bool:
        return self._options.ranking is Ranking.EFFECT and not self._options.mute_only

    def _milder(self, strength: float) -> list[CircuitNeuron]:
        """Every neuron changed less or, where neurons may only be muted, the strongest of them."""
        if not self._scales:
            return self._entries[: int(len(self._entries) * strength)]
        return [scaled(each.neuron, strength * ((each.scale or 0) - 1)) for each in self._entries]

    def _replays(self, answers: Answers, top: int) -> tuple[HabitReplay, HabitReplay]:
        studied, dial = self._studied, self._dial
        train, validation = answers.train, answers.validation
        return HabitReplay(studied, train, top, dial), HabitReplay(studied, validation, top, dial)

    def _fitted(self, number: int, budget: Budget) -> list[Step]:
        """One round's steps. Each has scales that remove the markers, within the damage budget."""
        studied, pairs, clock = self._studied, self._inputs.pairs, self._clock
        options = replace(self._options, size=self._options.most_neurons(number))
        own = Answers(
            [each for answers in self._answers for each in answers.train],
            [each for answers in self._answers for each in answers.validation],
        )
        answers = answers_from_pairs(self._dial, pairs) if pairs else own
        habits = self._replays(answers, self.top)
        # The dial is calibrated on what the unedited model wrote.
        self._habits = None if pairs or number else habits
        if steps := [Step(**step) for step in self.saved.get(number).get("steps", ())]:
            announce(f"Going on from step {len(steps)} of an earlier run")
        if is_finished(steps, options, budget, clock):
            return steps
        written = marks_written(studied, answers.train)
        counts = " and ".join(f"{count} marks of {name}" for name, count in written.items())
        announce(f"Replaying {counts} in {len(answers.train)} answers, from layer {self._lowest}")
        fit = Fit(studied, habits, self._lowest, self.top, options, self._entries)
        announce("Reading ordinary text, to estimate the damage of changing each neuron")
        fit.estimate_damage(self._inputs.text, clock, ORDINARY_TEXT._replace(round=number))
        announce("Fitting the neurons' scales")
        for step in fit.steps(steps, budget, clock, FITTING._replace(round=number)):
            steps.append(step)
            self.saved.put(number, {"steps": [each.model_dump() for each in steps]})
            announce(
                f"Step {len(steps)}: {len(step.entries)} neurons should remove about "
                f"{step.removed:.0%}, and use {step.cost / budget.limit:.0%} of the budget"
            )
        return steps

    def _ranked(self) -> list[CircuitNeuron]:
        """Mute the neurons that score highest for the dial's marker."""
        dial, shape, sides = self._dial, self._studied.layout.shape, self._decisions()
        if (fewer := sides.fewest) < FEWEST_MARKS:
            raise InputError(
                f"This ranking needs at least {FEWEST_MARKS} clear choices of {dial.marker.name}, "
                f"and as many of {dial.contrast}, but one of them has only {fewer}. Raise "
                "--samples, or leave out --ranking."
            )
        announce(f"Scoring {shape.size:,} neurons")
        gap = dial.gaps(sides)
        by_push = self._options.ranking is Ranking.PUSH
        scores = gap * _push(dial, self._answers[0]) if by_push else gap.abs()
        neurons = map(shape.neuron_at, best(scores, self._options.most_neurons()))
        return [CircuitNeuron(**asdict(neuron)) for neuron in neurons]

    def _decisions(self) -> Decisions:
        if pairs := self._inputs.pairs:
            return self._dial.in_pairs(pairs.train)
        return self._dial.decisions(self._answers[0].train)


def _push(dial: MarkChoice, answers: Answers) -> Tensor:
    """If no token is a mark by itself, measure the push towards those that began written marks."""
    if dial.mark_tokens:
        return dial.push
    name = dial.marker.name
    began = [t.tokens[at + 1] for t in answers.train for at in t.marks[name].written]
    return dial.push_towards(began)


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
