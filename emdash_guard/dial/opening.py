"""Telling apart the things that `inspect` opens."""

from pathlib import Path

from emdash_guard.dial.readings import Inspection
from emdash_guard.dial.run_folder import RunFolder, open_run
from emdash_guard.dial.saving import load_inspection
from emdash_guard.errors import InputError
from emdash_guard.files.text_file import read_text
from emdash_guard.gate.record import RESPONSES_FILE, RUN_FILE

Opened = Inspection | RunFolder | str


def open_path(path: Path) -> Opened:
    """A saved inspection, a gate's run, or text to read as a response."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder.")
    if path.is_dir():
        return open_run(path)
    if path.name in (RUN_FILE, RESPONSES_FILE):
        return open_run(path.parent)
    if path.suffix.casefold() not in (".txt", ".md"):
        return load_inspection(path)
    if not (text := read_text(path).strip()):
        raise InputError(f"{path} is empty.")
    return text
