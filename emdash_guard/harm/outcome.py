"""What an edit was measured to do, as plain data. `evaluate --json` prints these keys."""

import math
from typing import Any, Literal

from pydantic import Field

from emdash_guard.config.markers import MarkerDefinition
from emdash_guard.gate.result import Stored
from emdash_guard.stats.intervals import Estimate

Status = Literal["pass", "fail", "not shown"]
"""A check is "not shown" if it found no harm, but had too little evidence to rule harm out."""
OWN_ANSWERS = "own_answers"
"""The kind of text that the unedited model wrote itself."""
_QUOTING_KEPT = 0.9


class KindDamage(Stored):
    """The damage to one kind of text, such as source code."""

    kind: str
    perplexity: Estimate
    kl: Estimate
    agreement: Estimate
    rounding_floor: float = 0.0
    """These four figures are as in `Damage`."""

    @property
    def cost(self) -> float:
        """The figure that `--budget` limits: the rise in perplexity, or the KL if that is larger.

        The KL counts too, because perplexity can fall while the model changes a lot.
        """
        return max(self.perplexity.value, math.expm1(min(self.kl.value, 700)))

    @property
    def whole_kl(self) -> float:
        """The KL with nothing subtracted, which is what can be compared with rounded weights."""
        return self.kl.value + self.rounding_floor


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

    The marks' own tokens are left out, except where the text itself has a mark.
    """
    agreement: Estimate
    """The share of the positions at which both models find the same token likeliest."""
    kinds: list[KindDamage]
    own_answers: KindDamage | None = None
    """The same on the unedited model's answers, away from the removed habits."""
    lost: list[LostToken]
    rounding_floor: float | None
    """The KL that computing in 16 bits gives by itself. None where nothing was subtracted."""
    tokens: int

    @property
    def whole_kl(self) -> float:
        return self.kl.value + (self.rounding_floor or 0)

    @property
    def every_kind(self) -> list[KindDamage]:
        return [*self.kinds, *filter(None, [self.own_answers])]

    @property
    def worst(self) -> KindDamage:
        return max(self.kinds, key=lambda kind: kind.cost)

    @property
    def worst_by_kl(self) -> KindDamage:
        return max(self.every_kind, key=lambda kind: kind.whole_kl)


class Rounded(Stored):
    """The damage of rounding the unedited model's weights, as quantisation does."""

    bits: int
    damage: Damage


class Divergence(Stored):
    """Whether an edit's damage is within the budget."""

    status: Status
    reason: str
    """One or two whole sentences, with the figures behind the status."""
    rounded: list[Rounded]
    less_than_bits: int | None
    """The finest rounding that changes the model more, both over all and on the worst kind."""
    budget: float
    budget_bits: int | None
    """The rounding whose KL is the budget. None where `--budget` was given."""
    worst_kind: str
    spent: float
    """The worst kind's `whole_kl`, or with `--budget` its `cost`."""


class BeforeAfter(Stored):
    prompt: str
    before: str
    after: str


class Ability(Stored):
    """The right answers to one set of questions, before and after, compared item by item."""

    name: str
    part_of: str | None = None
    """For one category of a set, such as arithmetic, the name of the set.

    A category can fail the verdict. It need not have enough questions to pass by itself.
    """
    status: Status
    reason: str
    questions: int
    before: int
    after: int
    lost: int
    """Right before, and wrong after."""
    gained: int
    loss: Estimate
    """The fall in the share of right answers. Its `high` end is the bound on the loss."""
    examples: list[BeforeAfter] = Field(default_factory=list)
    """A few of the lost answers."""


class Writing(Stored):
    """One quality of the answers, before and after."""

    name: Literal["length", "diversity", "loops", "broken words", "unusable answers"]
    decoding: Literal["sampled", "greedy"]
    status: Status
    reason: str
    unit: str
    """What `before` and `after` count, such as "characters per answer"."""
    before: float
    after: float


class Habit(Stored):
    """One marker in the same prompts' answers, whether or not the edit was meant to change it."""

    marker: str
    decoding: Literal["sampled", "greedy"]
    answers: int
    before: Estimate
    after: Estimate
    """The share of the answers that have a mark."""
    marks_before: int
    marks_after: int
    change: Literal["fell", "rose"] | None
    """None where the difference could be chance."""
    status: Status
    """A habit fails if it rose far. A small rise is shown, and passes."""
    reason: str


class Harm(Stored):
    """Whether an edit harmed the model."""

    verdict: Status
    """It fails if any check does. Otherwise it is "not shown" if any check is."""
    divergence: Divergence
    ability: list[Ability]
    writing: list[Writing]
    habits: list[Habit]
    """Every marker that was written before or after, the commonest afterwards first."""

    @classmethod
    def of(
        cls,
        divergence: Divergence,
        ability: list[Ability],
        writing: list[Writing],
        habits: list[Habit],
    ) -> "Harm":
        harm = cls(
            verdict="pass", divergence=divergence, ability=ability, writing=writing, habits=habits
        )
        verdict = "fail" if harm.reasons("fail") else "pass"
        verdict = "not shown" if verdict == "pass" and harm.reasons("not shown") else verdict
        return harm.model_copy(update={"verdict": verdict})

    def reasons(self, status: Status) -> list[str]:
        """The sentences of the checks that have this status."""
        sets = [each for each in self.ability if status == "fail" or not each.part_of]
        checks: list[Divergence | Ability | Writing | Habit]
        checks = [self.divergence, *sets, *self.writing, *self.habits]
        found = [check.reason for check in checks if check.status == status]
        if status == "not shown" and not self.ability:
            found.append("There was no time to ask any questions, so ability was not measured.")
        return list(dict.fromkeys(found))


class LiteralUse(Stored):
    """The answers to prompts that call for the mark, such as a sentence to quote."""

    asked: int
    unsteered: int
    steered: int
    """How many of the answers hold the mark, without and with the edit."""
    share: Estimate
    """The share of the edited model's answers that hold it."""

    @property
    def is_lost(self) -> bool:
        return self.steered < _QUOTING_KEPT * self.unsteered


class Removal(Stored):
    """One marker that the edit is meant to remove, in the sampled answers."""

    marker: str
    marks: int
    expected: float | None
    """The marks' summed probability. None where the marker was not named in advance."""
    rate: Estimate | None
    """Per 1,000 characters. None when the model wrote nothing."""
    suppression: Estimate | None
    """The share of the unedited rate that is gone. None when there was none to remove."""
    expected_suppression: Estimate | None
    substitutes: dict[str, int]
    instead: dict[str, int] = Field(default_factory=dict)
    """What was written in a mark's place, in answers that were the same up to that mark."""
    literal: dict[str, LiteralUse] = Field(default_factory=dict)


class Outcome(Stored):
    """The model under one edit, or under none."""

    name: str
    neurons: int
    length: Estimate
    """Characters per response."""
    unanswered: int
    perplexity: Estimate | None
    """The relative rise on ordinary text. None where no weight is changed."""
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


class Evaluation(Stored):
    """What `evaluate` found, or what fitting found on the prompts and text that it held out."""

    format: int = 2
    """Format 1 also repeated the first marker's figures at the top of each outcome."""
    model: str
    base: str
    """The model that it was compared with. For a circuit, that is `model` itself."""
    edit: Literal["circuit", "adapter", "model"]
    circuit_name: str | None = None
    """The circuit's file, as the user named it."""
    harm: Harm
    responses: int
    passages: int
    unsteered: Outcome
    circuit: Outcome
    """The edited model, whatever the kind of edit. Its `damage` is always given."""
    habits_named: bool = True
    """If false, the outcomes' markers are the built-in ones that clearly fell, if any did."""
    examples: list[BeforeAfter]
    notes: list[str] = Field(default_factory=list)
    markers: dict[str, MarkerDefinition] = Field(default_factory=dict)
    """The definitions of the markers that are not built in."""
    marker: str | None = None
    """The marker that a circuit's dial reads. `neurons` and the ranked controls are about it."""
    controls: list[Outcome] = Field(default_factory=list)
    ladder: list[Outcome] = Field(default_factory=list)
    """The circuit's first neuron alone, then its first two, and so on."""
    neurons: list[NeuronEffect] = Field(default_factory=list)
    correlation: float | None = None
    """Spearman's rank correlation of the neurons' scores with their effects."""


class Fitted(Stored):
    """How `mine` or `fix` ended."""

    evaluation: Evaluation
    stopped: str
    """Why fitting stopped, as the end of a sentence that begins "Fitting stopped because"."""
    cut_short: list[str]
    """The stages that did less than usual, to keep to the time limit."""
    rejected: list[str]
    """A sentence for each stronger edit that failed the harm verdict, with the reason."""
    rounds: int = 1
    """How many times the model was sampled and the edit was fitted."""
    left: dict[str, str] = Field(default_factory=dict)
    """For each marker that was not removed as far as the target, whole sentences that say why."""
    replacements: list[str] = Field(default_factory=list)
    """The words and openings that began to take a habit's place, and were then held down too."""

    def held_out(self) -> dict[str, Any]:
        """The figures that the circuit file keeps under `evidence`."""
        before, after = self.evaluation.unsteered, self.evaluation.circuit
        assert after.damage
        damage = after.damage.model_dump()
        markers = {
            new.marker: {
                "written": [old.marks, new.marks],
                "expected": [old.expected, new.expected],
                "removed": new.model_dump()["suppression"],
            }
            for old, new in zip(before.markers, after.markers, strict=True)
        }
        return {
            "responses": self.evaluation.responses,
            "harm": self.evaluation.harm.verdict,
            "markers": markers,
            "perplexity_rise": damage["perplexity"],
            "kl": damage["kl"],
            "worst_text": after.damage.worst.model_dump(include={"kind", "perplexity", "kl"}),
        }
