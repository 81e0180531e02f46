"""The three panels that explain the token under the cursor."""

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding

from emdash_guard.dial.inspection import Alternative, Contribution, InstructionResult, Setup, Token
from emdash_guard.steering.steering import Steering
from emdash_tui.formatting import (
    ColourScheme,
    dial_scale,
    figure,
    noun,
    one_line,
    percent,
    spelled,
    symbol,
)
from emdash_tui.widgets.canvas import Canvas, Gauge, bar, fitted, spread

_WITH_LABELS, _ROOMY = 8, 14


class DecisionPanel(Canvas):
    """The dial, the mark's probability and the likeliest tokens, at the cursor."""

    def titles(self) -> tuple[str, str]:
        view, token = self.view, self.view.token
        if not (token and view.passage):
            return "Token", ""
        note = "following" if view.following else ""
        if token.near_miss:
            guarded = view.passage.edits.guard and token.p_mark_sampled == 0
            note = "near miss, banned by the guard" if guarded else "near miss"
        place = f"{view.position + 1:,} of {len(view.tokens):,}"
        return f"Token {place} “{spelled(token.label)}”", note

    def draw(self, width: int, height: int) -> list[Text]:
        inspection, token, colours = self.view.inspection, self.view.token, self.colours
        if not (inspection and token):
            hint = "The dial reading and the probabilities that decided each token appear here."
            return self.paragraph(Text(hint, colours.quiet), width)
        setup, counterpart, gap = (
            inspection.setup,
            self.view.counterpart,
            [Text()] * (height >= _ROOMY),
        )
        lines = [*self._gauge(setup, token, counterpart, width), *gap] if setup.has_dial else []
        if height < _WITH_LABELS:
            del lines[3:]
        marks = (
            ("p_mark", setup.marker, colours.hot),
            ("p_contrast", setup.contrast, colours.cool),
        )
        for field, marker, style in marks:
            figures = Text(f" {percent(getattr(token, field)):>5}", colours.strong)
            if counterpart:
                figures.append(
                    f" {self._other} {percent(getattr(counterpart, field)):>5}", colours.quiet
                )
            name = Text(f"P({symbol(marker)}) ".ljust(4 + len(symbol(setup.contrast))))
            room = width - name.cell_len - figures.cell_len
            lines.append(
                Text.assemble(name, bar(getattr(token, field), room, style, colours), figures)
            )
        if gap or not setup.has_dial:
            lines += [*gap, Text("likeliest tokens", colours.quiet)]
        return lines + self._alternatives(token, width, height - len(lines))

    @property
    def _other(self) -> str:
        return "now" if self.view.on_before else "was"

    def _gauge(
        self, setup: Setup, token: Token, counterpart: Token | None, width: int
    ) -> list[Text]:
        colours, scale, reading = self.colours, dial_scale(setup), token.dial or 0.0
        gauge, style, mark = (
            Gauge(scale, width, colours),
            colours.of(scale, reading),
            noun(setup.marker),
        )
        verdict = (f"{mark} unlikely", "uncertain", f"{mark} likely")[scale.zone(reading)]
        if not scale.calibrated:
            verdict, style = "no thresholds", colours.quiet
        elif not token.is_choice_point:
            verdict, style = "neither mark likely", colours.quiet
        elif (passage := self.view.passage) and passage.edits.edit:
            verdict = "read before the edits"
        heading = Text.assemble("dial ", (f"{reading:z.2f}", style + Style(bold=True)))
        needles = [(reading, gauge.pointer(reading, "▼"), colours.strong)]
        if counterpart and counterpart.dial is not None:
            needles.insert(0, (counterpart.dial, "▽", colours.quiet))
        return [
            spread(heading, Text(verdict, style), width),
            gauge.marks(needles),
            gauge.track("━━━", "╋"),
            gauge.labels(),
        ]

    def _alternatives(self, token: Token, width: int, rows: int) -> list[Text]:
        """The likeliest tokens, in two columns if the panel is short."""
        if rows >= 5:
            return [self._alternative(token, other, width) for other in token.alternatives[:rows]]
        cells = [self._alternative(token, other, (width - 2) // 2) for other in token.alternatives]
        return [Text("  ").join(cells[row : 2 * rows : rows]) for row in range(rows)]

    def _alternative(self, token: Token, alternative: Alternative, width: int) -> Text:
        colours, chosen = self.colours, alternative.label == token.label
        style = colours.strong if chosen else colours.quiet
        name = Text(f"{'▸' if chosen else ' '} {spelled(alternative.label)}", style)
        share = Text(f" {percent(alternative.probability):>5}", style)
        if width < 30:
            return Text.assemble(fitted(name, width - share.cell_len), share)
        meter = bar(alternative.probability, width - 17 - share.cell_len, style, colours)
        return Text.assemble(fitted(name, 16), " ", meter, share)


_NEURON_NUMBERS = 3 * 7 + 6
_MARGINS = 3


class NeuronTable:
    """Columns for a list of neurons, with bars where there is room."""

    def __init__(self, rows: list[Contribution], width: int, colours: ColourScheme) -> None:
        self._ink = colours
        self._names = max(6, *(len(row.name) for row in rows))
        self._largest = max(abs(row.value) for row in rows) or 1.0
        self._half = max(0, (width - self._names - _NEURON_NUMBERS - _MARGINS) // 2)

    def heading(self) -> Text:
        names = f" {'neuron':<{self._names}} {'role':<5}{'activ.':>7}{'push':>7}{'effect':>7}"
        return Text(names, self._ink.quiet)

    def line(self, row: Contribution, steering: Steering, picked: bool = False) -> Text:
        """One neuron's row. If the neuron is edited, the edit is shown in place of its role."""
        colours, neuron = self._ink, row.entry.neuron
        muted = neuron in steering.edit.clamps
        role = ("brake", colours.cool) if row.is_brake else ("boost", colours.hot)
        if muted or neuron in steering.edit.scales:
            role = ("muted" if muted else f"×{steering.edit.scales[neuron]:<4g}", colours.warm)
        effect_style = colours.quiet if muted else colours.hot if row.value > 0 else colours.cool
        return Text.assemble(
            ("▸" if picked else " ", colours.strong),
            (f"{row.name:<{self._names}} ", colours.strong if picked else Style()),
            role,
            # A factor such as ×-0.85 takes some of the next column's room.
            (f"{figure(row.activation):>{12 - len(role[0])}}{figure(row.push):>7}", colours.quiet),
            (f"{figure(row.value):>7}", effect_style),
            self._bar(row.value, effect_style),
        )

    def _bar(self, value: float, style: Style) -> Text:
        if self._half < 2:
            return Text()
        filled = "■" * round(abs(value) / self._largest * self._half)
        against, towards = ("", filled) if value > 0 else (filled, "")
        left = f" {against:>{self._half}}"
        return Text.assemble((left, style), ("│", self._ink.faint), (towards, style))


class Neurons(Canvas, can_focus=True):
    """The listed neurons at the cursor, the strongest first."""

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
        return (
            "Neurons",
            f"{place} · highlighted"
            if self.view.highlighted
            else f"{place} · j k pick · l highlight",
        )

    def draw(self, width: int, height: int) -> list[Text]:
        inspection, rows, colours = self.view.inspection, self.view.contributions, self.colours
        if not (inspection and rows):
            return [line for text in self._placeholder() for line in self.paragraph(text, width)]
        names, picked = [row.name for row in rows], self.view.picked
        at = names.index(picked) if picked in names and picked else 0
        self._top = max(0, at - height + 2, min(self._top, at, len(rows) - height + 1))
        table = NeuronTable(rows, width, colours)
        lines = [table.heading()]
        for row in rows[self._top : self._top + height - 1]:
            lines.append(
                line := fitted(table.line(row, inspection.edits, row.name == picked), width)
            )
            if row.name == picked:
                line.stylize(colours.row)
        return lines

    def on_click(self, event: events.Click) -> None:
        rows, offset = self.view.contributions, event.get_content_offset(self)
        if offset and offset.y and (number := self._top + offset.y - 1) < len(rows):
            name = rows[number].name
            self.view.highlighted = not (self.view.highlighted and name == self.view.picked)
            self.view.pick(name)
            self.post_message(self.Changed())

    async def on_mouse_scroll_down(self) -> None:
        await self.run_action("screen.pick(1)")

    async def on_mouse_scroll_up(self) -> None:
        await self.run_action("screen.pick(-1)")

    def _placeholder(self) -> list[Text]:
        inspection, colours = self.view.inspection, self.colours
        if inspection is None or inspection.setup.circuit:
            return [Text("Each neuron's effect on the token appears here.", colours.quiet)]
        model = one_line(inspection.setup.model)
        return [
            Text("The dial needs a circuit. To make one:"),
            Text(f"emdash-guard mine --model {model} --out circuit.yaml", colours.warm),
            Text("Then add --circuit circuit.yaml. Or press o for the strongest neurons."),
        ]


_INSTRUCTION_NAMES = 15
_INSTRUCTION_NUMBERS = 20


class Instructions(Canvas):
    """The dial at the end of one half-written sentence, under each of several instructions."""

    _drawn: tuple[object, ...] = ()

    def draw(self, width: int, height: int) -> list[Text]:
        """This does not depend on the cursor, so the last drawing can often be reused."""
        inspection, tokens = self.view.inspection, self.view.tokens
        comparison = inspection.comparison if inspection else None
        key = (comparison, comparison and len(comparison.rows), tokens, width, height, self.colours)
        if self._drawn == key:
            return self._lines
        self._drawn = key
        return self._comparison(width, height)

    def _comparison(self, width: int, height: int) -> list[Text]:
        inspection, colours = self.view.inspection, self.colours
        if not (inspection and (comparison := inspection.comparison)):
            hint = "Press i to see how instructions would change the token at the cursor."
            return self.paragraph(Text(hint, colours.quiet), width)
        setup, rows = inspection.setup, comparison.rows
        gauge = Gauge(
            dial_scale(setup), max(8, width - _INSTRUCTION_NAMES - _INSTRUCTION_NUMBERS), colours
        )
        dial = "dial" if setup.has_dial else ""
        heading = Text(f"{dial:>6}{f'P({symbol(setup.marker)})':>6}  next", colours.quiet)
        roomy = height >= 2 * len(rows) + 5
        lines = [self._sentence(comparison.written, width), *[Text()] * roomy]
        lines.append(Text.assemble(" " * _INSTRUCTION_NAMES, gauge.labels(), heading))
        for row in rows:
            lines.append(self._row(row, gauge))
            if roomy:
                asked = Text(f"  {one_line(row.instruction)}", colours.quiet)
                lines.append(fitted(asked, width))
        return lines + [Text()] * (height > len(lines) + 3) + self._decisions(setup, gauge)

    def _sentence(self, written: str, width: int) -> Text:
        tail = Text(one_line(written[-width:]))
        while tail.cell_len > width - 2:
            tail = Text("…" + tail.plain[2:])
        return tail.append("▌", self.colours.warm)

    def _row(self, row: InstructionResult, gauge: Gauge) -> Text:
        colours, reading = self.colours, row.p_mark if row.dial is None else row.dial
        dial = "" if row.dial is None else f"{row.dial:z.2f}"
        return Text.assemble(
            fitted(Text(one_line(row.name)), _INSTRUCTION_NAMES),
            gauge.track("───", "┼", reading),
            (f"{dial:>6}", colours.of(gauge.scale, reading)),
            (f"{percent(row.p_mark):>6}  ", colours.strong),
            fitted(Text(spelled(row.likeliest)), 6),
        )

    def _decisions(self, setup: Setup, gauge: Gauge) -> list[Text]:
        """Ticks at the readings where the response wrote the mark, and where the contrast."""
        colours, lines = self.colours, []
        sides = (
            ("mark", setup.marker, "╹", colours.hot),
            ("contrast", setup.contrast, "╻", colours.cool),
        )
        for role, marker, tick, style in sides:
            values = [gauge.scale.value(token) for token in self.view.tokens if token.wrote == role]
            if values:
                name = fitted(
                    Text(f"each {symbol(marker)} written", colours.quiet), _INSTRUCTION_NAMES
                )
                lines.append(Text.assemble(name, gauge.marks((v, tick, style) for v in values)))
        return lines
