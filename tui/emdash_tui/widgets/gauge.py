"""Bars, and the dial as a horizontal axis."""

from collections.abc import Iterable
from dataclasses import dataclass

from rich.style import Style
from rich.text import Text

from emdash_tui.colours import Ink, Scale


def bar(share: float, width: int, style: Style, ink: Ink) -> Text:
    halves = round(2 * width * min(1.0, max(0.0, share)))
    filled = "━" * (halves // 2) + "╸" * (halves % 2)
    return Text.assemble((filled, style), ("─" * (width - len(filled)), ink.faint))


@dataclass(frozen=True)
class Gauge:
    scale: Scale
    width: int
    ink: Ink

    @property
    def bottom(self) -> float:
        return min(0.0, self.scale.low) - 0.25 if self.scale.kind == "dial" else 0.0

    def column(self, value: float) -> int:
        share = (value - self.bottom) / (self.scale.top - self.bottom)
        return round(min(1.0, max(0.0, share)) * (self.width - 1))

    def track(self, glyphs: str, threshold: str, needle: float | None = None) -> Text:
        """`glyphs` has one for each zone."""
        scale, ink = self.scale, self.ink
        low, high = self.column(scale.low), self.column(scale.high)
        zones = [(x >= low) + (x > high) if scale.calibrated else 0 for x in range(self.width)]
        cells = [(glyphs[zone], ink.zones[zone]) for zone in zones]
        for column in (low, high) if scale.calibrated else ():
            cells[column] = (threshold, ink.strong)
        if needle is not None:
            cells[self.column(needle)] = (self.pointer(needle, "●"), ink.strong)
        return Text.assemble(*cells)

    def pointer(self, value: float, glyph: str) -> str:
        """An arrow instead, for a reading off the end."""
        return "◂" if value < self.bottom else "▸" if value > self.scale.top else glyph

    def marks(self, placed: Iterable[tuple[float, str, Style]]) -> Text:
        """A glyph at each value. Later ones cover earlier ones."""
        cells = [(" ", Style())] * self.width
        for value, glyph, style in placed:
            cells[self.column(value)] = (glyph, style)
        return Text.assemble(*cells)

    def labels(self) -> Text:
        """The thresholds, then 0 and 1 where there is room."""
        scale, ink = self.scale, self.ink
        wanted = [(self.column(value), str(value), ink.quiet) for value in (0, 1)]
        if scale.calibrated:
            low, high = f"{scale.low:z.2f}", f"{scale.high:z.2f}"
            left, right = self.column(scale.low) - 2, self.column(scale.high) - 1
            crowding = max(0, left + len(low) + 1 - right)
            left = max(0, left - (crowding + 1) // 2)
            right = max(right, left + len(low) + 1)
            wanted[:0] = [(left, low, ink.warm), (right, high, ink.hot)]
        cells = [(" ", Style())] * self.width
        for start, label, style in wanted:
            if all(glyph == " " for glyph, _ in cells[max(0, start - 1) : start + len(label) + 1]):
                cells[start : start + len(label)] = [(glyph, style) for glyph in label]
        return Text.assemble(*cells[: self.width])
