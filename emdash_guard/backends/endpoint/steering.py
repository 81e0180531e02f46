"""Holding a server that is asked for steering to its status route."""

from typing import Any

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.vllm.steering import CIRCUIT_KEY, as_arguments
from emdash_guard.errors import SteeringError
from emdash_guard.steering.steering import Steering

_STATUS_FORMAT = 1


class AskedSteering:
    def __init__(self, settings: BackendSettings) -> None:
        self._steering = steering = settings.steering
        self.arguments = as_arguments(steering)
        self.digest = steering.circuit and steering.circuit.digest()

    def confirm(self, status: Any, url: str) -> None:
        confirm_steering(self._steering, status, url)


def confirm_steering(steering: Steering, status: Any, url: str) -> None:
    """Any server answers 200 to arguments that it ignores, so a reply proves nothing."""
    if not as_arguments(steering):
        return
    try:
        problem = _problem(steering, status)
    except (LookupError, TypeError):
        problem = "gives no status. Check the key, and that `emdash-guard serve` started it"
    if problem:
        raise SteeringError(f"Steering was asked for, but the server at {url} {problem}.")


def _problem(steering: Steering, status: Any) -> str | None:
    if status["format"] != _STATUS_FORMAT:
        return f"reports status format {status['format']!r:.20}. Upgrade emdash-guard here"
    strength, circuit = as_arguments(steering).get(CIRCUIT_KEY), status["circuit"]
    if strength and circuit is None:
        return "runs no circuit"
    if steering.circuit and circuit["digest"] != steering.circuit.digest():
        return "runs another circuit"
    if strength not in (None, 1) and circuit and circuit["always_on"]:
        return "has its circuit always on"
    if steering.guard not in (None, *status["guard"]["modes"]):
        return f"has no guard '{steering.guard}'"
    return None


def plugin_status(reply: Any) -> dict[str, Any] | None:
    """Some servers answer any path, and what they say there does not belong in a record."""
    return reply if isinstance(reply, dict) and {"format", "workers"} <= reply.keys() else None
