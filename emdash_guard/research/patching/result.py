"""What patching found."""

from pydantic import BaseModel

from emdash_guard.stats.intervals import Estimate


class Shift(BaseModel):
    """A mean over the half-written answers, without the instruction and with it."""

    plain: float
    instructed: float
    change: Estimate


class LayerEffect(BaseModel):
    layer: int
    change: Estimate
    """In the mark's log-odds, when the stream after this layer comes from the instructed run."""
    share: Estimate | None
    """Of the instruction's whole effect. None when that is not clearly different from zero."""


class Feeder(BaseModel):
    component: str
    drop: Estimate
    """In the dial, when this component alone writes what it writes at contrast decisions."""


class Patching(BaseModel):
    model: str
    marker: str
    contrast: str
    instruction: str
    contexts: int
    log_odds: Shift
    probability: Shift
    dial: Shift | None
    layers: list[LayerEffect]
    halfway: int | None
    """The first layer from which on at least half of the effect is in the stream."""
    circuit_layers: list[int]
    upstream: list[Feeder]
    """Every component before the circuit's last neuron, the largest effect first."""
    notes: list[str]
