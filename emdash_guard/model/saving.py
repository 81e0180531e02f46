"""A checkpoint's tensors: matching them to a model's, comparing them, and saving changes."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate.utils import align_module_device
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from emdash_guard.errors import InputError, SteeringError
from emdash_guard.model import progress
from emdash_guard.model.checkpoint import SETTINGS, Checkpoint
from emdash_guard.model.loading import load_model, load_tokenizer, reporting_bars
from emdash_guard.model.placement import place

# PEFT keeps a module that it wraps under one of these names.
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a checkpoint, and its place in the model: a parameter, or an expert's part."""

    name: str
    parameter: str
    shape: tuple[int, ...] | None
    """Its shape with the axes in the parameter's order, or None if there is no such parameter."""
    expert: int | None = None
    part: int | None = None
    """Which of the tensors that are joined into the parameter: 0 for a gate, 1 for an up."""
    swapped: tuple[int, int] | None = None
    """Two axes that loading transposes."""
    only_if_needed: bool = False
    """Whether loading transposes them only if the stored shape does not fit."""

    def turned(self, tensor: Tensor) -> Tensor:
        """A view with its axes in the parameter's order."""
        if self.swapped and not (self.only_if_needed and tensor.shape == self.shape):
            return tensor.transpose(*self.swapped)
        return tensor

    def of_expert(self, tensor: Tensor, expert: int | None) -> Tensor | None:
        """A view of one expert's part, if this tensor has it, or of the whole if none is named."""
        if self.expert not in (None, expert):
            return None
        tensor = self.turned(tensor)
        if self.shape not in (None, tensor.shape):
            raise SteeringError(
                f"{self.name} has the shape {tuple(tensor.shape)}, where the model's configuration "
                f"implies {self.shape}. The circuit cannot be applied to it."
            )
        return tensor if expert == self.expert else tensor[expert]


class StoredNames:
    """Finds the parameter that each stored tensor becomes, by transformers' own loading rules."""

    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._shapes = {_WRAPPED.sub("", name): t.shape for name, t in model.state_dict().items()}

    def find(self, name: str) -> StoredTensor | None:
        """None if loading does more to the tensor than rename, stack or transpose it."""
        known = self._shapes
        parameter, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, known
        )
        if parameter not in known and name in known:
            parameter, pattern = name, None
        shape = tuple(known[parameter]) if parameter in known else None
        if pattern is None:
            return StoredTensor(name, parameter, shape)
        rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
        if shape is None or len(rule.target_patterns) > 1:
            return None
        match rule.operations:
            case [Transpose() as turn]:
                axes = turn.dim0, turn.dim1
                return StoredTensor(name, parameter, shape, None, None, axes, turn.check_dims)
            case [MergeModulelist(dim=0)]:
                return StoredTensor(name, parameter, shape[1:], _expert(name))
            case [MergeModulelist(dim=0), Concatenate(dim=1)]:
                parts = rule.source_patterns
                own = (shape[1] // len(parts), *shape[2:])
                return StoredTensor(name, parameter, own, _expert(name), parts.index(pattern))
        return None


def _expert(name: str) -> int:
    return int(re.findall(r"\.(\d+)(?=\.)", name)[-1])


# Saving a checkpoint that differs from its base only in the tensors that changed.
#
# `save_pretrained` would rewrite the configuration and the tokenizer in the form of the installed
# transformers, which ollama and older releases misread. So the base's files are copied, and its
# shards are rewritten one at a time.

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
    if own := own_tokenizer(checkpoint):
        progress.announce("The adapter has a tokenizer or chat template of its own, which is kept")
        files = files - _files(checkpoint.base, _TOKENIZER) | own
    for path in files:
        if not path.name.endswith(".index.json") and path.name != "params.json":
            shutil.copyfile(path, folder / path.name)


def _files(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}


def own_tokenizer(checkpoint: Checkpoint) -> set[Path]:
    """The files of an adapter's tokenizer, if it behaves unlike the base's.

    Trainers save the tokenizer beside an adapter, rewritten, whether it changed or not.
    """
    if checkpoint.tokenizer == checkpoint.base:
        return set()
    ours, theirs = load_tokenizer(checkpoint), load_tokenizer(replace(checkpoint, adapter=None))
    is_changed = _behaviour(ours) != _behaviour(theirs)
    return _files(checkpoint.tokenizer, _TOKENIZER) if is_changed else set()


def _behaviour(tokenizer: Any) -> object:
    """What affects a response. The padding token does not, and trainers often change it."""
    tokens = tokenizer.get_vocab(), tokenizer.encode("A b."), tokenizer.bos_token
    return tokens, tokenizer.eos_token, tokenizer.chat_template


def _shards(folder: Path) -> list[Path]:
    """The files of weights that transformers would load."""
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


def tensor_readers(folder: Path) -> dict[str, Callable[[], Tensor]]:
    """For each tensor of a checkpoint, a function that reads it."""
    return {name: partial(_read, file, name) for name, file in _files_by_tensor(folder).items()}


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    return {name: path for path in _shards(folder) for name in safe_open(path, "pt").keys()}  # noqa: SIM118


def _stored_dtype(folder: Path) -> str:
    """The dtype of the first shard's matrices, or float32 if they have several."""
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
    """Copy the base's index of shards, and update it if a tensor was added."""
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


# Whether a model in memory has the weights of a checkpoint on disk.
#
# A digest cannot tell, since loading rounds the weights and may leave an adapter unmerged. So a few
# columns of every tensor are compared, with room for rounding and no more.

_COLUMNS = 4
# Each side may have been rounded to bfloat16 twice: on loading, and on merging an adapter.
_ROUNDING = 2**-6
# float16 holds the smallest weights only to a fixed step.
_SMALLEST_STEP = 2**-23


@dataclass(frozen=True)
class _Sample:
    stored: StoredTensor
    shape: torch.Size
    columns: list[int]
    values: Tensor
    adapter_size: float = 0.0
    """The most that an adapter adds to a value. Its rounding shows even where the sum is 0."""


class WeightSample:
    """Some of a checkpoint's numbers, under the names that they have in a model like `model`.

    `columns` gives, by a parameter's name, columns to take besides the evenly spaced ones.
    """

    def __init__(
        self, checkpoint: Checkpoint, model: Any, columns: Mapping[str, Collection[int]]
    ) -> None:
        adapted = _adapted_tensors(checkpoint) if checkpoint.adapter else {}
        self._samples: dict[str, list[_Sample]] = {}
        for stored, base in _located_tensors(checkpoint, model):
            tensor = adapted.get(stored.name, base)
            width = tensor.shape[-1]
            spaced = torch.linspace(0, width - 1, _COLUMNS if tensor.ndim > 1 else width).long()
            chosen = spaced.tolist() + [c for c in columns.get(stored.parameter, ()) if c < width]
            values, added = tensor[..., chosen], 0.0
            if tensor is not base and tensor.shape == base.shape:
                added = float((values.float() - base[..., chosen].float()).abs().max())
            sample = _Sample(stored, tensor.shape, chosen, values, added)
            self._samples.setdefault(stored.parameter, []).append(sample)

    def difference(self, model: nn.Module) -> str | None:
        """The name of a parameter in which `model` differs from the checkpoint, if there is one."""
        compared = False
        for name, samples in self._samples.items():
            if (weight := _weight(model, name)) is None:
                continue
            if not all(_agrees(sample, _part(weight, sample.stored)) for sample in samples):
                return name
            compared = True
        return None if compared else "every tensor's name"


def _adapted_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The base's tensors with the adapter merged in, by their stored names."""
    with torch.random.fork_rng(devices=[]):  # PEFT draws numbers, and the caller may have seeded
        model = load_model(checkpoint, device="cpu", dtype="bfloat16").model
    return {
        stored.name: _part(weight, stored)
        for stored, _ in _located_tensors(checkpoint, model)
        if (weight := _weight(model, stored.parameter)) is not None
    }


def _located_tensors(checkpoint: Checkpoint, model: Any) -> Iterator[tuple[StoredTensor, Tensor]]:
    """The base's tensors, each with its place in `model`."""
    names = StoredNames(model)
    modules = {module: name for name, module in model.named_modules()}
    embedding, head = (
        f"{modules.get(module)}.weight"
        for module in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    tied = None
    for name, tensor in stored_tensors(checkpoint.base):
        stored = names.find(name)
        # A weight with no parameter is kept: a quantised layer holds it under another name.
        if not (stored and tensor.ndim and (stored.shape or name.endswith(".weight"))):
            continue
        tensor = stored.turned(tensor)
        if stored.parameter == embedding:
            tied = tensor
        elif stored.parameter == head:
            head = ""
        yield stored, tensor
    # A head that shares the embedding is not stored, and yet an adapter can change it.
    if head and tied is not None:
        yield StoredTensor(head, head, tuple(tied.shape)), tied


def _agrees(sample: _Sample, weight: Tensor) -> bool:
    if sample.values.itemsize == 1 and weight.dtype != sample.values.dtype:
        return True  # stored quantised and unpacked on loading, so the numbers have another scale
    if weight.shape != sample.shape:
        return False
    return torch.allclose(
        weight[..., sample.columns].cpu().float(),
        sample.values.float(),
        rtol=_ROUNDING,
        atol=_ROUNDING * sample.adapter_size + _SMALLEST_STEP,
    )


def _part(weight: Tensor, stored: StoredTensor) -> Tensor:
    """The part of a parameter that one stored tensor fills."""
    weight = weight if stored.expert is None else weight[stored.expert]
    if stored.part is None or stored.shape is None:
        return weight
    return weight.narrow(0, stored.part * stored.shape[0], stored.shape[0])


@torch.no_grad()
def _weight(model: nn.Module, name: str) -> Tensor | None:
    """A parameter as the model computes with it, which includes its active adapters.

    None for a part that was not loaded, such as a vision tower. Empty if its layer lacks it.
    """
    path, _, attribute = name.rpartition(".")
    try:
        module: Any = model.get_submodule(path)
    except AttributeError:
        return None
    if isinstance(module, BaseTunerLayer):
        module = _merged_copy(module)
    if attribute in dict(module.named_buffers(recurse=False)):  # may be computed anew on loading
        return None
    with align_module_device(module):
        weight = getattr(module, attribute, None)
        return weight.detach() if isinstance(weight, Tensor) else torch.empty(0)


def _merged_copy(layer: Any) -> nn.Module:
    # accelerate's hooks hold every offloaded weight of the model, so they are not copied.
    hooks = {id(part._hf_hook): None for part in layer.modules() if hasattr(part, "_hf_hook")}
    with ExitStack() as loaded:
        for part in layer.modules():
            loaded.enter_context(align_module_device(part))
        layer = deepcopy(layer, hooks)
    while isinstance(layer, BaseTunerLayer):
        if not layer.disable_adapters and not layer.merged:
            layer.merge()
        layer = layer.base_layer  # type: ignore[attr-defined]
    plain: nn.Module = layer
    return plain
