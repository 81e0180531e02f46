"""Writing files whole or not at all, and without losing what was there."""

import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from emdash_guard.errors import InputError

_END_BYTES = 1024
_CHECKSUM = "<!-- checksum {} -->"


def check_destination(out: Path) -> None:
    """Refuse now what would otherwise fail after minutes of work."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} already exists. Choose another --out, or remove it.")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error}") from error
    require_writable(out.resolve().parent)


def check_new_file(out: Path, *, force: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse a file that exists, unless forced. Nothing replaces one of the command's `inputs`."""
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
    """Tried for real: permissions say nothing of a read-only or full disk."""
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
    """A reader sees the old file or the whole new one."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # A lone surrogate inside a JSON string gets its own escape this way.
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines(f"{line}\n" for line in lines)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
