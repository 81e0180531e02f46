"""What the app asks of the model, and the thread on which the model answers."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING

from emdash_guard.dial.inspection import (
    Contribution,
    InspectedPassage,
    Inspection,
    InspectOptions,
    InstructionComparison,
    Setup,
    Token,
    instructions,
)
from emdash_guard.dial.opening import (
    RunResponse,
    generate,
    load_inspector,
    require_local,
    require_neurons,
)
from emdash_guard.dial.remote import NEEDS_THE_WEIGHTS
from emdash_guard.errors import EmdashError, InputError
from emdash_guard.model import progress
from emdash_guard.model.request import Request
from emdash_guard.records.prompts import Message
from emdash_tui.formatting import one_line
from emdash_tui.view import View

if TYPE_CHECKING:
    from emdash_guard.dial.inspector import Emit, Inspector
    from emdash_guard.dial.opening import AnyInspector

Call = Callable[[], object]


class _Cancelled(Exception):
    pass


class Job:
    """One piece of work for the model's thread."""

    def __init__(self, label: str, deliver: Callable[[Call], object], cancellable: bool) -> None:
        self.label, self.cancellable = label, cancellable
        self.started = time.monotonic()
        self.cancelled = False
        self._deliver = deliver

    def post(self, call: Call) -> None:
        """Have the UI thread make this call. If the job was cancelled, this ends it."""
        if self.cancelled:
            raise _Cancelled
        self._deliver(lambda: self.cancelled or call())


class Jobs:
    """Runs jobs one at a time on the model's thread.

    `deliver` hands a call to the UI thread. Every method except `_work` runs on the UI thread.
    """

    def __init__(self, deliver: Callable[[Call], object], failed: Callable[[str], None]) -> None:
        self.pending: list[Job] = []
        self._deliver, self._failed = deliver, failed
        self._queue: SimpleQueue[tuple[Job, Callable[[Job], None]] | None] = SimpleQueue()
        self._thread = Thread(target=self._work, name="model", daemon=True)

    def submit(self, label: str, work: Callable[[Job], None], *, cancellable: bool = True) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self.pending.append(job := Job(label, self._deliver, cancellable))
        self._queue.put((job, work))

    def cancel(self) -> bool:
        """Cancel the jobs that allow it, and return whether there were any."""
        stopped = [job for job in self.pending if job.cancellable]
        for job in stopped:
            job.cancelled = True
            self.pending.remove(job)
        return bool(stopped)

    def close(self, patience: float = 1.0) -> bool:
        """Stop the thread, and return whether it ended within `patience` seconds."""
        self.cancel()
        self._queue.put(None)
        if self._thread.is_alive():
            self._thread.join(patience)
        return not self._thread.is_alive()

    def _work(self) -> None:
        while item := self._queue.get():
            job, work = item
            problem = None
            try:
                if not job.cancelled:
                    work(job)
            except _Cancelled:
                pass
            except EmdashError as error:
                problem = str(error)
            except Exception as error:  # torch raises many types, and none may close the app
                problem = f"The model failed: {type(error).__name__}: {error}"
            if not job.cancelled:
                self._deliver(partial(self._finish, job, problem))

    def _finish(self, job: Job, problem: str | None) -> None:
        if job in self.pending:
            self.pending.remove(job)
            if problem:
                self._failed(problem)


class Session:
    """The app's use of the model. Call it on the UI thread.

    Each method starts a job, or raises an InputError that says why it cannot.
    """

    def __init__(
        self,
        options: InspectOptions | None,
        deliver: Callable[[Call], object],
        failed: Callable[[str], None],
    ) -> None:
        self.options, self._failed = options, failed
        self.view = View()
        self.jobs = Jobs(deliver, self._fail)
        self.loading_step: int | None = None
        self.loading_note = ""
        self._settings_changed = False
        """Once the user changes the settings, they also apply to regenerating a run's response."""
        self.load_problem: str | None = None
        self._inspector: AnyInspector | None = None

    @property
    def is_remote(self) -> bool:
        return bool(self.options and self.options.endpoint)

    def require_weights(self, what: str) -> None:
        if self.is_remote:
            raise InputError(f"{what} {NEEDS_THE_WEIGHTS}")

    def load(self) -> None:
        if (options := self.options) is None:
            return

        def work(job: Job) -> None:
            with progress.listen(lambda line: job.post(partial(self._note, line)), every=0.3):
                self._inspector = load_inspector(
                    options, lambda n: job.post(partial(self._step, n))
                )
            job.post(partial(self._loaded, _blank(self._inspector)))

        self.loading_step = 0
        self.jobs.submit("Loading", work, cancellable=False)

    def generate(self, prompt: str) -> None:
        def work(model: "AnyInspector", job: Job) -> None:
            passage = InspectedPassage(request=self._with_settings(model.request(prompt)))
            fresh = self._fresh(model, passage)
            generate(model, fresh, [], partial(self._token_sink, job, fresh, None, ""))
            if fresh.setup.base:
                job.post(self._go_to_first_mark)

        self._replace("Generating", work)

    def read(self, text: str, source: str | RunResponse, origin: str) -> None:
        """Read text as the response to a prompt, or to a run's request."""
        self.require_weights("Reading a text")

        def work(inspector: "AnyInspector", job: Job) -> None:
            model, title = require_local(inspector, "Reading a text"), origin
            if isinstance(source, str):
                passage = InspectedPassage(request=self._with_settings(model.request(source)))
            else:
                if source.marker:
                    model = self._inspector = model.for_test(source.marker)
                passage = InspectedPassage(request=source.request, instruction=source.instruction)
                if source.fingerprint is None:
                    title += f" · written by {one_line(source.model)}, not by these weights"
                elif source.fingerprint != model.setup.fingerprint:
                    title += " · written by other weights"
            reasoning = "" if isinstance(source, str) else source.reasoning
            fresh = self._fresh(model, passage)
            tokens = model.encode(passage.request, text, reasoning)
            sink = self._token_sink(job, fresh, None, title, passage)
            model.read(fresh.setup, passage, tokens, sink)
            job.post(self._go_to_first_mark)

        self._replace("Reading", work)

    def regenerate(self) -> None:
        inspection, source, position = self._at_cursor()
        request = self._with_settings(source.request) if self._settings_changed else source.request
        passage = source.model_copy(
            update={"request": request, "edits": inspection.edits, "tokens": []}
        )
        changes = {"passage": passage, "before": inspection.before or source, "comparison": None}
        fresh, kept = inspection.model_copy(update=changes), source.ids[:position]

        def work(model: "AnyInspector", job: Job) -> None:
            generate(model, fresh, kept, partial(self._token_sink, job, fresh, position, ""))

        self._replace("Generating", work)

    def change_settings(self, temperature: float, seed: int, system: str | None) -> None:
        """Change the settings of all later responses."""
        if options := self.options:
            sampling = replace(options.sampling, temperature=temperature)
            self.options = replace(options, sampling=sampling, seed=seed, system=system)
            self._settings_changed = True

    def compare(self, own: str) -> None:
        self.require_weights("Replaying under instructions")
        inspection, passage, position = self._at_cursor()
        setup, written = inspection.setup, "".join(t.text for t in passage.tokens[:position])
        comparison = inspection.comparison = InstructionComparison(written=written)

        def work(model: "Inspector", job: Job) -> None:
            for named in instructions(passage, setup.followed, own).items():
                row = model.replay(setup, passage, position, *named)
                job.post(partial(comparison.rows.append, row))

        self._submit_locally("Replaying", work)

    def find_other_neurons(self, then: Callable[[list[Contribution]], object]) -> None:
        self.require_weights("Ranking other neurons")
        inspection, passage, position = self._at_cursor()
        if self.jobs.pending:
            raise InputError("The model is busy. Wait for it, or press Escape to stop it.")

        def work(model: "Inspector", job: Job) -> None:
            job.post(partial(then, model.other_neurons(inspection.setup, passage, position)))

        self._submit_locally("Ranking neurons", work)

    def add(self, other: Contribution) -> None:
        inspection, _, _ = self._at_cursor()
        setup, passages = inspection.setup.adding(other.entry), inspection.passages

        def adopt(columns: Sequence[list[float]]) -> None:
            for passage, column in zip(passages, columns, strict=True):
                for token, activation in zip(passage.tokens, column, strict=True):
                    token.activations[other.name] = activation
            inspection.setup = setup
            self.view.pick(other.name)

        def work(model: "Inspector", job: Job) -> None:
            job.post(partial(adopt, [model.activations(setup, p, other.name) for p in passages]))

        self._submit_locally(f"Reading {other.name}", work)

    def _at_cursor(self) -> tuple[Inspection, InspectedPassage, int]:
        self._require_model()
        view = self.view
        if not (view.inspection and view.passage and view.tokens):
            raise InputError("There is no response yet. Type a prompt, or press p to paste text.")
        if self._inspector is None:
            raise InputError("The model is still loading.")
        if not _same_model_and_marker(view.inspection.setup, self._inspector.setup):
            made_on = view.inspection.setup.model
            raise InputError(
                f"This inspection is read only. It was made on {made_on}, with other weights or "
                "other markers than those that are loaded."
            )
        return view.inspection, view.passage, view.position

    def _with_settings(self, request: Request) -> Request:
        if (options := self.options) is None:
            return request
        turns = request.messages
        if options.system is not None and request.format == "chat":
            system = [Message("system", options.system)] * bool(options.system)
            turns = (*system, *(turn for turn in turns if turn.role != "system"))
        return replace(request, messages=turns, sampling=options.sampling, seed=options.seed)

    def _fresh(self, model: "AnyInspector", passage: InspectedPassage) -> Inspection:
        """An inspection of a new response, with the neurons and edits of the one on screen."""
        shown = self.view.inspection
        if shown is None or not _same_model_and_marker(shown.setup, model.setup):
            shown = _blank(model)
        passage.edits = shown.edits
        return Inspection(setup=shown.setup, edits=shown.edits, passage=passage)

    def _token_sink(
        self,
        job: Job,
        fresh: Inspection,
        position: int | None,
        origin: str,
        passage: InspectedPassage,
    ) -> "Emit":
        """A callback that shows the tokens of one of `fresh`'s passages as they arrive.

        The old response stays on screen until the first token comes, so a failure loses nothing.
        """

        def take(tokens: list[Token]) -> None:
            if (shown := self.view.inspection) is not fresh:
                if shown and shown.setup is fresh.setup:  # edits made while waiting
                    fresh.edits = shown.edits
                self.view.show(fresh, position, origin)
            if not passage.tokens and (self.view.following or passage is fresh.before):
                self.view.on_before = passage is fresh.before
            passage.tokens.extend(tokens)

        return lambda tokens: job.post(partial(take, tokens))

    def _go_to_first_mark(self) -> None:
        if self.view.following:
            self.view.go_to_first_mark()

    def _replace(self, label: str, work: Callable[["AnyInspector", Job], None]) -> None:
        self._require_model()
        self.jobs.cancel()
        self._submit(label, work)

    def _submit_locally(self, label: str, work: Callable[["Inspector", Job], None]) -> None:
        self._submit(label, lambda model, job: work(require_neurons(model, label), job))

    def _submit(self, label: str, work: Callable[["AnyInspector", Job], None]) -> None:
        # If loading failed there is no model, and the user has already been told.
        self.jobs.submit(label, lambda job: work(self._inspector, job) if self._inspector else None)

    def _require_model(self) -> None:
        if self.options is None:
            raise InputError("That needs the model. Start inspect again with --model.")
        if self.load_problem:
            raise InputError(self.load_problem)

    def _step(self, number: int) -> None:
        self.loading_step, self.loading_note = number, ""

    def _note(self, line: str) -> None:
        self.loading_note = line

    def _loaded(self, blank: Inspection) -> None:
        self.loading_step = None
        if self.view.inspection is None:
            self.view.show(blank)

    def _fail(self, problem: str) -> None:
        if self.loading_step is not None:
            self.loading_step, self.load_problem = None, problem
        self._failed(problem)


def _blank(model: "AnyInspector") -> Inspection:
    return Inspection(setup=model.setup, edits=model.default_edits)


def _same_model_and_marker(one: Setup, other: Setup) -> bool:
    keys: tuple[str, ...] = ("fingerprint", "shape", "marker", "contrast", "markers")
    if one.base or other.base:
        keys = ("fingerprint", "habits", "markers")
    return all(getattr(one, key) == getattr(other, key) for key in keys)
