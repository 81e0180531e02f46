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
    Inspection,
    InspectOptions,
    InstructionComparison,
    ReadPassage,
    Setup,
    Token,
    instructions,
)
from emdash_guard.dial.opening import Recorded, load_inspector, require_local
from emdash_guard.dial.remote import NEEDS_THE_WEIGHTS, RemoteInspector
from emdash_guard.errors import EmdashError, InputError
from emdash_guard.model import progress
from emdash_guard.model.request import Request
from emdash_guard.records.prompts import Message
from emdash_tui.formatting import one_line
from emdash_tui.view import View

if TYPE_CHECKING:
    from emdash_guard.dial.inspector import Emit, Inspector

    AnyInspector = Inspector | RemoteInspector

# The one thread on which the model works.

Call = Callable[[], object]


class _Cancelled(Exception):
    pass


class Job:
    def __init__(self, label: str, deliver: Callable[[Call], object], cancellable: bool) -> None:
        self.label, self.cancellable = label, cancellable
        self.started = time.monotonic()
        self.cancelled = False
        self._deliver = deliver

    def post(self, call: Call) -> None:
        """Have the UI thread make this call. A cancelled job ends here."""
        if self.cancelled:
            raise _Cancelled
        self._deliver(lambda: self.cancelled or call())


class Jobs:
    """`deliver` hands a call to the UI thread. Everything but `_work` runs there."""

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
        """Whether there was anything to cancel."""
        stopped = [job for job in self.pending if job.cancellable]
        for job in stopped:
            job.cancelled = True
            self.pending.remove(job)
        return bool(stopped)

    def close(self, patience: float = 1.0) -> bool:
        """Whether the thread has ended."""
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
            except Exception as error:  # torch raises many types, and the user's work must survive
                problem = f"The model failed: {type(error).__name__}: {error}"
            if not job.cancelled:
                self._deliver(partial(self._finish, job, problem))

    def _finish(self, job: Job, problem: str | None) -> None:
        if job in self.pending:
            self.pending.remove(job)
            if problem:
                self._failed(problem)


# What the app asks of the model, and what it does with the answers.


class Session:
    """Called on the UI thread. A method that cannot start raises an InputError."""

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
        self._is_set = False
        """Whether the user has changed the settings, which then hold for a run's responses too."""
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
            passage = ReadPassage(request=self._as_set(model.request(prompt)))
            fresh = self._fresh(model, passage)
            model.generate(fresh.setup, passage, [], self._filling(job, fresh, None))

        self._replace("Writing", work)

    def read(self, text: str, source: str | Recorded, origin: str) -> None:
        """Read text as the response to a prompt, or to a run's request."""
        self.require_weights("Reading a text")

        def work(inspector: "AnyInspector", job: Job) -> None:
            model, title = require_local(inspector, "Reading a text"), origin
            if isinstance(source, str):
                passage = ReadPassage(request=self._as_set(model.request(source)))
            else:
                if source.marker:
                    model = self._inspector = model.for_test(source.marker)
                passage = ReadPassage(request=source.request, instruction=source.instruction)
                if source.fingerprint is None:
                    title += f" · written by {one_line(source.model)}, not by these weights"
                elif source.fingerprint != model.setup.fingerprint:
                    title += " · written by other weights"
            reasoning = "" if isinstance(source, str) else source.reasoning
            fresh = self._fresh(model, passage)
            tokens = model.encode(passage.request, text, reasoning)
            model.read(fresh.setup, passage, tokens, self._filling(job, fresh, None, title))
            job.post(lambda: self.view.go_to_first_mark() if self.view.following else None)

        self._replace("Reading", work)

    def regenerate(self) -> None:
        inspection, source, position = self._at_cursor()
        request = self._as_set(source.request) if self._is_set else source.request
        passage = source.model_copy(
            update={"request": request, "edits": inspection.edits, "tokens": []}
        )
        changes = {"passage": passage, "before": inspection.before or source, "comparison": None}
        fresh, kept = inspection.model_copy(update=changes), source.ids[:position]

        def work(model: "AnyInspector", job: Job) -> None:
            model.generate(fresh.setup, passage, kept, self._filling(job, fresh, position))

        self._replace("Writing", work)

    def change_settings(self, temperature: float, seed: int, system: str | None) -> None:
        """For what is written from now on."""
        if options := self.options:
            sampling = replace(options.sampling, temperature=temperature)
            self.options = replace(options, sampling=sampling, seed=seed, system=system)
            self._is_set = True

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

    def find_outsiders(self, then: Callable[[list[Contribution]], object]) -> None:
        self.require_weights("Ranking other neurons")
        inspection, passage, position = self._at_cursor()
        if self.jobs.pending:
            raise InputError("The model is busy. Wait for it, or press Escape to stop it.")

        def work(model: "Inspector", job: Job) -> None:
            job.post(partial(then, model.outsiders(inspection.setup, passage, position)))

        self._submit_locally("Ranking neurons", work)

    def add(self, outsider: Contribution) -> None:
        inspection, _, _ = self._at_cursor()
        setup, passages = inspection.setup.adding(outsider.entry), inspection.passages

        def adopt(columns: Sequence[list[float]]) -> None:
            for passage, column in zip(passages, columns, strict=True):
                for token, activation in zip(passage.tokens, column, strict=True):
                    token.activations[outsider.name] = activation
            inspection.setup = setup
            self.view.pick(outsider.name)

        def work(model: "Inspector", job: Job) -> None:
            job.post(partial(adopt, [model.activations(setup, p, outsider.name) for p in passages]))

        self._submit_locally(f"Reading {outsider.name}", work)

    def _at_cursor(self) -> tuple[Inspection, ReadPassage, int]:
        self._require_model()
        view = self.view
        if not (view.inspection and view.passage and view.tokens):
            raise InputError("There is no response yet. Type a prompt, or press p to paste text.")
        if self._inspector is None:
            raise InputError("The model is still loading.")
        if not _same_subject(view.inspection.setup, self._inspector.setup):
            made_on = view.inspection.setup.model
            raise InputError(
                f"This inspection is of other weights or marks ({made_on}): read only."
            )
        return view.inspection, view.passage, view.position

    def _as_set(self, request: Request) -> Request:
        if (options := self.options) is None:
            return request
        turns = request.messages
        if options.system is not None and request.format == "chat":
            system = [Message("system", options.system)] * bool(options.system)
            turns = (*system, *(turn for turn in turns if turn.role != "system"))
        return replace(request, messages=turns, sampling=options.sampling, seed=options.seed)

    def _fresh(self, model: "AnyInspector", passage: ReadPassage) -> Inspection:
        """An inspection of a new response, with the neurons and edits of the one on screen."""
        shown = self.view.inspection
        if shown is None or not _same_subject(shown.setup, model.setup):
            shown = _blank(model)
        passage.edits = shown.edits
        return Inspection(setup=shown.setup, edits=shown.edits, passage=passage)

    def _filling(
        self, job: Job, fresh: Inspection, position: int | None, origin: str = ""
    ) -> "Emit":
        """What is on screen stays until the first tokens come, so a failure loses nothing."""
        passage = fresh.passages[-1]

        def take(tokens: list[Token]) -> None:
            if not passage.tokens:
                shown = self.view.inspection
                if shown and shown.setup is fresh.setup:  # edits made while waiting
                    fresh.edits = shown.edits
                self.view.show(fresh, position, origin)
            passage.tokens.extend(tokens)

        return lambda tokens: job.post(partial(take, tokens))

    def _replace(self, label: str, work: Callable[["AnyInspector", Job], None]) -> None:
        self._require_model()
        self.jobs.cancel()
        self._submit(label, work)

    def _submit_locally(self, label: str, work: Callable[["Inspector", Job], None]) -> None:
        self._submit(label, lambda model, job: work(require_local(model, label), job))

    def _submit(self, label: str, work: Callable[["AnyInspector", Job], None]) -> None:
        # Behind a load that failed there is no model, and that failure has been reported.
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
    return Inspection(setup=model.setup, edits=model.usual_edits)


def _same_subject(one: Setup, other: Setup) -> bool:
    keys = ("fingerprint", "shape", "marker", "contrast", "markers")
    return all(getattr(one, key) == getattr(other, key) for key in keys)
