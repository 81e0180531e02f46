"""A widget that draws the session as lines of text, and only the lines in sight."""

from rich.text import Text
from textual.content import Content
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
        self._strips: list[Strip] | None = None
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
        if (titles := self.titles()) != self._titles:
            self._titles = titles
            self.border_title, self.border_subtitle = map(Content, titles)
        self._strips = None
        self.refresh()

    def on_resize(self) -> None:
        self.redraw()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._strips = None

    def render_line(self, y: int) -> Strip:
        width, height = self.size
        base = self.rich_style
        if self._strips is None:
            lines = self.draw(width, height) if width > 8 else []
            console = self.app.console
            # Without a span, Rich would leave out a line's own style.
            self._strips = [Strip(Text.assemble(line).render(console)) for line in lines[:height]]
        strip = self._strips[y] if y < len(self._strips) else Strip([])
        return strip.adjust_cell_length(width).apply_style(base)

    def paragraph(self, text: Text, width: int) -> list[Text]:
        return list(text.wrap(self.app.console, width))


def fitted(text: Text, width: int) -> Text:
    text.truncate(max(1, width), overflow="ellipsis", pad=True)
    return text


def spread(left: Text, right: Text, width: int) -> Text:
    """One at each end of a line. The left one gives way."""
    return Text.assemble(fitted(left, width - right.cell_len - 1), " ", right)
