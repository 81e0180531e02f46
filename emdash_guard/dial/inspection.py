"""An inspection: a response with the readings at each of its tokens, and its JSON file.

A *mark* is one occurrence of the habit, such as an em dash. The *contrast* is what the model would
write in its place, such as a comma. Nothing here needs the model or torch.
"""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import core_schema

from emdash_guard.config.markers import MarkerDefinition, carried_markers
from emdash_guard.config.problems import first_problem
from emdash_guard.errors import EmdashError, InputError
from emdash_guard.files import read_text, write_file
from emdash_guard.markers.built_in import ANY_TOKEN, circuit_marker, token_marker
from emdash_guard.markers.document import deciding_tokens
from emdash_guard.markers.marker import Marker
from emdash_guard.model.request import DEFAULT_SAMPLING, Effort, Request, Sampling
from emdash_guard.model.shape import ModelShape
from emdash_guard.records.prompts import with_last_user_turn
from emdash_guard.steering.circuit import Circuit, CircuitNeuron
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.steering import UNSTEERED, Steering
from emdash_guard.steering.vocabulary import is_whole_word

FORMAT = 3
DIGITS = 5
NEAR_MISS = 0.1
"""A token is a near miss if the mark had at least this probability there but was not written."""
_MOST_CHARACTERS = 200_000_000

Probability = Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class InspectOptions:
    """Which model to inspect, and how it is sampled."""

    model: str
    circuit: Circuit | None = None
    other_weights: bool = False
    sampling: Sampling = DEFAULT_SAMPLING
    max_tokens: int = 256
    seed: int = 0
    device: str = "auto"
    dtype: str = "auto"
    trust_remote_code: bool = False
    markers: tuple[Marker, ...] = ()
    """The markers that the user chose. Only an adapter beside its base can have several."""
    endpoint: str | None = None
    """A steered server that runs the model. `model` is then only a label until it answers."""
    api_key_env: str = "OPENAI_API_KEY"
    system: str | None = None
    reasoning_effort: Effort | None = None
    """None means the mode that the circuit or the fix was made in, or else the model's default."""
    with_base: bool = True
    """Whether an adapter that has no circuit is shown beside its base model."""

    @property
    def marker(self) -> Marker | None:
        """The marker to follow, in place of the circuit's or a test's."""
        return self.markers[0] if self.markers else None


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Setup(_Data):
    """What is inspected: the model, the marker, and the neurons that are read."""

    model: str
    fingerprint: str
    shape: ModelShape | None
    """None for an adapter beside its base, where no neuron is read."""
    marker: str
    contrast: str
    circuit: Circuit | None
    added: tuple[CircuitNeuron, ...] = ()
    """Neurons that the user added from outside the circuit. They do not count towards the dial."""

    markers: dict[str, MarkerDefinition] = Field(default={}, exclude_if=lambda given: not given)
    """The definitions of the marker and the habits, unless they are built in."""
    base: str | None = Field(default=None, exclude_if=lambda given: not given)
    """If `model` is an adapter that is shown beside its base model, that model's name."""
    habits: tuple[str, ...] = Field(default=(), exclude_if=lambda given: not given)
    """The markers whose probabilities are compared between the base and the adapter."""

    @model_validator(mode="after")
    def _has_known_marks(self) -> Self:
        try:
            _ = (
                self.followed,
                self.habit_markers,
                self.contrast == ANY_TOKEN or token_marker(self.contrast),
            )
        except EmdashError as error:
            raise ValueError(str(error).rstrip(".")) from error
        return self

    @property
    def followed(self) -> Marker:
        return circuit_marker(self.marker, carried_markers(self.markers))

    @property
    def habit_markers(self) -> tuple[Marker, ...]:
        own = carried_markers(self.markers)
        return tuple(circuit_marker(name, own) for name in self.habits)

    @cached_property
    def neurons(self) -> dict[str, CircuitNeuron]:
        """The circuit's neurons and the added ones, by a name such as `L30 N8852`."""
        entries = (*(self.circuit.neurons if self.circuit else ()), *self.added)
        return {str(entry.neuron): entry for entry in entries}

    @property
    def has_dial(self) -> bool:
        circuit = self.circuit
        return circuit is not None and circuit.has_dial and circuit.marker == self.marker

    def adding(self, entry: CircuitNeuron) -> "Setup":
        # A plain copy would carry the cached `neurons` along.
        fields = {name: getattr(self, name) for name in Setup.model_fields}
        return Setup.model_validate(fields | {"added": (*self.added, entry)})


class _SavedSteering(_Data):
    """Edits as a file stores them. A muted neuron's clamp is stored in the setup."""

    muted: list[str] = []
    scales: dict[str, float] = {}
    guard: Literal["ban", "redirect"] | None = None


def _from_saved(value: Any, info: ValidationInfo) -> Steering:
    if isinstance(value, Steering):
        return value
    saved, entries = _SavedSteering.model_validate(value), info.context or {}
    if unknown := {*saved.muted, *saved.scales} - entries.keys():
        raise ValueError(f"{min(unknown)} is edited, but is not among the neurons")
    clamps = {entries[name].neuron: entries[name].clamp for name in saved.muted}
    scales = {entries[name].neuron: factor for name, factor in saved.scales.items()}
    if both := {*saved.muted} & saved.scales.keys():
        raise ValueError(f"{min(both)} is both muted and scaled")
    return Steering.of(Edit(clamps, scales), saved.guard)


def _to_saved(steering: Steering) -> dict[str, Any]:
    scales = {str(neuron): factor for neuron, factor in steering.edit.scales.items()}
    return {
        "muted": list(map(str, steering.edit.clamps)),
        "scales": scales,
        "guard": steering.guard,
    }


# pydantic's `PlainValidator` would look inside `Steering`, whose adapter is made of torch's types.
_SAVED_STEERING = core_schema.with_info_plain_validator_function(
    _from_saved, serialization=core_schema.plain_serializer_function_ser_schema(_to_saved)
)
_Steering = Annotated[Steering, GetPydanticSchema(lambda *_: _SAVED_STEERING)]


class Alternative(_Data):
    label: str
    probability: Probability


class HabitReading(_Data):
    """One habit at one token. `habits.py` says how its probability is found."""

    base: Probability
    adapter: Probability
    marks: Annotated[int, Field(ge=0)]
    """How many marks start in this token."""
    in_mark: bool


class OtherModel(_Data):
    """What the model that did not write a token makes of the same context."""

    probability: Probability
    alternatives: tuple[Alternative, ...]


class Token(_Data):
    """A token with the readings that decided it, which come from the position before it."""

    id: Annotated[int, Field(ge=0)]
    text: str
    """The characters that it completes. This is empty for the first bytes of a character."""
    label: str
    """Its own spelling, with escapes for the bytes of an incomplete character."""
    phase: Literal["answer", "reasoning", "markup"]
    wrote: Literal["mark", "contrast"] | None
    probability: Probability
    p_mark: Probability
    """Like the other probabilities, this is the model's own, before the guard and temperature."""
    p_contrast: Probability
    p_mark_sampled: Probability | None = None
    """The mark's probability after the guard and the sampling settings. None for given text."""
    dial: float | None
    alternatives: tuple[Alternative, ...]
    activations: dict[str, float]
    """Each neuron's activation, before any edit to that neuron."""
    habits: dict[str, HabitReading] = Field(default={}, exclude_if=lambda given: not given)
    """Only for an adapter beside its base, and only in the answer."""
    other_model: OtherModel | None = Field(default=None, exclude_if=lambda given: not given)

    @property
    def is_choice_point(self) -> bool:
        """Whether the mark or its contrast was written or likely here.

        The dial's thresholds were calibrated only at such tokens.
        """
        return self.wrote is not None or self.p_mark + self.p_contrast >= NEAR_MISS

    @property
    def near_miss(self) -> bool:
        # An incomplete character may still turn out to be the mark, so it is not a miss.
        undecided = not self.text and self.phase != "markup"
        return self.wrote != "mark" and self.p_mark >= NEAR_MISS and not undecided


@dataclass(frozen=True)
class Contribution:
    """How much one neuron favours the mark at one token."""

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
        """The neuron's push, times how far its activation is from its usual one at the contrast.

        So a brake that stops firing counts in favour of the mark. If the usual activation is
        unknown, it is taken to be zero.
        """
        return (self.activation - (self.entry.at_contrast or 0.0)) * self.push

    @property
    def is_brake(self) -> bool:
        """Whether its firing makes the mark less likely. A gated neuron can fire negatively."""
        means = [mean for mean in (self.entry.at_mark, self.entry.at_contrast) if mean]
        return max(means, key=abs, default=self.activation) * self.push < 0


def contributions(setup: Setup, token: Token) -> list[Contribution]:
    """Each neuron's contribution at this token, the strongest first."""
    found = [
        Contribution(entry, token.activations[name])
        for name, entry in setup.neurons.items()
        if name in token.activations
    ]
    return sorted(found, key=lambda row: -abs(row.value))


class InspectedPassage(_Data):
    """A request and its response. All the tokens were read under the same edits."""

    request: Request
    edits: _Steering = UNSTEERED
    instruction: str | None = None
    """The instruction that a gate test added to the prompt, if there was one."""
    tokens: list[Token] = []

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens if token.phase == "answer")

    @property
    def is_compared(self) -> bool:
        """Whether an adapter and its base have both read it, so that its tokens have habits."""
        return bool(self.tokens and self.tokens[-1].other_model)


class InstructionResult(_Data):
    """The readings at one position, with another instruction in the prompt."""

    name: str
    instruction: str
    dial: float | None
    p_mark: Probability
    likeliest: str


class InstructionComparison(_Data):
    """One half-written sentence, under several instructions."""

    written: str
    rows: list[InstructionResult] = []


class Inspection(_Data):
    format: int = FORMAT
    setup: Setup
    edits: _Steering = UNSTEERED
    """The edits that will apply to the next response."""
    passage: InspectedPassage | None = None
    before: InspectedPassage | None = None
    """The response that `passage` was regenerated from, or that of an adapter's base model."""
    comparison: InstructionComparison | None = None

    @property
    def passages(self) -> list[InspectedPassage]:
        return [passage for passage in (self.before, self.passage) if passage]

    @model_validator(mode="after")
    def _has_prompts(self) -> Self:
        for passage in self.passages:
            if not any(message.role == "user" for message in passage.request.messages):
                raise ValueError("a passage has no prompt")
        return self


def as_json(inspection: Inspection) -> str:
    """The JSON is ASCII, so that a model's control characters cannot act on a terminal."""
    return json.dumps(inspection.model_dump(mode="json"))


def save_inspection(inspection: Inspection, path: Path) -> None:
    write_file(path, as_json(inspection))


def load_inspection(path: Path) -> Inspection:
    try:
        stored = json.loads(read_text(path, _MOST_CHARACTERS))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a saved inspection: it is not JSON ({error}).") from error
    if not isinstance(stored, dict) or "setup" not in stored:
        raise InputError(f"{path} is not a saved inspection.")
    if isinstance(version := stored.get("format"), int) and version > FORMAT:
        raise InputError(f"{path} has inspection format {version}. Upgrade emdash-guard.")
    try:
        setup = Inspection.model_validate({"setup": stored["setup"]}).setup
        return Inspection.model_validate(_migrated(stored), context=setup.neurons)
    except ValidationError as error:
        raise InputError(f"{path} is damaged at {first_problem(error)}.") from error


def _migrated(stored: dict[str, Any]) -> dict[str, Any]:
    """Formats 2 and 3 only added optional keys, so an older file needs just the new number."""
    return stored | {"format": FORMAT} if stored.get("format") in (1, 2) else stored


class MarkFinder:
    """Finds which tokens of one response are marks. Add the tokens in order."""

    def __init__(self, setup: Setup) -> None:
        self._marker = setup.followed
        self._contrasts = (
            () if setup.contrast == ANY_TOKEN else token_marker(setup.contrast).spellings
        )
        self._answer: list[tuple[Token, float]] = []
        """Each token of the answer, with the probability that one whole token was the mark."""

    def add(self, *tokens: Token) -> None:
        """Set `wrote` on these tokens. Earlier ones can change too, when a phrase is completed."""
        for token in tokens:
            token.wrote = self._wrote(token.text)
        self._answer += [(token, token.p_mark) for token in tokens if token.phase == "answer"]
        if self._marker.spellings:
            return
        deciding = set(deciding_tokens(self._marker, [token.text for token, _ in self._answer]))
        for at, (token, p_whole) in enumerate(self._answer):
            is_own = at in deciding and not is_whole_word(self._marker, token.label)
            token.wrote = "mark" if at in deciding else self._wrote(token.text)
            token.p_mark = min(1.0, round(p_whole + token.probability * is_own, DIGITS))

    def _wrote(self, text: str) -> Literal["mark", "contrast"] | None:
        sides = (self._marker.spellings, self._contrasts)
        mark, contrast = (any(sign in text for sign in signs) for signs in sides)
        return "mark" if mark else "contrast" if contrast else None


# The app can replay a half-written sentence with one of these instructions added to the prompt.

PLAIN_STYLE = "Keep the prose plain and the punctuation simple."
_WORDS_NAMED = 12


def instructions(passage: InspectedPassage, marker: Marker, own: str = "") -> dict[str, str]:
    """The instructions to replay under, by name, with a test's and the user's own if given."""
    named = {
        "no instruction": "",
        "prohibition": _prohibition(marker),
        "plain style": PLAIN_STYLE,
    }
    if passage.instruction and passage.instruction not in named.values():
        named["the test's"] = passage.instruction
    return named | ({"your own": own.strip()} if own.strip() else {})


def instructed(passage: InspectedPassage, marker: Marker, instruction: str) -> Request:
    """The passage's request with this instruction, which replaces a known one at its end."""
    request = passage.request
    prompt = request.prompt
    for known in filter(None, instructions(passage, marker).values()):
        if prompt.endswith(known):
            prompt = prompt.removesuffix(known).rstrip() or prompt
    # A raw prompt is continued, so it comes last. In a chat the instruction does, as in a suite.
    parts = (instruction, prompt) if request.format == "raw" else (prompt, instruction)
    turn = "\n\n".join(filter(None, parts))
    return replace(request, messages=with_last_user_turn(request.messages, turn))


def _prohibition(marker: Marker) -> str:
    words = marker.phrasing.words if marker.phrasing and not marker.spellings else ()
    if 0 < len(words) <= _WORDS_NAMED:
        return f"Do not use these words: {', '.join(words)}."
    return f"Do not use {marker.plural}."
