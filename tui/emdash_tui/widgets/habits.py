"""The panels that compare an adapter with its base model, always on the same text."""

from collections.abc import Sequence
from dataclasses import replace

from rich.text import Text
from textual import events
from textual.binding import Binding

from emdash_guard.dial.inspection import Alternative, InspectedPassage, Token
from emdash_guard.report.blocks import counted
from emdash_tui.formatting import MODELS, ColourScheme, HabitScale, one_line, percent, spelled
from emdash_tui.widgets.canvas import Canvas, bar, fitted
from emdash_tui.widgets.trace import Trace, bars

_NUMBERS = 7 + 6 + 8 + 8
_ROOM_FOR_BARS = 12
_LONGEST_NAME = 24
_MEANING = (
    "P estimates the chance of a mark at this token. It adds up the likeliest next tokens that "
    "would make one, and the rest of a mark that is written here. ? says more.",
    "P: the chance that a likely next token makes a mark, or that the mark written here follows. "
    "? says more.",
    "P: the chance that a likely token makes a mark, or the written mark follows.",
)


class HabitTrace(Trace):
    """One chart for each model, of a habit's probability along the answer under the cursor."""

    GUTTER = 9

    def titles(self) -> tuple[str, str]:
        habit = one_line(self.view.habit or "the likeliest habit")
        text = "base model's answer" if self.view.on_before else "adapter's answer"
        if self.view.side(before=True) is None:
            text = "text"
        legend = "from 0 to 100%  ▲ cursor  ● mark  ? near miss"
        return f"P of {habit}, as each model reads the {text}", legend

    def draw(self, width: int, height: int) -> list[Text]:
        scale, tokens = self.view.scale, self.view.tokens
        if not (isinstance(scale, HabitScale) and tokens):
            return []
        room, lines = width - self.GUTTER, []
        if room < 1 or not tokens[-1].other_model:
            note = "The probabilities appear once both models have read this text."
            return self.paragraph(Text(note, self.colours.quiet), width)
        self._step = self._bar_width(room, len(tokens))
        scales = [replace(scale, model=model) for model in MODELS]
        if self._drawn != (key := (tokens, len(tokens), self.view.measured, scale, room)):
            self._drawn = key
            self._bars, *self._charts = (
                bars(tokens, one, room, len(tokens)) for one in (scale, *scales)
            )
        feet = self._feet(scale, height)
        rows = max(1, (height - len(feet)) // 2)
        for model, chart in zip(MODELS, self._charts, strict=True):
            for row in reversed(range(rows)):
                label = model if row == 0 else ""
                lines.append(self._row(scale, chart, (), label, row, rows, room))
        return [*[Text()] * (height - len(lines) - len(feet)), *lines, *feet]


class Habits(Canvas, can_focus=True):
    """Each habit's marks in the two answers, and its probability at the cursor."""

    BINDINGS = [
        Binding("up", "screen.pick_habit(-1)", show=False),
        Binding("down", "screen.pick_habit(1)", show=False),
    ]
    _top = 0
    _counted: tuple[object, ...] = ()
    _marks: Sequence[dict[str, int] | None] = ()

    def titles(self) -> tuple[str, str]:
        view = self.view
        if not view.compares:
            return "", ""
        count = len(view.habit_choices) - 1
        place = f"{view.habit_choices.index(view.habit)} of {count}"
        return "Habits", f"{place if view.habit else counted(count, 'habit')} · j k pick"

    def draw(self, width: int, height: int) -> list[Text]:
        view, colours, choices = self.view, self.colours, self.view.habit_choices
        if not view.compares:
            return []
        sides = [view.side(before=True), view.side(before=False)]
        if self._counted != (key := (*(side and side.tokens for side in sides), view.measured)):
            self._counted, self._marks = key, [_marks(side) for side in sides]
        longest = max(len(one_line(name or "all habits")) for name in choices)
        names = max(6, min(longest, _LONGEST_NAME, width - _NUMBERS - 1))
        meter = (width - names - _NUMBERS - 1) // 2
        meter *= meter >= _ROOM_FOR_BARS // 2
        heading = f" {'marks':>{names}}{'before':>7}{'after':>6}"
        if sides[0] is None:  # a given text, which neither model wrote
            heading = f" {'marks':>{names + 7 + 6}}"
        heading += f"{'P base':>8}{'':{meter}}{'adapter':>8}"
        at = choices.index(view.habit)
        self._top = max(0, at - height + 2, min(self._top, at, len(choices) - height + 1))
        lines = [Text(heading, colours.quiet)]
        for habit in choices[self._top : self._top + height - 1]:
            lines.append(line := fitted(self._line(habit, names, meter), width))
            if habit == view.habit:
                line.stylize(colours.row)
        return lines

    def on_click(self, event: events.Click) -> None:
        choices, offset = self.view.habit_choices, event.get_content_offset(self)
        if offset and offset.y and (number := self._top + offset.y - 1) < len(choices):
            self.view.habit = choices[number]
            self.post_message(self.Changed())

    async def on_mouse_scroll_down(self) -> None:
        await self.run_action("screen.pick_habit(1)")

    async def on_mouse_scroll_up(self) -> None:
        await self.run_action("screen.pick_habit(-1)")

    def _line(self, habit: str | None, names: int, meter: int) -> Text:
        colours, token, picked = self.colours, self.view.token, habit == self.view.habit
        name = Text(one_line(habit or "all habits"), colours.strong if picked else "")
        line = Text.assemble(("▸" if picked else " ", colours.strong), fitted(name, names))
        for marks, room in zip(self._marks, (7, 6), strict=True):
            count = marks and (marks.get(habit, 0) if habit else sum(marks.values()))
            style = colours.hot if count else colours.quiet
            line.append(f"{'' if marks is None else count or 0:>{room}}", style)
        if not (habit and token and (reading := token.habits.get(habit))):
            return line
        scale = HabitScale.of(habit)
        for probability in (reading.base, reading.adapter):
            style = colours.of(scale, probability)
            line.append(f"{percent(probability):>8}", style)
            if meter:
                line.append(" ").append(bar(probability, meter - 1, style, colours))
        return line


def _marks(passage: InspectedPassage | None) -> dict[str, int] | None:
    """The number of marks by habit, or None if they have not been found yet."""
    if not (passage and passage.is_compared):
        return None
    marks: dict[str, int] = {}
    for token in passage.tokens:
        for name, reading in token.habits.items():
            marks[name] = marks.get(name, 0) + reading.marks
    return marks


class Likeliest(Canvas):
    """Each model's likeliest tokens at the cursor."""

    def titles(self) -> tuple[str, str]:
        view, token = self.view, self.view.token
        if not (token and view.compares):
            return "Token", ""
        note = "not in the answer" if token.other_model and not token.habits else ""
        return f"Token {view.position + 1:,} of {len(view.tokens):,} “{spelled(token.label)}”", note

    def draw(self, width: int, height: int) -> list[Text]:
        token, colours = self.view.token, self.colours
        if not (token and self.view.compares):
            return []
        readings = [token, token.other_model][:: 1 if self.view.on_before else -1]
        half, columns = (width - 1) // 2, []
        for model, reading in zip(MODELS, readings, strict=True):
            listed = []
            if reading:
                written = Alternative(label=token.label, probability=reading.probability)
                listed = list(reading.alternatives[: height - 1])
                if all(one.label != token.label for one in listed):
                    listed[max(0, height - 2) :] = [written]
            cells = [Text(f" {model}", colours.quiet)]
            cells += [_cell(one, token, half, colours) for one in listed]
            columns.append([fitted(cell, half) for cell in cells + [Text()] * height][:height])
        return [Text(" ").join(row) for row in zip(*columns, strict=True)]


def _cell(alternative: Alternative, token: Token, width: int, colours: ColourScheme) -> Text:
    written = alternative.label == token.label
    style = colours.strong if written else colours.quiet
    share = f" {percent(alternative.probability):>4}"
    name = Text(f"{'▸' if written else ' '}{spelled(alternative.label)}", style)
    return Text.assemble(fitted(name, min(width - len(share), 22 - len(share))), (share, style))


class Meaning(Canvas):
    """One line that says what a habit's probability is, as fully as there is room for."""

    def draw(self, width: int, height: int) -> list[Text]:
        meaning = next((text for text in _MEANING if len(text) <= width), _MEANING[-1])
        return [fitted(Text(meaning, self.colours.quiet), width)]
