"""Answering requests from a backend, each at most once."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from emdash_guard.backends.base import Backend, RequestError
from emdash_guard.backends.digests import request_key
from emdash_guard.backends.exchange import Request, Response
from emdash_guard.errors import BackendError, EmdashError
from emdash_guard.runs.cache import ResponseCache

Progress = Callable[[int, int], None]


class Responder:
    """Shares responses between the tests of a run and, where it is safe, between runs."""

    def __init__(self, backend: Backend, cache_dir: Path | None = None) -> None:
        self.backend = backend
        self.generated = 0
        """Distinct responses that the backend gave."""
        self.reused = 0
        """Distinct responses that came from an earlier run's cache."""
        self._cache_dir = cache_dir or user_cache_path("emdash-guard")
        self._cache: ResponseCache | None = None
        self._known: dict[str, Response] = {}
        self._failure: EmdashError | None = None
        self._started = time.time()

    def respond(
        self, requests: Sequence[Request], progress: Progress | None = None
    ) -> list[Response]:
        """The responses in order. `progress` hears how many distinct ones are done, of how many."""
        keys = [self._key(request) for request in requests]
        distinct = dict(zip(keys, requests, strict=True))
        missing = {key: request for key, request in distinct.items() if key not in self._known}
        if missing:
            with self._remembering_failure():
                self._fetch(missing, len(distinct), progress or (lambda done, total: None))
        elif progress:
            progress(len(distinct), len(distinct))
        return [self._known[key] for key in keys]

    def close(self) -> None:
        self.backend.close()
        if self._cache:
            self._cache.close()
            self._cache = None

    def _key(self, request: Request) -> str:
        key = request_key(request)
        # Recorded rows are separate samples even under a decoding that would repeat itself.
        return key if self.backend.samples_held(request) is None else f"{key}/{request.sample}"

    def _fetch(self, missing: dict[str, Request], total: int, progress: Progress) -> None:
        shelf = self.backend.shelf()
        if shelf is not None:
            self._cache = self._cache or ResponseCache(self._cache_dir)
            if self.backend.identity() is not None:
                stored = self._cache.get(shelf, missing)
                self._known |= stored
                self.reused += len(stored)
        keys = [key for key in missing if key not in self._known]
        done = total - len(keys)
        progress(done, total)
        if not keys:
            return
        finished = self.backend.generate([missing[key] for key in keys])
        try:
            for position, response in finished:
                self._keep(shelf, keys[position], response)
                done += 1
                progress(done, total)
        finally:
            if isinstance(finished, Generator):
                finished.close()
        if any(key not in self._known for key in keys):
            raise BackendError(f"The {self.backend.name} backend left requests unanswered.")

    def _keep(self, shelf: str | None, key: str, response: Response) -> None:
        self._known[key] = response
        self.generated += 1
        if shelf is None or self._cache is None:
            return
        if self.generated == 1 and self.backend.identity() is None:
            # Resuming this run must not mix in what other weights said at the same address.
            self._cache.discard(shelf, before=self._started)
        self._cache.put(shelf, key, response)

    @contextmanager
    def _remembering_failure(self) -> Iterator[None]:
        """A model that failed to load, or a dead server, is not tried again for every test."""
        if self._failure is not None:
            raise self._failure.with_traceback(None)
        try:
            yield
        except RequestError:
            raise
        except EmdashError as error:
            self._failure = error
            raise
