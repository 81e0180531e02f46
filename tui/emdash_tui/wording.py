"""Figures and models' text, as they are written on the screen."""

from functools import cache

from emdash_guard.errors import SteeringError
from emdash_guard.markers.built_in import ANY_TOKEN, token_marker
from emdash_guard.report.blocks import printable
from emdash_guard.steering.steering import Steering

NEWLINE = "↵"
_ANY_MARK = "●"


@cache
def symbol(marker: str) -> str:
    if signs := _signs(marker):
        return printable(signs[0])
    return "other" if marker == ANY_TOKEN else _ANY_MARK


def noun(marker: str) -> str:
    if not _signs(marker):
        return "mark"
    return "dash" if marker.endswith("dash") else one_line(marker.replace("_", " "))


def _signs(marker: str) -> tuple[str, ...]:
    try:
        return token_marker(marker).spellings
    except SteeringError:  # a word or a construction
        return ()


def one_line(text: str) -> str:
    return printable(text).replace("\n", NEWLINE).replace("\t", "⇥")


def spelled(label: str) -> str:
    """A token with its spaces in sight."""
    return one_line(label).replace(" ", "·")


def percent(probability: float) -> str:
    """Never rounded to 0% or 100% from further off than a twentieth of a percent."""
    decimals = 1 if 0.0005 <= probability < 0.0995 or 0.99 < probability < 0.9995 else 0
    return f"{probability:.{decimals}%}"


def figure(value: float) -> str:
    """With its sign, in about five characters."""
    decimals = 2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0
    return f"{value:+z.{decimals}f}"


def described(steering: Steering) -> list[str]:
    parts = [
        f"{len(steering.clamps)} muted" if steering.clamps else "",
        f"{len(steering.scales)} scaled" if steering.scales else "",
        f"guard {steering.guard}" if steering.guard else "",
    ]
    return [part for part in parts if part]
