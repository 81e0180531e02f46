"""One worker's part of a circuit: written into the weights as they load, or attached after."""

import re
from contextlib import suppress
from copy import copy
from typing import Any

from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.model.shape import Neuron, shape_of
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.weight_edits import WeightEdits
from vllm_emdash.dense import mute_dense
from vllm_emdash.expert_rows import ExpertRows
from vllm_emdash.experts import mute_experts

_MLP = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.mlp$")


class Muting:
    """Pass every tensor through `edit`, then call `finish`. `layers` are this pipeline stage's."""

    def __init__(self, circuit: Circuit, config: Any, layers: range, *, always_on: bool) -> None:
        config = _as_stored(config)
        self._config, self._shape, self._layers = config, shape_of(config), layers
        self._clamps = {n: clamp for n, clamp in circuit.clamps.items() if n.layer in layers}
        self._edits: WeightEdits | None = None
        if always_on:
            # Weights that cannot hold the circuit get the per-token mute, at full strength.
            with suppress(SteeringError):
                self._edits = WeightEdits(circuit.clamps, config)
        self._rows = ExpertRows(self._clamps if self._shape.experts else (), self._shape)
        if self._shape.experts:
            _require_readable_experts(config)

    @property
    def in_weights(self) -> bool:
        return self._edits is not None

    def edit(self, name: str, tensor: Tensor) -> Tensor:
        if self._edits is not None:
            return self._edits.apply(name, tensor)
        self._rows.see(name, tensor)
        return tensor

    def finish(self, model: nn.Module, strengths: Tensor) -> list[Neuron]:
        """The neurons that this worker steers. Raises if any of its own was left out."""
        if self._edits is not None:
            self._edits.require_applied(self._layers)
            return list(self._clamps)
        steered = []
        for layer in sorted({neuron.layer for neuron in self._clamps}):
            clamps = {n: clamp for n, clamp in self._clamps.items() if n.layer == layer}
            mlp = _find_mlp(model, layer)
            if self._shape.experts:
                steered += mute_experts(mlp, clamps, self._rows, self._config, strengths)
            else:
                steered += mute_dense(mlp, clamps, self._shape, strengths)
        return steered


def _find_mlp(model: nn.Module, layer: int) -> nn.Module:
    mlps = [
        module
        for name, module in model.named_modules()
        if (found := _MLP.search(name)) and int(found[1]) == layer and "vision" not in name
    ]
    if len(mlps) != 1:
        raise SteeringError(f"Expected one MLP in layer {layer}, and vLLM's model has {len(mlps)}.")
    mlp: nn.Module = mlps[0]
    return mlp


def _quantisation(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return dict(settings).get("quant_method", "an unnamed method") if settings else None


def _as_stored(config: Any) -> Any:
    """vLLM gives gpt-oss's quantisation a name of its own."""
    if _quantisation(config) == "gpt_oss_mxfp4":
        config = copy(config)
        config.quantization_config = {"quant_method": "mxfp4"}
    return config


def _require_readable_experts(config: Any) -> None:
    method = _quantisation(config)
    if method and (method, config.model_type) != ("mxfp4", "gpt_oss"):
        raise SteeringError(
            f"Experts quantised with {method} cannot be muted. Run `emdash-guard export` on the "
            "unquantised checkpoint, then quantise the result."
        )
