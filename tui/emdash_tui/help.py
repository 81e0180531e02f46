"""The help screen."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.widgets import Static

from emdash_tui.colours import Ink, Scale
from emdash_tui.dialogs import Dialog

_MOVING = [
    ("←→↑↓", "Move over tokens, or click"),
    ("end", "Follow the newest token"),
    ("j k", "Pick a neuron, or click"),
    ("tab", "Next panel"),
    ("esc", "Stop the model, or go back"),
    ("^p", "Command palette"),
]
_TERMS = {
    "dial": "The circuit's neurons, averaged: 1 where the model chose the mark, 0 where it "
    "chose a comma or, against a word, anything else. It is read one position before the token, "
    "and before any neuron is muted or scaled.",
    "pale": "A token at which neither mark was in play. The thresholds do not apply there.",
    "near miss": "A token written where the mark had a probability of 10% or more.",
    "act": "The neuron's activation.",
    "push": "How far one unit of it moves the output towards the mark and from its contrast.",
    "contr": "Its contribution: push × (activation − its usual activation at the contrast).",
    "accel": "Firing, it pulls towards the mark.",
    "brake": "Firing, it holds the mark back. A brake that lets go contributes to the mark.",
}


class Help(Dialog[None]):
    BINDINGS = [Binding("question_mark,f1,q", "dismiss", show=False)]

    def __init__(self, keys: Sequence[tuple[str, str]], ink: Ink) -> None:
        parts = (Static(_legend(ink)), Static(_keys([*_MOVING, *keys], ink)), Static(_terms(ink)))
        super().__init__("Help", "↓ for the terms", VerticalScroll(*parts))


def _legend(ink: Ink) -> Text:
    scale = Scale("dial", "dial", 1, 2, 3)
    zones = ((" mark unlikely ", 0.7), (" either way ", 1.5), (" mark likely ", 3))
    swatches = [Text(name, ink.heat(scale, value)) for name, value in zones]
    return Text(" ").join([Text("Tokens:"), *swatches, Text(" cursor ", ink.cursor)])


def _keys(keys: Sequence[tuple[str, str]], ink: Ink) -> Table:
    table, half = Table.grid(padding=(0, 1), expand=True), -(-len(keys) // 2)
    for _ in range(2):
        table.add_column(style=ink.warm, justify="right", no_wrap=True)
        table.add_column(ratio=1)
    for row in range(half):
        table.add_row(*(Text(cell) for pair in keys[row::half] for cell in pair))
    return table


def _terms(ink: Ink) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style=ink.strong, justify="right", no_wrap=True)
    for term, meaning in _TERMS.items():
        table.add_row(term, meaning)
    return table
