"""The stages that a command line names: models, run folders, files, or groups within files."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from emdash_guard.errors import InputError, did_you_mean
from emdash_guard.files.records import RECORD_SUFFIXES
from emdash_guard.files.responses import StoredResponse
from emdash_guard.files.selecting import label_key
from emdash_guard.files.text_file import suffix_of
from emdash_guard.model.names import recording


def stored_path(source: str) -> Path | None:
    """Where the source's responses are stored, or None if it names a model."""
    path = Path(source).expanduser()
    if suffix_of(path) in RECORD_SUFFIXES and not path.exists():
        raise InputError(f"{source}: no such file.")
    return recording(source)


def stage_names(sources: Sequence[str]) -> list[str]:
    """Short names where they differ. A source that is given again is numbered."""
    short = [Path(source).name or source for source in sources]
    names = short if len(set(short)) == len(set(sources)) else list(sources)
    repeats = [names[:at].count(name) for at, name in enumerate(names)]
    return [f"{name} ({n + 1})" if n else name for name, n in zip(names, repeats, strict=True)]


def grouped_stages(
    read: Callable[[], Iterator[tuple[str, StoredResponse]]], by: str, groups: Sequence[str]
) -> Iterator[tuple[str, StoredResponse]]:
    """The responses of the named groups in that order, or of every group if none is named."""
    if not groups:
        yield from read()
        return
    if len({label_key(group) for group in groups}) != len(groups):
        raise InputError("--groups names a group twice.")
    for group in groups:
        others: dict[str, None] = {}
        found = False
        for name, response in read():
            if label_key(name) == label_key(group):
                found = True
                yield name, response
            else:
                others[name] = None
        if not found:
            fix = did_you_mean(group, list(others)[:50])
            raise InputError(f"--groups: no record has {by}={group}. {fix}")
