"""The settings of `mine` and `fix`, and keeping to a time limit. Nothing here imports torch."""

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
    budget: float | None = None
    """The most that perplexity may rise, and the largest KL, on any kind of ordinary text.

    With None, the KL may be as large as that of rounding the weights to 6 bits.
    """
    questions: tuple[Path, ...] = ()
    """The user's own questions, for the harm verdict."""
    target: float = 0.99
    """The share of each habit to remove."""
    mute_only: bool = False
    layers: int | None = None
    """How many of the top layers to choose neurons from."""

    def most_neurons(self, earlier_rounds: int = 0) -> int:
        """By default, each round may use twice as many as the one that fell short before it."""
        usual: int = 100 * 2**earlier_rounds if self.ranking is Ranking.EFFECT else PUBLISHED_SIZE
        return self.size or usual


@dataclass(frozen=True)
class FixOptions:
    """The settings of `fix`. Each means what it does in `Options`."""

    prompts: Path | None = None
    text: Path | None = None
    gate_prompts: frozenset[str] = frozenset()
    generation: GenerationSettings = BRIEF
    budget: float | None = None
    questions: tuple[Path, ...] = ()
    target: float = 0.95
    layers: int | None = None


PUBLISHED_SIZE = 25
"""How many neurons the `push` and `gap` rankings mute by default."""


def suits_pairs(markers: Sequence[Marker]) -> bool:
    """Minimal pairs can stand in for the model's answers only for a single punctuation mark."""
    return len(markers) == 1 and all(marker.spellings for marker in markers)


# Keeping to `--minutes`. Each stage has a share of the time, and does less when that runs out.

T = TypeVar("T")


class Stage(NamedTuple):
    name: str
    share: float
    """The share that the stage may take of the time that is left when it begins.

    So the time that one stage saves or overruns is spread over those after it.
    """
    round: int = 0


SAMPLING = Stage("sampling", 0.24)
SEARCHING = Stage("sampling", 0.95)
"""How long sampling may go on while it has too few marks to fit anything."""
HELD_OUT_TEXT = Stage("reading held-out text", 0.24)
ORDINARY_TEXT = Stage("reading ordinary text", 0.22)
FITTING = Stage("fitting", 0.4)
CHECKING = Stage("answering held-out prompts and questions", 0.9)
_FEWEST_STEPS = 20


class Clock:
    """Tells each stage when to stop. Without `minutes`, no stage is ever cut short."""

    def __init__(self, minutes: float | None = None) -> None:
        self.minutes = minutes
        self._seconds = math.inf if minutes is None else 60 * minutes
        self._end = time.monotonic() + self._seconds
        self._deadlines: dict[Stage, float] = {}
        self._stopped: list[Stage] = []

    @property
    def is_limited(self) -> bool:
        return self._end < math.inf

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    @property
    def cut_short(self) -> list[str]:
        """The stages that left work undone."""
        return list(dict.fromkeys(stage.name for stage in self._stopped))

    def begin(self, stage: Stage) -> None:
        """Start the stage's time, unless it has begun already."""
        now = time.monotonic()
        self._deadlines.setdefault(stage, now + stage.share * (self._end - now))

    def needs_fresh_start(self, seconds: float) -> bool:
        """Whether work this long would run over by a fifth now, but would fit in a new run."""
        is_late = time.monotonic() + seconds > self._end + self._seconds / 5
        return is_late and seconds <= self._seconds

    def has_begun(self, stage: Stage) -> bool:
        return stage in self._deadlines

    def has_passed(self, stage: Stage, ahead: float = 0) -> bool:
        """Whether the stage must stop, rather than do a piece of work that takes `ahead` seconds.

        The piece is done if more than half of it fits, so that stages do not always end early.
        """
        self.begin(stage)
        if time.monotonic() + ahead / 2 >= self._deadlines[stage]:
            self._stopped.append(stage)
        return stage in self._stopped

    def within(self, stage: Stage, items: Iterable[T]) -> Iterator[T]:
        """Yield the first item, then go on while there is time for another as slow as the last."""
        self.begin(stage)
        took = None
        for item in items:
            if took is not None and self.has_passed(stage, took):
                return
            begun = time.monotonic()
            yield item
            took = time.monotonic() - begun

    def portions(self, stage: Stage, items: Sequence[T], least: int) -> Iterator[Sequence[T]]:
        """Yield `least` items, and then as many more as there is time for, in one batch."""
        if not self.is_limited:
            yield items
            return
        self.begin(stage)
        begun = time.monotonic()
        yield items[:least]
        now = time.monotonic()
        more = int(least * (self._deadlines[stage] - now) / max(now - begun, 1e-3))
        more = more if more >= least / 2 else 0
        if least + more < len(items):
            self._stopped.append(stage)
        if rest := items[least : least + more]:
            yield rest

    def progress(self, stage: Stage, steps: int) -> Iterator[float]:
        """Before each step, the share of the stage that is done, in steps or else in time."""
        self.begin(stage)
        begun = time.monotonic()
        seconds = max(self._deadlines[stage] - begun, 1e-3)
        for step in range(steps):
            in_time = (time.monotonic() - begun) / seconds
            if in_time >= 1 and step >= _FEWEST_STEPS:
                self._stopped.append(stage)
                return
            yield max(step / steps, min(in_time, step / _FEWEST_STEPS))
