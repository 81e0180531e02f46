"""The app's dialogs: the questions that it asks, saving files, and the help screen."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from rich.table import Table
from rich.text import Text
from textual import on
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.validation import Integer, Number
from textual.widget import Widget
from textual.widgets import Input, Label, OptionList, Static, TextArea

from emdash_guard.dial.editing import edited_circuit
from emdash_guard.dial.inspection import Contribution, Inspection, save_inspection
from emdash_guard.errors import EmdashError, InputError
from emdash_guard.files import write_file
from emdash_guard.report.blocks import counted, printable
from emdash_guard.steering.circuit import save_circuit
from emdash_guard.steering.steering import UNSTEERED
from emdash_tui.formatting import NEWLINE, ColourScheme, HabitScale, Scale, one_line
from emdash_tui.widgets.panels import NeuronTable

Answer = TypeVar("Answer")


class Dialog(ModalScreen[Answer]):
    DEFAULT_CLASSES = "dialog"
    BINDINGS = [Binding("escape", "dismiss", show=False)]

    def __init__(self, title: str, keys: str, *body: Widget) -> None:
        super().__init__()
        self._box = Vertical(*body, id="box")
        self._box.border_title, self._box.border_subtitle = title, f"{keys} · esc closes"

    def compose(self) -> ComposeResult:
        yield self._box


class Picker(Dialog[Answer]):
    def __init__(self, title: str, note: Text, choices: Sequence[tuple[Text, Answer]]) -> None:
        lines = OptionList(*(line for line, _ in choices), compact=True)
        super().__init__(title, "enter picks", Label(note), lines)
        self._answers = [answer for _, answer in choices]

    @on(OptionList.OptionSelected)
    def _picked(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(self._answers[event.option_index])


class NeuronPicker(Picker[Contribution]):
    def __init__(self, other_neurons: list[Contribution], colours: ColourScheme) -> None:
        table = NeuronTable(other_neurons, 66, colours)
        choices = [(table.line(row, UNSTEERED), row) for row in other_neurons]
        super().__init__("Add one of the strongest neurons at this token", table.heading(), choices)


class PathDialog(Dialog[None]):
    """Asks for a path. If `use` rejects it, the dialog stays open and shows the reason."""

    def __init__(self, title: str, note: str, path: str, use: Callable[[Path], None]) -> None:
        self._note = Label(note, markup=False)
        super().__init__(title, "enter confirms", self._note, Input(path, compact=True))
        self._use = use

    @on(Input.Submitted)
    def _submitted(self, event: Input.Submitted) -> None:
        if typed := event.value.strip().strip("'\""):
            try:
                path = Path(typed).expanduser()
                if self._may_use(path):
                    self._use(path)
                    self.dismiss()
            except (EmdashError, OSError, RuntimeError) as error:  # RuntimeError: an unknown ~user
                self._warn(str(error))

    def _may_use(self, path: Path) -> bool:
        return True

    def _warn(self, message: str) -> None:
        self._note.update(printable(message))
        self._note.add_class("-warning")


class SaveDialog(PathDialog):
    _confirmed: Path | None = None

    def _may_use(self, path: Path) -> bool:
        if path.is_file() and path != self._confirmed:
            self._confirmed = path
            self._warn(f"{path} exists. Press enter again to replace it.")
            return False
        return True


class PasteDialog(Dialog[tuple[str, str]]):
    """Asks for a text, and for the prompt that the text is to be read as a response to."""

    AUTO_FOCUS = "TextArea"
    BINDINGS = [Binding("ctrl+r", "read", show=False)]

    def __init__(self, text: str, prompt: str) -> None:
        self._text = TextArea(printable(text), compact=True, placeholder="Paste or type the text")
        self._prompt = Input(one_line(prompt), compact=True)
        note = Label("The text is read as the answer to this prompt, which affects the readings:")
        super().__init__("Read a text", "ctrl+r reads it", self._text, note, self._prompt)

    @on(Input.Submitted)
    def action_read(self) -> None:
        text, prompt = self._text.text.strip(), self._prompt.value.replace(NEWLINE, "\n").strip()
        if text and prompt:
            self.dismiss((text, prompt))
        else:
            (self._prompt if text else self._text).focus()


class SettingsDialog(Dialog[tuple[float, int, str]]):
    def __init__(self, temperature: float, seed: int, system: str) -> None:
        self._fields = {
            "Temperature, from 0 (greedy) to 100": Input(
                f"{temperature:g}", validators=Number(0, 100), compact=True
            ),
            "Seed, a whole number": Input(str(seed), validators=Integer(), compact=True),
            "System prompt": Input(one_line(system), compact=True),
        }
        body = (part for name, field in self._fields.items() for part in (Label(name), field))
        super().__init__("Settings for the next response", "enter confirms", *body)
        self.add_class("-form")

    @on(Input.Submitted)
    def _submitted(self) -> None:
        fields = self._fields.values()
        if wrong := [f for f in fields if (found := f.validate(f.value)) and not found.is_valid]:
            wrong[0].focus()
            return
        temperature, seed, system = (field.value for field in fields)
        self.dismiss((float(temperature), int(seed), system.replace(NEWLINE, "\n").strip()))


# Saving an inspection, a circuit or the screen.


def ask_to_save_inspection(app: App[None], inspection: Inspection | None) -> None:
    if not (inspection and inspection.passage):
        raise InputError("There is no response to save yet.")
    save = partial(save_inspection, inspection)
    _ask(app, "the inspection", "It opens again without the model.", "inspection.json", save)


def screen_svg(app: App[None]) -> str:
    """The screen as SVG, without the rules that would make a viewer download a font."""
    svg = re.sub(r"(?m)^ *@font-face \{[^}]*\}\n", "", app.export_screenshot(simplify=True))
    return svg.replace("<svg ", '<svg xml:space="preserve" ', 1)


def ask_to_save_screen(app: App[None]) -> None:
    save = partial(write_file, text=screen_svg(app))
    _ask(app, "the screen", "It is saved as SVG, without this dialog.", "inspect.svg", save)


def ask_to_save_circuit(app: App[None], inspection: Inspection | None) -> None:
    if not (inspection and inspection.setup.neurons):
        raise InputError("There is no neuron to save. Move to a token and press o to add one.")
    setup, edits = inspection.setup, inspection.edits

    def ask_for_path(names: tuple[str, ...] | None) -> None:
        if names:
            note = f"emdash-guard serve --circuit FILE will steer {counted(len(names), 'neuron')}."
            save = partial(save_circuit, edited_circuit(setup, names, edits))
            _ask(app, "the circuit", note, "edited-circuit.yaml", save)

    every, edited = tuple(setup.neurons), tuple(map(str, edits.edit.neurons))
    if len(edited) in (0, len(every)):
        ask_for_path(every)
        return
    choices = [
        (Text(f"Only what is edited now: {counted(len(edited), 'neuron')}"), edited),
        (Text(f"Everything listed: {counted(len(every), 'neuron')}"), every),
    ]
    note = Text("Serving a circuit steers every neuron in it. Which should it hold?")
    app.push_screen(Picker("Save the circuit", note, choices), ask_for_path)


def _ask(app: App[None], what: str, note: str, name: str, save: Callable[[Path], None]) -> None:
    def use(path: Path) -> None:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Add a file name, such as {name}.")
        save(path)
        app.notify(f"Saved {one_line(str(path))}", markup=False)

    app.push_screen(SaveDialog(f"Save {what}", note, name, use))


# The help screen.

_MOVING = [
    ("←→↑↓", "Move over tokens, or click"),
    ("end", "Follow the newest token"),
    ("j k", "Pick a {}, or click"),
    ("tab", "Next panel"),
    ("esc", "Stop the model, or go back"),
    ("^p", "Command palette"),
]
_TERMS = {
    "mark": "One occurrence of the habit, such as an em dash.",
    "contrast": "What the model would write in place of the mark. For a dash it is a comma, and "
    "for a word it is any other token.",
    "dial": "How active the circuit is. It is about 1 where the model usually writes the mark, "
    "and 0 where it writes the contrast. It is read at the position before the token, and before "
    "any neuron is muted or scaled.",
    "pale": "A token is pale if neither the mark nor the contrast was likely there. The dial's "
    "thresholds do not apply to it.",
    "near miss": "A token that was written where the mark had a probability of 10% or more.",
    "activ.": "The neuron's activation at this token.",
    "push": "How much one unit of activation favours the mark over the contrast.",
    "effect": "How much the neuron favours the mark here. It is the push, times the difference "
    "between the activation and its usual value at the contrast.",
    "boost": "A neuron that makes the mark more likely when it fires.",
    "brake": "A neuron that makes the mark less likely when it fires. When it stops firing, its "
    "effect is in favour of the mark.",
}
_ADAPTER_TERMS = {
    "mark": "One occurrence of a habit, such as an em dash or a stock phrase.",
    "P": "An estimate of the chance of a mark at this token, before the temperature is applied. "
    "Both models read the same text up to the cursor, whichever of them wrote it.",
    "how": "Each of a model's 20 likeliest next tokens counts if the text would gain a mark by "
    "ending with it. A token that is a mark by itself always counts, and so does the opening sign "
    "of bold or a list item. Where a mark of several tokens is written, P includes the chance of "
    "the rest of that very mark.",
    "limit": "A mark of several tokens that was not written is seen only at its last token, so P "
    "can be too low. One answer proves little: the evaluate command counts the marks in many.",
    "near miss": "A token that is no mark, where P is 10% or more for either model.",
}


class Help(Dialog[None]):
    BINDINGS = [Binding("question_mark,f1,q", "dismiss", show=False)]

    def __init__(
        self, keys: Sequence[tuple[str, str]], colours: ColourScheme, compares: bool
    ) -> None:
        picked = "habit" if compares else "neuron"
        moving = [(key, does.format(picked)) for key, does in _MOVING]
        parts = [Static(_keys([*moving, *keys], colours)), Static(_terms(colours, compares))]
        shown = [Static(_legend(colours, compares)), *parts[:: -1 if compares else 1]]
        below = "the keys" if compares else "a glossary"
        super().__init__("Help", f"↓ for {below}", VerticalScroll(*shown))


def _legend(colours: ColourScheme, compares: bool) -> Text:
    scale = Scale("dial", "dial", 1, 2, 3)
    zones = [(" mark unlikely ", 0.7), (" uncertain ", 1.5), (" mark likely ", 3)]
    if compares:
        scale = HabitScale.of(None)
        zones = [(" P under 10% ", 0.07), (" near miss ", 0.3), (" mark ", 1)]
    swatches = [Text(name, colours.heat(scale, value)) for name, value in zones]
    return Text(" ").join([Text("Tokens:"), *swatches, Text(" cursor ", colours.cursor)])


def _keys(keys: Sequence[tuple[str, str]], colours: ColourScheme) -> Table:
    table, half = Table.grid(padding=(0, 1), expand=True), -(-len(keys) // 2)
    for _ in range(2):
        table.add_column(style=colours.warm, justify="right", no_wrap=True)
        table.add_column(ratio=1)
    for row in range(half):
        table.add_row(*(Text(cell) for pair in keys[row::half] for cell in pair))
    return table


def _terms(colours: ColourScheme, compares: bool) -> Table:
    table = Table.grid(padding=(0, 1))
    table.add_column(style=colours.strong, justify="right", no_wrap=True)
    for term, meaning in (_ADAPTER_TERMS if compares else _TERMS).items():
        table.add_row(term, meaning)
    return table
