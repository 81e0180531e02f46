"""A bar chart of the reading at each token of a response."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from rich.text import Text
from textual import events

from emdash_guard.dial.inspection import Token
from emdash_tui.formatting import ANY_MARK, Scale, one_line, symbol
from emdash_tui.widgets.canvas import Canvas

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_WIDEST_BAR = 10
_ROOM_FOR_WORDS = 5


@dataclass(frozen=True)
class Bar:
    """One bar. In a long text it covers several tokens, and shows the highest of their readings."""

    tokens: range
    peak: int
    value: float
    wrote_mark: bool
    near_miss: bool


def bars(tokens: Sequence[Token], scale: Scale, most: int, length: int) -> list[Bar]:
    """At most `most` bars, laid out for `length` tokens so that two responses share an axis."""
    values, count = [scale.value(token) for token in tokens], min(most, length)
    found = []
    for number in range(count):
        span = range(number * length // count, min((number + 1) * length // count, len(tokens)))
        if not span:
            break
        peak, members = max(span, key=values.__getitem__), tokens[span.start : span.stop]
        wrote_mark, missed = (
            any(map(is_a, members)) for is_a in (scale.starts_mark, scale.near_miss)
        )
        found.append(Bar(span, peak, values[peak], wrote_mark, missed))
    return found


class Trace(Canvas):
    GUTTER = 6
    _bars: Sequence[Bar] = ()
    _other_bars: Sequence[Bar] = ()
    _drawn: tuple[object, ...] = ()
    _rows: Sequence[Text] = ()
    _plotted: tuple[object, ...] = ()
    _step = 1

    def titles(self) -> tuple[str, str]:
        scale, inspection = self.view.scale, self.view.inspection
        if not (scale and inspection and self.view.tokens):
            return "Trace", ""
        legend = f"▲ cursor  {symbol(inspection.setup.marker)} written  ? near miss"
        if self.view.side(not self.view.on_before):
            legend += "  grey: after" if self.view.on_before else "  grey: before"
        return f"Trace · {scale.name}", legend

    def draw(self, width: int, height: int) -> list[Text]:
        scale, tokens = self.view.scale, self.view.tokens
        if not (scale and tokens) or self.view.compares:
            return []
        room = width - self.GUTTER
        # Lists compare by identity first, so an unchanged response costs nothing here.
        other = side.tokens if (side := self.view.side(not self.view.on_before)) else ()
        length = max(len(tokens), len(other))
        if self._drawn != (key := (tokens, len(tokens), other, len(other), scale, room)):
            self._drawn = key
            self._bars, self._other_bars = (bars(t, scale, room, length) for t in (tokens, other))
        self._step = self._bar_width(room, length)
        feet = self._feet(scale, height)
        rows, charts = height - len(feet), (self._bars, self._other_bars)
        if self._plotted != (plot := (charts, scale, room, rows, self._cursor, self.colours)):
            self._plotted, top = plot, f"{scale.top:.3g}"
            self._rows = [
                self._row(scale, *charts, top * (row == rows - 1), row, rows, room)
                for row in reversed(range(rows))
            ]
        return [*self._rows, *feet]

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if self.view.tokens and self._bars and (offset := event.get_content_offset(self)):
            number = max(0, min((offset.x - self.GUTTER) // self._step, len(self._bars) - 1))
            self.view.move_to(self._bars[number].peak)
            self.post_message(self.Changed())

    @property
    def _cursor(self) -> int:
        """With thin bars only the ▲ below shows the cursor, so moving it redraws no rows."""
        return self.view.position if self._step > 1 else -1

    def _bar_width(self, room: int, length: int) -> int:
        return min(_WIDEST_BAR, room // min(room, length))

    def _feet(self, scale: Scale, height: int) -> list[Text]:
        words = [self._words()] if self._step >= _ROOM_FOR_WORDS and height > 5 else []
        return [*words, self._marks(scale)]

    def _row(
        self,
        scale: Scale,
        chart: Sequence[Bar],
        behind: Sequence[Bar],
        label: str,
        row: int,
        rows: int,
        room: int,
    ) -> Text:
        colours, position, labels = self.colours, self._cursor, self.GUTTER - 2
        rule, rule_style = " ", colours.quiet
        for threshold, style in ((scale.low, colours.warm), (scale.high, colours.hot)):
            if scale.calibrated and int(threshold / scale.top * rows) == row:
                label, rule, rule_style = f"{threshold:z.2f}", "┄", style
        line = Text.assemble((f"{label:>{labels}.{labels}} ", rule_style), ("│", colours.faint))
        thickness = max(1, self._step - 1)

        def block(column: Bar | None) -> str:
            eighths = max(1, round(column.value / scale.top * rows * 8)) - row * 8 if column else 0
            return _EIGHTHS[min(8, eighths)] if eighths > 0 else ""

        for own, other in zip_longest(chart, behind):
            drawn = block(own) * thickness
            if drawn:
                line.append(
                    drawn,
                    colours.strong if position in own.tokens else colours.of(scale, own.value),
                )
            # The other response is drawn behind, so it shows above a bar or in the gap beside it.
            line.append((block(other) or rule) * (self._step - len(drawn)), colours.faint)
        return line.append(rule * (room + self.GUTTER - line.cell_len), colours.faint)

    def _words(self) -> Text:
        colours, line = self.colours, Text(" " * self.GUTTER)
        for column in self._bars:
            label = one_line(self.view.tokens[column.peak].label).strip()
            word = Text(
                label, colours.strong if column.peak == self.view.position else colours.quiet
            )
            word.truncate(self._step - 1, overflow="ellipsis")
            word.align("center", self._step - 1)
            line.append(word).append(" ")
        return line

    def _marks(self, scale: Scale) -> Text:
        colours, position = self.colours, self.view.position
        # On a short screen there is no border to carry a title.
        name = "" if self.styles.border_top[0] else "act" if self.view.highlighted else scale.name
        line = Text.assemble((f"{name:>{self.GUTTER - 2}.4}  ", colours.quiet))
        mark = symbol(self.view.inspection.setup.marker)[0] if self.view.inspection else ""
        mark = ANY_MARK if self.view.compares else mark
        for column in self._bars:
            glyph, style = " ", None
            if position in column.tokens:
                glyph, style = "▲", colours.strong
            elif column.wrote_mark or column.near_miss:
                glyph, style = (mark, colours.hot) if column.wrote_mark else ("?", colours.warm)
            line.append(glyph.center(max(1, self._step - 1)).ljust(self._step), style)
        return line
