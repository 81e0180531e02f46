"""The guard's modes. Kept apart so that checking an option imports nothing heavy."""

from emdash_guard.errors import InputError, did_you_mean

MODES = ("ban", "redirect")


def check_mode(mode: str) -> str:
    if mode not in MODES:
        raise InputError(f"Unknown guard '{mode}'. {did_you_mean(mode, MODES)}")
    return mode
