"""Hooks in vLLM's front end that check each request and follow its reply.

vLLM offers no such hooks, so three of its methods are wrapped.
"""

from copy import copy
from functools import cache, wraps
from typing import Any
from weakref import WeakValueDictionary

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.output_processor import OutputProcessor, RequestState

from emdash_guard.backends.vllm.steering import (
    CONFIG_KEY,
    GUARD_KEY,
    READINGS_KEY,
    WORDS_KEY,
    cache_salt,
    from_arguments,
    from_config,
)
from emdash_guard.errors import InputError
from vllm_emdash.metrics import count_request
from vllm_emdash.readings import CURRENT_EXCHANGE, ReplyTracker, ServedModel

_ENGINE_KEY = "emdash_engine"
"""A request argument that names its engine, since the output processor has no configuration."""
_engines: WeakValueDictionary[int, ServedModel] = WeakValueDictionary()


@cache
def watch_requests() -> None:
    InputProcessor.process_inputs = _with_check(InputProcessor.process_inputs)
    OutputProcessor.add_request = _with_tracker(OutputProcessor.add_request)
    RequestState.make_request_output = _with_readings(RequestState.make_request_output)


def _with_check(stock: Any) -> Any:
    """Refuse a request that cannot be steered as it asks, and give it its own prefix cache."""

    @wraps(stock)
    def process_inputs(self: Any, *arguments: Any, **named: Any) -> Any:
        request = stock(self, *arguments, **named)
        if CONFIG_KEY not in self.vllm_config.additional_config:
            return request
        if not hasattr(self, "emdash"):
            served = from_config(self.vllm_config.additional_config)
            # Several threads may get here at once, and all must keep the same one.
            model = vars(self).setdefault("emdash", ServedModel(self.vllm_config, served))
            _engines[id(model)] = model
        try:
            steering = from_arguments(self.emdash.served, request.sampling_params.extra_args)
            self.emdash.style(request.lora_request)  # an unreadable fix.json is refused here
            if request.resumable and steering.words:
                raise InputError(
                    f"Words cannot be guarded with streamed input. Set {WORDS_KEY} to 'off'."
                )
        except InputError as error:
            raise VLLMValidationError(str(error)) from error
        # The prefix cache's hash ignores a request's arguments, but it includes the salt.
        request.cache_salt = cache_salt(steering, request.cache_salt)
        _change_arguments(request, {_ENGINE_KEY: id(self.emdash)})
        return request

    return process_inputs


def _with_tracker(stock: Any) -> Any:
    """Give each request a `ReplyTracker`, just before the engine gets the request.

    This runs in the HTTP request's own context, so it can see that request's `HttpExchange`.
    """

    @wraps(stock)
    def add_request(self: Any, request: Any, *arguments: Any, **named: Any) -> None:
        stock(self, request, *arguments, **named)
        given = getattr(request.sampling_params, "extra_args", None) or {}
        if (model := _engines.get(given.get(_ENGINE_KEY, 0))) is None:
            return
        unguarded = {GUARD_KEY: "off", WORDS_KEY: "off"} if _is_structured(request) else {}
        _change_arguments(request, {_ENGINE_KEY: None, **unguarded})
        steering = from_arguments(model.served, request.sampling_params.extra_args)
        state, exchange = self.request_states.get(request.request_id), CURRENT_EXCHANGE.get()
        if state is None or hasattr(state, "emdash"):  # more input for a request that has begun
            return
        readings: list[dict[str, Any]] = []
        if exchange and steering.dial:
            readings = exchange.readings = [] if exchange.readings is None else exchange.readings
        prompt = list(request.prompt_token_ids if request.prompt_token_ids is not None else ())
        style = model.style(request.lora_request)
        state.emdash = ReplyTracker(model, style, steering, prompt, state.request_index, readings)
        if state.request_index == 0:
            count_request(style, steering)

    return add_request


def _with_readings(stock: Any) -> Any:
    """Pass each new token, with the notes that the scheduler attached, to its `ReplyTracker`."""

    @wraps(stock)
    def make_request_output(
        self: Any,
        new_token_ids: list[int],
        pooling_output: Any,
        finish_reason: Any,
        stop_reason: Any,
        kv_transfer_params: dict[str, Any] | None = None,
        *rest: Any,
        **named: Any,
    ) -> Any:
        if tracker := getattr(self, "emdash", None):
            tracker.add(new_token_ids, (kv_transfer_params or {}).pop(READINGS_KEY, {}))
            if finish_reason is not None:
                tracker.end()
        given = (
            new_token_ids,
            pooling_output,
            finish_reason,
            stop_reason,
            kv_transfer_params or None,
        )
        output = stock(self, *given, *rest, **named)
        if tracker and output is not None and self.queue is None:  # an engine in process
            setattr(output, READINGS_KEY, tracker.readings)
        return output

    return make_request_output


def _is_structured(request: Any) -> bool:
    """Whether the client asked for structured output, in which case the guard is turned off.

    The request's constraint alone does not tell. vLLM's parsers turn a client's schema into a
    structural tag, and they also add grammars to ordinary chats.
    """
    constraint, exchange = request.sampling_params.structured_outputs, CURRENT_EXCHANGE.get()
    if constraint is None:
        return False
    if exchange and (constraint.structural_tag or constraint.grammar):
        return exchange.is_structured
    return constraint.structural_tag is None


def _change_arguments(request: Any, changes: dict[str, Any]) -> None:
    """Change a copy of the settings, which a request's choices share. None removes a key."""
    settings = request.sampling_params = copy(request.sampling_params)
    merged = (settings.extra_args or {}) | changes
    settings.extra_args = {k: v for k, v in merged.items() if k not in changes or v is not None}
