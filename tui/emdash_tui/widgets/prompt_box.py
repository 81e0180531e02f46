"""The line in which a prompt is typed."""

from textual import events
from textual.binding import Binding
from textual.message import Message
from textual.widgets import Input

from emdash_tui.wording import NEWLINE, one_line

EXAMPLE = "In one punchy sentence, what is the secret of good coffee?"


class PromptBox(Input):
    BINDINGS = [
        Binding("enter", "submit", "Write"),
        Binding("ctrl+t", "app.paste", "Paste text"),
        Binding("ctrl+o", "app.open", "Open"),
        Binding("down", "app.focus_next", show=False),
    ]

    class Pasted(Message):
        """Several lines were pasted, of which a plain input would keep only the first."""

        def __init__(self, text: str) -> None:
            super().__init__()
            self.text = text

    def __init__(self) -> None:
        super().__init__(placeholder=EXAMPLE, compact=True, id="prompt")

    @property
    def prompt(self) -> str:
        return self.value.replace(NEWLINE, "\n").strip()

    def show(self, prompt: str) -> None:
        self.value = one_line(prompt)
        self.cursor_position = 0

    def on_paste(self, event: events.Paste) -> None:
        event.prevent_default().stop()
        if len(lines := event.text.strip().splitlines()) > 1:
            self.post_message(self.Pasted("\n".join(lines)))
        else:
            self.replace(one_line(event.text.strip("\r\n")), *self.selection)
