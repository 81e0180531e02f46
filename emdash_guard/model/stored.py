"""Which of a model's parameters a checkpoint's tensor becomes, by transformers' own rules."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from emdash_guard.errors import SteeringError

# Where PEFT moves a module that it wraps.
_WRAPPED = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


@dataclass(frozen=True)
class StoredTensor:
    """A parameter as a checkpoint holds it, or the part of one that is a single expert's."""

    name: str
    parameter: str
    shape: tuple[int, ...] | None
    """With its axes in the parameter's order. None where the model has no such parameter."""
    expert: int | None = None
    part: int | None = None
    """Which of the tensors that are joined into the parameter: 0 for a gate, 1 for an up."""
    swapped: tuple[int, int] | None = None
    only_if_needed: bool = False

    def turned(self, tensor: Tensor) -> Tensor:
        """A view with its axes in the parameter's order."""
        if self.swapped and not (self.only_if_needed and tensor.shape == self.shape):
            return tensor.transpose(*self.swapped)
        return tensor

    def of_expert(self, tensor: Tensor, expert: int | None) -> Tensor | None:
        """A view of one expert's part, if this tensor has it. With no expert, of the whole."""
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
    def __init__(self, model: Any) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix = model.base_model_prefix
        self._shapes = {_WRAPPED.sub("", name): t.shape for name, t in model.state_dict().items()}

    def find(self, name: str) -> StoredTensor | None:
        """None for a tensor that is changed otherwise than by renaming, stacking or turning."""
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
