"""Telling suite files from other files, and catching the ones that would be passed over."""

import re
from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.gate.schema import ASSERTIONS

SUFFIX = ".suite.yaml"
_NEAR_SUFFIXES = (".yaml", ".yml", ".suite", ".yaml.txt", ".yml.txt", ".suite.json")
_SNIFFED_BYTES = 1 << 20
_TESTS = re.compile(r"^\W*tests\W*:", re.MULTILINE)
_ASSERTION = re.compile(rf"\b({'|'.join(ASSERTIONS)})\W?:")


def is_meant_as_suite(path: Path) -> bool:
    return path.name.endswith(SUFFIX) or misnamed(path) is not None


def suite_files(path: Path) -> list[Path]:
    """A file itself, or all that a folder holds, misnamed ones included."""
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.rglob("*") if file.is_file() and is_meant_as_suite(file))
    if not files:
        raise InputError(f"{path} holds no *{SUFFIX} file. `emdash-guard init` writes some.")
    return files


def misnamed(path: Path) -> str | None:
    """The error for a file that is meant as a suite and is not named as one."""
    name = path.name.casefold()
    if path.name.endswith(SUFFIX) or not name.endswith(_NEAR_SUFFIXES) or not path.is_file():
        return None
    if ".suite" not in name and not _reads_like_a_suite(path):
        return None
    stem = re.sub(r"([._-]suites?)?(\.(ya?ml|txt|json))*$", "", path.name, count=1, flags=re.I)
    return f"{path}: this looks like a suite, and would not run. Rename it to {stem}{SUFFIX}."


def _reads_like_a_suite(path: Path) -> bool:
    # Not parsed: a misnamed suite may be mistyped too, and other tools' YAML is not ours to judge.
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(_SNIFFED_BYTES)
    return bool(_TESTS.search(text) and _ASSERTION.search(text))
