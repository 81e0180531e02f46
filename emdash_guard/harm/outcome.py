"""What a circuit was measured to do, as plain data. `evaluate --json` prints these keys."""

import math
from typing import Any

from pydantic import Field

from emdash_guard.config.markers import MarkerDefinition
from emdash_guard.gate.result import Stored
from emdash_guard.stats.intervals import Estimate


class KindDamage(Stored):
    """The damage to one kind of text, such as source code."""

    kind: str
    perplexity: Estimate
    kl: Estimate

    @property
    def cost(self) -> float:
        """The figure that `--budget` limits: the rise in perplexity, or the KL if that is larger.

        The KL counts too, because perplexity can fall while the model changes a lot.
        """
        return max(self.perplexity.value, math.expm1(min(self.kl.value, 700)))


class LostToken(Stored):
    """A token of the text that the edited model predicts worse."""

    token: str
    times: int
    nats: float
    """The loss that the edit added, summed over the times that the token occurs."""


class Damage(Stored):
    """How much an edit changes the model's predictions of ordinary text."""

    perplexity: Estimate
    """The relative rise: 0.02 is 2%."""
    kl: Estimate
    """The divergence from the unedited model, in nats per token, minus `rounding_floor`.

    The marks' own tokens are left out, since the edit is meant to change them.
    """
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
    """The answers to prompts that call for the mark, such as a sentence to quote."""

    asked: int
    unsteered: int
    steered: int
    """How many of the answers hold the mark, without and with steering."""
    share: Estimate
    """The share of the steered answers that hold it."""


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
    """What was written in a mark's place, in answers that were the same up to that mark."""
    literal: dict[str, LiteralUse] = Field(default_factory=dict)


class Outcome(Stored):
    """The model under one kind of steering."""

    name: str
    neurons: int
    length: Estimate
    """Characters per response."""
    unanswered: int
    perplexity: Estimate | None
    """The relative rise on ordinary text. None where no neuron is changed."""
    kl: Estimate | None
    markers: list[Removal]
    damage: Damage | None = None
    set_aside: dict[str, int] = Field(default_factory=dict)
    """How many answers the gate would exclude, by the name of its rule, such as `loop`."""


class NeuronEffect(Stored):
    neuron: str
    score: float
    """The neuron's gap times its push."""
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
    degrades_answers: bool
    examples: list[BeforeAfter]
    stopped: str
    """Why mining stopped, as the end of a sentence that begins "Mining stopped because"."""
    cut_short: list[str]
    """The stages that did less than usual, to keep to the time limit."""

    def held_out(self) -> dict[str, Any]:
        """The figures that the circuit file keeps under `evidence`."""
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
            "markers": markers,
            "perplexity_rise": damage["perplexity"],
            "kl": damage["kl"],
            "worst_text": worst,
        }


class Evaluation(Stored):
    """What `evaluate` found."""

    format: int = 2
    """Format 1 also repeated the first marker's figures at the top of each outcome."""
    model: str
    marker: str
    """The marker that the circuit's dial reads. `neurons` and the ranked controls are about it."""
    responses: int
    passages: int
    unsteered: Outcome
    circuit: Outcome
    controls: list[Outcome]
    ladder: list[Outcome]
    """The circuit's first neuron alone, then its first two, and so on."""
    neurons: list[NeuronEffect]
    correlation: float | None
    """Spearman's rank correlation of the neurons' scores with their effects."""
    examples: list[BeforeAfter]
    notes: list[str]
    markers: dict[str, MarkerDefinition] = Field(default_factory=dict)
    """The definitions of the circuit's markers that are not built in."""
