"""The questions that the app asks."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.validation import Integer, Number
from textual.widget import Widget
from textual.widgets import Input, Label, OptionList, TextArea

from emdash_guard.dial.inspection import Contribution
from emdash_guard.errors import EmdashError
from emdash_guard.report.blocks import printable
from emdash_guard.steering.steering import UNSTEERED
from emdash_tui.colours import Ink
from emdash_tui.widgets.neurons import NeuronTable
from emdash_tui.wording import NEWLINE, one_line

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


class OutsiderPicker(Picker[Contribution]):
    def __init__(self, outsiders: list[Contribution], ink: Ink) -> None:
        table = NeuronTable(outsiders, 66, ink)
        choices = [(table.line(row, UNSTEERED), row) for row in outsiders]
        super().__init__("Add a neuron: the strongest at this token", table.heading(), choices)


class PathDialog(Dialog[None]):
    """Stays open, with the reason, until `use` takes the path."""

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
    """Answers with a text, and the prompt that it is to be read as the response to."""

    AUTO_FOCUS = "TextArea"
    BINDINGS = [Binding("ctrl+r", "read", show=False)]

    def __init__(self, text: str, prompt: str) -> None:
        self._text = TextArea(printable(text), compact=True, placeholder="Paste or type the text")
        self._prompt = Input(one_line(prompt), compact=True)
        note = Label("Read as the response to this prompt, which bears on every reading:")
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
        super().__init__("What is written next", "enter confirms", *body)
        self.add_class("-form")

    @on(Input.Submitted)
    def _submitted(self) -> None:
        fields = self._fields.values()
        if wrong := [f for f in fields if (found := f.validate(f.value)) and not found.is_valid]:
            wrong[0].focus()
            return
        temperature, seed, system = (field.value for field in fields)
        self.dismiss((float(temperature), int(seed), system.replace(NEWLINE, "\n").strip()))
