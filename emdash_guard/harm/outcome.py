"""What a circuit was measured to do, as plain data."""

import math
from typing import Any

from pydantic import Field

from emdash_guard.config.markers import MarkerDefinition
from emdash_guard.gate.result import Stored
from emdash_guard.stats.intervals import Estimate


class KindDamage(Stored):
    kind: str
    perplexity: Estimate
    kl: Estimate

    @property
    def cost(self) -> float:
        """What a budget bounds. Perplexity alone can fall while the model changes a lot."""
        return max(self.perplexity.value, math.expm1(min(self.kl.value, 700)))


class LostToken(Stored):
    token: str
    times: int
    nats: float
    """The loss added, over all those times."""


class Damage(Stored):
    perplexity: Estimate
    """The relative rise: 0.02 is 2%."""
    kl: Estimate
    """From the unsteered model, over every token but the marks, in nats a token above the floor."""
    kinds: list[KindDamage]
    lost: list[LostToken]
    rounding_floor: float | None
    """The KL that rounding alone gives. None in float32."""
    tokens: int

    @property
    def worst(self) -> KindDamage:
        return max(self.kinds, key=lambda kind: kind.cost)

    @property
    def worst_by_perplexity(self) -> KindDamage:
        return max(self.kinds, key=lambda kind: kind.perplexity.value)


class LiteralUse(Stored):
    """Prompts that call for the mark: a sentence to quote, or a word to define."""

    asked: int
    unsteered: int
    steered: int
    """The answers that hold it."""
    share: Estimate
    """Of the steered ones."""


class Removal(Stored):
    """One marker, under one kind of steering."""

    marker: str
    marks: int
    expected: float
    """The marks' summed probability, which is steadier than their count."""
    rate: Estimate | None
    """Per 1,000 characters. None when the model wrote nothing."""
    suppression: Estimate | None
    """The share of the unsteered rate that is gone. None when there was none to remove."""
    expected_suppression: Estimate | None
    substitutes: dict[str, int]
    instead: dict[str, int] = Field(default_factory=dict)
    """What was written in a mark's place, where the answer was the same up to there."""
    literal: dict[str, LiteralUse] = Field(default_factory=dict)


class Outcome(Stored):
    """The model under one kind of steering. The figures for marks are the first marker's."""

    name: str
    neurons: int
    marks: int
    suppression: Estimate | None
    rate: Estimate | None
    substitutes: dict[str, int]
    length: Estimate
    """Characters a response."""
    unanswered: int
    perplexity: Estimate | None
    """The relative rise on ordinary text. None where no neuron is changed."""
    kl: Estimate | None
    markers: list[Removal] = Field(default_factory=list)
    damage: Damage | None = None
    set_aside: dict[str, int] = Field(default_factory=dict)
    """The answers that the gate would not take as evidence, by its rule."""


class NeuronEffect(Stored):
    neuron: str
    score: float
    """Gap x push."""
    effect: Estimate
    """The change in the mark's log-odds, at its decisions, when this neuron alone is steered."""


class BeforeAfter(Stored):
    prompt: str
    before: str
    after: str


class Mined(Stored):
    """What `mine` found on the prompts and text that it held out."""

    responses: int
    unsteered: Outcome
    circuit: Outcome
    spoils_answers: bool
    examples: list[BeforeAfter]
    stopped: str
    cut_short: list[str]

    def held_out(self) -> dict[str, Any]:
        """For the circuit file."""
        before, after = self.unsteered, self.circuit
        assert after.damage
        damage, worst = after.damage.model_dump(), after.damage.worst.model_dump()
        markers = {
            new.marker: {
                "written": [old.marks, new.marks],
                "expected": [old.expected, new.expected],
                "removed": new.model_dump()["expected_suppression"],
            }
            for old, new in zip(before.markers, after.markers, strict=True)
        }
        return {
            "responses": self.responses,
            "marks_before": before.marks,
            "marks_after": after.marks,
            "markers": markers,
            "perplexity_rise": damage["perplexity"],
            "kl": damage["kl"],
            "worst_text": worst,
        }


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
    markers: dict[str, MarkerDefinition] = Field(default_factory=dict)
    """The circuit's own definitions."""
