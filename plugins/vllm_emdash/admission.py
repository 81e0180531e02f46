"""Checking, salting and counting each request in vLLM's front end, before the engine sees it."""

from dataclasses import replace
from functools import cache, wraps
from typing import Any

from prometheus_client import Counter
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.input_processor import InputProcessor

from emdash_guard.backends.vllm.steering import CONFIG_KEY, cache_salt, from_arguments, from_config
from emdash_guard.errors import InputError
from emdash_guard.steering.steering import Steering

_REQUESTS = Counter(
    "emdash_requests", "Requests admitted, by how they are steered.", ["circuit", "guard"]
)


def request_steering(served: Steering, sampling_params: Any) -> Steering:
    steering = from_arguments(served, sampling_params.extra_args)
    constraint = sampling_params.structured_outputs
    # A structural tag leaves the prose free, and the guard stands aside in tool calls by itself.
    is_structured = constraint is not None and constraint.structural_tag is None
    return replace(steering, guard=None) if is_structured else steering


@cache
def watch_requests() -> None:
    """vLLM has no hook that sees a request together with the configuration or its cache salt."""
    stock = InputProcessor.process_inputs

    @wraps(stock)
    def process_inputs(self: Any, *arguments: Any, **named: Any) -> Any:
        request = stock(self, *arguments, **named)
        if CONFIG_KEY in self.vllm_config.additional_config:
            if not hasattr(self, "emdash_steering"):
                self.emdash_steering = from_config(self.vllm_config.additional_config)
            _admit(self.emdash_steering, request)
        return request

    InputProcessor.process_inputs = process_inputs


def _admit(served: Steering, request: Any) -> None:
    try:
        steering = request_steering(served, request.sampling_params)
    except InputError as error:
        raise VLLMValidationError(str(error)) from error
    # The prefix cache's hash leaves out a request's arguments, but takes in its salt.
    request.cache_salt = cache_salt(steering, request.cache_salt)
    circuit = {0.0: "off", 1.0: "on"}.get(steering.strength, "partial")
    _REQUESTS.labels(circuit, steering.guard or "off").inc()
