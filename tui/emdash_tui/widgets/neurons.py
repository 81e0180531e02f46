"""The circuit's neurons at the token under the cursor, strongest first."""

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding

from emdash_guard.dial.inspection import Contribution
from emdash_guard.steering.steering import Steering
from emdash_tui.colours import Ink
from emdash_tui.widgets.canvas import Canvas, fitted
from emdash_tui.wording import figure, one_line

_FIGURES = 3 * 7 + 6
_MARGINS = 3


class NeuronTable:
    """Columns for a list of neurons, with bars where there is room."""

    def __init__(self, rows: list[Contribution], width: int, ink: Ink) -> None:
        self._ink = ink
        self._names = max(6, *(len(row.name) for row in rows))
        self._largest = max(abs(row.value) for row in rows) or 1.0
        self._half = max(0, (width - self._names - _FIGURES - _MARGINS) // 2)

    def heading(self) -> Text:
        names = f" {'neuron':<{self._names}} {'role':<5}{'act':>7}{'push':>7}{'contr':>7}"
        return Text(names, self._ink.quiet)

    def line(self, row: Contribution, steering: Steering, picked: bool = False) -> Text:
        """An edit takes the place of the role."""
        ink, neuron = self._ink, row.entry.neuron
        muted = neuron in steering.clamps
        role = ("brake", ink.cool) if row.is_brake else ("accel", ink.hot)
        if muted or neuron in steering.scales:
            role = ("muted" if muted else f"×{steering.scales[neuron]:<4g}", ink.warm)
        pull = ink.quiet if muted else ink.hot if row.value > 0 else ink.cool
        return Text.assemble(
            ("▸" if picked else " ", ink.strong),
            (f"{row.name:<{self._names}} ", ink.strong if picked else Style()),
            role,
            (f"{figure(row.activation):>7}{figure(row.push):>7}", ink.quiet),
            (f"{figure(row.value):>7}", pull),
            self._bar(row.value, pull),
        )

    def _bar(self, value: float, style: Style) -> Text:
        if self._half < 2:
            return Text()
        filled = "■" * round(abs(value) / self._largest * self._half)
        against, towards = ("", filled) if value > 0 else (filled, "")
        left = f" {against:>{self._half}}"
        return Text.assemble((left, style), ("│", self._ink.faint), (towards, style))


class Neurons(Canvas, can_focus=True):
    BINDINGS = [
        Binding("up", "screen.pick(-1)", show=False),
        Binding("down", "screen.pick(1)", show=False),
        Binding("enter,space", "screen.light", show=False),
    ]
    _top = 0

    def titles(self) -> tuple[str, str]:
        names, picked = [row.name for row in self.view.contributions], self.view.picked
        if picked not in names or picked is None:
            return "Neurons", ""
        place = f"{names.index(picked) + 1} of {len(names)}"
        return "Neurons", f"{place} · lit" if self.view.lit else f"{place} · j k pick · l light"

    def draw(self, width: int, height: int) -> list[Text]:
        inspection, rows, ink = self.view.inspection, self.view.contributions, self.ink
        if not (inspection and rows):
            return [line for text in self._absence() for line in self.paragraph(text, width)]
        names, picked = [row.name for row in rows], self.view.picked
        at = names.index(picked) if picked in names and picked else 0
        self._top = max(0, at - height + 2, min(self._top, at, len(rows) - height + 1))
        table = NeuronTable(rows, width, ink)
        lines = [table.heading()]
        for row in rows[self._top : self._top + height - 1]:
            lines.append(
                line := fitted(table.line(row, inspection.edits, row.name == picked), width)
            )
            if row.name == picked:
                line.stylize(ink.row)
        return lines

    def on_click(self, event: events.Click) -> None:
        rows, offset = self.view.contributions, event.get_content_offset(self)
        if offset and offset.y and (number := self._top + offset.y - 1) < len(rows):
            name = rows[number].name
            self.view.lit = not (self.view.lit and name == self.view.picked)
            self.view.pick(name)
            self.post_message(self.Changed())

    async def on_mouse_scroll_down(self) -> None:
        await self.run_action("screen.pick(1)")

    async def on_mouse_scroll_up(self) -> None:
        await self.run_action("screen.pick(-1)")

    def _absence(self) -> list[Text]:
        inspection, ink = self.view.inspection, self.ink
        if inspection is None or inspection.setup.circuit:
            return [Text("Each neuron's pull on that decision appears here.", ink.quiet)]
        model = one_line(inspection.setup.model)
        return [
            Text("No circuit, so no dial. To mine one:"),
            Text(f"emdash-guard mine --model {model} --out circuit.yaml", ink.warm),
            Text(
                "Then add --circuit circuit.yaml. Meanwhile, o lists a token's strongest neurons."
            ),
        ]
