"""Files that a slow command writes at its end."""

import tempfile
from pathlib import Path

from emdash_guard.errors import InputError


def require_writable(*paths: Path | None) -> None:
    """Found out now, and not after the minutes that the models take."""
    for path in filter(None, paths):
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file.")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def write_whole(path: Path, text: str) -> None:
    """A failed write leaves an earlier file as it was."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
