"""A suite's decoding entry."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from emdash_guard.files.values import Section
from emdash_guard.model.exchange import Sampling
from emdash_guard.stats.verdicts import rounds

MAX_SAMPLES = 4096
_Samples = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]


class Decoding(Section):
    """Parameters left out are neutral: the model's own defaults are never used."""

    temperature: Annotated[float, Field(ge=0)]
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=0)] = 0
    """0 keeps every token."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    samples: _Samples | None = None
    """Samples per prompt in the first round: 2 by default."""
    max_samples: _Samples | None = None
    """Rounds double up to this: `samples` if that is given, or else 16."""

    @model_validator(mode="after")
    def _samples_make_sense(self) -> Self:
        if self.temperature == 0 and max(self.samples or 1, self.max_samples or 1) > 1:
            raise ValueError(
                "temperature 0 gives the same text every time. "
                "Remove `samples` and `max_samples`, or raise the temperature."
            )
        if self.samples and self.max_samples and self.samples > self.max_samples:
            raise ValueError("`samples` is above `max_samples`. Raise `max_samples`.")
        return self

    @property
    def sampling(self) -> Sampling:
        return Sampling(**self.model_dump(exclude={"samples", "max_samples"}))

    @property
    def rounds(self) -> list[int]:
        """Samples per prompt at each look."""
        if self.temperature == 0:
            return [1]
        most = self.max_samples or self.samples or 16
        return rounds(self.samples or min(2, most), most)
