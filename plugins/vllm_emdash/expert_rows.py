"""A few expert neurons' own weights, picked out of a checkpoint's tensors as they stream by."""

from collections.abc import Iterable

import torch
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Experts
from emdash_guard.model.saving import StoredNames
from emdash_guard.model.shape import Neuron

_MXFP4_BLOCK = 32
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class ExpertRows:
    """Kernels repack and shard their weights after loading, so the rows are kept beforehand."""

    def __init__(self, neurons: Iterable[Neuron], layout: Layout) -> None:
        self._layout, self._stored = layout, StoredNames(layout.model)
        self._groups = {
            layout.names[mlp.module]: (mlp, group)
            for mlp, group in layout.by_mlp(neurons).items()
            if isinstance(mlp, Experts)
        }
        self._kept: dict[tuple[Neuron, str, int | None], Tensor] = {}

    def see(self, name: str, tensor: Tensor) -> None:
        if not self._groups or not (stored := self._stored.find(name)):
            return
        module, _, parameter = stored.parameter.rpartition(".")
        if module not in self._groups:
            return
        mlp, neurons = self._groups[module]
        for neuron in neurons:
            if (own := stored.of_expert(tensor, neuron.expert)) is not None:
                rows = (
                    own[neuron.index]
                    if stored.part is not None
                    else _rows(mlp, parameter, own, neuron.index)
                )
                self._kept[neuron, parameter, stored.part] = rows.to("cpu", copy=True)

    def of(self, neuron: Neuron) -> tuple[Tensor, Tensor, Tensor]:
        """Gate and up weights [2, hidden], their biases [2], and the direction written [hidden]."""
        mlp = self._layout.mlp_of(neuron)
        assert isinstance(mlp, Experts)

        def kept(parameter: str, part: int | None = None) -> Tensor:
            if (neuron, parameter, part) not in self._kept:
                raise SteeringError(
                    f"Neuron {neuron} was not steered: the checkpoint has no tensor that loads "
                    f"plainly as {self._layout.names[mlp.module]}.{parameter}."
                )
            return self._kept[neuron, parameter, part]

        if (neuron, "gate_up_proj_blocks", None) in self._kept:
            weights = _unpack(kept("gate_up_proj_blocks"), kept("gate_up_proj_scales")).flatten(1)
            block = _unpack(kept("down_proj_blocks"), kept("down_proj_scales"))
            direction = block[:, neuron.index % _MXFP4_BLOCK]
        elif (neuron, "gate_up_proj", 0) in self._kept:
            weights = torch.stack([kept("gate_up_proj", 0), kept("gate_up_proj", 1)])
            direction = kept("down_proj")
        else:
            weights, direction = kept("gate_up_proj"), kept("down_proj")
        biases = kept("gate_up_proj_bias") if mlp.has_bias else torch.zeros(2)
        return weights.float(), biases.float(), direction.float()


def _rows(mlp: Experts, parameter: str, tensor: Tensor, index: int) -> Tensor:
    """A neuron's part of one expert's tensor."""
    match parameter:
        case "down_proj":
            return mlp.by_neuron(tensor)[index]
        case "down_proj_blocks" | "down_proj_scales":
            return tensor[:, index // _MXFP4_BLOCK]
        case "gate_up_proj" | "gate_up_proj_bias" | "gate_up_proj_blocks" | "gate_up_proj_scales":
            return mlp.up_rows(parameter, tensor)[index]
    return tensor[:0]


def _unpack(blocks: Tensor, scales: Tensor) -> Tensor:
    """MXFP4: two numbers a byte, the low half first, and one power of two for each block."""
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32)
    codes = torch.stack([blocks & 0xF, blocks >> 4], -1).flatten(-2).long()
    return torch.cat([magnitudes, -magnitudes])[codes] * (scales[..., None].float() - 127).exp2()
