"""Walking a JSON file of any size, a value at a time.

The standard decoder does the parsing, so that errors keep their line and the `NaN` that Python
writes is accepted.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from emdash_guard.errors import InputError
from emdash_guard.files.text_file import MAX_RECORD_CHARS, record_too_long

_CHUNK = 1 << 16
# A number or an escape cut by the end of the buffer fails, or ends early, this close to the end.
_MARGIN = 16
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)


def invalid_json(where: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{where}: the JSON is nested too deeply.")
    problem = str(error)
    if isinstance(error, json.JSONDecodeError):
        text = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        problem = f"{error.msg.removesuffix(' at')} at {repr(text) if text else 'the line end'}"
    return InputError(f"{where}: not valid JSON ({problem}).")


class JsonStream:
    def __init__(self, path: Path, file: TextIO) -> None:
        self.line = 1
        self._path = path
        self._file = file
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._refill():
                return self._buffer[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or self._near_end(error.pos)
                if not (cut and self._refill()):
                    self._advance(error.pos)
                    raise invalid_json(self._where, error) from None
            except (ValueError, RecursionError) as error:
                raise invalid_json(self._where, error) from None
            else:
                if not (self._near_end(end) and self._refill()):
                    self._advance(end)
                    return value

    def items(self) -> Iterator[tuple[int, Any]]:
        """The line and value of each item of the list that starts here."""
        for _ in self._members("]"):
            yield self.line, self.value()

    def skim(self) -> Any:
        """Pass over a value. Of a list, only the first item is kept."""
        if self.peek() != "[":
            return self.value()
        items = self.items()
        _, first = next(items, (0, None))
        deque(items, maxlen=0)
        return [first]

    def keys(self) -> Iterator[str]:
        """Each key of the object that starts here. The caller reads its value."""
        for _ in self._members("}"):
            key = str(self.value())
            self._expect(":")
            yield key

    @property
    def _where(self) -> str:
        return f"{self._path}:{self.line}"

    def _members(self, closer: str) -> Iterator[None]:
        self._at += 1
        while self.peek() != closer:
            yield
            if self.peek() != closer:
                self._expect(",")
        self._at += 1

    def _expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            problem = f"expected '{character}'" if found else "the file ends too soon"
            raise invalid_json(self._where, ValueError(problem))
        self._at += 1

    def _near_end(self, position: int) -> bool:
        return position + _MARGIN > len(self._buffer)

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _refill(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_RECORD_CHARS:
            raise record_too_long(self._where)
        more = self._file.read(max(_CHUNK, min(held, MAX_RECORD_CHARS - held)))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
