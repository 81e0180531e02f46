"""Mining from start to finish."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from emdash_guard.errors import SteeringError
from emdash_guard.mining.calibration import calibrate, short, with_constants
from emdash_guard.mining.contrast import (
    Contrast,
    from_pairs,
    from_transcripts,
    gather,
    positions_in,
)
from emdash_guard.mining.corpus import pair_parts, prompt_parts, text_parts
from emdash_guard.mining.damage import DamageMeter, excerpts_of
from emdash_guard.mining.options import Options, Ranking, Source
from emdash_guard.mining.scores import best, costs, gaps
from emdash_guard.mining.selection import Costs, Selection, Step, steps_that_keep_answers
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript, generate
from emdash_guard.stats.intervals import Estimate
from emdash_guard.steering.circuit import Circuit, CircuitNeuron

Say = Callable[[str], None]
_COSTED_ANSWERS = 96
_CHOOSING_TOKENS = 96
"""Of each passage. Damage is measured at every step, so the passages are kept short."""


class Miner:
    """Reads its files when it is made, so that a mistake in one shows before a model loads."""

    def __init__(self, options: Options, say: Say = lambda _: None) -> None:
        self._options, self._say = options, say
        self._prompts = prompt_parts(options.prompts)
        self._text = text_parts(options.text)
        self._pairs = pair_parts(options.pairs) if options.source is Source.PAIRS else None

    def mine(self, subject: Subject, model_name: str) -> Circuit:
        options, prompts = self._options, self._prompts
        self._say(f"Sampling responses to {len(prompts.mining)} prompts")
        samples = 1 if self._pairs else options.samples
        transcripts = gather(subject, prompts.mining, options.max_tokens, samples)
        contrast = (
            from_pairs(subject, self._pairs)
            if self._pairs
            else from_transcripts(subject, transcripts, prompts.choosing, options.max_tokens)
        )
        counts = [positions_in(contrast.marks), positions_in(contrast.contrasts)]
        self._say(
            f"Scoring {len(subject.push):,} neurons on {counts[0]} {subject.marker} "
            f"and {counts[1]} {subject.contrast} decisions"
        )
        chosen, steps = self._choose(subject, contrast, transcripts)
        sample = partial(generate, subject, prompts.choosing, options.max_tokens)
        choosing = sample()
        if steps:
            self._say("Checking that the steered model still answers")
            steps = steps_that_keep_answers(subject, chosen, steps, choosing, sample, self._say)
            chosen = chosen[: steps[-1].neurons]
        self._say("Calibrating the dial, and measuring on held-out prompts and text")
        circuit = Circuit(
            model=model_name,
            marker=subject.marker,
            contrast=subject.contrast,
            shape=subject.layout.shape,
            fingerprint=subject.loaded.fingerprint,
            neurons=tuple(with_constants(subject, _entries(subject, chosen), transcripts)),
        )
        final = generate(subject, prompts.final, options.max_tokens)
        evidence = {
            "source": str(options.source),
            "ranking": str(options.ranking),
            "decisions": dict(zip(("mark", "contrast"), counts, strict=True)),
            "steps": [_shortened(step) for step in steps],
            "held_out": self._held_out(subject, circuit, final),
        }
        dial = calibrate(subject, circuit, choosing, final)
        return circuit.model_copy(update={"dial": dial, "evidence": evidence})

    def _choose(
        self, subject: Subject, contrast: Contrast, transcripts: Sequence[Transcript]
    ) -> tuple[list[int], list[Step]]:
        options = self._options
        if options.ranking is not Ranking.EFFECT:
            gap = gaps(subject, contrast.marks, contrast.contrasts)
            scores = gap * subject.push if options.ranking is Ranking.PUSH else gap.abs()
            return best(scores, options.most_neurons), []
        text = self._text
        cost = Costs(
            costs(subject, excerpts_of(subject, text.mining, _CHOOSING_TOKENS)),
            costs(subject, [t.elsewhere() for t in transcripts[:_COSTED_ANSWERS]]),
        )
        meter = DamageMeter(subject, excerpts_of(subject, text.choosing, _CHOOSING_TOKENS))
        selection = Selection(subject, contrast, meter, cost, options)
        chosen = selection.run(self._say)
        if not chosen:
            raise SteeringError(
                f"No neuron lowered {subject.marker} within a damage budget of "
                f"{options.budget:.2%}. Raise --budget."
            )
        return chosen, selection.steps

    def _held_out(
        self, subject: Subject, circuit: Circuit, before: Sequence[Transcript]
    ) -> dict[str, Any]:
        text = DamageMeter(subject, excerpts_of(subject, self._text.final))
        with subject.steered(circuit.clamps):
            after = generate(subject, self._prompts.final, self._options.max_tokens)
            damage = text.damage()
        return {
            "responses": len(before),
            "marks_before": sum(len(t.wrote_mark) for t in before),
            "marks_after": sum(len(t.wrote_mark) for t in after),
            "perplexity_rise": _shortened(damage.perplexity),
            "kl": _shortened(damage.kl),
        }


def _entries(subject: Subject, positions: Sequence[int]) -> list[CircuitNeuron]:
    # Every clamp is 0, which any architecture can hold in its weights.
    return [
        CircuitNeuron(
            **asdict(subject.layout.shape.neuron_at(position)),
            push=short(float(subject.push[position])),
        )
        for position in positions
    ]


def _shortened(figures: Step | Estimate) -> dict[str, float]:
    return {k: v if isinstance(v, int) else short(v) for k, v in asdict(figures).items()}
