"""Finding a user's regular expression, within limits."""

import math
import re
from functools import cached_property
from typing import TYPE_CHECKING

from emdash_guard.errors import InputError
from emdash_guard.markers.prose import Span

if TYPE_CHECKING:
    import regex

MAX_PATTERN_CHARS = 1_000
MAX_REPEATS = 100_000
TIMEOUT_SECONDS = 2.0


class UserPattern:
    """`name` is the marker's, for errors."""

    def __init__(self, name: str, pattern: str) -> None:
        self._name = name
        self._pattern = pattern

    def check(self) -> None:
        name, pattern = self._name, self._pattern
        if len(pattern) > MAX_PATTERN_CHARS:
            raise InputError(
                f"the pattern of {name!r} is over {MAX_PATTERN_CHARS:,} characters long."
            )
        # Compiling unrolls counted repeats, and no timeout covers that.
        if math.prod(int(n) or 1 for n in re.findall(r"\{([0-9]+)[,}]", pattern)) > MAX_REPEATS:
            raise InputError(f"the {{n}} counts in {name!r} multiply to over {MAX_REPEATS:,}.")
        # Meet a pattern that matches nothing, such as `a*` or `\b`, before a response is paid for.
        self.find("")
        self.find("A b.")

    def find(self, text: str, start: int = 0) -> list[Span]:
        try:
            matches = self._compiled.finditer(text, start, timeout=TIMEOUT_SECONDS)
            spans = [match.span() for match in matches]
        except (TimeoutError, MemoryError):
            raise InputError(
                f"the marker {self._name!r} took over {TIMEOUT_SECONDS:g} s on one response. "
                "Simplify it: nested repeats such as (a+)+ are the usual cause."
            ) from None
        if any(begin == end for begin, end in spans):
            raise InputError(
                f"the pattern of {self._name!r} matches the empty string. "
                "Make it match at least one character."
            )
        return spans

    @cached_property
    def _compiled(self) -> "regex.Pattern[str]":
        import regex  # a run that counts no pattern does not pay for it

        try:
            return regex.compile(self._pattern, regex.MULTILINE)
        except (regex.error, RecursionError, ValueError, KeyError) as error:
            raise InputError(f"the pattern of {self._name!r} is not valid: {error}.") from None
