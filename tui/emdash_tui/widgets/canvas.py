"""A widget that draws the session as lines of text, and only the lines in sight."""

from itertools import zip_longest

from rich.text import Text
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from emdash_tui.colours import Ink, ink_for
from emdash_tui.session import Session


class Canvas(Widget):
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
    def ink(self) -> Ink:
        return ink_for(self.background_colors[1], self.app.current_theme.dark)

    def draw(self, width: int, height: int) -> list[Text]:
        raise NotImplementedError

    def titles(self) -> tuple[str, str]:
        """For the top and bottom borders. Never read as markup."""
        return "", ""

    def redraw(self) -> None:
        """Soon, and once for any number of calls."""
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
    """One at each end of a line. The left one gives way."""
    return Text.assemble(fitted(left, width - right.cell_len - 1), " ", right)
