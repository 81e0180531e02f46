"""Errors that users can act on. The front ends show them as a message, without a traceback."""

import difflib
from collections.abc import Iterable


class EmdashError(Exception):
    """Base of every error that this project raises on purpose."""


class InputError(EmdashError):
    """A file, option or value that the user gave cannot be used."""


class BackendError(EmdashError):
    """A model or server could not answer. This is never a verdict on style."""


class RequestError(BackendError):
    """One request cannot be answered. The backend still works for others."""


class SteeringError(EmdashError):
    """A circuit or guard does not fit the model, or did not take effect."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence naming the closest known word, or all of them when none is close."""
    choices = list(known)
    close = difflib.get_close_matches(typed.casefold(), choices, n=1)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(choices)}."
