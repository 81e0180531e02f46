"""The comparisons that say whether a circuit's effect is its own."""

import random
from collections.abc import Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from emdash_guard.mining.options import PUBLISHED_SIZE
from emdash_guard.mining.outcome import NeuronEffect
from emdash_guard.mining.replay import Excerpt, lowest_replayed, read_neurons, replays
from emdash_guard.mining.scores import best
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript
from emdash_guard.model.shape import ModelShape
from emdash_guard.stats.means import pooled_mean
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import Steering

_LADDER = (1, 2, 5, 10, 25, 50, 100, 200)
_DECISIONS_A_NEURON = 24


def ladder(circuit: Circuit) -> dict[str, Steering]:
    sizes = [size for size in _LADDER if size < len(circuit.neurons)]
    return {f"first {size}": Steering.of_entries(circuit.neurons[:size]) for size in sizes}


def random_neurons(circuit: Circuit, shape: ModelShape) -> Steering:
    """The same changes, to other neurons of the same MLPs."""
    rng, taken, entries = random.Random(0), set(circuit.addresses), []
    for entry in circuit.neurons:
        span = shape.mlp_of(entry.neuron).span
        positions = range(span.start, span.stop)
        drawn = map(shape.neuron_at, rng.sample(positions, min(len(positions), len(taken) + 1)))
        if other := next((neuron for neuron in drawn if neuron not in taken), None):
            taken.add(other)
            entries.append(entry.model_copy(update=asdict(other)))
    return Steering.of_entries(entries)


def reversed_circuit(circuit: Circuit) -> Steering:
    """Each neuron is moved as far, the other way."""
    scales = {entry.neuron: 2 - (entry.scale or 0) for entry in circuit.neurons}
    return Steering.of_neurons({}, scales)


def mean_clamp(subject: Subject, circuit: Circuit, transcripts: Sequence[Transcript]) -> Steering:
    """Zero may be outside a neuron's usual range; its mean over ordinary answers is not."""
    answers = replays(subject, [transcript.whole_answer() for transcript in transcripts])
    means = read_neurons(subject, circuit.addresses, answers).mean(0).tolist()
    return Steering.of_neurons(dict(zip(circuit.addresses, means, strict=True)))


def published(subject: Subject, gaps: Tensor) -> dict[str, Steering]:
    """The circuit study's rankings, and its split of the largest gaps by the sign of gap x push."""
    scores = gaps * subject.push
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
    controls = {name: Steering.of_neurons(subject.clamps_at(at)) for name, at in muted.items()}
    controls["its suppressors doubled"] = Steering.of_neurons({}, subject.clamps_at(suppressors, 2))
    return {name: control for name, control in controls.items() if control.neurons}


@torch.no_grad()
def neuron_effects(
    subject: Subject, circuit: Circuit, gaps: Tensor, decisions: Sequence[Excerpt]
) -> list[NeuronEffect]:
    firsts = [Excerpt(d.tokens, d.positions[:1]) for d in decisions if d.positions]
    top = lowest_replayed(subject, min(entry.layer for entry in circuit.neurons))
    batches = list(replays(subject, firsts[:_DECISIONS_A_NEURON], top))
    scores = gaps * subject.push

    def log_odds() -> Tensor:
        return torch.cat([subject.log_odds(b.logits()) for b in batches]).cpu()

    unsteered, effects = log_odds(), []
    for entry in circuit.neurons:
        neuron, alone = entry.neuron, Steering.of_entries([entry])
        with subject.steered(alone.clamps, alone.scales):
            changes = (log_odds() - unsteered).tolist()
        effects.append(
            NeuronEffect(
                neuron=str(neuron),
                score=float(scores[subject.layout.shape.position(neuron)]),
                effect=pooled_mean(changes, [1] * len(changes)),
            )
        )
    return effects
