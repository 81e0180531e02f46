"""Rendering a page as one HTML file, which runs no script and loads nothing."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from emdash_guard import __version__
from emdash_guard.files import require_own, write_report
from emdash_guard.report.blocks import Dot, DotPlot, LinePlot, Page, printable
from emdash_guard.stats.intervals import Estimate

# Fitting an axis to a plot's figures.

_MOST_STEPS = 6
# In characters. A phone has room for this many along an axis.
_AXIS_WIDTH, _LONGEST_NAME = 40, 12
_REACH = 2
"""An interval that runs past this many times the values' range is cut, so that they stay apart."""


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]

    @classmethod
    def over(cls, low: float, high: float, *, percent: bool = False, whole: bool = False) -> "Axis":
        span = high - low or 1
        unit = 10.0 ** math.floor(math.log10(span / _MOST_STEPS))
        step = next(unit * m for m in (1, 2, 5, 10) if span / (unit * m) <= _MOST_STEPS)
        step = max(step, 1) if whole else step
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil((low + span) / step - 1e-9), first + 1)
        values = [number * step for number in range(first, last + 1)]
        ticks = [(v, f"{v * 100:g}%" if percent else f"{v:g}") for v in values]
        return cls(values[0], values[-1], ticks)

    def at(self, value: float) -> float:
        """How far along a value is, from 0 to 100. One that is off the axis stays at its end."""
        along = 0 if math.isnan(value) else (value - self.low) / (self.high - self.low)
        return round(100 * min(max(along, 0), 1), 2)


def dot_axis(plot: DotPlot) -> Axis:
    dots = [row for row in plot.rows if isinstance(row, Dot)]
    ticks = [Estimate.exact(value) for dot in dots for _, value in dot.ticks]
    return _value_axis([dot.estimate for dot in dots] + ticks, percent=plot.percent)


def line_axes(plot: LinePlot) -> tuple[Axis, Axis]:
    points = [point for line in plot.lines for point in line.points]
    y = _value_axis([estimate for _, estimate in points], percent=plot.percent)
    if plot.x_names:
        return Axis(-0.5, len(plot.x_names) - 0.5, _named_ticks(plot.x_names)), y
    xs = [x for x, _ in points] or [0]
    return Axis.over(min(xs), max(xs), whole=all(x == int(x) for x in xs)), y


def _named_ticks(names: Sequence[str]) -> list[tuple[float, str]]:
    """Without the parts that all names share, as in `step-9.jsonl`, and as many as fit."""
    parts = [re.split(r"(\d+(?:\.\d+)?|/)", name) for name in names]
    if len({len(each) for each in parts}) == 1:
        differ = [at for at, column in enumerate(zip(*parts, strict=True)) if len(set(column)) > 1]
        names = ["".join(each[differ[0] : differ[-1] + 1]) for each in parts] if differ else names
    names = [n if len(n) <= _LONGEST_NAME else f"…{n[1 - _LONGEST_NAME :]}" for n in names]
    every = math.ceil(len(names) * (max(map(len, names)) + 1) / _AXIS_WIDTH)
    return [(x, name) for x, name in enumerate(names) if x % every == 0]


def _value_axis(estimates: list[Estimate], *, percent: bool) -> Axis:
    least, most = _range(estimate.value for estimate in estimates)
    low, high = _range(end for estimate in estimates for end in (estimate.low, estimate.high))
    if room := (most - least) * (_REACH - 1):
        low, high = max(low, least - room), min(high, most + room)
    return Axis.over(min(low, least), max(high, most), percent=percent)


def _range(values: Iterable[float]) -> tuple[float, float]:
    """Zero is always in it."""
    finite = [0.0, *filter(math.isfinite, values)]
    return min(finite), max(finite)


# Rendering a page as one file, which runs no script and loads nothing.

SIGNATURE = '<footer class="muted">emdash-guard '


def render_page(page: Page) -> str:
    sections = [section for section in page.sections if section.blocks]
    html = _template().render(page=page, sections=sections, version=__version__)
    return printable(html.replace("\r\n", "\n"))


def write_page(path: Path, page: Page) -> None:
    require_own(path, SIGNATURE)
    write_report(path, render_page(page))


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader("emdash_guard.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"dot_axis": dot_axis, "line_axes": line_axes}
    environment.filters["kind"] = lambda block: type(block).__name__
    return environment.get_template("page.html")
