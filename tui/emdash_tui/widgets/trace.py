"""A bar chart of the reading at each token of a response."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from rich.text import Text
from textual import events

from emdash_guard.dial.inspection import Token
from emdash_tui.formatting import Scale, one_line, symbol
from emdash_tui.widgets.canvas import Canvas

_EIGHTHS = " ▁▂▃▄▅▆▇█"
_GUTTER = 6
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
        wrote_mark = any(token.wrote == "mark" for token in members)
        found.append(Bar(span, peak, values[peak], wrote_mark, any(t.near_miss for t in members)))
    return found


class Trace(Canvas):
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
        if not (scale and tokens):
            return []
        room = width - _GUTTER
        # Lists compare by identity first, so an unchanged response costs nothing here.
        other = side.tokens if (side := self.view.side(not self.view.on_before)) else ()
        length = max(len(tokens), len(other))
        if self._drawn != (key := (tokens, len(tokens), other, len(other), scale, room)):
            self._drawn = key
            self._bars, self._other_bars = (bars(t, scale, room, length) for t in (tokens, other))
        self._step = min(_WIDEST_BAR, room // min(room, length))
        feet = [self._marks(scale)]
        if self._step >= _ROOM_FOR_WORDS and height > 5:
            feet.insert(0, self._words())
        # With thin bars only the ▲ below shows the cursor, so moving it redraws no rows.
        rows, cursor = height - len(feet), self.view.position if self._step > 1 else -1
        if self._plotted != (
            plot := (self._bars, self._other_bars, scale, room, rows, cursor, self.colours)
        ):
            self._plotted = plot
            self._rows = [
                self._row(scale, row, rows, room, cursor) for row in reversed(range(rows))
            ]
        return [*self._rows, *feet]

    def on_mouse_down(self, event: events.MouseDown) -> None:
        if self.view.tokens and self._bars and (offset := event.get_content_offset(self)):
            number = max(0, min((offset.x - _GUTTER) // self._step, len(self._bars) - 1))
            self.view.move_to(self._bars[number].peak)
            self.post_message(self.Changed())

    def _row(self, scale: Scale, row: int, rows: int, room: int, position: int) -> Text:
        colours = self.colours
        label, rule, rule_style = (
            (f"{scale.top:.3g}" if row == rows - 1 else ""),
            " ",
            colours.quiet,
        )
        for threshold, style in ((scale.low, colours.warm), (scale.high, colours.hot)):
            if scale.calibrated and int(threshold / scale.top * rows) == row:
                label, rule, rule_style = f"{threshold:z.2f}", "┄", style
        line = Text.assemble((f"{label:>{_GUTTER - 2}.4} ", rule_style), ("│", colours.faint))
        thickness = max(1, self._step - 1)

        def block(column: Bar | None) -> str:
            eighths = max(1, round(column.value / scale.top * rows * 8)) - row * 8 if column else 0
            return _EIGHTHS[min(8, eighths)] if eighths > 0 else ""

        for own, other in zip_longest(self._bars, self._other_bars):
            drawn = block(own) * thickness
            if drawn:
                line.append(
                    drawn,
                    colours.strong if position in own.tokens else colours.of(scale, own.value),
                )
            # The other response is drawn behind, so it shows above a bar or in the gap beside it.
            line.append((block(other) or rule) * (self._step - len(drawn)), colours.faint)
        return line.append(rule * (room + _GUTTER - line.cell_len), colours.faint)

    def _words(self) -> Text:
        colours, line = self.colours, Text(" " * _GUTTER)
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
        line = Text.assemble((f"{name:>{_GUTTER - 2}.4}  ", colours.quiet))
        mark = symbol(self.view.inspection.setup.marker)[0] if self.view.inspection else ""
        for column in self._bars:
            glyph, style = " ", None
            if position in column.tokens:
                glyph, style = "▲", colours.strong
            elif column.wrote_mark or column.near_miss:
                glyph, style = (mark, colours.hot) if column.wrote_mark else ("?", colours.warm)
            line.append(glyph.center(max(1, self._step - 1)).ljust(self._step), style)
        return line
