"""A response, wrapped into lines as it arrives, with each token coloured by its reading."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len, chop_cells
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding

from emdash_guard.dial.inspection import InspectedPassage, Token
from emdash_guard.dial.opening import steps
from emdash_guard.report.blocks import counted, printable
from emdash_tui.formatting import NEWLINE, ColourScheme, Scale, described, noun, one_line
from emdash_tui.session import Session
from emdash_tui.widgets.canvas import Canvas, bar

# Terminals disagree on the width of joined emoji, so each joiner is shown as a symbol.
_STAND_INS = str.maketrans({"\t": "    ", "\u200d": "◌", "\ufe0f": "◌"})


@dataclass(frozen=True)
class Piece:
    text: str
    tokens: range
    """The positions of its tokens. A character can be split across several."""


class Wrapping:
    """Wraps tokens into lines. `catch_up` places those that arrived since its last call."""

    def __init__(self, tokens: Sequence[Token], width: int) -> None:
        self.tokens, self.width = tokens, width
        self.lines: list[list[Piece]] = [[]]
        self._line_of: dict[int, int] = {}
        self._placed = 0
        self._used = 0

    def catch_up(self) -> None:
        for index in range(self._placed, len(self.tokens)):
            token = self.tokens[index]
            text = one_line(token.label) if token.phase == "markup" else printable(token.text)
            if text:
                self._place(text.translate(_STAND_INS), range(self._placed, index + 1))
                self._placed = index + 1

    def line_of(self, position: int) -> int:
        return self._line_of.get(position, len(self.lines) - 1)

    def column_of(self, position: int) -> int:
        line = self.lines[self.line_of(position)]
        return sum(cell_len(piece.text) for piece in line if piece.tokens.stop <= position)

    def token_at(self, line: int, column: int) -> int:
        """The position of the token nearest to this line and column."""
        nearest = len(self.tokens) - 1
        for piece in self.lines[max(0, min(line, len(self.lines) - 1))]:
            nearest, column = piece.tokens.start, column - cell_len(piece.text)
            if column < 0:
                break
        return nearest

    def _place(self, text: str, tokens: range) -> None:
        *ended, rest = text.split("\n")
        for part in ended:
            self._add(part + NEWLINE, tokens)
            self._break([])
        if rest:
            self._add(rest, tokens)

    def _add(self, text: str, tokens: range) -> None:
        for part in chop_cells(text, self.width) if cell_len(text) > self.width else [text]:
            piece = Piece(part, tokens)
            if self._used + cell_len(part) <= self.width:
                self._append(piece)
            else:
                self._break(self._last_word(piece))

    def _last_word(self, newest: Piece) -> list[Piece]:
        """Remove the word that `newest` ends from the line, unless it is longer than a line."""
        line = [*self.lines[-1], newest]
        start = next((i for i in range(len(line) - 1, 0, -1) if _starts_word(line, i)), 0)
        if not start or sum(cell_len(piece.text) for piece in line[start:]) > self.width:
            return [newest]
        del self.lines[-1][start:]
        return line[start:]

    def _break(self, carried: list[Piece]) -> None:
        left = self.lines[-1]
        self.lines.append([])
        self._used = 0
        for number, piece in enumerate(carried):
            for position in piece.tokens if left and left[-1].tokens != piece.tokens else ():
                self._line_of.pop(position, None)
            trimmed = piece.text if number else piece.text.removeprefix(" ") or piece.text
            self._append(replace(piece, text=trimmed))

    def _append(self, piece: Piece) -> None:
        self.lines[-1].append(piece)
        self._used += cell_len(piece.text)
        for position in piece.tokens:
            self._line_of.setdefault(position, len(self.lines) - 1)


def _starts_word(line: list[Piece], index: int) -> bool:
    first = line[index].text[0]
    return first == " " or cell_len(first) == 2 or line[index - 1].text[-1] in " —"


class ResponsePanel(Canvas, can_focus=True):
    BINDINGS = [
        Binding("up", "line(-1)", show=False),
        Binding("down", "line(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
    ]

    def __init__(self, session: Session, *, before: bool) -> None:
        super().__init__(session, id="before" if before else "after")
        self._before = before
        self._wrapping = Wrapping((), 0)
        self._top = 0
        self._shown: tuple[int, int] | None = None
        self._painted: dict[tuple[int, int, int], Text] = {}
        self._painted_for: tuple[object, ...] = ()
        self._counted: tuple[object, ...] = ()
        self._counts = ""

    @property
    def passage(self) -> InspectedPassage | None:
        return self.view.side(self._before)

    def titles(self) -> tuple[str, str]:
        inspection, passage = self.view.inspection, self.passage
        if not (inspection and passage):
            return "", ""
        name = self.view.origin or "Response"
        if inspection.before:
            name = "Before" if self._before else "After"
            if self.view.compares:
                name += " · base model" if self._before else " · adapter"
        key = (passage.tokens, len(passage.tokens), self.view.measured, self.view.habit)
        if self._counted != key:
            self._counted = key
            self._counts = (
                _habit_counts(passage, self.view.habit)
                if self.view.compares
                else _counts(passage, inspection.setup.marker)
            )
        return " · ".join([name, *described(passage.edits)]), self._counts

    def draw(self, width: int, height: int) -> list[Text]:
        scale, passage, colours = self.view.scale, self.passage, self.colours
        if not (scale and passage):
            return [
                line
                for text in _welcome(self.session, colours)
                for line in self.paragraph(text, width)
            ]
        wrapping = self._wrapped(width)
        self._scroll(wrapping, height)
        if self._painted_for != (look := (wrapping, scale, colours, self.view.measured)):
            self._painted_for, self._painted = look, {}
        cursor = self.view.position if self.view.on_before == self._before else -1
        painted = {}
        for number, pieces in enumerate(wrapping.lines[self._top : self._top + height], self._top):
            here = pieces and pieces[0].tokens.start <= cursor < pieces[-1].tokens.stop
            key = (number, len(pieces), cursor if here else -1)
            painted[key] = self._painted.get(key) or _line(pieces, passage, cursor, scale, colours)
        self._painted = painted
        return list(painted.values())

    def action_line(self, step: int) -> None:
        wrapping, position = self._wrapped(self.size.width), self.view.position
        line = wrapping.line_of(position) + step
        target = wrapping.token_at(line, wrapping.column_of(position))
        # One token can span lines, as a paragraph break does.
        self._move_to(position + (1 if step > 0 else -1) if target == position else target)

    def action_page(self, step: int) -> None:
        self.action_line(step * self.size.height)

    def on_focus(self) -> None:
        self.view.on_before = self._before
        self.post_message(self.Changed())

    def on_mouse_down(self, event: events.MouseEvent) -> None:
        if self.passage and (offset := event.get_content_offset(self)) is not None:
            self.view.on_before = self._before
            self._move_to(self._wrapped(self.size.width).token_at(self._top + offset.y, offset.x))

    def on_mouse_move(self, event: events.MouseMove) -> None:
        if event.button:
            self.on_mouse_down(event)

    def on_mouse_scroll_down(self) -> None:
        self._top += 1
        self.redraw()

    def on_mouse_scroll_up(self) -> None:
        self._top -= 1
        self.redraw()

    def _move_to(self, position: int) -> None:
        if self.passage:
            self.view.move_to(position)
            self.post_message(self.Changed())

    def _wrapped(self, width: int) -> Wrapping:
        tokens = self.passage.tokens if self.passage else ()
        if self._wrapping.tokens is not tokens or self._wrapping.width != width:
            self._wrapping, self._shown = Wrapping(tokens, width), None
        self._wrapping.catch_up()
        return self._wrapping

    def _scroll(self, wrapping: Wrapping, height: int) -> None:
        """Scroll to the cursor if it has moved. Otherwise keep the mouse wheel's position."""
        if self._shown != (self.view.position, height):
            self._shown = (self.view.position, height)
            line, margin = wrapping.line_of(self.view.position), int(height > 3)
            self._top = max(line + margin - height + 1, min(self._top, line - margin))
        self._top = max(0, min(self._top, len(wrapping.lines) - height))


def _line(
    pieces: list[Piece], passage: InspectedPassage, cursor: int, scale: Scale, colours: ColourScheme
) -> Text:
    line = Text()
    for piece in pieces:
        token = passage.tokens[piece.tokens.start]
        style = colours.of_token(scale, token)
        if token.phase != "answer":
            style = colours.quiet if token.phase == "markup" else style + Style(italic=True)
        line.append(piece.text, colours.cursor if cursor in piece.tokens else style)
    return line


def _counts(passage: InspectedPassage, marker: str) -> str:
    marks = counted(sum(token.wrote == "mark" for token in passage.tokens), noun(marker))
    marks += f" of {one_line(marker)}" if noun(marker) == "mark" else ""
    misses = sum(token.near_miss for token in passage.tokens)
    return f"{marks} · {counted(misses, 'near miss')}" if misses else marks


def _habit_counts(passage: InspectedPassage, habit: str | None) -> str:
    if not passage.is_compared:
        return "not measured yet"
    readings = (item for token in passage.tokens for item in token.habits.items())
    marks = counted(sum(one.marks for name, one in readings if habit in (None, name)), "mark")
    return f"{marks} of {one_line(habit)}" if habit else marks


def _welcome(session: Session, colours: ColourScheme) -> list[Text]:
    """What the panel shows before there is a response."""
    model = one_line(session.options.model) if session.options else ""
    if session.load_problem:
        return [
            Text(f"✗ Cannot inspect {model}", colours.hot + colours.strong.without_color),
            Text(printable(session.load_problem)),
            Text("ctrl+q quits.", colours.quiet),
        ]
    if (step := session.loading_step) is not None and session.options:
        names = steps(session.options)
        progress = bar((step + 0.5) / len(names), 24, colours.cool, colours)
        return [
            Text(f"Loading {model}", colours.strong),
            Text.assemble(progress, f"  {step + 1}/{len(names)} {names[step]}"),
            Text(one_line(session.loading_note), colours.quiet),
            Text("Type a prompt meanwhile. It runs as soon as the model is ready.", colours.quiet),
        ]
    keys = (("enter", "answer the prompt"), ("ctrl+t", "paste text"), ("ctrl+o", "open a run"))
    shown = keys[:1] if session.is_remote else keys
    question = "Why was that mark written, and what would have stopped it?"
    if session.view.compares:
        question = "What does the adapter change? It and its base model will both answer."
    return [
        Text(question, colours.strong),
        Text(),
        Text("   ").join(Text.assemble((key, colours.warm), " ", does) for key, does in shown),
    ]
