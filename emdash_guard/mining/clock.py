"""Keeping to `--minutes`. Each stage has a share of the time, and does less when that runs out."""

import math
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Stage(NamedTuple):
    name: str
    ends: float
    """At this share of the time."""


SAMPLING = Stage("sampling", 0.26)
COSTING = Stage("reading ordinary text", 0.54)
FITTING = Stage("fitting", 0.68)
HELD_OUT_TEXT = Stage("reading held-out text", 0.76)
HELD_OUT_PROMPTS = Stage("sampling held-out prompts", 0.95)


class Clock:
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
        """The first item, and each later one that there is time for if it takes as long."""
        took = None
        for item in items:
            if took is not None and self.has_passed(stage, took):
                return
            begun = time.monotonic()
            yield item
            took = time.monotonic() - begun
