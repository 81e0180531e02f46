"""Each neuron's part in one decision."""

from dataclasses import dataclass

from emdash_guard.dial.readings import Setup, Token
from emdash_guard.steering.circuit import CircuitNeuron


@dataclass(frozen=True)
class Contribution:
    entry: CircuitNeuron
    activation: float

    @property
    def name(self) -> str:
        return str(self.entry.neuron)

    @property
    def push(self) -> float:
        return self.entry.push or 0.0

    @property
    def value(self) -> float:
        """The direct pull towards the mark, beyond the neuron's usual pull at the contrast.

        A brake that lets go therefore counts for the mark. With no such constant, it is from zero.
        """
        return (self.activation - (self.entry.at_contrast or 0.0)) * self.push

    @property
    def is_brake(self) -> bool:
        """Whether it works against the mark when it fires. Gated neurons can fire negatively."""
        means = [mean for mean in (self.entry.at_mark, self.entry.at_contrast) if mean]
        return max(means, key=abs, default=self.activation) * self.push < 0


def contributions(setup: Setup, token: Token) -> list[Contribution]:
    """The strongest first."""
    found = [
        Contribution(entry, token.activations[name])
        for name, entry in setup.neurons.items()
        if name in token.activations
    ]
    return sorted(found, key=lambda each: -abs(each.value))
