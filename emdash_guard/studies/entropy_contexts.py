"""The inputs of `entropy`. Nothing here imports torch, so a mistake in them is reported at once."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path

from emdash_guard import shipped
from emdash_guard.errors import InputError
from emdash_guard.records.prompts import read_prompts

MARKS = ("—", ":", ";", ".", ",")
FEWEST_CONTEXTS = 5


def checked_marks(marks: Sequence[str]) -> list[str]:
    for mark in marks:
        if not mark.strip() or any(unicodedata.category(c)[0] not in "PS" for c in mark.strip()):
            raise InputError(f"--mark takes the punctuation itself, like ';', not {mark!r}.")
    if len(set(marks)) < 2:
        raise InputError("Give --mark at least twice: the first is compared with the others.")
    return list(dict.fromkeys(marks))


def read_clauses(path: Path | None = None, marks: Sequence[str] = MARKS) -> list[str]:
    """The clauses of a file, without their final punctuation, which a mark will replace."""
    path = path or shipped.FIXTURES / "entropy" / "contexts.txt"
    endings = "".join([*MARKS, *marks, "!?。 \t\n"])
    clauses = dict.fromkeys(prompt.text.rstrip(endings) for prompt in read_prompts(path))
    clauses.pop("", None)
    if len(clauses) < FEWEST_CONTEXTS:
        raise InputError(
            f"{path} has {len(clauses)} different contexts. Give at least {FEWEST_CONTEXTS}; "
            "dozens are better."
        )
    return list(clauses)
