"""Answering requests from a backend, each at most once."""

import time
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from platformdirs import user_cache_path

from emdash_guard.backends.base import Backend, CapError, Spending
from emdash_guard.backends.cache import Journal, ResponseCache
from emdash_guard.errors import BackendError, EmdashError, RequestError
from emdash_guard.markers.reasoning import ASIDE_TAGS, split_reply
from emdash_guard.model.digests import effective, request_key
from emdash_guard.model.request import Request, Response

Progress = Callable[[int, int], None]


class ResponseGenerator:
    """Shares responses between the tests of a run and, where it is safe, between runs."""

    def __init__(
        self, backend: Backend, cache_dir: Path | None = None, cap: int | None = None
    ) -> None:
        self.backend = backend
        self.spending = backend.spending or Spending(cap)
        self.generated = 0
        """Distinct responses that the backend gave."""
        self.reused = 0
        """Distinct responses that came from an earlier run's cache."""
        self._cache_dir = cache_dir or user_cache_path("emdash-guard")
        self._cache: ResponseCache | None = None
        self._known: dict[str, Response] = {}
        self._failure: EmdashError | None = None
        self._started = time.time()
        self._journal: Journal | None = None
        self._has_stored = False
        self._is_stopped = False

    def respond(
        self,
        requests: Sequence[Request],
        progress: Progress | None = None,
        later: Iterable[Request] = (),
    ) -> list[Response]:
        """The responses in order. `progress` hears how many distinct ones are done, of how many.

        `later` are requests that will be made anyway, and may be generated now to fill a batch.
        """
        keys = [self._key(request) for request in requests]
        wanted = dict(zip(keys, requests, strict=True))
        progress = progress or (lambda done, total: None)
        if self._missing(wanted):
            with self._remembering_failure():
                self._recall(wanted)
                self._resume(wanted)
                if fillers := self._fillers(self._missing(wanted), later):
                    # A request that cannot be answered must fail its own test, and no other.
                    with suppress(RequestError):
                        self._generate(wanted | fillers, progress)
                self._generate(wanted, progress)
        else:
            progress(len(wanted), len(wanted))
        return [_without_asides(self._known[key]) for key in keys]

    def unknown(self, requests: Iterable[Request]) -> list[Request]:
        """The distinct ones that the cache does not hold."""
        wanted = {self._key(request): request for request in requests}
        self._recall(wanted)
        return list(self._missing(wanted).values())

    def stop(self) -> None:
        """Note that the run will not reach its end, so that the next one may resume it."""
        self._is_stopped = True

    def close(self) -> None:
        self.backend.close()
        if self._journal:
            self._journal.close(finished=() if self._is_stopped else self._known)
            self._journal = None
        if self._cache:
            self._cache.close()
            self._cache = None

    def _key(self, request: Request) -> str:
        key = request_key(request)
        # Recorded rows are separate samples even under a decoding that would repeat itself.
        return key if self.backend.samples_held(request) is None else f"{key}/{request.sample}"

    def _missing(self, wanted: dict[str, Request]) -> dict[str, Request]:
        return {key: request for key, request in wanted.items() if key not in self._known}

    def _recall(self, wanted: dict[str, Request]) -> None:
        scope = self.backend.cache_scope()
        if scope is not None:
            self._cache = self._cache or ResponseCache(self._cache_dir)
            if self.backend.identity() is not None:
                stored = self._cache.get(scope, self._missing(wanted))
                former = self._former_keys(self._missing(wanted).keys() - stored.keys(), wanted)
                stored |= {former[key]: old for key, old in self._cache.get(scope, former).items()}
                self._known |= stored
                self.reused += len(stored)

    def _former_keys(self, keys: set[str], wanted: dict[str, Request]) -> dict[str, str]:
        """The first release stored no effort for the least. A model with one mode has no other."""
        has_one_mode = bool(keys) and self.backend.describe().get("reasoning_switch") is False
        return {
            request_key(replace(wanted[key], reasoning_effort=None)): key
            for key in keys
            if has_one_mode or wanted[key].reasoning_effort == "none"
        }

    def _resume(self, wanted: dict[str, Request]) -> None:
        """Take over a stopped run's answers, if a few fresh ones show the model to be the same."""
        scope = self.backend.cache_scope()
        if scope is None or self._cache is None or not self.backend.may_change:
            return
        journal = self._journal = self._journal or Journal(self._cache, scope)
        if self.backend.identity() is not None:
            return
        for run in journal.stopped:
            stored = journal.answers(run, self._missing(wanted))
            if stored and run.is_same_model is None:
                fresh = journal.check(run, stored, wanted, self.backend, self._ask)
                for key, response in fresh.items():
                    self._keep(scope, key, response)
            if run.is_same_model:
                taken = {key: old for key, old in stored.items() if key not in self._known}
                self._store(scope, taken)
                self._known |= taken
                self.reused += len(taken)

    def _ask(self, requests: Sequence[Request]) -> list[Response]:
        self.spending.require_room(len(requests))
        finished = dict(self.backend.generate(requests))
        return [finished[position] for position in range(len(requests))]

    def _fillers(self, missing: dict[str, Request], later: Iterable[Request]) -> dict[str, Request]:
        room = self.backend.full_batch - len(missing)
        room = room if self.spending.allows(self.backend.full_batch) else 0
        if not missing or room <= 0:
            return {}
        kinds = set(map(_batch_kind, missing.values()))
        alike = {self._key(r): r for r in later if _batch_kind(r) in kinds}
        self._recall(alike)
        fresh = [key for key in self._missing(alike) if key not in missing]
        return {key: alike[key] for key in fresh[:room]}

    def _generate(self, wanted: dict[str, Request], progress: Progress) -> None:
        keys = list(self._missing(wanted))
        done = len(wanted) - len(keys)
        progress(done, len(wanted))
        if not keys:
            return
        if is_costly := self.backend.samples_held(wanted[keys[0]]) is None:
            # Part of a round would give no verdict, so none of it is sent.
            self.spending.require_room(len(keys))
        scope = self.backend.cache_scope()
        finished = self.backend.generate([wanted[key] for key in keys])
        try:
            for position, response in finished:
                self._keep(scope, keys[position], response)
                if is_costly and self.backend.spending is None:
                    self.spending.requests += 1
                    self.spending.tokens += response.tokens or 0
                done += 1
                progress(done, len(wanted))
        finally:
            if isinstance(finished, Generator):
                finished.close()
        if self._missing(wanted):
            raise BackendError(f"The {self.backend.name} backend left requests unanswered.")

    def _keep(self, scope: str | None, key: str, response: Response) -> None:
        self._known[key] = response
        self.generated += 1
        # A fault may pass, so the next run asks again.
        if scope is not None and not response.fault:
            self._store(scope, {key: response})

    def _store(self, scope: str, responses: dict[str, Response]) -> None:
        if self._cache is None or not responses:
            return
        journal = self._journal if self.backend.identity() is None else None
        with self._cache.transaction():
            if journal and not self._has_stored:
                # Reusing this run must not mix in what other weights said at the same address.
                self._cache.discard(scope, before=self._started)
            for key, response in responses.items():
                self._cache.put(scope, key, response)
                if journal:
                    journal.add(key, response)
        self._has_stored = True

    @contextmanager
    def _remembering_failure(self) -> Iterator[None]:
        """A model that failed to load, or a dead server, is not tried again for every test."""
        if self._failure is not None:
            raise self._failure.with_traceback(None)
        try:
            yield
        except RequestError:  # it is one test's own, and the run goes on
            raise
        except BaseException as error:
            self.stop()
            # After a cap, a later test may need only what is already known.
            if isinstance(error, EmdashError) and not isinstance(error, CapError):
                self._failure = error
            raise


def _without_asides(response: Response) -> Response:
    """A model may think again in mid-answer, or call a tool there. Users see neither."""
    if not any(tag in response.answer for tag in ASIDE_TAGS):
        return response
    split = split_reply(response.answer)
    reasoning = "\n".join(filter(None, [response.reasoning, split.reasoning]))
    return replace(response, answer=split.answer, reasoning=reasoning)


def _batch_kind(request: Request) -> Hashable:
    """Equal for requests that share a batch and take about as long."""
    return effective(request.sampling), request.max_tokens, request.dial and request.dial.digest()
