"""Holding a server that is asked for steering to its status route."""

from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from emdash_guard.backends.vllm.steering import (
    CIRCUIT_KEY,
    CIRCUIT_PATH,
    NEEDS_A_DIAL,
    STATUS_PATH,
    as_arguments,
)
from emdash_guard.config.problems import first_problem
from emdash_guard.errors import RequestError, SteeringError
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import Steering

if TYPE_CHECKING:
    from emdash_guard.backends.endpoint.connection import Connection

_STATUS_FORMAT = 1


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
    if steering.words and (status.get("words") or {}).get("digest") != steering.words_digest:
        return "does not guard just those words"
    return None


def require_dial(status: Any, url: str) -> None:
    """Only the tests that read a dial fail for the lack of one."""
    if status is None:
        raise RequestError(
            f"The server at {url} gives no dial. Check the key, and that `emdash-guard serve` "
            "started it."
        )
    if not status.get("dial"):
        raise RequestError(f"The server at {url} has no dial. {NEEDS_A_DIAL}")


async def served_dial(connection: "Connection") -> tuple[Any, Circuit]:
    """A server's status, and the circuit that it reads."""
    status = plugin_status(await connection.get(STATUS_PATH))
    require_dial(status, connection.url)
    try:
        return status, Circuit.model_validate(await connection.get(CIRCUIT_PATH))
    except ValidationError as error:
        raise connection.failure(
            f"has a circuit that is unreadable: {first_problem(error)}."
        ) from None


def plugin_status(reply: Any) -> dict[str, Any] | None:
    """Some servers answer any path, and what they say there does not belong in a record."""
    return reply if isinstance(reply, dict) and {"format", "workers"} <= reply.keys() else None
