"""The settings of `mine`, and keeping to its time limit. Nothing here imports torch."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from emdash_guard.config.problems import first_problem
from emdash_guard.errors import InputError
from emdash_guard.markers.marker import Marker
from emdash_guard.model.request import Effort, Format, Request

if TYPE_CHECKING:
    from emdash_guard.steering.circuit import Circuit


class Source(StrEnum):
    """Where the marks to mine on come from: the model's own answers, or minimal pairs."""

    GENERATIONS = "generations"
    PAIRS = "pairs"


class Ranking(StrEnum):
    """How neurons are chosen: by effect against damage, by gap times push, or by gap alone."""

    EFFECT = "effect"
    PUSH = "push"
    GAP = "gap"


@dataclass(frozen=True)
class GenerationSettings:
    """How each prompt is put to the model. The keys are those of a suite."""

    max_tokens: int = 96
    system: str | None = None
    reasoning_effort: Effort = "default"
    reasoning_tokens: int = Request.reasoning_tokens
    template_args: Mapping[str, Any] = field(default_factory=dict)
    format: Format = "chat"

    @classmethod
    def of(cls, circuit: "Circuit") -> "GenerationSettings":
        """The settings that the circuit was mined with, if its file records them."""
        try:
            return TypeAdapter(cls).validate_python(circuit.evidence.get("asked", {}))
        except ValidationError as error:
            raise InputError(
                f"The circuit's `asked` is damaged: {first_problem(error)}."
            ) from error

    def but(self, **given: Any) -> "GenerationSettings":
        """A copy with the options that the user gave. One that is None was not given."""
        return replace(self, **{key: value for key, value in given.items() if value is not None})

    def as_data(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}


BRIEF = GenerationSettings(reasoning_tokens=128)
"""The defaults for mining. Sampling is its main cost, and long reasoning would be most of that."""


@dataclass(frozen=True)
class Options:
    source: Source = Source.GENERATIONS
    ranking: Ranking = Ranking.EFFECT
    prompts: Path | None = None
    text: Path | None = None
    pairs: Path | None = None
    gate_prompts: frozenset[str] = frozenset()
    """The prompts on which the gate will test the circuit. They are not used to find it."""
    generation: GenerationSettings = BRIEF
    samples: int = 8
    """The most samples of each prompt to draw, in search of enough marks."""
    size: int | None = None
    """The number of neurons. For the `effect` ranking, it is the most that may be used."""
    budget: float = 0.005
    """The most that perplexity may rise, and the largest KL, on any kind of validation text."""
    target: float = 0.99
    """The share of each habit to remove."""
    mute_only: bool = False
    layers: int | None = None
    """How many of the top layers to choose neurons from."""

    @property
    def most_neurons(self) -> int:
        return self.size or (100 if self.ranking is Ranking.EFFECT else PUBLISHED_SIZE)


PUBLISHED_SIZE = 25
"""How many neurons the `push` and `gap` rankings mute by default."""


def suits_pairs(markers: Sequence[Marker]) -> bool:
    """Minimal pairs can stand in for the model's answers only for a single punctuation mark."""
    return len(markers) == 1 and all(marker.spellings for marker in markers)


# Keeping to `--minutes`. Each stage has a share of the time, and does less when that runs out.

T = TypeVar("T")


class Stage(NamedTuple):
    name: str
    ends: float
    """The share of the time limit at which the stage must end."""


SAMPLING = Stage("sampling", 0.26)
ORDINARY_TEXT = Stage("reading ordinary text", 0.54)
FITTING = Stage("fitting", 0.68)
HELD_OUT_TEXT = Stage("reading held-out text", 0.76)
HELD_OUT_PROMPTS = Stage("sampling held-out prompts", 0.95)


class Clock:
    """Tells each stage when to stop. Without `minutes`, no stage is ever cut short."""

    def __init__(self, minutes: float | None = None) -> None:
        self._started = time.monotonic()
        self._seconds = math.inf if minutes is None else 60 * minutes
        self.cut_short: list[str] = []
        """The stages that left work undone."""

    @property
    def is_limited(self) -> bool:
        return self._seconds < math.inf

    def has_passed(self, stage: Stage, ahead: float = 0) -> bool:
        """Whether the stage must stop, rather than work for `ahead` more seconds."""
        late = time.monotonic() + ahead > self._started + stage.ends * self._seconds
        if late and stage.name not in self.cut_short:
            self.cut_short.append(stage.name)
        return stage.name in self.cut_short

    def within(self, stage: Stage, items: Iterable[T]) -> Iterator[T]:
        """Yield the first item, then go on while there is time for another as slow as the last."""
        took = None
        for item in items:
            if took is not None and self.has_passed(stage, took):
                return
            begun = time.monotonic()
            yield item
            took = time.monotonic() - begun
