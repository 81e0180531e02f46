"""The guard's modes. Kept apart so that checking an option imports nothing heavy."""

from typing import Any

from emdash_guard.errors import InputError

MODES = ("ban", "redirect")
DEFAULT_MODE = "ban"
RULES = 3
"""Raise it with any change to what is stopped, so that cached answers are written anew."""


def parse_guard(word: Any, default: str | None = None) -> str | None:
    """The mode that a word names, or None for `off`. `on` is the default mode."""
    mode = str(word).strip().casefold()
    if mode not in ("off", "on", *MODES):
        raise InputError(f"The guard must be off, on, {' or '.join(MODES)}, not {word!r:.40}.")
    return {"off": None, "on": default or DEFAULT_MODE}.get(mode, mode)
