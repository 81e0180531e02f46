"""A circuit's controls, which show whether other changes to the model would have done as well."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict

import torch
from scipy.stats import spearmanr
from torch import Tensor

from emdash_guard.harm.outcome import Evaluation, NeuronEffect, Outcome
from emdash_guard.harm.trial import Trial
from emdash_guard.measuring.contrast import FEWEST_MARKS, MarkChoice
from emdash_guard.measuring.options import PUBLISHED_SIZE
from emdash_guard.measuring.replay import Excerpt, best, lowest_replayed, read_neurons, replays
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript
from emdash_guard.model.progress import announce
from emdash_guard.model.shape import ModelShape
from emdash_guard.stats.means import pooled_mean
from emdash_guard.steering.circuit import Circuit, CircuitNeuron, edit_of
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.guard.modes import DEFAULT_MODE, MODES
from emdash_guard.steering.steering import Steering

_LADDER = (1, 2, 5, 10, 25, 50, 100, 200)
_DECISIONS_PER_NEURON = 24


def with_controls(
    evaluation: Evaluation, trial: Trial, circuit: Circuit, train: Sequence[Transcript]
) -> Evaluation:
    """Add the controls to a circuit's evaluation. Their neurons are chosen on `train`."""
    studied, notes = trial.studied, list(evaluation.notes)
    dial = MarkChoice(studied, circuit.dial_marker(), circuit.contrast)
    compared, effects = _fixed_controls(studied, circuit, train), []
    held_out, sides = dial.decisions(trial.sampled.transcripts).marks, dial.decisions(train)
    if not dial.mark_tokens:
        notes.append(
            f"The controls that rank neurons were left out, because no single token is a mark "
            f"of {dial.marker.name}."
        )
    elif sides.fewest < FEWEST_MARKS or not any(d.positions for d in held_out):
        notes.append(
            "The controls that rank neurons were left out, because the model made too few "
            f"clear choices between {dial.marker.name} and {dial.contrast}."
        )
    else:
        gap = dial.gaps(sides)
        announce(f"Steering each of the {len(circuit.neurons)} neurons alone")
        effects = neuron_effects(dial, circuit, gap, held_out)
        compared = ranked_controls(dial, gap) | compared
    return evaluation.model_copy(
        update={
            "controls": _run_all(trial, compared),
            "ladder": _run_all(trial, ladder(circuit)),
            "neurons": effects,
            "correlation": _correlation(effects),
            "notes": notes,
        }
    )


def _fixed_controls(
    studied: StudiedModel, circuit: Circuit, train: Sequence[Transcript]
) -> dict[str, Steering]:
    """The controls that need no ranking of the neurons."""
    compared = {
        "random, same layers": random_neurons(circuit, studied.layout.shape),
        "circuit at its mean": mean_clamp(studied, circuit, train),
        "circuit doubled": Steering.of(Edit(scales=dict.fromkeys(circuit.addresses, 2.0))),
    }
    if circuit.edit.scales:
        # Some of its neurons are turned up already, so doubling them all would show nothing.
        del compared["circuit doubled"]
        compared["circuit reversed"] = reversed_circuit(circuit)
    if any(marker.guarded for marker in studied.markers):
        compared |= {f"guard alone: {mode}": Steering(guard=mode) for mode in MODES}
        compared["circuit and guard"] = Steering(circuit, guard=DEFAULT_MODE)
    return compared


def _run_all(trial: Trial, steerings: Mapping[str, Steering]) -> list[Outcome]:
    outcomes = []
    for number, (name, steering) in enumerate(steerings.items(), start=1):
        announce(f"Measuring {number}/{len(steerings)}: {name}")
        outcomes.append(trial.outcome(name, steering))
    return outcomes


def _correlation(effects: Sequence[NeuronEffect]) -> float | None:
    scores, changes = [found.score for found in effects], [found.effect.value for found in effects]
    if min(len(set(scores)), len(set(changes))) < 3:
        return None
    return float(spearmanr(scores, changes).statistic)


def ladder(circuit: Circuit) -> dict[str, Steering]:
    """The circuit's first neuron alone, then its first two, and so on."""
    sizes = [size for size in _LADDER if size < len(circuit.neurons)]
    return {f"first {size}": _with_neurons(circuit, circuit.neurons[:size]) for size in sizes}


def random_neurons(circuit: Circuit, shape: ModelShape) -> Steering:
    """The circuit's changes, made to other neurons of the same MLPs."""
    rng, taken, entries = random.Random(0), set(circuit.addresses), []
    for entry in circuit.neurons:
        span = shape.mlp_of(entry.neuron).span
        positions = range(span.start, span.stop)
        drawn = map(shape.neuron_at, rng.sample(positions, min(len(positions), len(taken) + 1)))
        if other := next((neuron for neuron in drawn if neuron not in taken), None):
            taken.add(other)
            entries.append(entry.model_copy(update=asdict(other)))
    return _with_neurons(circuit, entries)


def _with_neurons(circuit: Circuit, entries: Sequence[CircuitNeuron]) -> Steering:
    return Steering(circuit.model_copy(update={"neurons": tuple(entries)}))


def reversed_circuit(circuit: Circuit) -> Steering:
    """Each neuron changed as much in the other direction: a scale of 0.5 becomes 1.5."""
    scales = {entry.neuron: 2 - (entry.scale or 0) for entry in circuit.neurons}
    return Steering.of(Edit(scales=scales))


def mean_clamp(
    studied: StudiedModel, circuit: Circuit, transcripts: Sequence[Transcript]
) -> Steering:
    """Each neuron held at its mean over ordinary answers, as 0 may be outside its usual range."""
    answers = replays(studied, [transcript.whole_answer() for transcript in transcripts])
    means = read_neurons(studied, circuit.addresses, answers).mean(0).tolist()
    return Steering.of(Edit(dict(zip(circuit.addresses, means, strict=True))))


def ranked_controls(dial: MarkChoice, gaps: Tensor) -> dict[str, Steering]:
    """The neurons that the `push` and `gap` rankings would mute.

    Those with the largest gaps are also split into the promoters, which make the mark likelier, and
    the suppressors.
    """
    scores = gaps * dial.push
    pool = best(gaps.abs(), PUBLISHED_SIZE)
    promoters = [at for at in pool if scores[at] > 0]
    suppressors = [at for at in pool if scores[at] < 0]
    muted = {
        "top 5 by gap x push": best(scores, 5),
        f"top {len(pool)} by gap x push": best(scores, len(pool)),
        f"top {len(pool)} by gap": pool,
        "its promoters": promoters,
        "its suppressors": suppressors,
    }
    neuron_at = dial.studied.layout.shape.neuron_at
    controls = {name: Edit(dict.fromkeys(map(neuron_at, at), 0.0)) for name, at in muted.items()}
    controls["its suppressors doubled"] = Edit(scales=dict.fromkeys(map(neuron_at, suppressors), 2))
    return {name: Steering.of(edit) for name, edit in controls.items() if edit}


@torch.no_grad()
def neuron_effects(
    dial: MarkChoice, circuit: Circuit, gaps: Tensor, decisions: Sequence[Excerpt]
) -> list[NeuronEffect]:
    """How far each neuron, steered alone, moves the log-odds of the dial's mark."""
    studied = dial.studied
    firsts = [Excerpt(d.tokens, d.positions[:1]) for d in decisions if d.positions]
    top = lowest_replayed(studied, min(entry.layer for entry in circuit.neurons))
    batches = list(replays(studied, firsts[:_DECISIONS_PER_NEURON], top))
    scores = gaps * dial.push

    def log_odds() -> Tensor:
        return torch.cat([dial.log_odds(b.logits()) for b in batches]).cpu()

    unsteered, effects = log_odds(), []
    for entry in circuit.neurons:
        neuron, alone = entry.neuron, edit_of([entry])
        with alone.applied(studied.layout):
            changes = (log_odds() - unsteered).tolist()
        effects.append(
            NeuronEffect(
                neuron=str(neuron),
                score=float(scores[studied.layout.shape.position(neuron)]),
                effect=pooled_mean(changes, [1] * len(changes)),
            )
        )
    return effects
