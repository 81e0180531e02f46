"""The top two lines of the screen: the status bar and the prompt."""

import time
from pathlib import PurePath

from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.message import Message
from textual.widgets import Input

from emdash_guard.report.blocks import counted
from emdash_tui.formatting import NEWLINE, described, one_line
from emdash_tui.widgets.canvas import Canvas, spread

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


class StatusBar(Canvas):
    """Shows the model, the current edits, and what the model is doing."""

    def draw(self, width: int, height: int) -> list[Text]:
        colours, inspection, options = self.colours, self.view.inspection, self.session.options
        model = inspection.setup.model if inspection else options.model if options else ""
        facts = [one_line(model)]
        if inspection and inspection.setup.base:
            facts = [f"{_last_part(model)} on {_last_part(inspection.setup.base)}"]
        elif inspection:
            circuit = inspection.setup.circuit
            facts.append(
                counted(len(inspection.setup.neurons), "neuron") if circuit else "no circuit"
            )
        if passage := self.view.passage:
            request = passage.request
            sampled = f"temp {request.sampling.temperature:g} · seed {request.seed}"
            facts.append("greedy" if request.sampling.greedy else sampled)
        name = Text.assemble(
            ("em", colours.strong), ("—", colours.hot + colours.strong.without_color)
        )
        left = Text.assemble(
            name, ("dash guard", colours.strong), "  ", (" · ".join(facts), colours.quiet)
        )
        return [spread(left, self._state(), width)]

    def _state(self) -> Text:
        colours, inspection = self.colours, self.view.inspection
        edits = " · ".join(described(self.view.steering))
        parts = [Text(edits, colours.warm)] if edits else []
        if pending := self.session.jobs.pending:
            job = pending[0]
            seconds = time.monotonic() - job.started
            spinner = _SPINNER[int(seconds * 10) % len(_SPINNER)]
            detail = "esc stops" if job.cancellable else f"{seconds:.0f} s"
            parts.append(
                Text.assemble((f"{spinner} {job.label} ", colours.cool), (detail, colours.quiet))
            )
        elif self.session.options is None:
            parts.append(Text("no model", colours.quiet))
        elif inspection and inspection.passage and inspection.passage.edits != inspection.edits:
            parts.append(Text("press r to apply", colours.strong))
        return Text("  ").join(parts)


def _last_part(name: str) -> str:
    """A model's name without its owner or its folders, so that two names fit in a line."""
    return one_line(PurePath(name).name or name)


EXAMPLE = "In one punchy sentence, what is the secret of good coffee?"


class PromptBox(Input):
    BINDINGS = [
        Binding("enter", "submit", "Write"),
        Binding("ctrl+t", "app.paste", "Paste text"),
        Binding("ctrl+o", "app.open", "Open"),
        Binding("down", "app.focus_next", show=False),
    ]

    class Pasted(Message):
        """Several lines were pasted. A plain input would keep only the first."""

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
