"""The decision on the token under the cursor: the gauge, the probabilities and the alternatives."""

from rich.style import Style
from rich.text import Text

from emdash_guard.dial.inspection import Alternative, Setup, Token
from emdash_tui.colours import dial_scale
from emdash_tui.widgets.canvas import Canvas, fitted, spread
from emdash_tui.widgets.gauge import Gauge, bar
from emdash_tui.wording import noun, percent, spelled, symbol

_WITH_LABELS, _ROOMY = 8, 14


class DecisionPanel(Canvas):
    def titles(self) -> tuple[str, str]:
        view, token = self.view, self.view.token
        if not (token and view.passage):
            return "Token", ""
        note = "following" if view.following else ""
        if token.near_miss:
            guarded = view.passage.edits.guard and token.p_mark_sampled == 0
            note = "near miss, under the guard" if guarded else "near miss"
        place = f"{view.position + 1:,} of {len(view.tokens):,}"
        return f"Token {place} “{spelled(token.label)}”", note

    def draw(self, width: int, height: int) -> list[Text]:
        inspection, token, ink = self.view.inspection, self.view.token, self.ink
        if not (inspection and token):
            hint = "The dial reading and the probabilities that decided each token appear here."
            return self.paragraph(Text(hint, ink.quiet), width)
        setup, twin, gap = inspection.setup, self.view.twin, [Text()] * (height >= _ROOMY)
        lines = [*self._gauge(setup, token, twin, width), *gap] if setup.has_dial else []
        if height < _WITH_LABELS:
            del lines[3:]
        marks = (("p_mark", setup.marker, ink.hot), ("p_contrast", setup.contrast, ink.cool))
        for field, marker, style in marks:
            figures = Text(f" {percent(getattr(token, field)):>5}", ink.strong)
            if twin:
                figures.append(f" {self._other} {percent(getattr(twin, field)):>5}", ink.quiet)
            name = Text(f"P({symbol(marker)}) ".ljust(4 + len(symbol(setup.contrast))))
            room = width - name.cell_len - figures.cell_len
            lines.append(Text.assemble(name, bar(getattr(token, field), room, style, ink), figures))
        if gap or not setup.has_dial:
            lines += [*gap, Text("likeliest tokens", ink.quiet)]
        return lines + self._alternatives(token, width, height - len(lines))

    @property
    def _other(self) -> str:
        return "now" if self.view.on_before else "was"

    def _gauge(self, setup: Setup, token: Token, twin: Token | None, width: int) -> list[Text]:
        ink, scale, reading = self.ink, dial_scale(setup), token.dial or 0.0
        gauge, style, mark = Gauge(scale, width, ink), ink.of(scale, reading), noun(setup.marker)
        verdict = (f"{mark} unlikely", "either way", f"{mark} likely")[scale.zone(reading)]
        if not scale.calibrated:
            verdict, style = "no thresholds", ink.quiet
        elif not token.at_break:
            verdict, style = "no break in play", ink.quiet
        elif (passage := self.view.passage) and passage.edits.neurons:
            verdict = "read before muting"
        heading = Text.assemble("dial ", (f"{reading:z.2f}", style + Style(bold=True)))
        needles = [(reading, gauge.pointer(reading, "▼"), ink.strong)]
        if twin and twin.dial is not None:
            needles.insert(0, (twin.dial, "▽", ink.quiet))
        return [
            spread(heading, Text(verdict, style), width),
            gauge.marks(needles),
            gauge.track("━━━", "╋"),
            gauge.labels(),
        ]

    def _alternatives(self, token: Token, width: int, rows: int) -> list[Text]:
        """Two to a line where there are few lines."""
        if rows >= 5:
            return [self._alternative(token, other, width) for other in token.alternatives[:rows]]
        cells = [self._alternative(token, other, (width - 2) // 2) for other in token.alternatives]
        return [Text("  ").join(cells[row : 2 * rows : rows]) for row in range(rows)]

    def _alternative(self, token: Token, alternative: Alternative, width: int) -> Text:
        ink, chosen = self.ink, alternative.label == token.label
        style = ink.strong if chosen else ink.quiet
        name = Text(f"{'▸' if chosen else ' '} {spelled(alternative.label)}", style)
        share = Text(f" {percent(alternative.probability):>5}", style)
        if width < 30:
            return Text.assemble(fitted(name, width - share.cell_len), share)
        meter = bar(alternative.probability, width - 17 - share.cell_len, style, ink)
        return Text.assemble(fitted(name, 16), " ", meter, share)
