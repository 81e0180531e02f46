"""The backend for any OpenAI-compatible server."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from queue import SimpleQueue
from threading import Event
from typing import TYPE_CHECKING, Any

from emdash_guard import __version__
from emdash_guard.backends.base import (
    Backend,
    BackendSettings,
    CapError,
    Limit,
    Spending,
    require_own_dial,
)
from emdash_guard.backends.endpoint.address import read_address
from emdash_guard.backends.endpoint.ceiling import Ceiling
from emdash_guard.backends.endpoint.model_names import names_fixed_weights
from emdash_guard.backends.endpoint.served_model import ServedModel
from emdash_guard.backends.endpoint.steering import (
    confirm_steering,
    plugin_status,
    require_dial,
    served_dial,
)
from emdash_guard.backends.vllm.steering import STATUS_PATH, as_arguments
from emdash_guard.model.digests import digest
from emdash_guard.model.exchange import Request, Response
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.modes import RULES

if TYPE_CHECKING:
    from emdash_guard.backends.endpoint.connection import Connection

Finished = tuple[int, Response]
_STEERING = "server_steering"
_GRACE_SECONDS = 2
_POLL_SECONDS = 0.1


class EndpointBackend(Backend):
    name = "endpoint"
    readings = frozenset({"dial"})
    may_change = True

    def __init__(self, settings: BackendSettings) -> None:
        self._settings = settings
        self._address = read_address(settings)
        self._model = ServedModel(settings)
        self._status: Any = None
        self.spending = Spending(settings.max_requests)
        self._ceiling = Ceiling(settings.concurrency)

    def identity(self) -> str | None:
        """A server's weights cannot be seen, so only the user can vouch that they are the same."""
        return self.cache_scope() if self._settings.reuse_endpoint else None

    def cache_scope(self) -> str:
        settings, circuit = self._settings, self._settings.steering.circuit
        steering = [as_arguments(settings.steering), circuit and circuit.digest()]
        scope: list[Any] = [self.name, self._address.url, settings.model, __version__, steering]
        # Only when they are set, so that responses stored without them are still found.
        if settings.server_sampling or settings.served_as:
            scope += [settings.server_sampling, settings.served_as]
        if words := settings.steering.words_digest:
            scope.append(words)
        if settings.steering.guards:
            scope.append(RULES)
        return digest(scope)

    def most_spent_on(self, requests: Sequence[Request]) -> Limit:
        return self._ceiling.for_run(requests)

    def compare_models(self, earlier: Response, now: Response) -> bool | None:
        if any(earlier.details.get(key) != now.details.get(key) for key in ("model", _STEERING)):
            return False
        return names_fixed_weights(self._address.url, now.details.get("model")) or None

    def circuit_to_read(self) -> Circuit | None:
        self.circuit = self.circuit or self._settings.steering.circuit or self._served_circuit()
        return self.circuit

    def _served_circuit(self) -> Circuit:
        async def ask() -> Circuit:
            async with self._connection() as connection:
                return (await served_dial(connection))[1]

        with ThreadPoolExecutor(1) as thread:  # the caller may have a loop of its own
            return thread.submit(asyncio.run, ask()).result()

    def _connection(self) -> "Connection":
        # The client takes a while to import, and a cached run has no use for it.
        from emdash_guard.backends.endpoint.connection import Connection

        settings = self._settings
        return Connection(
            self._address, settings.timeout, settings.api_key_env, self.spending, self._ceiling
        )

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.name,
            "model": self._settings.model,
            "endpoint": self._address.url,
            **self._model.describe(),
            "server_sampling": self._settings.server_sampling,
            "steering_asked": as_arguments(self._settings.steering),
            "server_status": self._status,
        }

    def generate(self, requests: Sequence[Request]) -> Iterator[Finished]:
        if not requests:
            return
        self._ceiling.allow_for(requests)
        finished: SimpleQueue[Finished | None] = SimpleQueue()
        abandoned = Event()
        # On its own thread, the loop keeps the server busy while the caller stores responses.
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(asyncio.run, self._run(requests, finished.put, abandoned))
            job.add_done_callback(lambda _: finished.put(None))
            try:
                yield from iter(finished.get, None)
            finally:
                abandoned.set()
        job.result()

    def _with_steering(self, response: Response) -> Response:
        """Note how the server was steering, since a restart may change that and keep the name."""
        if self._status is None:
            return response
        steering = digest([self._status.get(key) for key in ("circuit", "guard", "words")])
        return replace(response, details={**response.details, _STEERING: steering[:16]})

    async def _run(
        self, requests: Sequence[Request], deliver: Callable[[Finished], None], abandoned: Event
    ) -> None:
        work = asyncio.create_task(self._answer_all(requests, deliver))
        while not (work.done() or abandoned.is_set()):
            await asyncio.wait([work], timeout=_POLL_SECONDS)
        if work.done():  # else asyncio.run cancels it
            work.result()

    async def _answer_all(
        self, requests: Sequence[Request], deliver: Callable[[Finished], None]
    ) -> None:
        settings, waiting = self._settings, list(enumerate(requests))[::-1]
        connection = self._connection()

        async def work() -> None:
            while waiting:
                position, request = waiting.pop()
                deliver((position, self._with_steering(await self._model.answer(request))))

        workers: list[asyncio.Task[None]] = []
        try:
            await self._model.connect(connection, requests[0])
            # Read for every batch, since the server may have been restarted without its plugin.
            self._status = plugin_status(await connection.get(STATUS_PATH))
            confirm_steering(settings.steering, self._status, self._address.url)
            if any(request.dial for request in requests):
                require_dial(self._status, self._address.url)
                require_own_dial(requests, self._status["circuit"]["digest"], "The server")
            count = min(settings.concurrency, len(requests))
            workers = [asyncio.create_task(work()) for _ in range(count)]
            await asyncio.gather(*workers)
        except Exception as error:
            # Answers that are about to arrive are already paid for. At a cap, all of them will.
            waiting.clear()
            if workers:
                grace = None if isinstance(error, CapError) else _GRACE_SECONDS
                await asyncio.wait(workers, timeout=grace)
            raise
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            await connection.close()
