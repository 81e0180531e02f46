"""One half-written sentence under several instructions, all on one dial."""

from rich.text import Text

from emdash_guard.dial.inspection import Instructed, Setup
from emdash_tui.colours import dial_scale
from emdash_tui.widgets.canvas import Canvas, fitted
from emdash_tui.widgets.gauge import Gauge
from emdash_tui.wording import one_line, percent, spelled, symbol

_NAMES = 15
_FIGURES = 20


class Instructions(Canvas):
    _drawn: tuple[object, ...] = ()

    def draw(self, width: int, height: int) -> list[Text]:
        """Nothing here moves with the cursor."""
        inspection, tokens = self.view.inspection, self.view.tokens
        comparison = inspection.comparison if inspection else None
        key = (comparison, comparison and len(comparison.rows), tokens, width, height, self.ink)
        if self._drawn == key:
            return self._lines
        self._drawn = key
        return self._comparison(width, height)

    def _comparison(self, width: int, height: int) -> list[Text]:
        inspection, ink = self.view.inspection, self.ink
        if not (inspection and (comparison := inspection.comparison)):
            hint = (
                "i replays the text up to the cursor under a prohibition and a plain-style request."
            )
            return self.paragraph(Text(hint, ink.quiet), width)
        setup, rows = inspection.setup, comparison.rows
        gauge = Gauge(dial_scale(setup), max(8, width - _NAMES - _FIGURES), ink)
        dial = "dial" if setup.has_dial else ""
        heading = Text(f"{dial:>6}{f'P({symbol(setup.marker)})':>6}  next", ink.quiet)
        roomy = height >= 2 * len(rows) + 5
        lines = [self._sentence(comparison.written, width), *[Text()] * roomy]
        lines.append(Text.assemble(" " * _NAMES, gauge.labels(), heading))
        for row in rows:
            lines.append(self._row(row, gauge))
            if roomy:
                asked = Text(f"  {one_line(row.instruction)}", ink.quiet)
                lines.append(fitted(asked, width))
        return lines + [Text()] * (height > len(lines) + 3) + self._decisions(setup, gauge)

    def _sentence(self, written: str, width: int) -> Text:
        tail = Text(one_line(written[-width:]))
        while tail.cell_len > width - 2:
            tail = Text("…" + tail.plain[2:])
        return tail.append("▌", self.ink.warm)

    def _row(self, row: Instructed, gauge: Gauge) -> Text:
        ink, reading = self.ink, row.p_mark if row.dial is None else row.dial
        dial = "" if row.dial is None else f"{row.dial:z.2f}"
        return Text.assemble(
            fitted(Text(one_line(row.name)), _NAMES),
            gauge.track("───", "┼", reading),
            (f"{dial:>6}", ink.of(gauge.scale, reading)),
            (f"{percent(row.p_mark):>6}  ", ink.strong),
            fitted(Text(spelled(row.likeliest)), 6),
        )

    def _decisions(self, setup: Setup, gauge: Gauge) -> list[Text]:
        """Where on this dial the response wrote each of the two marks."""
        ink, lines = self.ink, []
        sides = (("mark", setup.marker, "╹", ink.hot), ("contrast", setup.contrast, "╻", ink.cool))
        for role, marker, tick, style in sides:
            values = [gauge.scale.value(token) for token in self.view.tokens if token.wrote == role]
            if values:
                name = fitted(Text(f"each {symbol(marker)} written", ink.quiet), _NAMES)
                lines.append(Text.assemble(name, gauge.marks((v, tick, style) for v in values)))
        return lines
