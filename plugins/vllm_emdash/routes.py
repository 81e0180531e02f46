"""The HTTP middleware: it adds the plugin's routes, and answers a bad request with a 400."""

import json
import re
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.exceptions import VLLMValidationError

from emdash_guard.backends.vllm.launch import STATUS_METHOD
from emdash_guard.backends.vllm.steering import CIRCUIT_PATH, STATUS_PATH, from_arguments
from emdash_guard.errors import InputError
from emdash_guard.steering.steering import Steering
from vllm_emdash.config import can_rewind, checked_steering
from vllm_emdash.readings import CURRENT_EXCHANGE, HttpExchange
from vllm_emdash.status import status

_WORTH_READING = re.compile(rb"emdash|use_beam_search|format|structured_outputs|tool_choice")
_CONSTRAINTS = ("json", "json_object", "regex", "choice", "grammar")


class Routes:
    """Sets up the routes and the request handler when the server starts.

    vLLM runs a middleware before it checks the API key. So this class handles no request itself,
    and installs the handler behind that check.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await _set_up(scope["app"], send)
        await self._app(scope, receive, send)


async def _set_up(server: Any, send: Send) -> None:
    engine, models = server.state.engine_client, server.state.openai_serving_models

    async def report() -> dict[str, Any]:
        names, adapters = [path.name for path in models.base_model_paths], [*models.lora_requests]
        workers = await engine.collective_rpc(STATUS_METHOD)
        return status(steering, workers, can_rewind(engine.vllm_config), names, adapters)

    try:
        steering = checked_steering(engine.vllm_config)
        await report()
    except Exception as error:
        # Without this message, the server would assume that the app has no start-up code, and run.
        await send({"type": "lifespan.startup.failed", "message": str(error)})
        raise
    server.add_api_route(f"/v1{STATUS_PATH}", report, methods=["GET"])
    if steering.circuit:
        circuit = steering.circuit.model_dump(mode="json", exclude_none=True)
        server.add_api_route(f"/v1{CIRCUIT_PATH}", lambda: circuit, methods=["GET"])
    is_harmony = engine.model_config.hf_config.model_type == "gpt_oss"
    server.router.middleware_stack = _RequestHandler(
        server.router.middleware_stack, steering, is_harmony
    )


class _RequestHandler:
    """Checks the body of each POST request, and adds the dial's readings to its response."""

    def __init__(self, app: ASGIApp, steering: Steering, is_harmony: bool) -> None:
        self._app, self._steering, self._is_harmony = app, steering, is_harmony

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self._app(scope, receive, send)
            return
        body = await Request(scope, receive).body()
        fields = _fields(body) if _WORTH_READING.search(body) else {}
        try:
            _check(self._steering, fields)
        except InputError as error:
            raise VLLMValidationError(str(error)) from error
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        exchange = HttpExchange(self._is_structured(fields))
        token = CURRENT_EXCHANGE.set(exchange)
        try:
            await self._app(scope, replay, exchange.adding_readings(send))
        finally:
            CURRENT_EXCHANGE.reset(token)

    def _is_structured(self, fields: dict[str, Any]) -> bool:
        """Whether a chat, completions, Responses or Messages request asks for structured output."""
        forms = [fields.get("response_format")]
        forms += [_as_dict(fields.get(key)).get("format") for key in ("text", "output_config")]
        if any(_as_dict(form).get("type") in ("json_object", "json_schema") for form in forms):
            return True
        if any(_as_dict(fields.get("structured_outputs")).get(kind) for kind in _CONSTRAINTS):
            return True
        # The guard recognises gpt-oss's tool calls. Another model's forced call may have no tag.
        choice = fields.get("tool_choice")
        is_forced = _as_dict(choice).get("type", choice) in ("required", "any", "function", "tool")
        return is_forced and not self._is_harmony


def _fields(body: bytes) -> dict[str, Any]:
    try:
        return _as_dict(json.loads(body))
    except (ValueError, RecursionError):
        return {}  # vLLM reports the malformed body itself


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _check(steering: Steering, fields: dict[str, Any]) -> None:
    """Refuse a bad request now. By the time the engine checks it, a stream has answered 200."""
    if misplaced := [key for key in fields if key.startswith("emdash_")]:
        raise InputError(f"{misplaced[0][:40]!r} would be ignored. Put it inside vllm_xargs.")
    asked = from_arguments(steering, _as_dict(fields.get("vllm_xargs")))
    if fields.get("use_beam_search") and (asked.guards or asked != from_arguments(steering, None)):
        raise InputError("Beam search ignores vllm_xargs and the guard, so it cannot be used here.")
    if asked.dial and fields.get("background"):
        raise InputError("A background response cannot carry the dial's readings.")
