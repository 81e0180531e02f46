"""What an inspection holds. Plain data, which needs neither the model nor torch."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from emdash_guard.model.exchange import Request
from emdash_guard.steering.circuit import Circuit, CircuitNeuron
from emdash_guard.steering.shape import ModelShape

FORMAT = 1
NEAR_MISS = 0.1
"""A mark that was not written, though it had at least this probability."""

Probability = Annotated[float, Field(ge=0, le=1)]


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Setup(_Data):
    """The model, and the neurons that are read in it. Each neuron carries its push."""

    model: str
    fingerprint: str
    shape: ModelShape
    marker: str
    contrast: str
    circuit: Circuit | None
    added: tuple[CircuitNeuron, ...] = ()
    """Neurons from outside the circuit. They have no part in the dial."""

    @cached_property
    def neurons(self) -> dict[str, CircuitNeuron]:
        """By name, such as `L30 N8852`."""
        entries = (*(self.circuit.neurons if self.circuit else ()), *self.added)
        return {str(entry.neuron): entry for entry in entries}

    @property
    def has_dial(self) -> bool:
        return self.circuit is not None and self.circuit.has_dial

    def adding(self, entry: CircuitNeuron) -> "Setup":
        # A plain copy would carry the cached `neurons` along.
        fields = {name: getattr(self, name) for name in Setup.model_fields}
        return Setup.model_validate(fields | {"added": (*self.added, entry)})


class Edits(_Data):
    """What is done to the model while it writes."""

    muted: tuple[str, ...] = ()
    scales: dict[str, float] = {}
    guard: Literal["ban", "redirect"] | None = None


class Alternative(_Data):
    label: str
    probability: Probability


class Token(_Data):
    """A token, and the readings that decided it: those of the position before it."""

    id: Annotated[int, Field(ge=0)]
    text: str
    """The characters that it completes. The first bytes of a split character complete none."""
    label: str
    """Its own spelling, with the bytes of a split character as escapes."""
    phase: Literal["answer", "reasoning", "markup"]
    wrote: Literal["mark", "contrast"] | None
    probability: Probability
    p_mark: Probability
    """The model's own, ahead of the guard and of temperature. So are the other probabilities."""
    p_contrast: Probability
    p_mark_sampled: Probability | None = None
    """In the distribution that it was drawn from. None for a token that was given, not drawn."""
    dial: float | None
    alternatives: tuple[Alternative, ...]
    activations: dict[str, float]
    """Ahead of any edit to that neuron."""

    @property
    def at_break(self) -> bool:
        """Whether either mark was in play. The dial's thresholds were calibrated only there."""
        return self.wrote is not None or self.p_mark + self.p_contrast >= NEAR_MISS

    @property
    def near_miss(self) -> bool:
        # The first bytes of a mark are not a miss, and they hold no whole mark to tell by.
        undecided = not self.text and self.phase != "markup"
        return self.wrote != "mark" and self.p_mark >= NEAR_MISS and not undecided


class Passage(_Data):
    """A response. Every one of its tokens was read under the same edits."""

    request: Request
    edits: Edits = Edits()
    instruction: str | None = None
    """What a test appended to the prompt."""
    tokens: list[Token] = []

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens if token.phase == "answer")


class Instructed(_Data):
    """The readings at one position, with another instruction in the prompt."""

    name: str
    instruction: str
    dial: float | None
    p_mark: Probability
    likeliest: str


class Comparison(_Data):
    """One half-written sentence, under several instructions."""

    written: str
    rows: list[Instructed] = []


class Inspection(_Data):
    format: int = FORMAT
    setup: Setup
    edits: Edits = Edits()
    """What the next response will be written under."""
    passage: Passage | None = None
    before: Passage | None = None
    """The response that `passage` was regenerated from."""
    comparison: Comparison | None = None

    @property
    def passages(self) -> list[Passage]:
        return [passage for passage in (self.before, self.passage) if passage]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for edits in (self.edits, *(passage.edits for passage in self.passages)):
            if unknown := {*edits.muted, *edits.scales} - self.setup.neurons.keys():
                raise ValueError(f"{min(unknown)} is edited, but is not among the neurons")
        for passage in self.passages:
            if not any(message.role == "user" for message in passage.request.messages):
                raise ValueError("a passage has no prompt")
        return self
