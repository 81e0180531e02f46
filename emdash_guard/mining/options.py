"""The choices that `mine` offers. No torch here: the command line reads the defaults."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from emdash_guard.errors import InputError
from emdash_guard.files.problems import first_problem
from emdash_guard.model.exchange import Effort, Format, Request

if TYPE_CHECKING:
    from emdash_guard.steering.circuit import Circuit


class Source(StrEnum):
    GENERATIONS = "generations"
    PAIRS = "pairs"


class Ranking(StrEnum):
    EFFECT = "effect"
    PUSH = "push"
    GAP = "gap"


@dataclass(frozen=True)
class Asking:
    """How each prompt is put to the model. The keys are those of a suite."""

    max_tokens: int = 96
    system: str | None = None
    reasoning_effort: Effort = "default"
    reasoning_tokens: int = Request.reasoning_tokens
    template_args: Mapping[str, Any] = field(default_factory=dict)
    format: Format = "chat"

    @classmethod
    def of(cls, circuit: "Circuit") -> "Asking":
        """As the circuit was mined, if its evidence says."""
        try:
            return TypeAdapter(cls).validate_python(circuit.evidence.get("asked", {}))
        except ValidationError as error:
            raise InputError(
                f"The circuit's `asked` is damaged: {first_problem(error)}."
            ) from error

    def but(self, **given: Any) -> "Asking":
        """With the options that the user gave."""
        return replace(self, **{key: value for key, value in given.items() if value is not None})

    def as_data(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}


BRIEF = Asking(reasoning_tokens=128)
"""Sampling is the main cost of mining, and reasoning would be most of it."""


@dataclass(frozen=True)
class Options:
    source: Source = Source.GENERATIONS
    ranking: Ranking = Ranking.EFFECT
    prompts: Path | None = None
    text: Path | None = None
    pairs: Path | None = None
    judging: frozenset[str] = frozenset()
    """Prompts that will judge the circuit, and so are not used to find it."""
    asking: Asking = BRIEF
    samples: int = 8
    """The most samples of each prompt to draw, in search of enough marks."""
    size: int | None = None
    """How many neurons: exactly, for the fixed rankings, and at most, for `effect`."""
    budget: float = 0.005
    """The most damage on any kind of text for choosing: the rise in perplexity, and the KL."""
    target: float = 0.99
    """The share of each habit to remove."""
    mute_only: bool = False
    layers: int | None = None
    """How many of the top layers to choose neurons from."""

    @property
    def most_neurons(self) -> int:
        return self.size or (100 if self.ranking is Ranking.EFFECT else PUBLISHED_SIZE)


PUBLISHED_SIZE = 25
