"""What a probe found."""

from pydantic import BaseModel

from emdash_guard.stats.intervals import Estimate


class Written(BaseModel):
    """What a model wrote when it answered the prompts itself."""

    answers: int
    unanswered: int
    marks: int
    rate: Estimate | None
    """Per 1,000 characters. None if it gave no answer."""


class Probed(BaseModel):
    model: str
    separation: Estimate
    change: Estimate | None
    """From the first model, paired by context."""
    dial_at_mark: float
    dial_at_contrast: float
    probability: float
    """Its mean probability of the mark, where the reference wrote one."""
    written: Written


class Probe(BaseModel):
    reference: str
    marker: str
    contrast: str
    mark_contexts: int
    contrast_contexts: int
    prompts: int
    models: list[Probed]
    notes: list[str]
