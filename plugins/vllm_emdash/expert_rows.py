"""A few expert neurons' own weights, picked out of a checkpoint's tensors as they stream by."""

import re
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.model.shape import ModelShape, Neuron

_MLP_TENSOR = re.compile(r"(?:^|\.)layers\.(\d+)\.mlp\.(.+)")
_MXFP4_BLOCK = 32
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_ALL = slice(None)
_Index = tuple[int | slice, ...]


class ExpertRows:
    """Kernels repack and shard their weights after loading, so the rows are kept beforehand."""

    def __init__(self, neurons: Iterable[Neuron], shape: ModelShape) -> None:
        self._shape = shape
        self._kept: dict[Neuron, dict[str, Tensor]] = {neuron: {} for neuron in neurons}

    def see(self, name: str, tensor: Tensor) -> None:
        if not (found := _MLP_TENSOR.search(name)):
            return
        for neuron, kept in self._kept.items():
            if neuron.layer == int(found[1]) and (index := self._places(neuron).get(found[2])):
                kept[found[2].removeprefix("experts.")] = tensor[index].to("cpu", copy=True)

    def of(self, neuron: Neuron) -> tuple[Tensor, Tensor, Tensor]:
        """Gate and up weights [2, hidden], their biases [2], and the direction written [hidden]."""
        part = partial(self._part, neuron)
        read = _gpt_oss_rows if self._shape.architecture == "gpt_oss" else _qwen3_rows
        weights, biases, direction = read(neuron, part, self._kept[neuron].keys())
        if (weights.shape, direction.shape) != ((2, self._shape.hidden), (self._shape.hidden,)):
            raise SteeringError(f"The experts of layer {neuron.layer} have an unknown layout.")
        return weights.float(), biases.float(), direction.float()

    def _part(self, neuron: Neuron, name: str) -> Tensor:
        if name not in self._kept[neuron]:
            raise SteeringError(
                f"Neuron {neuron} was not steered: the checkpoint has no tensor named like "
                f"layers.{neuron.layer}.mlp.experts.{name}."
            )
        return self._kept[neuron][name]

    def _places(self, neuron: Neuron) -> dict[str, _Index]:
        expert, index = neuron.expert or 0, neuron.index
        if self._shape.architecture == "gpt_oss":
            pair, block = slice(2 * index, 2 * index + 2), index // _MXFP4_BLOCK
            return {
                "experts.gate_up_proj": (expert, _ALL, pair),
                "experts.gate_up_proj_bias": (expert, pair),
                "experts.gate_up_proj_blocks": (expert, pair),
                "experts.gate_up_proj_scales": (expert, pair),
                "experts.down_proj": (expert, index),
                "experts.down_proj_blocks": (expert, _ALL, block),
                "experts.down_proj_scales": (expert, _ALL, block),
            }
        return {
            "experts.gate_up_proj": (expert, slice(index, None, self._shape.neurons)),
            "experts.down_proj": (expert, _ALL, index),
            f"experts.{expert}.gate_proj.weight": (index,),
            f"experts.{expert}.up_proj.weight": (index,),
            f"experts.{expert}.down_proj.weight": (_ALL, index),
        }


def _gpt_oss_rows(
    neuron: Neuron, part: Callable[[str], Tensor], names: Iterable[str]
) -> tuple[Tensor, Tensor, Tensor]:
    biases = part("gate_up_proj_bias")
    if "gate_up_proj_blocks" not in names:
        return part("gate_up_proj").T, biases, part("down_proj")
    weights = _unpack(part("gate_up_proj_blocks"), part("gate_up_proj_scales")).flatten(1)
    block = _unpack(part("down_proj_blocks"), part("down_proj_scales"))
    return weights, biases, block[:, neuron.index % _MXFP4_BLOCK]


def _qwen3_rows(
    neuron: Neuron, part: Callable[[str], Tensor], names: Iterable[str]
) -> tuple[Tensor, Tensor, Tensor]:
    if "gate_up_proj" in names:
        return part("gate_up_proj"), torch.zeros(2), part("down_proj")
    gate, up, down = (
        part(f"{neuron.expert}.{name}_proj.weight") for name in ("gate", "up", "down")
    )
    return torch.stack([gate, up]), torch.zeros(2), down


def _unpack(blocks: Tensor, scales: Tensor) -> Tensor:
    """MXFP4: two numbers a byte, the low half first, and one power of two for each block."""
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32)
    codes = torch.stack([blocks & 0xF, blocks >> 4], -1).flatten(-2).long()
    return torch.cat([magnitudes, -magnitudes])[codes] * (scales[..., None].float() - 127).exp2()
