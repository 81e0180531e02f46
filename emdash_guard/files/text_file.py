"""Opening a user's file as text."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from emdash_guard.errors import InputError

MAX_RECORD_CHARS = 10_000_000


def suffix_of(path: Path) -> str:
    """What kind of file this is, in lower case, whether or not it is gzipped."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Read UTF-8, or the Unicode encoding that a BOM names, with every line end as `\\n`."""
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} is not a file name.")
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            yield io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)))
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be unpacked ({error}).") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    except UnicodeError:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None


def read_text(path: Path, limit: int = MAX_RECORD_CHARS) -> str:
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise InputError(f"{path}: longer than the limit of {limit:,} characters. Split the file.")
    return text


def read_lines(path: Path) -> Iterator[str]:
    """Each line with its line end, never holding more than one record's worth."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise record_too_long(f"{path}:{number}")
            yield line


def record_too_long(where: str) -> InputError:
    return InputError(f"{where}: a record is longer than {MAX_RECORD_CHARS:,} characters.")
