"""Asking a server for steering, and holding it to its status route."""

from typing import Any

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.vllm.steering import CIRCUIT_KEY, GUARD_KEY, guard_mode, strength_of
from emdash_guard.errors import SteeringError
from emdash_guard.steering.circuit import load_circuit

_STATUS_FORMAT = 1


class AskedSteering:
    """`circuit` is a file that the server must be running, or `on`, `off` or a strength."""

    def __init__(self, settings: BackendSettings) -> None:
        self.arguments: dict[str, Any] = {}
        """The `vllm_xargs` of every request. What is not asked is left to the server."""
        self.digest: str | None = None
        if (circuit := settings.circuit) is not None:
            is_strength = circuit.casefold() in ("on", "off") or not circuit.strip("-.0123456789")
            self.digest = None if is_strength else load_circuit(circuit).digest()
            self.arguments[CIRCUIT_KEY] = strength_of(circuit) if is_strength else 1.0
        if settings.guard is not None:
            self.arguments[GUARD_KEY] = guard_mode(settings.guard) or "off"

    def confirm(self, status: Any, url: str) -> None:
        """Any server answers 200 to arguments that it ignores, so a reply proves nothing."""
        if not self.arguments:
            return
        try:
            problem = self._problem(status)
        except (LookupError, TypeError):
            problem = "gives no status. Check the key, and that `emdash-guard serve` started it"
        if problem:
            raise SteeringError(f"Steering was asked for, but the server at {url} {problem}.")

    def _problem(self, status: Any) -> str | None:
        if status["format"] != _STATUS_FORMAT:
            return f"reports status format {status['format']!r:.20}. Upgrade emdash-guard here"
        strength, circuit = self.arguments.get(CIRCUIT_KEY), status["circuit"]
        if strength and circuit is None:
            return "runs no circuit"
        if self.digest and circuit["digest"] != self.digest:
            return "runs another circuit"
        if strength not in (None, 1) and circuit and circuit["always_on"]:
            return "has its circuit always on"
        if self.arguments.get(GUARD_KEY) not in (None, "off", *status["guard"]["modes"]):
            return f"has no guard '{self.arguments[GUARD_KEY]}'"
        return None


def plugin_status(reply: Any) -> dict[str, Any] | None:
    """Some servers answer any path, and what they say there does not belong in a record."""
    return reply if isinstance(reply, dict) and {"format", "workers"} <= reply.keys() else None
