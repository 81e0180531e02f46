"""What every report is made of, and how its figures and its untrusted text are written.

Every string in a `Page` is plain text, which `terminal.py`, `markdown.py` and `html.py` escape.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from emdash_guard.markers.built_in import BUILT_IN, RESERVED

if TYPE_CHECKING:
    from emdash_guard.stats.intervals import Estimate

_CONTEXT, _MARKS_SHOWN, _PROMPT_SHOWN = 70, 4, 160
_LONGEST_BAR = 16

Tone = Literal["plain", "good", "bad", "unsure", "muted", "strong"]
Kind = Literal["bound", "baseline", "reference"]
Highlight = Literal["", "mark", "change"]


@dataclass(frozen=True)
class Text:
    text: str
    tone: Tone = "plain"
    detail: str = ""
    """Shown faintly after the text, such as the interval after a figure."""


Cell = str | Text


@dataclass(frozen=True)
class Point:
    """An item of a list. The tone colours its label, or its text if it has no label."""

    label: str
    text: str
    tone: Tone = "plain"


@dataclass(frozen=True)
class Points:
    items: Sequence[Point]


@dataclass(frozen=True)
class Command:
    """A command for the user to copy and run."""

    purpose: str
    line: str


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    """A row of one cell is a heading for the rows after it."""
    words: int = 1
    """How many of the first columns hold words. The rest hold figures."""
    title: str = ""

    def gap(self, is_wide: bool) -> str:
        """Between a figure and its detail. Many columns leave no room beside it."""
        return " " if is_wide or len(self.headings) <= 5 else "\n"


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
    as_bars: bool = False

    @property
    def has_intervals(self) -> bool:
        return any(
            row.estimate.low < row.estimate.high for row in self.rows if isinstance(row, Dot)
        )


@dataclass(frozen=True)
class Bars:
    """A bar chart in groups. It is the one plot that a terminal and Markdown show too."""

    title: str
    groups: Sequence[tuple[str, Sequence[Dot]]]
    """Every group has bars with the same labels, such as "before" and "after"."""
    percent: bool = False

    def as_plot(self) -> DotPlot:
        rows: list[Dot | str] = []
        for name, bars in self.groups:
            rows += [name, *bars]
        return DotPlot(self.title, rows, self.percent, as_bars=True)

    def as_table(self) -> Table:
        most = max(bar.estimate.value for _, bars in self.groups for bar in bars) or 1

        def drawn(bar: Dot) -> Text:
            length = round(_LONGEST_BAR * bar.estimate.value / most)
            shape = "█" * length or "▏" * bool(bar.estimate.value)
            return Text(f"{shape} {bar.text}".lstrip(), bar.tone)

        headings = [self.title, *(bar.label for bar in self.groups[0][1])]
        rows: list[list[Cell]] = [[name, *map(drawn, bars)] for name, bars in self.groups]
        return Table(headings, rows, words=len(headings))


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[tuple[float, Estimate]]
    """Use `Estimate.exact(y)` for a point with no interval."""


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
    changes: Sequence[tuple[int, int]] = ()
    """Where it differs from the response beside it. A span is empty where only that has words."""

    def pieces(self) -> Iterator[tuple[str, Highlight]]:
        """The text in order. Plain pieces and highlighted ones alternate, and may be empty."""
        highlights: list[tuple[int, int, Highlight]] = [(*span, "mark") for span in self.spans]
        highlights += [(*span, "change") for span in self.changes]
        position = 0
        for start, end, highlight in sorted(highlights):
            if end > position:
                yield self.text[position:start], ""
                yield self.text[max(start, position) : end], highlight
                position = end
        yield self.text[position:], ""

    def excerpt(self) -> Iterator[tuple[str, Highlight]]:
        """`pieces` on one line: the first few highlights, each with the text around it."""
        pieces = [(re.sub(r"\s+", " ", text), marked) for text, marked in self.pieces()]
        *shown, (last, _) = pieces[: 2 * _MARKS_SHOWN + 1]
        for number, (text, marked) in enumerate(shown):
            if not marked and len(text) > 2 * _CONTEXT:
                text = f"{_start(text, _CONTEXT) if number else ''} ... {_end(text, _CONTEXT)}"
            yield text if number else text.lstrip(), marked
        room = _CONTEXT if shown else 2 * _CONTEXT
        is_cut = len(last) > room or len(pieces) > len(shown) + 1
        yield _start(last, room).rstrip() + " ..." * is_cut, ""

    @property
    def brief_prompt(self) -> str:
        line = " ".join(self.prompt.split())
        return _start(line, _PROMPT_SHOWN) + "..." * (len(line) > _PROMPT_SHOWN)


def _start(text: str, room: int) -> str:
    """Cut at a space if one is near, which it is not in Japanese."""
    return text if len(text) <= room else re.sub(r" \S{0,20}$", "", text[: room + 1])[:room]


def _end(text: str, room: int) -> str:
    return _start(text[::-1], room)[::-1]


@dataclass(frozen=True)
class SideBySide:
    """Two responses to one prompt."""

    first: Passage
    second: Passage
    note: str = ""


@dataclass(frozen=True)
class Folded:
    """Blocks that open on a click."""

    title: str
    blocks: Sequence[Block]
    is_open: bool = False
    """The HTML report has room for these blocks, and shows them with no fold."""


Plot = DotPlot | Bars | LinePlot | Grid
Block = Text | Points | Command | Table | Plot | Passage | SideBySide | Folded


@dataclass(frozen=True)
class Section:
    """A section with no blocks is left out."""

    title: str
    blocks: Sequence[Block]
    intro: str = ""
    is_detail: bool = False
    """Only the HTML report shows it."""
    is_folded: bool = False
    """Markdown shows it only on a click, so that a pull request stays short."""


@dataclass(frozen=True)
class Page:
    title: str
    sections: Sequence[Section]
    headline: Text | None = None
    facts: dict[str, str] = field(default_factory=dict)
    lead: Sequence[Block] = ()
    """What is read with the headline, before any section."""


def spread(estimate: Estimate, spec: str = ".2f") -> str:
    """An estimate in words, for a Dot's text."""
    value, low, high = (format(x, spec) for x in (estimate.value, estimate.low, estimate.high))
    return value if low == high else f"{value} ({low} to {high})"


# Figures and counts as the reports' tables and sentences give them.

_FEW = 8


def estimate_cell(estimate: Estimate | None, sign: str = "") -> Text:
    """A rate or a ratio, with its interval in few digits."""
    if estimate is None:
        return Text("n/a")
    interval = f"[{_brief(estimate.low)}, {_brief(estimate.high)}]"
    return Text(format(estimate.value, f"{sign}.2f"), detail=interval)


def cell(estimate: Estimate | None, spec: str, tone: Tone = "plain") -> Text:
    if estimate is None:
        return Text("")
    return Text(f"{estimate.value:{spec}}", tone, f"{estimate.low:{spec}}..{estimate.high:{spec}}")


def has_row(marker: str, has_verdict: bool) -> bool:
    """The library's markers get a row only with a verdict, so that a table stays short."""
    return has_verdict or marker in RESERVED or marker not in BUILT_IN


def first_few(items: Sequence[str]) -> str:
    more = f", and {len(items) - _FEW:,} more" if len(items) > _FEW else ""
    return ", ".join(items[:_FEW]) + more


def few_markers(names: Sequence[str]) -> str:
    """The first few names, with the user's own markers ahead of the many built-in ones."""
    return first_few(sorted(names, key=BUILT_IN.__contains__))


def p_value(p: float | None) -> str:
    if p is None:
        return "n/a"
    return "<1e-300" if p < 1e-300 else format(p, ".1e" if p < 0.01 else ".3f")


def effect(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("sh", "ss")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def left_out(**kinds: int) -> str:
    parts = [f"{number:,} {kind.replace('_', ' ')}" for kind, number in kinds.items() if number]
    return f" (left out: {', '.join(parts)})" if parts else ""


def _brief(value: float) -> str:
    if math.isinf(value):
        return f"{value:g}"
    if abs(value) < 0.005:
        return "0"
    if value > 999:
        return ">999"
    return format(value, ".0f" if abs(value) >= 10 else ".1f" if abs(value) >= 0.1 else ".2f")


def without_infinities(value: Any) -> Any:
    """JSON has no infinity, so an unbounded figure is null."""
    if isinstance(value, dict):
        return {key: without_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_infinities(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


# Making text from models and users safe to show in a terminal.

# Control characters other than newline and tab, direction overrides, and lone surrogates.
_UNSAFE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """The text with each character that could drive a terminal written as an escape, like `\\x1b`.

    Rich reads a plain string as markup, so give it the result inside `rich.text.Text`.
    """
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
