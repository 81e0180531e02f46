"""Whether a model in memory has the weights of a checkpoint on disk.

A digest cannot tell, since loading rounds the weights and may leave an adapter unmerged. So a few
columns of every tensor are compared, with room for rounding and no more.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import align_module_device
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.loading import load_model
from emdash_guard.model.saving import stored_tensors
from emdash_guard.model.stored import StoredNames, StoredTensor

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
    """The most that an adapter adds to one of them. Its rounding shows even where the sum is 0."""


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
