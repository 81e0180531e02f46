"""The comparisons that say whether a circuit's effect is its own."""

import random
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from emdash_guard.mining.evaluation.outcome import NeuronEffect
from emdash_guard.mining.options import PUBLISHED_SIZE
from emdash_guard.mining.replay import Excerpt, read_neurons, replays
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
    clamps = list(circuit.clamps.items())
    return {f"first {n}": Steering.of_neurons(dict(clamps[:n])) for n in _LADDER if n < len(clamps)}


def random_neurons(circuit: Circuit, shape: ModelShape) -> Steering:
    """As many other neurons from each of the circuit's MLPs."""
    rng, chosen = random.Random(0), []
    for mlp, count in Counter(map(shape.mlp_of, circuit.clamps)).items():
        positions = range(mlp.span.start, mlp.span.stop)
        drawn = rng.sample(positions, min(len(positions), 2 * count))
        chosen += [n for n in map(shape.neuron_at, drawn) if n not in circuit.clamps][:count]
    return Steering.of_neurons(dict.fromkeys(chosen, 0.0))


def mean_clamp(subject: Subject, circuit: Circuit, transcripts: Sequence[Transcript]) -> Steering:
    """Zero may be outside a neuron's usual range; its mean over ordinary answers is not."""
    neurons = list(circuit.clamps)
    answers = [transcript.whole_answer() for transcript in transcripts]
    means = read_neurons(subject, neurons, answers).mean(0).tolist()
    return Steering.of_neurons(dict(zip(neurons, means, strict=True)))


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
    controls["its suppressors doubled"] = Steering(scales=subject.clamps_at(suppressors, 2))
    return {name: control for name, control in controls.items() if control.neurons}


@torch.no_grad()
def neuron_effects(
    subject: Subject, circuit: Circuit, gaps: Tensor, decisions: Sequence[Excerpt]
) -> list[NeuronEffect]:
    firsts = [Excerpt(d.tokens, d.positions[:1]) for d in decisions if d.positions]
    batches = list(replays(firsts[:_DECISIONS_A_NEURON]))
    scores = gaps * subject.push

    def log_odds() -> Tensor:
        return torch.cat([subject.log_odds(b.logits(subject.loaded.model)) for b in batches]).cpu()

    unsteered, effects = log_odds(), []
    for neuron, clamp in circuit.clamps.items():
        with subject.steered({neuron: clamp}):
            changes = (log_odds() - unsteered).tolist()
        effects.append(
            NeuronEffect(
                neuron=str(neuron),
                score=float(scores[subject.layout.shape.position(neuron)]),
                effect=pooled_mean(changes, [1] * len(changes)),
            )
        )
    return effects
