"""The top line: the model, the edits in force, and what the model is doing."""

import time

from rich.text import Text

from emdash_guard.report.blocks import counted
from emdash_tui.widgets.canvas import Canvas, spread
from emdash_tui.wording import described, one_line

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


class StatusBar(Canvas):
    def draw(self, width: int, height: int) -> list[Text]:
        ink, inspection, options = self.ink, self.view.inspection, self.session.options
        model = inspection.setup.model if inspection else options.model if options else ""
        facts = [one_line(model)]
        if inspection:
            circuit = inspection.setup.circuit
            facts.append(
                counted(len(inspection.setup.neurons), "neuron") if circuit else "no circuit"
            )
        if passage := self.view.passage:
            request = passage.request
            sampled = f"T {request.sampling.temperature:g} · seed {request.seed}"
            facts.append("greedy" if request.sampling.greedy else sampled)
        name = Text.assemble(("em", ink.strong), ("—", ink.hot + ink.strong.without_color))
        left = Text.assemble(name, ("dash guard", ink.strong), "  ", (" · ".join(facts), ink.quiet))
        return [spread(left, self._state(), width)]

    def _state(self) -> Text:
        ink, inspection = self.ink, self.view.inspection
        edits = " · ".join(described(self.view.steering))
        parts = [Text(edits, ink.warm)] if edits else []
        if pending := self.session.jobs.pending:
            job = pending[0]
            seconds = time.monotonic() - job.started
            spinner = _SPINNER[int(seconds * 10) % len(_SPINNER)]
            detail = "esc stops" if job.cancellable else f"{seconds:.0f} s"
            parts.append(Text.assemble((f"{spinner} {job.label} ", ink.cool), (detail, ink.quiet)))
        elif self.session.options is None:
            parts.append(Text("saved, no model", ink.quiet))
        elif inspection and inspection.passage and inspection.passage.edits != inspection.edits:
            parts.append(Text("r to apply", ink.strong))
        return Text("  ").join(parts)
