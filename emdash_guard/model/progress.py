"""Short status lines from slow work: downloading, hashing, loading and generating.

The library only says what it is doing. A front end that wants to show it calls `listen`.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_FIRST_UPDATE_SECONDS = 2.0


@dataclass(eq=False)
class _Listener:
    show: Callable[[str], None]
    every: float
    due: float


# Not a context variable, which the threads that download would not inherit.
_listeners: list[_Listener] = []


@contextmanager
def listen(show: Callable[[str], None], every: float = 10.0) -> Iterator[None]:
    """Pass `show` each step as it begins, and an update after `every` seconds without a line.

    `show` may be called from any thread. Lines hold names that the user gave, unescaped.
    """
    listener = _Listener(show, every, time.monotonic() + min(every, _FIRST_UPDATE_SECONDS))
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def announce(line: str) -> None:
    """A step begins that may be slow."""
    for listener in _listeners:
        _send(listener, line)


def update(line: str) -> None:
    """How far a step is. Call it as often as is handy: quick work shows nothing."""
    for listener in _listeners:
        if time.monotonic() >= listener.due:
            _send(listener, line)


def sizes(done: float, total: float) -> str:
    """Two counts of bytes, as "1.2 of 6.2 GB"."""
    unit, name = (1e9, "GB") if total >= 1e9 else (1e6, "MB")
    return f"{done / unit:.1f} of {total / unit:.1f} {name}"


def _send(listener: _Listener, line: str) -> None:
    listener.due = time.monotonic() + listener.every
    listener.show(line)
