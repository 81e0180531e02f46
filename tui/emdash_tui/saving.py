"""The dialogs that save an inspection, a circuit and the screen."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.text import Text
from textual.app import App

from emdash_guard.dial.editing import edited_circuit
from emdash_guard.dial.inspection import Inspection, save_inspection
from emdash_guard.errors import InputError
from emdash_guard.files import write_file
from emdash_guard.report.blocks import counted
from emdash_guard.steering.circuit import save_circuit
from emdash_tui.dialogs import Picker, SaveDialog
from emdash_tui.wording import one_line


def ask_to_save_inspection(app: App[None], inspection: Inspection | None) -> None:
    if not (inspection and inspection.passage):
        raise InputError("There is no response to save yet.")
    save = partial(save_inspection, inspection)
    _ask(app, "the inspection", "It opens again without the model.", "inspection.json", save)


def screen_svg(app: App[None]) -> str:
    """Without the rules by which a viewer would fetch a font from the web."""
    svg = re.sub(r"(?m)^ *@font-face \{[^}]*\}\n", "", app.export_screenshot(simplify=True))
    return svg.replace("<svg ", '<svg xml:space="preserve" ', 1)


def ask_to_save_screen(app: App[None]) -> None:
    save = partial(write_file, text=screen_svg(app))
    _ask(app, "the screen", "As SVG, without this dialog.", "inspect.svg", save)


def ask_to_save_circuit(app: App[None], inspection: Inspection | None) -> None:
    if not (inspection and inspection.setup.neurons):
        raise InputError("There is no neuron to save. At a token, o lists some to add.")
    setup, edits = inspection.setup, inspection.edits

    def ask_for_path(names: tuple[str, ...] | None) -> None:
        if names:
            note = f"emdash-guard serve --circuit FILE will steer {counted(len(names), 'neuron')}."
            save = partial(save_circuit, edited_circuit(setup, names, edits))
            _ask(app, "the circuit", note, "edited-circuit.yaml", save)

    every, edited = tuple(setup.neurons), tuple(map(str, edits.neurons))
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
