"""The app: starting it, what it opens and saves, its themes, and its command palette."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rich.text import Text
from textual import on
from textual.app import App, SystemCommand
from textual.binding import Binding
from textual.screen import Screen
from tqdm import tqdm

from emdash_guard.dial.inspection import Inspection, InspectOptions
from emdash_guard.dial.opening import Opened, RunFolder, RunTest, open_path
from emdash_guard.errors import EmdashError, InputError
from emdash_guard.report.blocks import counted, printable
from emdash_tui import dialogs
from emdash_tui.dialogs import Help, PasteDialog, PathDialog, Picker, SettingsDialog
from emdash_tui.formatting import DARK, LIGHT, one_line
from emdash_tui.main_screen import MainScreen
from emdash_tui.session import Call, Session
from emdash_tui.widgets.header import PromptBox

_ANY_PROMPT = "Write a few lines."


class InspectApp(App[None]):
    TITLE = "emdash-guard inspect"
    CSS_PATH = "app.tcss"
    BINDINGS = [
        Binding("ctrl+t,p", "paste", show=False, tooltip="Paste a text to read"),
        Binding("ctrl+o", "open", show=False, tooltip="Open a run or inspection"),
        Binding("right_square_bracket", "turn(1)", show=False, tooltip="Next response of the run"),
        Binding(
            "left_square_bracket", "turn(-1)", show=False, tooltip="Previous response of the run"
        ),
        Binding("t", "tests", show=False, tooltip="Choose a test of the run"),
        Binding("e", "settings", show=False, tooltip="Change the sampling settings"),
        Binding("s,ctrl+s", "save", show=False, tooltip="Save the inspection"),
        Binding("c", "save_circuit", show=False, tooltip="Save the circuit"),
        Binding("x", "save_screen", show=False, tooltip="Save the screen as SVG"),
        Binding("d", "flip_theme", show=False, tooltip="Switch to dark or light"),
        Binding("question_mark,f1", "help", "Help", tooltip="Help"),
        Binding("q", "quit", show=False, tooltip="Quit"),
    ]

    def __init__(
        self, options: InspectOptions | None, opened: Opened | None = None, prompt: str = ""
    ) -> None:
        super().__init__()
        self.session = Session(options, partial(self.call_later, self._apply), self._show_error)
        self.main = MainScreen(self.session)
        self._opened, self._prompt = opened, prompt
        self._run: RunFolder | None = None
        self._place: tuple[RunTest, int] | None = None
        for theme in (DARK, LIGHT):
            self.register_theme(theme)
        self.theme = DARK.name

    async def on_mount(self) -> None:
        await self.push_screen(self.main)
        self.theme_changed_signal.subscribe(self, lambda _: self.main.redraw())
        self.session.load()
        self.main.prompt_box.show(self._prompt)
        if self._opened is not None:
            self._apply(partial(self._open, self._opened))
        elif self._prompt:
            self._apply(self.main.action_generate)

    def on_unmount(self) -> None:
        self.session.jobs.close(patience=0)

    async def run_action(self, action: Any, *args: Any, **kwargs: Any) -> bool:
        """Run an action, show its error if it raises one, and redraw the screen."""
        try:
            return await super().run_action(action, *args, **kwargs)
        except EmdashError as error:
            self._show_error(str(error))
            return True
        finally:
            self.main.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self.main.offers(action)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for owner, binding in self._commands():
            run = partial(self.run_action, binding.action, owner)
            yield SystemCommand(binding.tooltip, f"Key: {self._key(binding)}", run)
        yield SystemCommand("Theme", "Choose any of Textual's themes", self.action_change_theme)

    def action_help(self) -> None:
        keys = [(self._key(binding), binding.tooltip) for _, binding in self._commands()]
        self.push_screen(Help(keys, self.main.after.colours, self.session.view.compares))

    def action_flip_theme(self) -> None:
        self.theme = (LIGHT if self.current_theme.dark else DARK).name

    def action_save(self) -> None:
        dialogs.ask_to_save_inspection(self, self.session.view.inspection)

    def action_save_circuit(self) -> None:
        dialogs.ask_to_save_circuit(self, self.session.view.inspection)

    def action_save_screen(self) -> None:
        dialogs.ask_to_save_screen(self)

    def action_open(self) -> None:
        def use(path: Path) -> None:
            self._open(open_path(path))
            self.main.redraw()

        note = "A run folder, a saved inspection, or a .txt or .md file to read."
        self.push_screen(PathDialog("Open", note, "", use))

    def action_paste(self, text: str = "") -> None:
        self.session.require_weights("Reading a text")
        self.clear_notifications()  # a notification would hide the dialog's key hints
        dialog = PasteDialog(text, self.main.prompt_box.prompt or _ANY_PROMPT)
        self.push_screen(dialog, self._when_answered(lambda given: self._read(*given)))

    def action_settings(self) -> None:
        if (options := self.session.options) is None:
            raise InputError("That needs the model. Start inspect again with --model.")
        turns = passage.request.messages if (passage := self.session.view.passage) else ()
        shown = next((turn.content for turn in turns if turn.role == "system"), "")
        system = shown if options.system is None else options.system
        dialog = SettingsDialog(options.sampling.temperature, options.seed, system)
        self.push_screen(dialog, self._when_answered(lambda to: self.session.change_settings(*to)))

    def action_tests(self) -> None:
        if self._run is None:
            raise InputError("No run is open. ctrl+o opens one.")
        choices = [
            (Text(f"{_verdict(test)} · {counted(len(test.responses), 'response')}"), test)
            for test in self._run.tests
        ]
        picker = Picker(
            "The run's tests", Text("] and [ step through a test's responses."), choices
        )
        self.push_screen(picker, self._when_answered(lambda test: self._turn_to(test, 0)))

    def action_turn(self, step: int) -> None:
        if self._place is None:
            raise InputError("No run is open. ctrl+o opens one.")
        test, number = self._place
        self._turn_to(test, (number + step) % len(test.responses))

    @on(PromptBox.Pasted)
    def _pasted(self, event: PromptBox.Pasted) -> None:
        self._apply(partial(self.action_paste, event.text))

    def _open(self, opened: Opened) -> None:
        if isinstance(opened, Inspection):
            self.session.jobs.cancel()
            self.session.view.open(opened)
            self.main.begin(opened.passage.request.prompt if opened.passage else "")
        elif isinstance(opened, RunFolder):
            self._turn_to(opened.tests[0], 0)
            self._run = opened
        else:
            self._read(opened, self.main.prompt_box.prompt or _ANY_PROMPT)

    def _read(self, text: str, prompt: str) -> None:
        self.session.read(text, prompt, "Given text")
        self.main.begin(prompt)

    def _turn_to(self, test: RunTest, number: int) -> None:
        recorded = test.responses[number]
        origin = f"{_verdict(test)} · [ {number + 1} of {len(test.responses)} ]"
        self.session.read(recorded.answer, recorded, origin)
        self._place = (test, number)
        self.main.begin(recorded.request.prompt)

    def _when_answered(self, use: Callable[[Any], None]) -> Callable[[Any], None]:
        return lambda answer: self._apply(partial(use, answer)) if answer else None

    def _apply(self, call: Call) -> None:
        try:
            call()
        except EmdashError as error:
            self._show_error(str(error))
        self.main.redraw()

    def _show_error(self, message: str) -> None:
        self.notify(printable(message), severity="error", timeout=8, markup=False)

    def _commands(self) -> Iterator[tuple[Any, Binding]]:
        for owner in (self.main, self):
            for binding in owner.BINDINGS:
                if not (isinstance(binding, Binding) and binding.tooltip):
                    continue
                if self.main.offers(binding.action.partition("(")[0]):
                    yield owner, binding

    def _key(self, binding: Binding) -> str:
        return self.get_key_display(binding.with_key(binding.key.partition(",")[0]))


def _verdict(test: RunTest) -> str:
    return f"{'✓' if test.passed else '✗'} {one_line(test.name)}"


def launch(options: InspectOptions | None, opened: Opened | None, prompt: str) -> None:
    # tqdm may need the real stderr to create its lock, so do that before the app takes stderr over.
    tqdm.get_lock()
    app = InspectApp(options, opened, prompt)
    app.run()
    if not app.session.jobs.close():
        # A download or a load cannot be interrupted, and a normal exit would crash while one runs.
        sys.stdout.flush()
        os._exit(app.return_code or 0)
    sys.exit(app.return_code)
