"""Writing files whole or not at all, and checking a folder before the work that fills it."""

import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from emdash_guard.errors import InputError

_END_BYTES = 1024


def check_destination(out: Path) -> None:
    """Refuse now what would otherwise fail after minutes of work."""
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} already exists. Choose another --out, or remove it.")
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error}") from error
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
