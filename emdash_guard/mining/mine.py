"""Mining from start to finish: sample once, fit on a replay, and confirm by sampling."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor

from emdash_guard.errors import InputError, SteeringError
from emdash_guard.files.markers import definitions_of
from emdash_guard.files.prompts import Prompt
from emdash_guard.mining import contrast
from emdash_guard.mining.calibration import short, with_dial
from emdash_guard.mining.clock import FITTING, HELD_OUT_PROMPTS, HELD_OUT_TEXT, Clock
from emdash_guard.mining.corpus import in_rounds, pair_parts, prompt_parts, text_parts
from emdash_guard.mining.damage import DamageMeter
from emdash_guard.mining.fitting import Fit, Step, choose, is_finished
from emdash_guard.mining.habit import HabitReplay
from emdash_guard.mining.options import Options, Ranking, Source
from emdash_guard.mining.outcome import Mined
from emdash_guard.mining.replay import lowest_replayed
from emdash_guard.mining.scores import best, gaps
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import generate, in_batches
from emdash_guard.mining.trial import Trial
from emdash_guard.model.digests import digest
from emdash_guard.model.exchange import Response
from emdash_guard.model.progress import announce
from emdash_guard.steering.circuit import Circuit, CircuitNeuron
from emdash_guard.steering.steering import Steering

_FEWEST_LAYERS = 4


@dataclass(frozen=True)
class _Found:
    candidates: list[list[CircuitNeuron]]
    """The best first. The next is tried only if one spoils the model's answers."""
    habits: tuple[HabitReplay, HabitReplay] | None
    """Of the model's own answers, where they have been replayed already."""
    steps: Sequence[Step] = ()
    stopped: str = "the ranking has a fixed size"


class Miner:
    """Reads its files when it is made, so that a mistake in one shows before a model loads."""

    def __init__(self, options: Options, clock: Clock | None = None) -> None:
        self._options, self._clock = options, clock or Clock()
        self._prompts = prompt_parts(options.prompts, options.judging)
        self._text = text_parts(options.text)
        self._pairs = pair_parts(options.pairs) if options.source is Source.PAIRS else None

    def mine(self, subject: Subject, model_name: str) -> tuple[Circuit, Mined]:
        options = self._options
        announce("Sampling responses")
        samples = 1 if self._pairs else options.samples
        answers = contrast.gather(subject, self._prompts, options.asking, samples, self._clock)
        if not self._pairs:
            contrast.require_marks(subject, answers, self._clock)
        fitted = options.ranking is Ranking.EFFECT
        found = self._fit(subject, answers) if fitted else self._rank(subject, answers)
        for entries in found.candidates:
            circuit = self._circuit(subject, model_name, entries, answers, found)
            if mined := self._confirm(subject, circuit, found):
                if subject.cache and FITTING.name not in self._clock.cut_short:
                    subject.cache[0].discard(self._progress_key(subject), time.time())
                evidence = self._evidence(subject, answers, found, mined)
                return circuit.model_copy(update={"evidence": evidence}), mined
            found = replace(found, stopped="the circuits that removed more spoilt the answers")
        raise SteeringError(
            f"The neurons that lower {subject.marker} also spoil the model's answers. "
            "Try a lower --budget, or a --text that is closer to its answers."
        )

    def _fit(self, subject: Subject, own: contrast.Answers) -> _Found:
        options, layers = self._options, subject.layout.shape.layers
        answers = contrast.as_answers(subject, self._pairs) if self._pairs else own
        lowest = max(0, layers - (options.layers or max(_FEWEST_LAYERS, -(-layers // 3))))
        top = lowest_replayed(subject, lowest)
        habits = (
            HabitReplay(subject, answers.mining, top),
            HabitReplay(subject, answers.choosing, top),
        )
        if steps := self._saved_steps(subject):
            announce(f"Going on from step {len(steps)} of an earlier run")
        if not is_finished(steps, options):
            written = contrast.marks_written(subject, answers.mining)
            counts = " and ".join(f"{count} {name}" for name, count in written.items())
            announce(f"Replaying {counts} in {len(answers.mining)} answers, from layer {lowest}")
            fit = Fit(subject, habits, lowest, top, options)
            announce("Reading ordinary text, for what each neuron costs")
            fit.cost_on(self._text, self._clock)
            announce("Fitting")
            for step in fit.steps(steps, self._clock):
                steps.append(step)
                self._save_steps(subject, steps)
                announce(
                    f"step {len(steps)}: {len(step.entries)} neurons remove {step.removed:.1%}; on "
                    f"the worst text, perplexity {step.perplexity:+.2%} and KL {step.kl:.4f}"
                )
        if not (chosen := choose(steps, options)):
            raise SteeringError(
                f"No circuit lowered {subject.marker} within a damage budget of "
                f"{options.budget:.2%}. Raise --budget."
            )
        candidates, mildest = [step.entries for step in chosen], chosen[-1].entries
        candidates += [part for share in (2, 4) if (part := mildest[: len(mildest) // share])]
        return _Found(candidates, None if self._pairs else habits, steps, self._why(chosen, steps))

    def _why(self, chosen: Sequence[Step], steps: Sequence[Step]) -> str:
        options = self._options
        short_of = f"with {chosen[0].removed:.1%} removed on the replay"
        if chosen[0].removed >= options.target:
            return f"it reached the target of {options.target * 100:g}% on the replay"
        if FITTING.name in self._clock.cut_short:
            return f"the time ran out, {short_of}. Raise --minutes"
        if max(chosen[0].cost, steps[-1].cost) > options.budget / 2:
            return f"it met the damage budget, {short_of}. Raise --budget"
        if len(chosen[0].entries) >= 0.9 * options.most_neurons:
            return f"it ran out of neurons, {short_of}. Raise --size"
        return f"more steps gained too little, {short_of}. Raise --layers, or give more --prompts"

    def _rank(self, subject: Subject, answers: contrast.Answers) -> _Found:
        sides = self._decisions(subject, answers)
        if (fewer := contrast.fewer_decisions(*sides)) < contrast.FEWEST_MARKS:
            raise InputError(
                f"Too few decisions for a gap: {fewer} for one of {subject.marker} and "
                f"{subject.contrast}, where it takes {contrast.FEWEST_MARKS}. Raise --samples, or "
                "leave out --ranking."
            )
        announce(f"Scoring {subject.layout.shape.size:,} neurons")
        gap = gaps(subject, *sides)
        by_push = self._options.ranking is Ranking.PUSH
        scores = gap * _push(subject, answers) if by_push else gap.abs()
        neurons = map(subject.layout.shape.neuron_at, best(scores, self._options.most_neurons))
        return _Found([[CircuitNeuron(**asdict(neuron)) for neuron in neurons]], None)

    def _decisions(self, subject: Subject, answers: contrast.Answers) -> contrast.Decisions:
        if self._pairs:
            return contrast.breaks(subject, self._pairs.mining)
        return contrast.decisions(answers.mining)

    def _circuit(
        self,
        subject: Subject,
        model_name: str,
        entries: Sequence[CircuitNeuron],
        answers: contrast.Answers,
        found: _Found,
    ) -> Circuit:
        announce("Calibrating the dial")
        shape, push = subject.layout.shape, _push(subject, answers)
        pushes = [short(float(push[shape.position(entry.neuron)])) for entry in entries]
        circuit = Circuit(
            model=model_name,
            marker=subject.marker,
            contrast=subject.contrast,
            other_markers=tuple(marker.name for marker in subject.markers[1:]),
            markers=definitions_of(subject.markers),
            shape=shape,
            fingerprint=subject.loaded.fingerprint,
            neurons=tuple(
                e.model_copy(update={"push": p}) for e, p in zip(entries, pushes, strict=True)
            ),
        )
        habits = found.habits
        if habits is None:
            top = _top(subject, circuit)
            habits = (
                HabitReplay(subject, answers.mining, top),
                HabitReplay(subject, answers.choosing, top),
            )
        circuit = circuit.model_copy(update={"format": circuit.least_format})
        return with_dial(subject, circuit, *habits)

    def _confirm(self, subject: Subject, circuit: Circuit, found: _Found) -> Mined | None:
        """None if a fitted circuit spoils the answers. A fixed ranking is what was asked for."""
        announce("Measuring on held-out text")
        clock, asking, steering = self._clock, self._options.asking, Steering(circuit)
        text, passages = DamageMeter(subject, _top(subject, circuit)), self._text.final
        each = 1 if clock.is_limited else len(passages)
        for batch in clock.within(HELD_OUT_TEXT, in_rounds(passages, each)):
            text.add(batch)
        damage = text.damage(steering)
        announce("Sampling held-out prompts, without and with the circuit")
        trial = Trial(subject, self._affordable(subject, steering), text, asking)
        outcome, examples = trial.run("circuit", steering, damage=damage, literal=True)
        spoilt = trial.spoils_answers(outcome)
        if spoilt and found.steps:
            announce(f"Dropping these {outcome.neurons} neurons: they spoil the model's answers")
            return None
        return Mined(
            responses=len(trial.transcripts),
            unsteered=trial.unsteered,
            circuit=outcome,
            spoils_answers=spoilt,
            examples=examples,
            stopped=found.stopped,
            cut_short=clock.cut_short,
        )

    def _affordable(self, subject: Subject, steering: Steering) -> list[Prompt]:
        """The held-out prompts that there was time for. Their responses wait in the cache."""
        prompts, done = self._prompts.final, []
        if not self._clock.is_limited:
            return prompts
        for batch in self._clock.within(
            HELD_OUT_PROMPTS, in_batches(subject, prompts, self._clock)
        ):
            generate(subject, batch, self._options.asking)
            generate(subject, batch, self._options.asking, steering=steering)
            done += batch
        return done

    def _evidence(
        self, subject: Subject, answers: contrast.Answers, found: _Found, mined: Mined
    ) -> dict[str, Any]:
        options, sides = self._options, self._decisions(subject, answers)
        figures = {"removed", "perplexity", "kl"}
        evidence = {
            "source": str(options.source),
            "ranking": str(options.ranking),
            "asked": options.asking.as_data(),
            "decisions": {
                side: contrast.positions_in(excerpts)
                for side, excerpts in zip(("mark", "contrast"), sides, strict=True)
            },
            "steps": [
                {"neurons": len(step.entries), **step.model_dump(include=figures)}
                for step in found.steps
            ],
            "stopped": mined.stopped,
            "held_out": mined.held_out(),
        }
        return {key: _shortened(value) for key, value in evidence.items()}

    def _progress_key(self, subject: Subject) -> str:
        """The time limit is no part of it, so a run with more time goes on from the same steps."""
        options = replace(self._options, judging=frozenset())
        markers = [(marker.name, marker.fingerprint) for marker in subject.markers]
        inputs = [self._prompts, self._text, self._pairs]
        return digest(["mining", subject.cache and subject.cache[1], options, markers, inputs])

    def _saved_steps(self, subject: Subject) -> list[Step]:
        key = self._progress_key(subject)
        saved = subject.cache[0].get(key, ["steps"]) if subject.cache else {}
        return [Step(**step) for stored in saved.values() for step in stored.details["steps"]]

    def _save_steps(self, subject: Subject, steps: Sequence[Step]) -> None:
        if subject.cache:
            details = {"steps": [step.model_dump() for step in steps]}
            subject.cache[0].put(
                self._progress_key(subject), "steps", Response("", details=details)
            )


def _push(subject: Subject, answers: contrast.Answers) -> Tensor:
    """Where no token is a mark by itself, it is towards those that decided the written ones."""
    if subject.mark_tokens:
        return subject.push
    return subject.push_towards([t.tokens[at + 1] for t in answers.mining for at in t.wrote_mark])


def _top(subject: Subject, circuit: Circuit) -> int:
    return lowest_replayed(subject, min(entry.layer for entry in circuit.neurons))


def _shortened(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _shortened(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(_shortened, data))
    return short(data) if isinstance(data, float) else data
