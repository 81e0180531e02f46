"""The backend for any OpenAI-compatible server."""

import asyncio
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from threading import Event
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from emdash_guard.backends import migration
from emdash_guard.backends.base import (
    GENERATION_VERSION,
    Backend,
    BackendSettings,
    CapError,
    Limit,
    Spending,
    require_own_dial,
)
from emdash_guard.backends.endpoint.address import read_address
from emdash_guard.backends.endpoint.budgets import Allowances, Ceiling
from emdash_guard.backends.endpoint.parameters import (
    SAMPLING,
    SERVER_SAMPLING,
    Dialect,
    applied_by_anthropic,
    caveats,
    expects_reasoning,
    require_untemplated,
)
from emdash_guard.backends.endpoint.replies import (
    Completion,
    ExchangeError,
    FatalError,
    Refusal,
    read_response,
    was_interrupted,
)
from emdash_guard.backends.endpoint.steering import (
    confirm_steering,
    plugin_status,
    require_dial,
    served_dial,
    served_steering,
)
from emdash_guard.backends.vllm.steering import DIAL_KEY, STATUS_PATH, as_arguments
from emdash_guard.errors import BackendError, RequestError
from emdash_guard.model.checkpoint import SHORT_NAMES
from emdash_guard.model.digests import digest, request_key
from emdash_guard.model.request import GREETING, Request, Response
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.modes import RULES

if TYPE_CHECKING:
    from emdash_guard.backends.endpoint.connection import Connection

_DEFAULT_VERSION = re.compile(r"(@main|:latest|\.gguf)$")
_DATED = re.compile(r"-(latest|\d{4}-\d\d-\d\d|\d{8}|0\d{3}|1[0-2]\d\d)$")
_RELEASE = re.compile(r"-(\d{4}-\d\d-\d\d|\d{8})$")
ANTHROPIC_HOST = "api.anthropic.com"
VENDOR_HOSTS = ("api.openai.com", ANTHROPIC_HOST)


def names_fixed_weights(url: str, name: str | None) -> bool:
    """Whether this is a dated release at a vendor that never changes such a model's weights."""
    return urlsplit(url).hostname in VENDOR_HOSTS and bool(_RELEASE.search(name or ""))


def same_model(asked: str, served: str) -> bool:
    """Whether two names mean one model, apart from case, a short name, an owner or a date."""
    wanted = {_plain(asked), _plain(SHORT_NAMES.get(asked.casefold(), asked))}
    found = {_plain(served), _DATED.sub("", _plain(served))}
    return any(_alike(a, b) for a in wanted for b in found)


def answers_for(asked: str, answered: str) -> bool:
    """Like `same_model`, but a router may leave off a route's suffix, as in `model:fast`."""
    unrouted = asked.rpartition(":")[0]
    if unrouted and ":" not in answered and same_model(unrouted, answered):
        return True
    return same_model(asked, answered)


def _plain(name: str) -> str:
    return _DEFAULT_VERSION.sub("", name.strip().casefold()).rstrip("/").replace(":", "-")


def _alike(one: str, other: str) -> bool:
    return one == other or one.endswith(f"/{other}") or other.endswith(f"/{one}")


STREAK = 32
"""After this many prompts in a row without an answer, the server itself is checked."""
INTERRUPTION_WAITS = (0.5, 2.0)


class ServedModel:
    """Asks one model on a server, and finds out whether a failure is due to the prompt.

    The status and the wording do not tell: one provider's 403 is a content filter, and another's is
    a bad key. So a harmless control prompt is sent with the same settings. If the server takes it,
    the first prompt was the cause.
    """

    def __init__(self, settings: BackendSettings) -> None:
        self._settings = settings
        self._arguments = as_arguments(settings.steering)
        self.name = ""
        """The server's own name for the model, once it is connected."""
        self._answered_as: set[str] = set()
        self._caveats: set[str] = set()
        self._is_anthropic = False
        self._dialect = Dialect.of(settings.model, settings.server_sampling)
        self._allowances = Allowances()
        self._controls: dict[str, BackendError | None] = {}
        """By a control request's key, the error that it got, or None if the server took it."""

    def describe(self) -> dict[str, Any]:
        aliases = sorted(name for name in self._answered_as if not same_model(name, self.name))
        alias_notes = [f"The server answered as {name!r}." for name in aliases]
        return {
            "served_as": ", ".join(sorted(self._answered_as)) or self.name or None,
            "refused_parameters": self._dialect.refused_parameters,
            **({"reasoning_switch": False} if self._is_anthropic else {}),
            "notes": [*alias_notes, *self._dialect.notes(), *sorted(self._caveats)],
        }

    async def connect(self, connection: "Connection", example: Request) -> None:
        """Begin a batch."""
        self._connection = connection
        self._one_control = asyncio.Lock()
        self._allowances.begin_batch()
        self._unanswered: set[str] = set()
        self.name = self.name or await self._served_name(example)

    async def answer(self, request: Request) -> Response:
        """A failure that this prompt caused becomes the response's fault. Any other is raised."""
        control = replace(request, messages=(GREETING,), sample=0)
        key, failure = request_key(control), None
        if error := self._controls.get(key):
            raise error.with_traceback(None)
        dialect = self._dialect
        try:
            response = await self._attempt(request, dialect)
        except FatalError:
            raise
        except ExchangeError as error:
            failure, response = error, Response("", fault=f"the server {error.what}".rstrip("."))
        if not response.fault:
            self._controls.setdefault(key, None)
            self._unanswered.clear()
            return response
        if failure:
            await self._check(control, again=not isinstance(failure, Refusal))
            if isinstance(failure, Refusal) and self._dialect != dialect:
                return await self.answer(request)
        await self._count_unanswered(request, control, failure)
        return response

    async def _count_unanswered(
        self, request: Request, control: Request, failure: ExchangeError | None
    ) -> None:
        self._unanswered.add(repr(request.messages))
        if len(self._unanswered) < STREAK:
            return
        self._unanswered.clear()
        if failure and not isinstance(failure, Refusal):
            raise BackendError(f"{failure} {STREAK} prompts in a row have failed.")
        await self._check(control, again=True, needs_answer=True)
        if request.greeting() != control:
            await self._check(request.greeting(), needs_answer=True)

    async def _check(
        self, control: Request, *, again: bool = False, needs_answer: bool = False
    ) -> None:
        """Raise unless the server takes the control prompt."""
        key = request_key(control)
        async with self._one_control:
            if key not in self._controls or (again and not self._controls[key]):
                self._controls[key] = await self._error_for(control, needs_answer)
        if error := self._controls[key]:
            raise error.with_traceback(None)

    async def _error_for(self, control: Request, needs_answer: bool) -> BackendError | None:
        try:
            response = await self._attempt(control, self._dialect)
        except Refusal as refusal:
            for guess in self._dialect.guesses(control):
                with suppress(Refusal):
                    await self._attempt(control, guess)
                    return None
            return self._refuses_everything(refusal)
        except BackendError as error:
            return error
        if needs_answer and response.fault:
            return RequestError(
                f"The server at {self._connection.url} left {STREAK} prompts in a row unanswered, "
                f"and {control.excerpt} too: {response.fault}."
            )
        return None

    def _refuses_everything(self, refusal: Refusal) -> BackendError:
        said = f"{refusal} It refuses any prompt with these settings."
        if refusal.status == 403:
            return BackendError(f"{said} Check the key in {self._settings.api_key_env}.")
        if any(map(refusal.body.mentions, (*SAMPLING, "sampling"))):
            said += f" To gate the model with the server's own sampling, pass {SERVER_SAMPLING}."
        return RequestError(said)

    async def _attempt(self, request: Request, dialect: Dialect) -> Response:
        reasons = expects_reasoning(request, self._settings.model)
        ask = partial(self._uninterrupted, dialect)
        return await self._allowances.answer(request, ask, expects_reasoning=reasons)

    async def _uninterrupted(self, dialect: Dialect, request: Request, budget: int) -> Response:
        for wait in INTERRUPTION_WAITS:
            response = await self._ask(request, dialect, budget)
            if not was_interrupted(response):
                return response
            await asyncio.sleep(wait)
        return await self._ask(request, dialect, budget)

    async def _ask(self, request: Request, dialect: Dialect, budget: int) -> Response:
        """Adapt the parameters to each refusal. A change is kept only once it has worked."""
        path, prompt = _prompt_fields(request)
        dialect |= self._dialect
        arguments = self._arguments | ({DIAL_KEY: "on"} if request.dial else {})
        steering = {"vllm_xargs": arguments} if arguments else {}
        while True:
            sent = dialect.body(request, budget) | steering
            try:
                data = await self._connection.post(path, {"model": self.name, **prompt, **sent})
            except Refusal as refusal:
                # The list of refused parameters only grows, so this loop ends.
                dialect = dialect.after(request, sent, refusal.body)
                if dialect.body(request, budget) | steering == sent:
                    raise
            else:
                self._dialect |= dialect
                return self._read(data, request, sent)

    def _read(self, data: Any, request: Request, sent: dict[str, Any]) -> Response:
        connection = self._connection
        try:
            completion = Completion.model_validate(data)
            response = read_response(completion, request, sent)
        except ValueError:
            what = f"sent something that is not a completion: {connection.quote(data)}."
            raise ExchangeError(connection.url, what) from None
        name, fingerprint = completion.model, completion.system_fingerprint
        if name and name not in self._answered_as:
            if not (answers_for(self.name, name) or self._is_accepted(name)):
                raise connection.failure(
                    f"was asked for '{self.name}' and answered with "
                    f"{connection.quote(name)}. If that is the same model, name it with "
                    "--emdash-served-as."
                )
            self._answered_as.add(name)
        require_untemplated(request, fingerprint)
        self._caveats.update(caveats(request, sent, fingerprint))
        if completion.is_from_anthropic or urlsplit(connection.url).hostname == ANTHROPIC_HOST:
            return self._as_anthropic_ran_it(response, request, sent)
        return response

    def _as_anthropic_ran_it(
        self, response: Response, request: Request, sent: dict[str, Any]
    ) -> Response:
        self._is_anthropic = True
        applied = applied_by_anthropic(request, sent)
        ignored = sorted(sent.keys() - applied.keys())
        self._caveats.update(f"Anthropic's endpoint ignores {name}." for name in ignored)
        if applied.get("temperature") != sent.get("temperature"):
            self._caveats.add("Anthropic's endpoint lowered the temperature to 1.")
        details = {**response.details, "sent": applied, "ignored": ignored}
        return replace(response, details=details)

    def _is_accepted(self, name: str) -> bool:
        return bool(self._settings.served_as and same_model(self._settings.served_as, name))

    async def _served_name(self, example: Request) -> str:
        """The server's own name for the model, such as the hub id behind a short name."""
        connection, asked = self._connection, self._settings.model
        try:
            listed = [str(entry["id"]) for entry in (await connection.get("/models"))["data"]]
        except (LookupError, TypeError):
            return asked  # Not every server keeps a list.
        if not listed or asked in listed:
            return asked
        alike = [name for name in listed if same_model(asked, name)]
        if len(alike) == 1:
            return alike[0]
        if any(answers_for(asked, name) or self._is_accepted(name) for name in listed):
            return asked
        # Some servers load unlisted models on demand. Others answer to any name at all.
        path, prompt = _prompt_fields(example)
        probe = {"model": "emdash-guard-no-such-model", "max_tokens": 1, **prompt}
        try:
            await connection.post(path, probe, retry=False)
        except BackendError:
            return asked
        raise connection.failure(
            f"has no model '{asked}'. It serves {listed[:10]}. "
            "If one of those is the same model, name it with --emdash-served-as."
        )


def _prompt_fields(request: Request) -> tuple[str, dict[str, Any]]:
    if request.format == "raw":
        return "/completions", {"prompt": request.prompt}
    return "/chat/completions", {"messages": [message.as_data() for message in request.messages]}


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
        """A server's weights cannot be seen, so only the user can say that they are unchanged."""
        return self.cache_scope() if self._settings.reuse_endpoint else None

    def cache_scope(self) -> str:
        settings, steering = self._settings, self._settings.steering
        return digest(
            {
                "backend": [self.name, GENERATION_VERSION],
                "server": [self._address.url, settings.model, settings.served_as],
                "server_sampling": settings.server_sampling,
                "steering": as_arguments(steering),
                "circuit": steering.circuit and steering.circuit.digest(),
                "guard": [RULES, steering.words_digest] if steering.guards else None,
            }
        )

    def former_scopes(self) -> list[str]:
        arguments = as_arguments(self._settings.steering)
        return migration.endpoint_scopes(self._address.url, self._settings, arguments)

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
        steering = digest(served_steering(self._status, self._model.name))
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
