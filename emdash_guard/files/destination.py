"""Writing files whole or not at all, and checking a folder before the work that fills it."""

import os
from collections.abc import Iterable
from pathlib import Path

from emdash_guard.errors import InputError


def check_destination(out: Path) -> None:
    """Refuse now what would otherwise fail after minutes of work."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} already exists. Choose another --out, or remove it.")
        parent = next(folder for folder in out.resolve().parents if folder.exists())
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error}") from error
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {out}: {parent} is not a folder that you can write to.")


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
