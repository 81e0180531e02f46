"""Opening users' files, writing files without losing what was there, and temporary storage."""

import gzip
import hashlib
import io
import json
import os
import re
import shutil
import sqlite3
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import TextIO

from emdash_guard.errors import InputError

MAX_RECORD_CHARS = 10_000_000
_END_BYTES = 1024
_CHECKSUM = "<!-- checksum {} -->"


def suffix_of(path: Path) -> str:
    """The file's suffix in lower case, ignoring any `.gz` after it."""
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
    """Yield each line with its line end. A line longer than the limit on a record is refused."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARS + 1), ""), 1):
            if len(line) > MAX_RECORD_CHARS:
                raise record_too_long(f"{path}:{number}")
            yield line


def record_too_long(where: str) -> InputError:
    return InputError(f"{where}: a record is longer than {MAX_RECORD_CHARS:,} characters.")


# Writing files whole or not at all, and without losing what was there.


def check_destination(out: Path) -> None:
    """Check that an output folder is new or empty and can be written, before any slow work."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} already exists. Choose another --out, or remove it.")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error}") from error
    require_writable(out.resolve().parent)


def check_new_file(out: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse a file that exists, unless `force`. The command's `inputs` are always refused."""
    try:
        if out.exists():
            if not out.is_file():
                raise InputError(f"{out} exists, and is not a file. Name a new file.")
            if any(path.exists() and out.samefile(path) for path in inputs):
                raise InputError(f"{out} is what this command reads. Name a new file.")
            if not force:
                raise InputError(f"{out} exists. Name a new file, or replace it with --force.")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    require_writable(out.resolve().parent)


def require_writable(folder: Path) -> None:
    """This creates a file, because permissions do not show that a disk is read-only or full."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder}: it is not a folder that you can write to "
            f"({error.strerror})."
        ) from error


def require_own(path: Path, signature: str) -> None:
    """Refuse to replace a file unless its first or last bytes show that this tool wrote it."""
    try:
        with path.open("rb") as file:
            head = file.read(_END_BYTES)
            file.seek(max(0, path.stat().st_size - _END_BYTES))
            ends = head + file.read()
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    if ends and not re.search(signature.encode(), ends):
        raise InputError(
            f"{path} exists, and emdash-guard did not write it. Move it, or write elsewhere."
        )


def write_report(path: Path, text: str) -> None:
    """Write HTML or Markdown that ends in its checksum, which shows later whether it was edited.

    A report that was edited, or has no checksum, is first copied to a name of its own.
    """
    try:
        if path.is_file() and (old := path.read_bytes()):
            body, _, last_line = old.removesuffix(b"\n").rpartition(b"\n")
            if last_line != _checksum(body).encode():
                names = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
                copy = shutil.copy2(path, next(name for name in names if not name.exists()))
                print(f"{path} may have been edited, so it is kept as {copy}.", file=sys.stderr)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    text = text.removesuffix("\n") + "\n"
    write_lines(path, [text, _checksum(text.encode(errors="backslashreplace"))])


def _checksum(body: bytes) -> str:
    return _CHECKSUM.format(hashlib.sha256(body).hexdigest()[:16])


def write_file(path: Path, text: str) -> None:
    write_lines(path, [text.removesuffix("\n")])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Replace the file in one step, so that a reader sees the old file or the whole new one."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # UTF-8 cannot hold a lone surrogate, so it is written as an escape that JSON reads.
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines(f"{line}\n" for line in lines)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


@contextmanager
def scratch(table: str) -> Iterator[sqlite3.Connection]:
    """A temporary database with this one table, for data that may not fit in memory.

    SQLite moves it to disk as it grows, and deletes it when it is closed.
    """
    try:
        with closing(sqlite3.connect("", check_same_thread=False)) as database:
            database.execute(f"CREATE TABLE {table}")
            yield database
    except sqlite3.OperationalError as error:
        raise InputError(
            f"Reading this file needs room in the temporary folder ({error}). "
            "Free some, or set TMPDIR to another folder."
        ) from None
