"""The quantity that colours tokens and draws the trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from emdash_guard.dial.inspection import NEAR_MISS, ReadPassage, Setup, Token
from emdash_tui.wording import symbol


@dataclass(frozen=True)
class Scale:
    kind: Literal["dial", "probability", "neuron"]
    name: str
    low: float
    high: float
    top: float
    calibrated: bool = False
    """Whether `low` and `high` are the circuit's thresholds, or only steps of colour."""

    def value(self, token: Token) -> float:
        if self.kind == "neuron":
            return abs(token.activations.get(self.name, 0.0))
        return token.p_mark if self.kind == "probability" else token.dial or 0.0

    def zone(self, value: float) -> int:
        """0 below the lower step, 2 above the higher, and 1 between."""
        return (value >= self.low) + (value > self.high)


def dial_scale(setup: Setup) -> Scale:
    """The dial, or the mark's probability where there is none."""
    if not (setup.circuit and setup.has_dial):
        return Scale("probability", f"P({symbol(setup.marker)})", NEAR_MISS, 0.5, 1.0)
    if dial := setup.circuit.dial:
        return Scale("dial", "dial", dial.low, dial.high, max(1.5, dial.high + 0.5), True)
    return Scale("dial", "dial", 0.5, 1.0, 1.5)


def neuron_scale(name: str, passages: Sequence[ReadPassage]) -> Scale:
    sizes = (abs(token.activations.get(name, 0.0)) for side in passages for token in side.tokens)
    top = max(sizes, default=0.0) or 1.0
    return Scale("neuron", name, top / 3, 2 * top / 3, top)
