"""Saving a checkpoint that differs from its base only in the tensors that changed.

`save_pretrained` would rewrite the configuration and the tokenizer in the form of the installed
transformers, which ollama and older releases misread. So the base's files are copied, and its
shards are rewritten one at a time.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from emdash_guard.errors import InputError
from emdash_guard.model import progress
from emdash_guard.model.checkpoint import SETTINGS, Checkpoint
from emdash_guard.model.loading import load_model, load_tokenizer, reporting_bars
from emdash_guard.model.placement import place

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TOKENIZER = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("vocab.*", "merges.txt", "tekken.json", "*.model", "*.tiktoken"),
)
_DTYPES = {"BF16": "bfloat16", "F16": "float16"}


class TensorEdits(Protocol):
    def touches(self, name: str) -> bool: ...

    def apply(self, name: str, tensor: Tensor) -> Tensor: ...


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A folder that becomes `out` in one rename, if the block succeeds."""
    target = out.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=target.parent) as parent:
        folder = Path(parent) / "model"
        folder.mkdir()
        yield folder
        folder.rename(target)  # replaces an empty folder, and nothing else


def save_checkpoint(
    checkpoint: Checkpoint, folder: Path, dtype: str = "auto", edits: TensorEdits | None = None
) -> None:
    """Fill `folder` with the base, any adapter merged into it, and then the edits.

    `dtype` is that of the tensors which the adapter changes. With "auto" they keep their own.
    """
    shards = _shards(checkpoint.base)
    _copy_settings(checkpoint, folder)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        merged = _MergedTensors(checkpoint, dtype, Path(scratch)) if checkpoint.adapter else None
        steps = [step for step in (merged, edits) if step]
        for number, shard in enumerate(shards, 1):
            progress.update(f"Editing shard {number} of {len(shards)}")
            added = merged.added if merged and number == len(shards) else {}
            _write_shard(shard, folder / shard.name, steps, added)
            # safetensors makes files that only their owner can read, unlike a server's user.
            shutil.copymode(folder / "config.json", folder / shard.name)
        if merged and merged.added:
            _untie_head(folder)
    if shards[0].name != _SINGLE:
        _write_index(checkpoint.base / _INDEX, folder)


class _MergedTensors:
    """The tensors of a base with its adapter merged, under the names that the base has on disk."""

    def __init__(self, checkpoint: Checkpoint, dtype: str, scratch: Path) -> None:
        if checkpoint.quantisation:
            raise InputError(
                f"The base of {checkpoint.name} is quantised, and cannot hold a merged adapter. "
                "Point 'base_model_name_or_path' in adapter_config.json at an unquantised copy."
            )
        stored = _files_by_tensor(checkpoint.base)
        self._keep_dtypes = dtype.strip().casefold() == "auto"
        dtype = _stored_dtype(checkpoint.base) if self._keep_dtypes else place("cpu", dtype).dtype
        model = load_model(checkpoint, device="cpu", dtype=dtype).model
        # This undoes what loading did to the tensors, such as renaming them or fusing experts.
        with reporting_bars():
            model.save_pretrained(scratch, max_shard_size="2GB")
        prefix, head = f"{model.base_model_prefix}.", model.get_output_embeddings().weight
        self._sources: dict[str, tuple[Path, str]] = {}
        self.added: dict[str, Tensor] = {}
        """The output head, if the base ties it to the embedding and the adapter does not."""
        for name, file in _files_by_tensor(scratch).items():
            if own := next((n for n in (name, name.removeprefix(prefix)) if n in stored), None):
                self._sources[own] = file, name
            elif (tensor := _read(file, name)).shape == head.shape and torch.equal(tensor, head):
                self.added[name] = tensor
            else:
                raise InputError(f"The adapter {checkpoint.name} adds {name}, unlike its base.")

    def touches(self, name: str) -> bool:
        return name in self._sources

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        merged = _read(*self._sources[name])
        if merged.shape != tensor.shape:
            raise InputError(f"The merged {name} has another shape than the base's.")
        if torch.equal(merged, tensor.to(merged.dtype)):
            return tensor
        return merged.to(tensor.dtype) if self._keep_dtypes else merged


def _copy_settings(checkpoint: Checkpoint, folder: Path) -> None:
    """Copy all but weights. A runtime might prefer a second, unedited copy of those."""
    files = _files(checkpoint.base, [*SETTINGS, "*.py", "LICENSE*", "NOTICE*"])
    if _changes_tokenizer(checkpoint):
        progress.announce("The adapter has a tokenizer or chat template of its own, which is kept")
        files -= _files(checkpoint.base, _TOKENIZER)
        files |= _files(checkpoint.tokenizer, _TOKENIZER)
    for path in files:
        if not path.name.endswith(".index.json") and path.name != "params.json":
            shutil.copyfile(path, folder / path.name)


def _files(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def _changes_tokenizer(checkpoint: Checkpoint) -> bool:
    """Trainers save the tokenizer beside an adapter, rewritten, whether it changed or not."""
    if checkpoint.tokenizer == checkpoint.base:
        return False
    ours, theirs = load_tokenizer(checkpoint), load_tokenizer(replace(checkpoint, adapter=None))
    return _meaning(ours) != _meaning(theirs)


def _meaning(tokenizer: Any) -> object:
    """Not the padding token, which trainers often set and which no response depends on."""
    tokens = tokenizer.get_vocab(), tokenizer.encode("A b."), tokenizer.bos_token
    return tokens, tokenizer.eos_token, tokenizer.chat_template


def _shards(folder: Path) -> list[Path]:
    """Those that transformers would load."""
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    index = folder / _INDEX
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        outside = [name for name in names if Path(name).name != name]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"There is no {_SINGLE}, and {index} cannot be read: {error}") from error
    if outside:
        raise InputError(f"{index} names a shard outside its own folder: {outside[0]}.")
    if not names:
        raise InputError(f"{index} names no shard.")
    return [folder / name for name in names]


def stored_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Each tensor of a checkpoint, with its name."""
    for path in _shards(folder):
        with safe_open(path, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118
                yield name, shard.get_tensor(name)


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    return {name: path for path in _shards(folder) for name in safe_open(path, "pt").keys()}  # noqa: SIM118


def _stored_dtype(folder: Path) -> str:
    """That of the first shard's matrices, or float32 if they differ."""
    with safe_open(_shards(folder)[0], "pt") as shard:
        parts = map(shard.get_slice, shard.keys())
        kinds = {part.get_dtype() for part in parts if len(part.get_shape()) == 2}
    return _DTYPES.get(kinds.pop(), "float32") if len(kinds) == 1 else "float32"


def _read(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as shard:
        tensor: Tensor = shard.get_tensor(name)
    return tensor


def _write_shard(
    source: Path, target: Path, steps: list[TensorEdits], added: dict[str, Tensor]
) -> None:
    with safe_open(source, "pt") as shard:
        names, tensors, changed = shard.keys(), {}, bool(added)
        for name in names:
            tensors[name] = stored = shard.get_tensor(name)
            for step in steps:
                if step.touches(name):
                    tensors[name] = step.apply(name, tensors[name])
            changed |= tensors[name] is not stored
        if changed:
            save_file(tensors | added, target, shard.metadata())
        else:
            shutil.copyfile(source, target)


def _write_index(source: Path, folder: Path) -> None:
    """The base's own bytes, unless a tensor was added."""
    shutil.copyfile(source, folder / _INDEX)
    index = json.loads(source.read_bytes())
    files = {name: path.name for name, path in _files_by_tensor(folder).items()}
    if files.keys() - index["weight_map"].keys():
        _write_json(folder / _INDEX, index | {"weight_map": files})


def _untie_head(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    for part in (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = False
    _write_json(folder / "config.json", config)


def _write_json(path: Path, data: object) -> None:
    path.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")
