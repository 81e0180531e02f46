"""What a page is made of, as plain data. Every string is text: the templates escape it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from emdash_guard.stats.intervals import Estimate

Tone = Literal["plain", "good", "bad", "unsure", "muted", "published"]
Kind = Literal["bound", "baseline", "reference"]


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Text]]
    """A row of one cell is a heading for the rows after it."""
    words: int = 1
    """How many of the first columns hold words. The rest hold figures."""
    title: str = ""


@dataclass(frozen=True)
class Dot:
    """A row of a DotPlot."""

    label: str
    estimate: Estimate
    text: str
    """The figure in words, shown beside the plot."""
    tone: Tone = "plain"
    ticks: Sequence[tuple[Kind, float]] = ()


@dataclass(frozen=True)
class DotPlot:
    """Estimates with their intervals, one to a row, on a shared axis."""

    title: str
    rows: Sequence[Dot | str]
    """A string is a heading for the rows after it."""
    percent: bool = False


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[tuple[float, Estimate]]
    """Use `exact(y)` for a point with no interval."""


@dataclass(frozen=True)
class LinePlot:
    """Lines with bands for their intervals, over layers, sizes or stages."""

    title: str
    x_label: str
    lines: Sequence[Line]
    percent: bool = False
    x_names: Sequence[str] = ()
    """Names for x = 0, 1, 2..., in place of numbers."""


@dataclass(frozen=True)
class Shade:
    text: str
    strength: float
    """From -1 (blue) through 0 (blank) to 1 (red)."""
    detail: str = ""


@dataclass(frozen=True)
class Grid:
    """A heat map."""

    title: str
    columns: Sequence[str]
    rows: Sequence[tuple[str, Sequence[Shade | None]]]


@dataclass(frozen=True)
class Passage:
    """A response, with its marks highlighted."""

    title: str
    prompt: str
    text: str
    spans: Sequence[tuple[int, int]] = ()
    tone: Tone = "plain"

    def pieces(self) -> Iterator[tuple[str, bool]]:
        """The text in order, each piece with whether it is a mark."""
        position = 0
        for start, end in sorted(self.spans):
            if end > position:
                yield self.text[position:start], False
                yield self.text[max(start, position) : end], True
                position = end
        yield self.text[position:], False


@dataclass(frozen=True)
class Folded:
    """Blocks that open on a click."""

    title: str
    blocks: Sequence["Block"]


Block = Text | Table | DotPlot | LinePlot | Grid | Passage | Folded


@dataclass(frozen=True)
class Section:
    """One with no blocks is left out."""

    title: str
    blocks: Sequence[Block]
    intro: str = ""


@dataclass(frozen=True)
class Page:
    title: str
    sections: Sequence[Section]
    headline: Text | None = None
    facts: dict[str, str] = field(default_factory=dict)


def exact(value: float) -> Estimate:
    return Estimate(value, value, value)


def spread(estimate: Estimate, spec: str = ".2f") -> str:
    """An estimate in words, for a Dot's text."""
    value, low, high = (format(x, spec) for x in (estimate.value, estimate.low, estimate.high))
    return value if low == high else f"{value} ({low} to {high})"
