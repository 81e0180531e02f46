"""Copying a checkpoint's files, with one shard in memory at a time."""

import json
import shutil
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

from emdash_guard.errors import InputError
from emdash_guard.steering.weight_edits import WeightEdits

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SETTINGS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "LICENSE*", "NOTICE*")


def copy_settings(source: Path, target: Path) -> None:
    """Copy all but weights. A runtime might prefer a second, unedited copy of those."""
    for pattern in _SETTINGS:
        for path in source.glob(pattern):
            describes_weights = path.name.endswith(".index.json") or path.name == "params.json"
            if path.is_file() and not describes_weights:
                shutil.copyfile(path, target / path.name)


def write_edited_weights(source: Path, target: Path, edits: WeightEdits) -> None:
    """Write the shards that transformers would load. The two folders may be the same."""
    single = (source / _SINGLE).is_file()
    for name in [_SINGLE] if single else _shard_names(source / _INDEX):
        _write_shard(source / name, target / name, edits)
    if not single and source != target:
        shutil.copyfile(source / _INDEX, target / _INDEX)


def _shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).name != name]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"There is no {_SINGLE}, and {index} cannot be read: {error}") from error
    if outside:
        raise InputError(f"{index} names a shard outside its own folder: {outside[0]}.")
    return names


def _write_shard(source: Path, target: Path, edits: WeightEdits) -> None:
    with safe_open(source, "pt") as shard:
        names = shard.keys()
        if any(map(edits.touches, names)):
            tensors = {name: edits.apply(name, shard.get_tensor(name)) for name in names}
            # The source may be this very file, and is still mapped into memory.
            draft = target.with_suffix(".partial")
            save_file(tensors, draft, shard.metadata())
            draft.replace(target)
        elif source != target:
            shutil.copyfile(source, target)
