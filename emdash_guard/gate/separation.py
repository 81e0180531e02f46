"""The contexts that `probe` saves, and the separation of the dial's readings on them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError, model_validator
from scipy import special

from emdash_guard.config.problems import first_problem
from emdash_guard.errors import InputError
from emdash_guard.files import read_text
from emdash_guard.model.shape import ModelShape
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.circuit import Circuit

# The contexts file: where a reference model chose each mark. No torch here: suites read it.

FORMAT = 1
FEWEST_PROMPTS = 5
"""With a decision of each kind. The interval rests on the spread between them."""


class Context(BaseModel):
    """One response. Positions index `tokens`, and position t decides token t + 1."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    prompt: Annotated[str, Field(pattern=r"\S")]
    answer: str
    marks: tuple[NonNegativeInt, ...]
    contrasts: tuple[NonNegativeInt, ...]
    tokens: tuple[NonNegativeInt, ...]

    @model_validator(mode="after")
    def _positions_exist(self) -> Self:
        positions = self.positions
        if not positions or positions[-1] >= len(self.tokens):
            raise ValueError("it needs a position, and every position must be within `tokens`")
        if len(set(positions)) < len(positions):
            raise ValueError("a position is listed twice")
        return self

    @property
    def positions(self) -> list[int]:
        return sorted(self.marks + self.contrasts)


class Contexts(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = FORMAT
    model: str
    marker: str
    contrast: str
    shape: ModelShape
    vocabulary: str
    """A digest. Token ids mean nothing under another vocabulary."""
    contexts: tuple[Context, ...]

    @model_validator(mode="after")
    def _are_enough(self) -> Self:
        if fewer_prompts(self.contexts) < FEWEST_PROMPTS:
            raise ValueError(
                f"each kind of decision must come from {FEWEST_PROMPTS} prompts or more"
            )
        return self

    def require_match(self, circuit: Circuit) -> None:
        if (circuit.marker, circuit.contrast) != (self.marker, self.contrast):
            raise InputError(
                f"The contexts are of {self.marker} against {self.contrast}, and the circuit is "
                f"of {circuit.marker} against {circuit.contrast}."
            )
        if circuit.shape not in (None, self.shape):
            raise InputError(
                f"The contexts are from a model of one shape ({self.shape}), and the circuit is "
                f"for another ({circuit.shape})."
            )


def fewer_prompts(contexts: tuple[Context, ...]) -> int:
    """How many prompts stand behind the rarer kind of decision."""
    marked = {each.prompt for each in contexts if each.marks}
    return min(len(marked), len({each.prompt for each in contexts if each.contrasts}))


def load_contexts(path: Path) -> Contexts:
    advice = "`emdash-guard probe --save-contexts` writes one."
    try:
        data = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a contexts file: {error}. {advice}") from None
    version = data.get("format", FORMAT) if isinstance(data, dict) else FORMAT
    if version != FORMAT:
        raise InputError(
            f"{path} has contexts format {version!r}, and this release reads format {FORMAT}. "
            "Upgrade emdash-guard."
        )
    try:
        return Contexts.model_validate(data)
    except ValidationError as failure:
        raise InputError(
            f"{path} is not a contexts file ({first_problem(failure)}). {advice}"
        ) from None


def as_json(contexts: Contexts) -> str:
    """A context a line, so that a change to the file can be reviewed."""
    head = contexts.model_dump_json(exclude={"contexts"}).removesuffix("}")
    lines = ",\n".join(each.model_dump_json() for each in contexts.contexts)
    return f'{head},"contexts":[\n{lines}\n]}}\n'


# From dial readings at replayed contexts to the separation, with the prompt as the unit.

Floats = NDArray[np.float64]


def at_marks(contexts: Sequence[Context]) -> NDArray[np.bool_]:
    """Which readings are at a mark. Readings follow the contexts, and each one's `positions`."""
    return np.array([at in each.marks for each in contexts for at in each.positions])


def by_prompt(contexts: Sequence[Context], readings: Floats) -> dict[str, float]:
    """A value for each prompt, whose mean is the separation and whose spread gives its error.

    This is the linearised difference of two ratio estimators (Cochran, Sampling Techniques,
    ch. 6). It is linear in the readings, so two models' values can be compared in pairs.
    """
    numbers = {text: n for n, text in enumerate(dict.fromkeys(each.prompt for each in contexts))}
    prompts = [numbers[each.prompt] for each in contexts for _ in each.positions]
    marked = at_marks(contexts)
    high, low = readings[marked].mean(), readings[~marked].mean()
    pulls = np.where(marked, (readings - high) / marked.sum(), (low - readings) / (~marked).sum())
    values = high - low + len(numbers) * np.bincount(prompts, pulls)
    return dict(zip(numbers, values.tolist(), strict=True))


def separation(contexts: Sequence[Context], readings: Floats) -> Estimate:
    """The mean reading at marks less that at contrasts.

    Given the difference of two models' readings, it is the paired change. The degrees of freedom
    are those of the rarer kind of decision.
    """
    values = np.array([*by_prompt(contexts, readings).values()])
    quantile = special.stdtrit(fewer_prompts(tuple(contexts)) - 1, 1 - ERROR_RATE / 2)
    value, margin = float(values.mean()), float(quantile * values.std(ddof=1) / len(values) ** 0.5)
    return Estimate(value, value - margin, value + margin)
