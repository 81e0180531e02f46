"""The one way to get responses: from this run, or else from the cache, or else from a backend.

The gate, mining, `compare` and the studies all use it, so each can reuse what another generated.
"""

import time
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from emdash_guard.backends import migration
from emdash_guard.backends.base import Backend, CapError, Spending
from emdash_guard.backends.cache import Journal, ResponseCache
from emdash_guard.errors import BackendError, EmdashError, RequestError
from emdash_guard.markers.reasoning import ASIDE_TAGS, split_reply
from emdash_guard.model.digests import effective, request_key
from emdash_guard.model.request import Request, Response

Progress = Callable[[int, int], None]


class ResponseGenerator:
    """Generates each response at most once in a run, and shares it between runs if that is safe."""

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
        self._migrated: set[str] = set()
        """The keys of the responses that came from an earlier release's cache."""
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
        """The responses, in order. `progress` is called with the number done and the total.

        `later` are requests that will be made anyway, and may be generated now to fill a batch.
        """
        keys = [self._key(request) for request in requests]
        wanted = dict(zip(keys, requests, strict=True))
        progress = progress or (lambda done, total: None)
        if self._missing(wanted):
            with self._remembering_failure():
                self._read_cache(wanted)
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
        """The distinct requests that would have to be generated."""
        wanted = {self._key(request): request for request in requests}
        self._read_cache(wanted)
        return list(self._missing(wanted).values())

    def keep_probabilities(self, request: Request, found: Mapping[str, Sequence[Any]]) -> None:
        """Cache the probabilities that were measured on a response after it was generated."""
        key, scope = self._key(request), self.backend.cache_scope()
        self._known[key] = response = replace(self._known[key], probabilities=found)
        # What an earlier release cached for mining lacks fields that the gate needs.
        if scope is not None and not response.fault and key not in self._migrated:
            self._store(scope, {key: response})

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
        # A file's rows are separate samples, even where greedy decoding would repeat itself.
        return key if self.backend.samples_held(request) is None else f"{key}/{request.sample}"

    def _missing(self, wanted: dict[str, Request]) -> dict[str, Request]:
        return {key: request for key, request in wanted.items() if key not in self._known}

    def _read_cache(self, wanted: dict[str, Request]) -> None:
        scope = self.backend.cache_scope()
        if scope is None:
            return
        cache = self._cache = self._cache or ResponseCache(self._cache_dir)
        if self.backend.identity() is None:
            return
        self._reuse(cache.get(scope, self._missing(wanted)))
        if (missing := self._missing(wanted)) and self._former_scopes:
            one_mode = self.backend.describe().get("reasoning_switch") is False
            old = migration.find_responses(
                cache, self._former_scopes, missing, has_one_mode=one_mode
            )
            self._migrated |= self._reuse(old)

    def _reuse(self, stored: dict[str, Response]) -> set[str]:
        """Take the stored responses that the backend can use, and return their keys."""
        usable = {key: one for key, one in stored.items() if self.backend.can_reuse(one)}
        self._known |= usable
        self.reused += len(usable)
        return set(usable)

    @cached_property
    def _former_scopes(self) -> list[str]:
        """The scopes of earlier releases that this cache really holds."""
        cache = self._cache
        return [scope for scope in self.backend.former_scopes() if cache and cache.scopes(scope)]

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
                self._reuse(taken)

    def _ask(self, requests: Sequence[Request]) -> list[Response]:
        self.spending.require_room(len(requests))
        finished = dict(self.backend.generate(requests))
        return [finished[position] for position in range(len(requests))]

    def _fillers(self, missing: dict[str, Request], later: Iterable[Request]) -> dict[str, Request]:
        """Later requests that can share a batch with the missing ones, if it has room."""
        room = self.backend.full_batch - len(missing)
        room = room if self.spending.allows(self.backend.full_batch) else 0
        if not missing or room <= 0:
            return {}
        kinds = set(map(_batch_kind, missing.values()))
        alike = {self._key(r): r for r in later if _batch_kind(r) in kinds}
        self._read_cache(alike)
        fresh = [key for key in self._missing(alike) if key not in missing]
        return {key: alike[key] for key in fresh[:room]}

    def _generate(self, wanted: dict[str, Request], progress: Progress) -> None:
        keys = list(self._missing(wanted))
        done = len(wanted) - len(keys)
        progress(done, len(wanted))
        if not keys:
            return
        if is_costly := self.backend.samples_held(wanted[keys[0]]) is None:
            # A verdict needs all of these responses, so none is sent unless all fit the cap.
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
        # A fault may be temporary, so the next run asks again.
        if scope is not None and not response.fault:
            self._store(scope, {key: response})

    def _store(self, scope: str, responses: dict[str, Response]) -> None:
        if self._cache is None or not responses:
            return
        journal = self._journal if self.backend.identity() is None else None
        with self._cache.transaction():
            if journal and not self._has_stored:
                # Other weights may have written the older responses, so they must not be mixed in.
                for old in (scope, *self._former_scopes):
                    self._cache.discard(old, before=self._started)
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
        except RequestError:  # only one test fails, and the run goes on
            raise
        except BaseException as error:
            self.stop()
            # After a cap, a later test may need only what is already known.
            if isinstance(error, EmdashError) and not isinstance(error, CapError):
                self._failure = error
            raise


def _without_asides(response: Response) -> Response:
    """Move reasoning and tool calls out of the middle of an answer, since users see neither."""
    if not any(tag in response.answer for tag in ASIDE_TAGS):
        return response
    split = split_reply(response.answer)
    reasoning = "\n".join(filter(None, [response.reasoning, split.reasoning]))
    return replace(response, answer=split.answer, reasoning=reasoning)


def _batch_kind(request: Request) -> Hashable:
    """A value that is equal for requests which can share a batch and take about as long."""
    return effective(request.sampling), request.max_tokens, request.dial and request.dial.digest()
