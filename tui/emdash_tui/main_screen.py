"""The main screen: its layout, and the keys that move, edit and regenerate."""

from textual import events, on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.screen import Screen
from textual.widgets import Footer, Input, Label

from emdash_guard.dial import editing
from emdash_guard.dial.inspection import Contribution
from emdash_guard.errors import InputError
from emdash_guard.steering.circuit import CircuitNeuron
from emdash_guard.steering.steering import Steering
from emdash_tui.dialogs import NeuronPicker
from emdash_tui.session import Session
from emdash_tui.widgets.canvas import Canvas
from emdash_tui.widgets.habits import Habits, HabitTrace, Likeliest, Meaning
from emdash_tui.widgets.header import EXAMPLE, PromptBox, StatusBar
from emdash_tui.widgets.panels import DecisionPanel, Instructions, Neurons
from emdash_tui.widgets.response import ResponsePanel
from emdash_tui.widgets.trace import Trace

_FACTORS = (-1.0, 0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0)
_NEURON_ACTIONS = {
    *("pick", "light", "mute", "apply_all", "scale", "restore", "restore_all", "guard"),
    *("drop_before", "instruct", "other_neurons", "save_circuit"),
}
"""The actions that do not apply to an adapter beside its base model."""


class MainScreen(Screen[None]):
    """A key with a tooltip is also in the command palette and on the help screen."""

    AUTO_FOCUS = "#prompt"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (150, "-wide")]
    VERTICAL_BREAKPOINTS = [(0, "-short"), (34, "-tall")]
    BINDINGS = [
        Binding("left", "step(-1)", show=False),
        Binding("right", "step(1)", show=False),
        Binding("home", "start", show=False),
        Binding("end", "follow", show=False),
        Binding("j", "pick(1)", show=False),
        Binding("k", "pick(-1)", show=False),
        Binding("j", "pick_habit(1)", "Habit"),
        Binding("k", "pick_habit(-1)", show=False),
        Binding("a", "other_answer", "Other answer", tooltip="Move to the other answer"),
        Binding("escape", "back", show=False),
        Binding("slash", "prompt", "Prompt", tooltip="Type a prompt"),
        Binding("n", "jump(1)", "Next", tooltip="Next mark or near miss"),
        Binding("N", "jump(-1)", show=False, tooltip="Previous mark or near miss"),
        Binding("l", "light", show=False, tooltip="Colour tokens by the neuron"),
        Binding("m", "mute", "Mute", tooltip="Mute or unmute the neuron"),
        Binding("M", "apply_all", "Circuit", tooltip="Apply the whole circuit"),
        Binding("plus,equals_sign", "scale(1)", show=False, tooltip="Scale the neuron up"),
        Binding("minus", "scale(-1)", show=False, tooltip="Scale the neuron down"),
        Binding("u", "restore", show=False, tooltip="Restore the neuron"),
        Binding("U", "restore_all", show=False, tooltip="Restore every neuron"),
        Binding("g", "guard", "Guard", tooltip="Guard: off, ban, redirect"),
        Binding("r", "regenerate", "Regenerate", tooltip="Regenerate from the cursor"),
        Binding("b", "drop_before", show=False, tooltip="Close the “before” side"),
        Binding("i", "instruct", "Instruct", tooltip="Replay with other instructions"),
        Binding("o", "other_neurons", "Add", tooltip="Add another neuron"),
    ]

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.view = session, session.view
        self.prompt_box = PromptBox()
        self.before, self.after = (
            ResponsePanel(session, before=True),
            ResponsePanel(session, before=False),
        )
        self._own = Input(placeholder="your own instruction, then enter", compact=True, id="own")
        self._on_before = False

    def compose(self) -> ComposeResult:
        yield StatusBar(self.session)
        yield Horizontal(Label("❯"), self.prompt_box, id="prompt-line")
        yield Horizontal(self.before, self.after, id="responses")
        yield Trace(self.session, id="trace")
        yield HabitTrace(self.session)
        with Horizontal(id="panels"):
            yield DecisionPanel(self.session)
            yield Neurons(self.session)
            with Vertical(id="instructing") as panel:
                panel.border_title = "Same sentence, other instructions"
                yield Instructions(self.session)
                yield self._own
        with Horizontal(id="habit-panels"):
            yield Habits(self.session)
            yield Likeliest(self.session)
        yield Meaning(self.session)
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self.set_interval(0.1, self._spin)

    @on(Canvas.Changed)
    def redraw(self) -> None:
        view = self.view
        self.before.display = view.side(before=True) is not None
        self.query_one("#trace").display = bool(view.tokens) and not view.compares
        self.query_one(HabitTrace).display = bool(view.tokens) and view.compares
        if view.compares != self.has_class("-adapter"):
            self.set_class(view.compares, "-adapter")
            self.refresh_bindings()
        # The cursor changes sides by itself, as the base and then the adapter answer.
        if self._on_before != view.on_before:
            self._on_before = view.on_before
            if isinstance(self.focused, ResponsePanel):
                self.set_focus(self._side)
        for canvas in self.query(Canvas):
            canvas.redraw()

    @on(Input.Submitted, "#prompt")
    async def _prompt_submitted(self) -> None:
        await self.app.run_action("generate", self)

    @on(Input.Submitted, "#own")
    async def _instruction_submitted(self) -> None:
        await self.app.run_action("replay", self)

    def on_paste(self, event: events.Paste) -> None:
        self.post_message(PromptBox.Pasted("\n".join(event.text.splitlines())))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Hide `/` from the footer while an input has the focus, since it would just be typed."""
        return self.offers(action) and not (action == "prompt" and isinstance(self.focused, Input))

    def offers(self, action: str) -> bool:
        """Whether the action applies to the kind of inspection that is shown."""
        if action in ("pick_habit", "other_answer"):
            return self.view.compares
        return not (self.view.compares and action in _NEURON_ACTIONS)

    def action_generate(self) -> None:
        prompt = self.prompt_box.prompt or EXAMPLE
        self.session.generate(prompt)
        self.begin(prompt)

    def begin(self, prompt: str) -> None:
        """Show this prompt, and move the focus to its new response."""
        self.prompt_box.show(prompt)
        self.remove_class("-instructing")
        self.redraw()
        self.set_focus(self._side if self.view.compares else self.after)

    def action_prompt(self) -> None:
        self.prompt_box.focus()

    def action_back(self) -> None:
        if not self.session.jobs.cancel():
            self.view.highlighted = False
            self.remove_class("-instructing")
            self._side.focus()

    def action_step(self, step: int) -> None:
        self.view.move_to(self.view.position + step)

    def action_start(self) -> None:
        self.view.move_to(0)

    def action_follow(self) -> None:
        self.view.move_to(None)

    def action_jump(self, step: int) -> None:
        if not self.view.jump(step):
            self.notify("This response has no mark and no near miss.")

    def action_pick(self, step: int) -> None:
        names = [row.name for row in self.view.contributions]
        if (picked := self.view.picked) and picked in names:
            self.view.pick(names[max(0, min(names.index(picked) + step, len(names) - 1))])

    def action_pick_habit(self, step: int) -> None:
        choices = self.view.habit_choices
        self.view.habit = choices[(choices.index(self.view.habit) + step) % len(choices)]

    def action_other_answer(self) -> None:
        if self.view.side(not self.view.on_before):
            self.view.on_before = not self.view.on_before

    def action_light(self) -> None:
        self._neuron()
        self.view.highlighted = not self.view.highlighted

    def action_mute(self) -> None:
        if self.session.is_remote:  # a server applies the whole circuit, or none of it
            (self.action_restore_all if self.view.steering.edit else self.action_apply_all)()
        elif (entry := self._neuron()).neuron in self.view.steering.edit.clamps:
            self.action_restore()
        else:
            self.view.steering = editing.mute(self.view.steering, [entry])

    def action_apply_all(self) -> None:
        if inspection := self.view.inspection:
            inspection.edits = editing.apply_all(inspection.edits, inspection.setup)

    def action_restore(self) -> None:
        self.session.require_weights("Editing one neuron")
        self.view.steering = editing.scale(self.view.steering, self._neuron().neuron, 1)

    def action_restore_all(self) -> None:
        self.view.steering = Steering(guard=self.view.steering.guard)

    def action_scale(self, step: int) -> None:
        self.session.require_weights("Editing one neuron")
        neuron, now = self._neuron().neuron, self.view.steering
        factor = now.edit.scales.get(neuron, 0.0 if neuron in now.edit.clamps else 1.0)
        further = (other for other in _FACTORS[::step] if (other - factor) * step > 0)
        self.view.steering = editing.scale(now, neuron, next(further, factor))

    def action_guard(self) -> None:
        self.view.steering = editing.next_guard(self.view.steering)

    def action_regenerate(self) -> None:
        self.session.regenerate()
        self.remove_class("-instructing")
        (self._side if self.view.compares else self.after).focus()

    def action_drop_before(self) -> None:
        if inspection := self.view.inspection:
            inspection.before, self.view.on_before = None, False
            self.after.focus()

    def action_instruct(self) -> None:
        """Without the model, this shows the comparison that was saved."""
        inspection = self.view.inspection
        if self.session.options:
            self.action_replay()
        elif not (inspection and inspection.comparison):
            raise InputError("No replay was saved. To make one, start inspect again with --model.")
        self.add_class("-instructing")
        self.call_after_refresh(self._own.focus)

    def action_replay(self) -> None:
        self.session.compare(self._own.value)

    def action_other_neurons(self) -> None:
        def offer(other_neurons: list[Contribution]) -> None:
            self.app.push_screen(NeuronPicker(other_neurons, self.after.colours), add)

        def add(chosen: Contribution | None) -> None:
            if chosen:
                self.session.add(chosen)

        self.session.find_other_neurons(offer)

    @property
    def _side(self) -> ResponsePanel:
        return self.before if self.view.on_before else self.after

    def _neuron(self) -> CircuitNeuron:
        """The picked neuron, which stays picked from now on."""
        if not (self.view.inspection and (name := self.view.picked)):
            raise InputError("There is no neuron to pick. Move to a token and press o to add one.")
        self.view.pick(name)
        return self.view.inspection.setup.neurons[name]

    def _spin(self) -> None:
        if self.session.jobs.pending:
            self.query_one(StatusBar).redraw()
