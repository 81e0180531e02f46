"""Inspecting a model on a steered server. This needs no weights, tokenizer or torch."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.endpoint.address import read_address
from emdash_guard.backends.endpoint.connection import Connection
from emdash_guard.backends.endpoint.steering import served_dial
from emdash_guard.backends.vllm.steering import CIRCUIT_KEY, DIAL_KEY, GUARD_KEY, READINGS_KEY
from emdash_guard.config.problems import first_problem
from emdash_guard.dial import editing
from emdash_guard.dial.inspection import InspectedPassage, InspectOptions, MarkFinder, Setup, Token
from emdash_guard.errors import InputError
from emdash_guard.model.request import Request
from emdash_guard.records.prompts import Message
from emdash_guard.steering.guard.modes import parse_guard
from emdash_guard.steering.steering import UNSTEERED, Steering

NEEDS_THE_WEIGHTS = "needs a local model. Start inspect with --model in place of --endpoint."


class RemoteInspector:
    def __init__(self, options: InspectOptions) -> None:
        self._options = options
        self._settings = BackendSettings(
            "", endpoint=options.endpoint, api_key_env=options.api_key_env
        )
        self._address = read_address(self._settings)
        self.setup, self.default_edits = asyncio.run(self._describe())

    def request(self, prompt: str) -> Request:
        options = self._options
        system = [Message("system", options.system)] if options.system else []
        turns = (*system, Message("user", prompt))
        return Request(turns, "chat", options.sampling, options.max_tokens, seed=options.seed)

    def generate(
        self,
        setup: Setup,
        passage: InspectedPassage,
        kept: Sequence[int],
        emit: Callable[[list[Token]], None],
    ) -> None:
        """Generate from the start and ignore `kept`. The same seed gives the same unedited text."""
        request, edits = passage.request, passage.edits
        whole = editing.apply_all(UNSTEERED, setup)
        if edits.edit and edits.edit != whole.edit:
            raise InputError(f"Editing single neurons {NEEDS_THE_WEIGHTS}")
        steering = {CIRCUIT_KEY: int(bool(edits.edit)), GUARD_KEY: edits.guard or "off"}
        body = {
            "messages": [message.as_data() for message in request.messages],
            "temperature": request.sampling.temperature,
            "top_p": request.sampling.top_p,
            "seed": request.seed,
            "max_tokens": request.max_tokens,
            "vllm_xargs": {**steering, DIAL_KEY: "full"},
        }
        asyncio.run(self._stream(body, MarkFinder(setup), emit))

    def _connection(self) -> Connection:
        return Connection(self._address, self._settings.timeout, self._settings.api_key_env)

    async def _describe(self) -> tuple[Setup, Steering]:
        async with self._connection() as connection:
            status, circuit = await served_dial(connection)
            try:
                setup = Setup(
                    model=(await connection.get("/models"))["data"][0]["id"],
                    circuit=circuit,
                    **circuit.model_dump(include={"fingerprint", "shape", "marker", "contrast"}),
                    markers={k: v for k, v in circuit.markers.items() if k == circuit.marker},
                )
                guard = parse_guard(status["guard"]["default"])
            except (LookupError, TypeError, ValidationError):
                raise connection.failure("does not say which model it runs.") from None
        return setup, replace(editing.apply_all(UNSTEERED, setup), guard=guard)

    async def _stream(
        self, body: dict[str, Any], marks: MarkFinder, emit: Callable[[list[Token]], None]
    ) -> None:
        has_read = False
        async with self._connection() as connection:
            async for chunk in connection.events("/chat/completions", body):
                try:
                    listed = chunk.get(READINGS_KEY, {}).get("tokens", ())
                    tokens = [_token(reading) for reading in listed]
                except ValidationError as error:
                    raise connection.failure(
                        f"sent a bad reading: {first_problem(error)}."
                    ) from None
                if tokens:
                    has_read = True
                    marks.add(*tokens)
                    emit(tokens)
            if not has_read:
                raise connection.failure("answered with no readings. Was it restarted?")


def _token(reading: dict[str, Any]) -> Token:
    """Unknown keys are ignored, because a server of a later release may send more."""
    known = {key: value for key, value in reading.items() if key in Token.model_fields}
    return Token.model_validate(known | {"wrote": None})
