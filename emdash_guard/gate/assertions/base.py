"""What all assertions share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from emdash_guard.errors import InputError, did_you_mean
from emdash_guard.files.prompts import Prompt
from emdash_guard.files.values import Section, Text
from emdash_guard.gate.examiner import Examiner
from emdash_guard.gate.result import Check
from emdash_guard.markers.document import Unit
from emdash_guard.model.exchange import Reading
from emdash_guard.stats.verdicts import Bound

ALL = "all"

# About the same density of marks in each unit.
_DEFAULT_FLOORS: dict[Unit, float] = {"chars": 0.5, "words": 3.0, "morphemes": 1.0}


@dataclass(frozen=True)
class Group:
    """Prompts whose responses are pooled."""

    name: str
    prompts: Sequence[Prompt]
    instruction: str | None = None
    is_reference: bool = False
    """It is only there to compare with, so its marks are not the ones to show on failure."""


class Assertion(Section):
    marker: Text = "em_dash"
    """A built-in marker, or one defined under `markers`."""
    per: Unit = "chars"
    """Rates are per 1,000 of these."""

    @property
    def reading(self) -> Reading | None:
        """What a backend must give besides the text."""
        return None

    def groups(self, prompts: Sequence[Prompt]) -> list[Group]:
        return [Group(ALL, prompts)]

    @abstractmethod
    def checks(self, examiner: Examiner) -> list[Check]: ...


class RatioAssertion(Assertion):
    floor: Annotated[float, Field(gt=0)] | None = None
    """Ratios apply only once the larger rate clears this: 0.5 per 1,000 characters by default."""

    @property
    def rate_floor(self) -> float:
        return self.floor or _DEFAULT_FLOORS[self.per]


def checked_bound(least: float | None, most: float | None) -> Bound:
    if most is None and not least:
        raise ValueError("there is no bound, so this could never fail. Add `max:`.")
    if least is not None and most is not None and least > most:
        raise ValueError("`min` is above `max`, so this could never pass. Swap them.")
    return Bound(least, most)


def tagged(prompts: Sequence[Prompt], tags: Sequence[str]) -> list[Prompt]:
    """The prompts with any of these tags or categories. Each must select some."""
    known = sorted({label for prompt in prompts for label in prompt.labels})
    for tag in tags:
        if tag.casefold() not in known:
            hint = did_you_mean(tag, known) if known else "These prompts have no tags."
            raise InputError(f"no prompt has the tag or category '{tag}'. {hint}")
    wanted = {tag.casefold() for tag in tags}
    return [prompt for prompt in prompts if prompt.labels & wanted]
