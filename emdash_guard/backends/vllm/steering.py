"""Steering as vLLM carries it: in an engine's configuration, and in each request's arguments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from emdash_guard import __version__
from emdash_guard.errors import InputError, SteeringError, did_you_mean
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import Steering, parse_guard, parse_strength

CONFIG_KEY = "emdash"
"""Where the steering lies in vLLM's `additional_config`, which enters its compile cache's key."""
CIRCUIT_KEY, GUARD_KEY = "emdash_circuit", "emdash_guard"
STATUS_PATH = "/emdash/status"
"""Below /v1, which vLLM's API key covers."""


class _ConfigEntry(BaseModel):
    """Printed commands hold this, so its keys stay."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    version: str = __version__
    circuit: Circuit | None = None
    always_on: bool = False
    guard: str | None = None


def as_config(steering: Steering) -> dict[str, Any]:
    """An engine's `additional_config`. Its guard is that of a request that names none."""
    circuit, always_on, guard = steering.circuit, steering.always_on, steering.guard
    entry = _ConfigEntry(circuit=circuit, always_on=always_on, guard=guard)
    return {CONFIG_KEY: entry.model_dump(mode="json", exclude_none=True)}


def from_config(additional_config: Any) -> Steering:
    if not isinstance(additional_config, dict) or CONFIG_KEY not in additional_config:
        raise SteeringError(
            f"--additional-config has no '{CONFIG_KEY}' entry, so nothing would be steered. "
            "`emdash-guard serve --print` writes the whole command."
        )
    try:
        entry = _ConfigEntry.model_validate(additional_config[CONFIG_KEY])
    except ValidationError as error:
        first = error.errors()[0]
        raise SteeringError(
            f"The '{CONFIG_KEY}' entry of --additional-config cannot be read by emdash-guard "
            f"{__version__} ({'.'.join(map(str, first['loc']))}: {first['msg']}). "
            "`emdash-guard serve --print` writes it anew."
        ) from error
    guard = None if entry.guard is None else parse_guard(entry.guard)
    return Steering(entry.circuit, guard=guard, always_on=entry.always_on)


def as_arguments(steering: Steering) -> dict[str, Any]:
    """A request's `vllm_xargs`. What is not asked for is left to the server."""
    arguments: dict[str, Any] = {}
    if steering.circuit or steering.strength != 1 or "circuit" in steering.named:
        arguments[CIRCUIT_KEY] = float(steering.strength)
    if steering.guard or "guard" in steering.named:
        arguments[GUARD_KEY] = steering.guard or "off"
    return arguments


def from_arguments(served: Steering, arguments: Mapping[str, Any] | None) -> Steering:
    """How one request is steered. Raises if the engine cannot give just what it asks for."""
    arguments = arguments or {}
    for key in arguments:
        if key.casefold().startswith("emdash") and key not in (CIRCUIT_KEY, GUARD_KEY):
            hint = did_you_mean(key, (CIRCUIT_KEY, GUARD_KEY))
            raise InputError(f"Unknown argument {key!r:.40}. {hint}")
    strength = parse_strength(arguments.get(CIRCUIT_KEY, bool(served.circuit)), CIRCUIT_KEY)
    if strength and served.circuit is None:
        raise InputError(f"This server has no circuit, so {CIRCUIT_KEY} can only be 'off'.")
    if strength != 1 and served.always_on:
        raise InputError(f"This server's circuit is always on: {CIRCUIT_KEY} can only be 'on'.")
    guard = parse_guard(arguments.get(GUARD_KEY, served.guard or "off"), served.guard)
    return replace(served, strength=strength, guard=guard)


def cache_salt(steering: Steering, own_salt: str | None) -> str | None:
    """Unsteered requests are tagged too, so that no client's own salt equals another's."""
    if steering.circuit is None:
        return own_salt
    return f"emdash:{steering.circuit.digest()}:{steering.strength!r}:{own_salt or ''}"
