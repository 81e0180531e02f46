"""The results of an evaluation, as plain data."""

from emdash_guard.gate.result import Stored
from emdash_guard.stats.intervals import Estimate


class Outcome(Stored):
    """The model under one kind of steering."""

    name: str
    neurons: int
    marks: int
    suppression: Estimate | None
    """The share of the unsteered rate that is gone. None when there was none to remove."""
    rate: Estimate | None
    """Per 1,000 characters. None when the model wrote nothing."""
    substitutes: dict[str, int]
    length: Estimate
    """Characters a response."""
    unanswered: int
    perplexity: Estimate | None
    """The relative rise on ordinary text. None where no neuron is changed."""
    kl: Estimate | None


class NeuronEffect(Stored):
    neuron: str
    score: float
    """Gap x push."""
    effect: Estimate
    """The change in the mark's log-odds, at its decisions, when this neuron alone is clamped."""


class BeforeAfter(Stored):
    prompt: str
    before: str
    after: str


class Evaluation(Stored):
    format: int = 1
    model: str
    marker: str
    responses: int
    passages: int
    unsteered: Outcome
    circuit: Outcome
    controls: list[Outcome]
    ladder: list[Outcome]
    neurons: list[NeuronEffect]
    correlation: float | None
    """Spearman's, of the neurons' scores with their effects."""
    examples: list[BeforeAfter]
    notes: list[str]
