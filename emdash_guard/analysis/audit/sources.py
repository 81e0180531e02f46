"""Streaming training data from a file, a folder of shards, or the `datasets` library."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError
from emdash_guard.files.parquet_records import INSTALL_DATA, json_like
from emdash_guard.files.record import Record, Wanted
from emdash_guard.files.records import RECORD_SUFFIXES, read_records
from emdash_guard.files.responses import RUN_FILE, responses_file

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (*RECORD_SUFFIXES, ".gz", ".zst", ".arrow", ".txt")


def read_source(
    source: str, wanted: Wanted, split: str | None = None, config: str | None = None
) -> Iterator[Record]:
    path = Path(source).expanduser()
    if path.is_dir() and not (path / RUN_FILE).is_file():
        by_library = split is not None or config is not None
        return _stream(str(path), split, config) if by_library else read_records(path, wanted)
    if not path.exists() and _is_hub_id(source):
        return _stream(source, split, config)
    if split is not None or config is not None:
        raise InputError(f"{source}: --split and --config are for a hub data set or its folder.")
    return read_records(responses_file(path), wanted)


def _is_hub_id(source: str) -> bool:
    """A mistyped path is not sent to the hub."""
    path = Path(source)
    is_local = path.suffix.lower() in _FILE_SUFFIXES or path.parent.is_dir()
    return bool(_HUB_ID.fullmatch(source)) and not is_local


def _stream(name: str, split: str | None, config: str | None) -> Iterator[Record]:
    datasets = _library()
    try:
        splits = datasets.load_dataset(name, config, streaming=True)
        split = split or (next(iter(splits)) if len(splits) == 1 else "train")
        if split not in splits:
            raise InputError(
                f"{name} has no split {split!r}. Give --split one of: {', '.join(splits)}."
            )
        for number, row in enumerate(splits[split], 1):
            yield Record(json_like(row), Path(f"{name}[{split}]"), number)
    except InputError:
        raise
    except Exception as error:  # the library raises those of its readers and HTTP client too
        raise InputError(f"cannot read the data set {name}: {error}") from error


def _library() -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(f"streaming a data set needs its library: {INSTALL_DATA}") from None
    # Earlier versions can run a data set's own script.
    if int(datasets.__version__.partition(".")[0]) < 4:
        raise InputError(f"streaming needs datasets 4 or later: {INSTALL_DATA}")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    return datasets
