"""Shows the progress of generation, even under pytest's capture or in an xdist worker."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from emdash_guard.model import progress
from emdash_guard.report.blocks import printable

_LOG_EVERY_SECONDS = 20
_STDERR = 2
# Save the cursor, stop wrapping, write, clear the rest, and put both back: pytest's line survives.
_IN_PLACE = "\x1b7\x1b[?7l{}\x1b[K\x1b[?7h\x1b8"


class ProgressLine:
    """Make it while capture is suspended, as it is during `pytest_configure`."""

    def __init__(self, *, quiet: bool) -> None:
        self._stream = os.fdopen(os.dup(_STDERR), "w", encoding="utf-8", errors="replace")
        self._quiet = quiet
        self._in_place = self._stream.isatty() and os.environ.get("TERM") != "dumb"
        self._last_logged = time.monotonic()

    @contextmanager
    def showing(self) -> Iterator[None]:
        try:
            with progress.listen(self._write, every=0.2 if self._in_place else _LOG_EVERY_SECONDS):
                yield
        finally:
            if self._in_place:
                self._write("")

    def close(self) -> None:
        self._stream.close()

    def count(self, text: str) -> None:
        """Show a line that counts responses. It has its own pace, so other lines cannot hide it."""
        if self._in_place or time.monotonic() - self._last_logged >= _LOG_EVERY_SECONDS:
            self._last_logged = time.monotonic()
            self._write(text)

    def _write(self, text: str) -> None:
        if not self._quiet:
            line = printable(text)
            self._stream.write(
                _IN_PLACE.format(f" {line}") if self._in_place else f"\nemdash: {line}\n"
            )
            self._stream.flush()
