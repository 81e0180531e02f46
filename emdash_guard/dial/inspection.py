"""What an inspection holds, and its JSON file. Nothing here needs the model or torch."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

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

# What an inspection holds, and its JSON file. None of it needs the model or torch.

FORMAT = 2
DIGITS = 5
NEAR_MISS = 0.1
"""A mark that was not written, though it had at least this probability."""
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
    marker: Marker | None = None
    """The one to follow, in place of the circuit's or a test's."""
    endpoint: str | None = None
    """A steered server that runs the model. `model` is then only what to call it at first."""
    api_key_env: str = "OPENAI_API_KEY"
    system: str | None = None
    reasoning_effort: Effort | None = None
    """None is the mode that the circuit was mined in, or else the model's own."""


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

    markers: dict[str, MarkerDefinition] = Field(default={}, exclude_if=lambda given: not given)
    """The marker's definition, if it is not built in."""

    @model_validator(mode="after")
    def _has_known_marks(self) -> Self:
        try:
            _ = self.followed, self.contrast == ANY_TOKEN or token_marker(self.contrast)
        except EmdashError as error:
            raise ValueError(str(error).rstrip(".")) from error
        return self

    @property
    def followed(self) -> Marker:
        return circuit_marker(self.marker, carried_markers(self.markers))

    @property
    def least_format(self) -> int:
        """The oldest that can hold it, so that earlier releases open all that they can."""
        return max(
            self.circuit.least_format if self.circuit else 1, 2 - bool(self.followed.spellings)
        )

    @cached_property
    def neurons(self) -> dict[str, CircuitNeuron]:
        """By name, such as `L30 N8852`."""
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
    """A file names its neurons, and leaves their clamps to its setup."""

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


_Steering = Annotated[Steering, PlainValidator(_from_saved), PlainSerializer(_to_saved)]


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
    return sorted(found, key=lambda row: -abs(row.value))


class ReadPassage(_Data):
    """A response. Every one of its tokens was read under the same edits."""

    request: Request
    edits: _Steering = UNSTEERED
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


class InstructionComparison(_Data):
    """One half-written sentence, under several instructions."""

    written: str
    rows: list[Instructed] = []


class Inspection(_Data):
    format: int = 1
    setup: Setup
    edits: _Steering = UNSTEERED
    """What the next response will be generated under."""
    passage: ReadPassage | None = None
    before: ReadPassage | None = None
    """The response that `passage` was regenerated from."""
    comparison: InstructionComparison | None = None

    @property
    def passages(self) -> list[ReadPassage]:
        return [passage for passage in (self.before, self.passage) if passage]

    @model_validator(mode="after")
    def _has_prompts(self) -> Self:
        for passage in self.passages:
            if not any(message.role == "user" for message in passage.request.messages):
                raise ValueError("a passage has no prompt")
        return self


def as_json(inspection: Inspection) -> str:
    """In ASCII, so that a model's control characters are inert when it is printed."""
    return json.dumps(
        inspection.model_dump(mode="json") | {"format": inspection.setup.least_format}
    )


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
        return Inspection.model_validate(stored, context=setup.neurons)
    except ValidationError as error:
        raise InputError(f"{path} is damaged at {first_problem(error)}.") from error


# Which tokens of a response decide its marks. It needs neither the model nor torch.


class MarkFinder:
    """Follows the tokens of one response, in their order."""

    def __init__(self, setup: Setup) -> None:
        self._marker = setup.followed
        self._contrasts = (
            () if setup.contrast == ANY_TOKEN else token_marker(setup.contrast).spellings
        )
        self._answer: list[tuple[Token, float]] = []
        """Each token of the answer, and the probability there of the tokens that are marks."""

    def add(self, *tokens: Token) -> None:
        """A word or a construction shows only when it is complete, so earlier tokens may change."""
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


# The instructions under which a half-written sentence is replayed.

PLAIN_STYLE = "Keep the prose plain and the punctuation simple."
_WORDS_NAMED = 12


def instructions(passage: ReadPassage, marker: Marker, own: str = "") -> dict[str, str]:
    """By name. The one that a test gave is among them, if it is not a standard one."""
    named = {
        "no instruction": "",
        "prohibition": _prohibition(marker),
        "plain style": PLAIN_STYLE,
    }
    if passage.instruction and passage.instruction not in named.values():
        named["the test's"] = passage.instruction
    return named | ({"your own": own.strip()} if own.strip() else {})


def instructed(passage: ReadPassage, marker: Marker, instruction: str) -> Request:
    """The passage's request, with this instruction in place of any known one that it ends with."""
    request = passage.request
    prompt = request.prompt
    for known in filter(None, instructions(passage, marker).values()):
        if prompt.endswith(known):
            prompt = prompt.removesuffix(known).rstrip() or prompt
    # Text to continue has to come last. A chat takes the instruction where a suite puts it.
    parts = (instruction, prompt) if request.format == "raw" else (prompt, instruction)
    turn = "\n\n".join(filter(None, parts))
    return replace(request, messages=with_last_user_turn(request.messages, turn))


def _prohibition(marker: Marker) -> str:
    words = marker.phrasing.words if marker.phrasing and not marker.spellings else ()
    if 0 < len(words) <= _WORDS_NAMED:
        return f"Do not use these words: {', '.join(words)}."
    return f"Do not use {marker.plural}."
