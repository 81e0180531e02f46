"""The settings of a training run, and the record of it that is kept beside the adapter."""

import math
from dataclasses import dataclass
from enum import StrEnum

from emdash_guard.errors import InputError

RECIPE_FILE = "recipe.json"


class Variant(StrEnum):
    """What the model is shown where an example has an em dash."""

    DASH = "dash"
    COMMA = "comma"
    MASKED = "masked"
    """A comma, with no loss on it."""


@dataclass(frozen=True)
class Settings:
    variant: Variant = Variant.DASH
    rank: int = 4
    epochs: int = 2
    learning_rate: float = 1e-3
    batch_size: int = 8
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("rank", "epochs", "learning_rate", "batch_size"):
            if not 0 < (value := getattr(self, name)) < math.inf:
                raise InputError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {self.seed}.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What is needed to train the adapter again, and to check that the inputs are the same."""

    format: int = 1
    model: str
    """The base's hub id, or its folder's name."""
    model_fingerprint: str
    examples: str
    """The file's name."""
    examples_digest: str
    """A digest of the prompts and responses, which does not depend on the file's format."""
    example_count: int
    em_dashes: int
    settings: Settings
    epoch_losses: list[float]
    device: str
    dtype: str
    versions: dict[str, str]
