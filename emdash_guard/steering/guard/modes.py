"""The guard's modes. Kept apart so that checking an option imports nothing heavy."""

from emdash_guard.errors import InputError, did_you_mean

MODES = ("ban", "redirect")
DEFAULT_MODE = "ban"


def check_mode(mode: str) -> str:
    """The mode that a user's word names. `on` is the default one."""
    name = mode.lower()
    if name == "on":
        return DEFAULT_MODE
    if name not in MODES:
        raise InputError(f"Unknown guard '{mode}'. {did_you_mean(name, (*MODES, 'on'))}")
    return name
