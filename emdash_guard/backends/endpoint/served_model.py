"""Asking one model on a server for responses, and telling whose trouble a failure is."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.endpoint.allowance import Allowances
from emdash_guard.backends.endpoint.failures import ExchangeError, FatalError, Refusal
from emdash_guard.backends.endpoint.model_names import ANTHROPIC_HOST, answers_for, same_model
from emdash_guard.backends.endpoint.parameters import (
    SAMPLING,
    SERVER_SAMPLING,
    Dialect,
    applied_by_anthropic,
    caveats,
    expects_reasoning,
    require_untemplated,
)
from emdash_guard.backends.endpoint.replies import ServerReply, read_reply
from emdash_guard.backends.vllm.steering import DIAL_KEY, as_arguments
from emdash_guard.errors import BackendError, RequestError
from emdash_guard.model.digests import request_key
from emdash_guard.model.exchange import GREETING, Request, Response

if TYPE_CHECKING:
    from emdash_guard.backends.endpoint.connection import Connection

STREAK = 32
"""So many prompts in a row without an answer put the server in doubt."""
INTERRUPTION_WAITS = (0.5, 2.0)


class ServedModel:
    """A failure is the prompt's own if a harmless control prompt is taken with the same settings.

    No status or wording tells that: one provider's 403 is a filter and another's a bad key.
    """

    def __init__(self, settings: BackendSettings) -> None:
        self._settings = settings
        self._arguments = as_arguments(settings.steering)
        self._name = ""
        self._answered_as: set[str] = set()
        self._caveats: set[str] = set()
        self._is_anthropic = False
        self._dialect = Dialect.of(settings.model, settings.server_sampling)
        self._allowances = Allowances()
        self._controls: dict[str, BackendError | None] = {}
        """By a control's key, the error with its settings, or None once they have been taken."""

    def describe(self) -> dict[str, Any]:
        aliases = sorted(name for name in self._answered_as if not same_model(name, self._name))
        alias_notes = [f"The server answered as {name!r}." for name in aliases]
        return {
            "served_as": ", ".join(sorted(self._answered_as)) or self._name or None,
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
        self._name = self._name or await self._served_name(example)

    async def answer(self, request: Request) -> Response:
        """Raises only for trouble that is not this prompt's own."""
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
                self._controls[key] = await self._trouble_with(control, needs_answer)
        if error := self._controls[key]:
            raise error.with_traceback(None)

    async def _trouble_with(self, control: Request, needs_answer: bool) -> BackendError | None:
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
        if any(map(refusal.complaint.mentions, (*SAMPLING, "sampling"))):
            said += f" To gate the model with the server's own sampling, pass {SERVER_SAMPLING}."
        return RequestError(said)

    async def _attempt(self, request: Request, dialect: Dialect) -> Response:
        reasons = expects_reasoning(request, self._settings.model)
        ask = partial(self._uninterrupted, dialect)
        return await self._allowances.answer(request, ask, expects_reasoning=reasons)

    async def _uninterrupted(self, dialect: Dialect, request: Request, budget: int) -> ServerReply:
        for wait in INTERRUPTION_WAITS:
            reply = await self._ask(request, dialect, budget)
            if not reply.interrupted:
                return reply
            await asyncio.sleep(wait)
        return await self._ask(request, dialect, budget)

    async def _ask(self, request: Request, dialect: Dialect, budget: int) -> ServerReply:
        """What a refusal teaches is kept only if it works, since it may have been misread."""
        path, prompt = _prompt_fields(request)
        dialect |= self._dialect
        arguments = self._arguments | ({DIAL_KEY: "on"} if request.dial else {})
        steering = {"vllm_xargs": arguments} if arguments else {}
        while True:
            sent = dialect.body(request, budget) | steering
            try:
                data = await self._connection.post(path, {"model": self._name, **prompt, **sent})
            except Refusal as refusal:
                # A dialect only ever gains refusals, so this ends.
                dialect = dialect.after(request, sent, refusal.complaint)
                if dialect.body(request, budget) | steering == sent:
                    raise
            else:
                self._dialect |= dialect
                return self._read(data, request, sent)

    def _read(self, data: Any, request: Request, sent: dict[str, Any]) -> ServerReply:
        connection = self._connection
        try:
            reply = read_reply(data, request, sent)
        except ValueError:
            what = f"sent something that is not a completion: {connection.quote(data)}."
            raise ExchangeError(connection.url, what) from None
        if reply.model and reply.model not in self._answered_as:
            if not (answers_for(self._name, reply.model) or self._is_accepted(reply.model)):
                raise connection.failure(
                    f"was asked for '{self._name}' and answered with "
                    f"{connection.quote(reply.model)}. If that is the same model, name it with "
                    "--emdash-served-as."
                )
            self._answered_as.add(reply.model)
        require_untemplated(request, reply.fingerprint)
        self._caveats.update(caveats(request, sent, reply.fingerprint))
        if reply.from_anthropic or urlsplit(connection.url).hostname == ANTHROPIC_HOST:
            return self._as_anthropic_ran_it(reply, request, sent)
        return reply

    def _as_anthropic_ran_it(
        self, reply: ServerReply, request: Request, sent: dict[str, Any]
    ) -> ServerReply:
        self._is_anthropic = True
        applied = applied_by_anthropic(request, sent)
        ignored = sorted(sent.keys() - applied.keys())
        self._caveats.update(f"Anthropic's endpoint ignores {name}." for name in ignored)
        if applied.get("temperature") != sent.get("temperature"):
            self._caveats.add("Anthropic's endpoint lowered the temperature to 1.")
        details = {**reply.response.details, "sent": applied, "ignored": ignored}
        return replace(reply, response=replace(reply.response, details=details))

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
