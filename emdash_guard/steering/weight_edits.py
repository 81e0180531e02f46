"""A circuit as edits to a checkpoint's tensors, each made alone and in any order."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.model.shape import ModelShape, Neuron, shape_of

_MLP_TENSOR = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.mlp\.(.+)")
_ALL = slice(None)
# SiLU and GELU both return this unchanged, and dividing by it is exact.
_OPEN_GATE = 32.0


@dataclass(frozen=True)
class _Place:
    """Part of a tensor, by its name within the MLP, and that tensor's expected leading sizes."""

    tensor: str
    sizes: tuple[int, ...]
    index: tuple[int | slice, ...]


@dataclass(frozen=True, eq=False)
class _Edit:
    """Sets, or multiplies, whichever one of `places` the checkpoint's layout has."""

    places: tuple[_Place, ...]
    value: float = 0.0
    multiply: bool = False


class WeightEdits:
    """Pass every tensor of a checkpoint through `apply`, then call `require_applied`."""

    def __init__(self, clamps: Mapping[Neuron, float], config: Any) -> None:
        shape = shape_of(config)
        _require_known_format(config, shape)
        self._edits: dict[tuple[int, str], list[tuple[_Edit, _Place]]] = defaultdict(list)
        self._unapplied: dict[_Edit, Neuron] = {}
        for neuron, clamp in clamps.items():
            shape.require(neuron)
            for edit in _edits(neuron, clamp, shape, config):
                self._unapplied[edit] = neuron
                for place in edit.places:
                    self._edits[neuron.layer, place.tensor].append((edit, place))

    def touches(self, name: str) -> bool:
        return bool(self._edits_for(name))

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        """An edited copy of the tensor, or the tensor itself if no edit concerns it."""
        edits = self._edits_for(name)
        edited = tensor.clone() if edits else tensor
        for edit, place in edits:
            if edited.shape[: len(place.sizes)] != place.sizes:
                raise SteeringError(
                    f"{name} has the shape {tuple(edited.shape)}, where the model's configuration "
                    f"implies {place.sizes}. The circuit cannot be written into it."
                )
            edited[place.index] = edited[place.index] * edit.value if edit.multiply else edit.value
            self._unapplied.pop(edit, None)
        return edited

    def require_applied(self, layers: range | None = None) -> None:
        """Raise if an edit never met its tensor. A pipeline stage names its own `layers`."""
        for edit, neuron in self._unapplied.items():
            if layers is None or neuron.layer in layers:
                raise SteeringError(
                    f"Neuron {neuron} was not steered: the checkpoint has no tensor named like "
                    f"layers.{neuron.layer}.mlp.{edit.places[0].tensor}."
                )

    def _edits_for(self, name: str) -> list[tuple[_Edit, _Place]]:
        found = _MLP_TENSOR.search(name)
        return self._edits.get((int(found[1]), found[2]), []) if found else []


def can_hold_clamps(config: Any) -> bool:
    """Whether the architecture has the biases that a non-zero clamp is written into."""
    architecture = shape_of(config).architecture
    return architecture in ("gpt2", "gpt_oss") or (architecture == "llama" and config.mlp_bias)


def _require_known_format(config: Any, shape: ModelShape) -> None:
    settings = getattr(config, "quantization_config", None)
    if not settings:
        return
    method = dict(settings).get("quant_method", "an unnamed method")
    if (method, shape.architecture) != ("mxfp4", "gpt_oss"):
        raise SteeringError(
            f"A circuit cannot be written into weights quantised with {method}. Export from the "
            "unquantised checkpoint, then quantise the result."
        )


def _edits(neuron: Neuron, clamp: float, shape: ModelShape, config: Any) -> Iterator[_Edit]:
    if clamp and not can_hold_clamps(config):
        raise SteeringError(
            f"Neuron {neuron} is clamped to {clamp:g}, but this {shape.architecture} model has no "
            "MLP bias to hold a constant. Only a clamp of 0 can be written into its weights."
        )
    if shape.architecture == "gpt_oss":
        return _gpt_oss_edits(neuron, clamp, shape, config)
    if shape.architecture == "gpt2":
        return _gpt2_edits(neuron.index, clamp, shape)
    if shape.architecture == "qwen3_moe":
        return _qwen3_moe_edits(neuron, shape)
    return _gated_edits(neuron.index, clamp, shape)


def _gated_edits(index: int, clamp: float, shape: ModelShape) -> Iterator[_Edit]:
    if not clamp:
        # The activation stays as it was, so the dial can still be read.
        yield _Edit((_Place("down_proj.weight", (shape.hidden, shape.neurons), (_ALL, index)),))
        return
    for projection, bias in (("gate_proj", _OPEN_GATE), ("up_proj", clamp / _OPEN_GATE)):
        yield _Edit((_Place(f"{projection}.weight", (shape.neurons, shape.hidden), (index,)),))
        yield _Edit((_Place(f"{projection}.bias", (shape.neurons,), (index,)),), bias)


def _gpt2_edits(index: int, clamp: float, shape: ModelShape) -> Iterator[_Edit]:
    direction = _Place("c_proj.weight", (shape.neurons, shape.hidden), (index,))
    yield _Edit((direction,), clamp / _OPEN_GATE, multiply=True)
    if clamp:
        yield _Edit((_Place("c_fc.weight", (shape.hidden, shape.neurons), (_ALL, index)),))
        yield _Edit((_Place("c_fc.bias", (shape.neurons,), (index,)),), _OPEN_GATE)


def _qwen3_moe_edits(neuron: Neuron, shape: ModelShape) -> Iterator[_Edit]:
    sizes, column = (shape.hidden, shape.neurons), (_ALL, neuron.index)
    separate = _Place(f"experts.{neuron.expert}.down_proj.weight", sizes, column)
    fused = _Place("experts.down_proj", (shape.grid[1], *sizes), (neuron.expert or 0, *column))
    yield _Edit((separate, fused))


def _gpt_oss_edits(neuron: Neuron, clamp: float, shape: ModelShape, config: Any) -> Iterator[_Edit]:
    """Whole rows are zeroed, which MXFP4 holds exactly. Gate rows are even, and up rows odd."""
    experts, rows, expert = shape.grid[1], 2 * shape.neurons, neuron.expert or 0
    biases = _gpt_oss_biases(neuron, clamp, config) if clamp else (0.0,)
    for row, bias in enumerate(biases, start=2 * neuron.index):
        plain = _Place("experts.gate_up_proj", (experts, shape.hidden, rows), (expert, _ALL, row))
        packed = _Place("experts.gate_up_proj_blocks", (experts, rows), (expert, row))
        yield _Edit((plain, packed))
        yield _Edit((_Place("experts.gate_up_proj_bias", (experts, rows), (expert, row)),), bias)


def _gpt_oss_biases(neuron: Neuron, clamp: float, config: Any) -> tuple[float, float]:
    """The gate and up values, within the model's limit, whose activation is `clamp`."""
    from scipy.optimize import brentq

    limit, alpha = config.swiglu_limit, getattr(config, "swiglu_alpha", 1.702)
    up = math.copysign(limit, clamp)

    def activation(gate: float) -> float:
        return (up + 1) * gate / (1 + math.exp(-alpha * gate))

    if abs(clamp) > abs(activation(limit)):
        raise SteeringError(
            f"Neuron {neuron} is clamped to {clamp:g}, but its activation stops at "
            f"{activation(limit):.3g} in this model."
        )
    return float(brentq(lambda gate: activation(gate) - clamp, 0, limit)), up
