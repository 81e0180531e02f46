"""The server's side: the status route, and a 400 for what the engine would refuse too late."""

import json
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.exceptions import VLLMValidationError

from emdash_guard.backends.vllm.launch import STATUS_METHOD
from emdash_guard.backends.vllm.steering import STATUS_PATH, from_arguments
from emdash_guard.errors import InputError
from emdash_guard.steering.steering import Steering
from vllm_emdash.options import checked_steering
from vllm_emdash.status import status


class Routes:
    """vLLM puts middleware outside its API key's check. So this only sets up, further in."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await _set_up(scope["app"], send)
        await self._app(scope, receive, send)


async def _set_up(server: Any, send: Send) -> None:
    engine = server.state.engine_client

    async def report() -> dict[str, Any]:
        return status(steering, await engine.collective_rpc(STATUS_METHOD))

    try:
        steering = checked_steering(engine.vllm_config)
        await report()
    except Exception as error:
        # Left to itself, the server would take this for an app without start-up code, and serve.
        await send({"type": "lifespan.startup.failed", "message": str(error)})
        raise
    server.add_api_route(f"/v1{STATUS_PATH}", report, methods=["GET"])
    server.router.middleware_stack = _EarlyCheck(server.router.middleware_stack, steering)


class _EarlyCheck:
    """A stream has already answered 200 by the time that the engine checks its request."""

    def __init__(self, app: ASGIApp, steering: Steering) -> None:
        self._app, self._steering = app, steering

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        body = await Request(scope, receive).body()
        if b"emdash" in body or b"use_beam_search" in body:
            try:
                _check(self._steering, body)
            except InputError as error:
                raise VLLMValidationError(str(error)) from error
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)


def _check(steering: Steering, body: bytes) -> None:
    try:
        fields = dict(json.loads(body))
        arguments = dict(fields.get("vllm_xargs") or {})
    except (ValueError, TypeError, RecursionError):
        return  # vLLM names what is malformed
    if misplaced := [key for key in fields if str(key).startswith("emdash_")]:
        raise InputError(f"{misplaced[0][:40]!r} would be ignored. Put it inside vllm_xargs.")
    asked, default = from_arguments(steering, arguments), from_arguments(steering, None)
    if fields.get("use_beam_search") and (asked.guard or asked != default):
        raise InputError("Beam search ignores vllm_xargs and the guard, so it cannot be used here.")
