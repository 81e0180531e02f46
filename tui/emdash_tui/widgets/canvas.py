"""What the panels are drawn with: a widget made of lines of text, bars, and the gauge."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

from rich.style import Style
from rich.text import Text
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from emdash_tui.formatting import ColourScheme, Scale, colour_scheme
from emdash_tui.session import Session


class Canvas(Widget):
    """A widget whose `draw` returns its visible lines of text."""

    ALLOW_SELECT = False

    class Changed(Message):
        """This widget changed the view, so the others are out of date."""

    def __init__(self, session: Session, *, id: str | None = None) -> None:
        super().__init__(id=id)
        self.session, self.view = session, session.view
        self._stale = True
        self._lines: list[Text] = []
        self._strips: dict[int, Strip] = {}
        self._titles = ("", "")

    @property
    def colours(self) -> ColourScheme:
        return colour_scheme(self.background_colors[1], self.app.current_theme.dark)

    def draw(self, width: int, height: int) -> list[Text]:
        raise NotImplementedError

    def titles(self) -> tuple[str, str]:
        """The titles of the top and bottom borders. They are never read as markup."""
        return "", ""

    def redraw(self) -> None:
        """Ask for a redraw. Several calls in a row cause only one."""
        self._stale = True
        self.check_idle()

    def on_resize(self) -> None:
        self.redraw()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self.redraw()

    def on_idle(self) -> None:
        """Only the lines that have changed are painted again."""
        if not self._stale:
            return
        self._stale = False
        if (titles := self.titles()) != self._titles:
            self._titles = titles
            self.border_title, self.border_subtitle = map(Content, titles)
        width, height = self.size
        earlier, self._lines = self._lines, self.draw(width, height) if width > 8 else []
        for y, (old, new) in enumerate(zip_longest(earlier, self._lines)):
            if old is not new and (old != new or old.style != new.style):
                self._strips.pop(y, None)
                self.refresh(Region(0, y, width, 1))

    def render_line(self, y: int) -> Strip:
        if y not in self._strips:
            # Without a span, Rich would leave out a line's own style.
            line = Text.assemble(*self._lines[y : y + 1])
            self._strips[y] = Strip(line.render(self.app.console)).simplify()
        return self._strips[y].adjust_cell_length(self.size.width).apply_style(self.rich_style)

    def paragraph(self, text: Text, width: int) -> list[Text]:
        return list(text.wrap(self.app.console, width))


def fitted(text: Text, width: int) -> Text:
    text.truncate(max(1, width), overflow="ellipsis", pad=True)
    return text


def spread(left: Text, right: Text, width: int) -> Text:
    """Put one text at each end of a line. If they do not fit, the left one is cut."""
    return Text.assemble(fitted(left, width - right.cell_len - 1), " ", right)


def bar(share: float, width: int, style: Style, colours: ColourScheme) -> Text:
    halves = round(2 * width * min(1.0, max(0.0, share)))
    filled = "━" * (halves // 2) + "╸" * (halves % 2)
    return Text.assemble((filled, style), ("─" * (width - len(filled)), colours.faint))


@dataclass(frozen=True)
class Gauge:
    """A scale drawn as a horizontal axis, `width` cells long."""

    scale: Scale
    width: int
    colours: ColourScheme

    @property
    def bottom(self) -> float:
        return min(0.0, self.scale.low) - 0.25 if self.scale.kind == "dial" else 0.0

    def column(self, value: float) -> int:
        share = (value - self.bottom) / (self.scale.top - self.bottom)
        return round(min(1.0, max(0.0, share)) * (self.width - 1))

    def track(self, glyphs: str, threshold: str, needle: float | None = None) -> Text:
        """The axis itself. `glyphs` has one character for each of the three zones."""
        scale, colours = self.scale, self.colours
        low, high = self.column(scale.low), self.column(scale.high)
        zones = [(x >= low) + (x > high) if scale.calibrated else 0 for x in range(self.width)]
        cells = [(glyphs[zone], colours.zones[zone]) for zone in zones]
        for column in (low, high) if scale.calibrated else ():
            cells[column] = (threshold, colours.strong)
        if needle is not None:
            cells[self.column(needle)] = (self.pointer(needle, "●"), colours.strong)
        return Text.assemble(*cells)

    def pointer(self, value: float, glyph: str) -> str:
        """The glyph for a reading, or an arrow if the reading is off the end of the axis."""
        return "◂" if value < self.bottom else "▸" if value > self.scale.top else glyph

    def marks(self, placed: Iterable[tuple[float, str, Style]]) -> Text:
        """A glyph at each value. Later ones cover earlier ones."""
        cells = [(" ", Style())] * self.width
        for value, glyph, style in placed:
            cells[self.column(value)] = (glyph, style)
        return Text.assemble(*cells)

    def labels(self) -> Text:
        """The thresholds, then 0 and 1 where there is room."""
        scale, colours = self.scale, self.colours
        wanted = [(self.column(value), str(value), colours.quiet) for value in (0, 1)]
        if scale.calibrated:
            low, high = f"{scale.low:z.2f}", f"{scale.high:z.2f}"
            left, right = self.column(scale.low) - 2, self.column(scale.high) - 1
            crowding = max(0, left + len(low) + 1 - right)
            left = max(0, left - (crowding + 1) // 2)
            right = max(right, left + len(low) + 1)
            wanted[:0] = [(left, low, colours.warm), (right, high, colours.hot)]
        cells = [(" ", Style())] * self.width
        for start, label, style in wanted:
            if all(glyph == " " for glyph, _ in cells[max(0, start - 1) : start + len(label) + 1]):
                cells[start : start + len(label)] = [(glyph, style) for glyph in label]
        return Text.assemble(*cells[: self.width])
