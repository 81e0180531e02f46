"""How steering is passed to vLLM: in an engine's configuration, and in a request's arguments."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from emdash_guard import __version__
from emdash_guard.errors import InputError, SteeringError, did_you_mean
from emdash_guard.markers.marker import Marker, custom_marker
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.guard.modes import parse_guard
from emdash_guard.steering.steering import Steering, parse_strength

CONFIG_KEY = "emdash"
"""The steering's key in `additional_config`. vLLM includes that in its compile cache's key."""
_KEYS = ("emdash_circuit", "emdash_guard", "emdash_words", "emdash_dial")
CIRCUIT_KEY, GUARD_KEY, WORDS_KEY, DIAL_KEY = _KEYS
STATUS_PATH, CIRCUIT_PATH = "/emdash/status", "/emdash/circuit"
"""Both routes are under /v1, so vLLM's API key protects them."""
READINGS_KEY = "emdash"
"""The key under which a reply holds the dial's readings."""
NEEDS_A_DIAL = "Start it with `emdash-guard serve --dial` and a circuit that has a dial."
PRINT_AGAIN = "Run `emdash-guard serve --print` again, and use the command that it prints."


class _ConfigEntry(BaseModel):
    """Users keep printed commands that hold this entry, so its keys must not change."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    version: str = __version__
    circuit: Circuit | None = None
    always_on: bool = False
    guard: str | None = None
    dial: str | None = None
    words: str | None = None
    """The guarded words, compressed so that thousands of them fit on a command line."""
    adapter: Path | None = None
    """The folder of an adapter to merge into the weights."""


def as_config(steering: Steering, adapter: Path | None = None) -> dict[str, Any]:
    """An engine's `additional_config`. Its guard applies to requests that do not choose one."""
    circuit, always_on, guard = steering.circuit, steering.always_on, steering.guard
    words = _packed(steering.words) if steering.words else None
    entry = _ConfigEntry(
        circuit=circuit,
        always_on=always_on,
        guard=guard,
        dial=steering.dial,
        words=words,
        adapter=adapter and adapter.resolve(),
    )
    return {CONFIG_KEY: entry.model_dump(mode="json", exclude_none=True)}


def from_config(additional_config: Any) -> Steering:
    entry = _entry(additional_config)
    guard = None if entry.guard is None else parse_guard(entry.guard)
    words = _unpacked(entry.words) if entry.words else ()
    return Steering(
        entry.circuit, guard=guard, always_on=entry.always_on, words=words, dial=entry.dial
    )


def merged_adapter(additional_config: Any) -> Path | None:
    """The folder of the adapter that the engine merges into its weights, if there is one."""
    return _entry(additional_config).adapter


def _entry(additional_config: Any) -> _ConfigEntry:
    if not isinstance(additional_config, dict) or CONFIG_KEY not in additional_config:
        raise SteeringError(
            f"--additional-config has no '{CONFIG_KEY}' entry, so nothing would be steered. "
            f"{PRINT_AGAIN}"
        )
    try:
        return _ConfigEntry.model_validate(additional_config[CONFIG_KEY])
    except ValidationError as error:
        first = error.errors()[0]
        raise SteeringError(
            f"The '{CONFIG_KEY}' entry of --additional-config cannot be read by emdash-guard "
            f"{__version__} ({'.'.join(map(str, first['loc']))}: {first['msg']}). {PRINT_AGAIN}"
        ) from error


def _packed(markers: Sequence[Marker]) -> str:
    lists = {m.name: [m.phrasing.words, m.phrasing.inflect] for m in markers if m.phrasing}
    return base64.b64encode(zlib.compress(json.dumps(lists, ensure_ascii=False).encode())).decode()


@lru_cache(maxsize=1)  # each part of an engine reads the configuration
def _unpacked(packed: str) -> tuple[Marker, ...]:
    try:
        lists = json.loads(zlib.decompress(base64.b64decode(packed))).items()
        return tuple(custom_marker(name, words=w, inflect=inflect) for name, (w, inflect) in lists)
    except (ValueError, zlib.error) as error:
        raise SteeringError(
            f"The words in --additional-config are damaged. {PRINT_AGAIN}"
        ) from error


def as_arguments(steering: Steering) -> dict[str, Any]:
    """A request's `vllm_xargs`. The server's defaults apply to whatever is left out."""
    arguments: dict[str, Any] = {}
    if steering.circuit or steering.strength != 1 or "circuit" in steering.named:
        arguments[CIRCUIT_KEY] = float(steering.strength)
    if steering.guard or "guard" in steering.named:
        arguments[GUARD_KEY] = steering.guard or "off"
    if steering.words:
        arguments[WORDS_KEY] = "on"
    return arguments


def from_arguments(served: Steering, arguments: Mapping[str, Any] | None) -> Steering:
    """How one request is steered. Raises if the engine cannot do exactly what it asks for."""
    arguments = arguments or {}
    for key in arguments:
        if key.casefold().startswith("emdash") and key not in _KEYS:
            hint = did_you_mean(key, _KEYS)
            raise InputError(f"Unknown argument {key!r:.40}. {hint}")
    strength = parse_strength(arguments.get(CIRCUIT_KEY, bool(served.circuit)), CIRCUIT_KEY)
    if strength and served.circuit is None:
        raise InputError(f"This server has no circuit, so {CIRCUIT_KEY} can only be 'off'.")
    if strength != 1 and served.always_on:
        raise InputError(f"This server's circuit is always on: {CIRCUIT_KEY} can only be 'on'.")
    guard = parse_guard(arguments.get(GUARD_KEY, served.guard or "off"), served.guard)
    # A request that turns the guard off turns the guarded words off too.
    usual = bool(served.words) and (guard is not None or GUARD_KEY not in arguments)
    words = _choice(arguments.get(WORDS_KEY, usual), WORDS_KEY, ("on",))
    if words and not served.words:
        raise InputError(f"This server guards no words, so {WORDS_KEY} can only be 'off'.")
    dial = _choice(arguments.get(DIAL_KEY, "off"), DIAL_KEY, ("on", "full"))
    if dial and not served.dial:
        raise InputError(f"This server has no dial. {NEEDS_A_DIAL}")
    kept = served.words if words else ()
    return replace(served, strength=strength, guard=guard, words=kept, dial=dial)


def _choice(value: Any, key: str, choices: Sequence[str]) -> str | None:
    """One of `choices`, or None for off. vLLM may have turned a JSON boolean into a number."""
    word = str(value).strip().casefold()
    word = {"true": "on", "1": "on", "false": "off", "0": "off"}.get(word, word)
    if word not in ("off", *choices):
        raise InputError(f"{key} must be off or {' or '.join(choices)}, not {value!r:.40}.")
    return None if word == "off" else word


def cache_salt(steering: Steering, own_salt: str | None) -> str | None:
    """A salt that keeps each strength's cached prompts apart from those of the others.

    Unsteered requests get one too, so that no client can choose a salt that matches a steered one.
    vLLM itself keeps the prompts of different adapters apart.
    """
    if steering.circuit is None:
        return own_salt
    return f"emdash:{steering.circuit.digest()}:{steering.strength!r}:{own_salt or ''}"
