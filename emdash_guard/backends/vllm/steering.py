"""The steering that an engine is started with, and what each request may choose of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from emdash_guard import __version__
from emdash_guard.errors import InputError, SteeringError, did_you_mean
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.modes import DEFAULT_MODE, MODES, check_mode

CONFIG_KEY = "emdash"
"""Where the steering lies in vLLM's `additional_config`, which enters its compile cache's key."""
CIRCUIT_KEY, GUARD_KEY = "emdash_circuit", "emdash_guard"
STATUS_PATH = "/emdash/status"
"""Below /v1, which vLLM's API key covers."""


@dataclass(frozen=True)
class Choice:
    """How one request is steered."""

    strength: float
    guard: str | None


class ServedSteering(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    version: str = __version__
    circuit: Circuit | None = None
    always_on: bool = False
    guard: str | None = None
    """The mode of a request that names none."""

    @field_validator("guard")
    @classmethod
    def _known_mode(cls, guard: str | None) -> str | None:
        return guard if guard is None else check_mode(guard)

    def choice(self, arguments: Mapping[str, Any] | None) -> Choice:
        """What a request's `vllm_xargs` ask for. Raises if this engine cannot give just that."""
        arguments = arguments or {}
        for key in arguments:
            if key.casefold().startswith("emdash") and key not in (CIRCUIT_KEY, GUARD_KEY):
                hint = did_you_mean(key, (CIRCUIT_KEY, GUARD_KEY))
                raise InputError(f"Unknown argument {_shown(key)}. {hint}")
        strength = strength_of(arguments.get(CIRCUIT_KEY, "on" if self.circuit else "off"))
        if strength and self.circuit is None:
            raise InputError(f"This server has no circuit, so {CIRCUIT_KEY} can only be 'off'.")
        if strength != 1 and self.always_on:
            raise InputError(f"This server's circuit is always on: {CIRCUIT_KEY} can only be 'on'.")
        guard = str(arguments.get(GUARD_KEY, self.guard or "off"))
        return Choice(strength, guard_mode(guard, self.guard))

    def cache_salt(self, choice: Choice, own_salt: str | None) -> str | None:
        """Unsteered requests are tagged too, so that no client's own salt equals another's."""
        if self.circuit is None:
            return own_salt
        return f"emdash:{self.circuit.digest()}:{choice.strength!r}:{own_salt or ''}"


def read_steering(additional_config: Any) -> ServedSteering:
    if not isinstance(additional_config, dict) or CONFIG_KEY not in additional_config:
        raise SteeringError(
            f"--additional-config has no '{CONFIG_KEY}' entry, so nothing would be steered. "
            "`emdash-guard serve --print` writes the whole command."
        )
    try:
        return ServedSteering.model_validate(additional_config[CONFIG_KEY])
    except ValidationError as error:
        first = error.errors()[0]
        raise SteeringError(
            f"The '{CONFIG_KEY}' entry of --additional-config cannot be read by emdash-guard "
            f"{__version__} ({'.'.join(map(str, first['loc']))}: {first['msg']}). "
            "`emdash-guard serve --print` writes it anew."
        ) from error


def strength_of(value: Any) -> float:
    text = str(int(value) if isinstance(value, bool) else value).strip().casefold()
    try:
        strength = float({"on": "1", "off": "0"}.get(text, text))
    except ValueError:
        strength = -1.0
    if not 0 <= strength <= 1:
        raise InputError(
            f"{CIRCUIT_KEY} must be 'on', 'off' or a strength from 0 to 1, not {_shown(value)}."
        )
    return abs(strength)  # -0.0 would get a cache of its own


def guard_mode(word: str, default: str | None = None) -> str | None:
    """The mode that a word names, or None for `off`. `on` is the default mode."""
    mode = word.strip().casefold()
    if mode not in ("off", "on", *MODES):
        raise InputError(f"The guard must be off, on, {' or '.join(MODES)}, not {_shown(word)}.")
    return {"off": None, "on": default or DEFAULT_MODE}.get(mode, mode)


def _shown(value: Any) -> str:
    return repr(value)[:40]
