"""The choices that `mine` offers. No torch here: the command line reads the defaults."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Source(StrEnum):
    GENERATIONS = "generations"
    PAIRS = "pairs"


class Ranking(StrEnum):
    EFFECT = "effect"
    PUSH = "push"
    GAP = "gap"


@dataclass(frozen=True)
class Options:
    source: Source = Source.GENERATIONS
    ranking: Ranking = Ranking.EFFECT
    prompts: Path | None = None
    text: Path | None = None
    pairs: Path | None = None
    max_tokens: int = 96
    samples: int = 8
    """The most samples of each prompt to draw, in search of enough decisions."""
    size: int | None = None
    """How many neurons: exactly, for the fixed rankings, and at most, for `effect`."""
    budget: float = 0.015
    """The most damage on the text for choosing: the rise in perplexity, and the KL in nats."""
    target: float = 0.98
    """Stop once this share of the habit is gone."""

    @property
    def most_neurons(self) -> int:
        return self.size or (100 if self.ranking is Ranking.EFFECT else PUBLISHED_SIZE)


PUBLISHED_SIZE = 25
