"""The one thread on which the model works."""

import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import Thread

from emdash_guard.errors import EmdashError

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
