"""Laying tokens out in lines, as they arrive."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len, chop_cells

from emdash_guard.dial.inspection import Token
from emdash_guard.report.blocks import printable
from emdash_tui.wording import NEWLINE, one_line

# Terminals disagree on the width of joined emoji, so their joiners are shown instead of obeyed.
_STAND_INS = str.maketrans({"\t": "    ", "\u200d": "◌", "\ufe0f": "◌"})


@dataclass(frozen=True)
class Piece:
    text: str
    tokens: range
    """More than one where a character is split across tokens."""


class Wrapping:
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
        """The nearest token to a place."""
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
        """Take off the line the word that `newest` is part of, unless the word fills a line."""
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
