"""How a neuron is named, and which neurons a model has. Nothing here imports torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from emdash_guard.errors import SteeringError

_BY_LAYER = ("dense_by_layer", "expert_by_layer")


@dataclass(frozen=True)
class Neuron:
    """One coordinate of the input to a down projection.

    With no `expert`, it is in the layer's dense MLP. Beside routed experts, that is the shared one.
    """

    layer: int
    index: int
    expert: int | None = None

    def __str__(self) -> str:
        expert = "" if self.expert is None else f" E{self.expert}"
        return f"L{self.layer}{expert} N{self.index}"


@dataclass(frozen=True)
class MlpShape:
    """A layer's dense MLP, or its routed experts."""

    layer: int
    experts: int | None
    width: int
    start: int
    """Where its neurons begin, in an array with a value for each of the model's."""

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + (self.experts or 1) * self.width)


class ModelShape(BaseModel):
    """What two models must share for a neuron's name to apply to both."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: str
    layers: PositiveInt
    hidden: PositiveInt
    neurons: PositiveInt
    """The neurons in each expert, or else in each layer. If layers differ, the largest number."""
    experts: PositiveInt | None = None
    dense_by_layer: tuple[NonNegativeInt, ...] | None = None
    expert_by_layer: tuple[NonNegativeInt, ...] | None = None
    """These two give each layer's neurons, if the fields above do not already imply them."""

    @classmethod
    def of(
        cls, architecture: str, hidden: int, experts: int | None, widths: Sequence[tuple[int, int]]
    ) -> Self:
        """`widths` has a pair for each layer: the neurons of its dense MLP and of each expert."""
        dense, routed = zip(*widths, strict=True)
        even = cls(
            architecture=architecture,
            layers=len(widths),
            hidden=hidden,
            neurons=max(routed) or max(dense),
            experts=experts,
        )
        fields = zip(_BY_LAYER, (dense, routed), even._widths(), strict=True)
        return even.model_copy(update={name: own for name, own, usual in fields if own != usual})

    @model_validator(mode="after")
    def _a_width_for_each_layer(self) -> Self:
        if any(len(widths) != self.layers for widths in self._widths()):
            raise ValueError(f"{' and '.join(_BY_LAYER)} need a number for each layer")
        return self

    def __str__(self) -> str:
        experts = f"{self.experts} experts x " if self.experts else ""
        uneven = f" ({self.size:,} in all)" if self.dense_by_layer or self.expert_by_layer else ""
        return (
            f"{self.architecture}, {self.layers} layers x {experts}{self.neurons} neurons{uneven}, "
            f"hidden size {self.hidden}"
        )

    @property
    def size(self) -> int:
        """How many neurons there are."""
        return int(max(mlp.span.stop for mlp in self.mlps()))

    def mlps(self) -> Iterator[MlpShape]:
        start = 0
        for layer, widths in enumerate(zip(*self._widths(), strict=True)):
            for experts, width in zip((None, self.experts), widths, strict=True):
                if width:
                    yield (mlp := MlpShape(layer, experts, width, start))
                    start = mlp.span.stop

    def mlp_of(self, neuron: Neuron) -> MlpShape:
        """Raises unless the model has this neuron."""
        in_layer = [mlp for mlp in self.mlps() if mlp.layer == neuron.layer]
        mlp = next((m for m in in_layer if (m.experts is None) == (neuron.expert is None)), None)
        if not in_layer and 0 <= neuron.layer < self.layers:
            raise SteeringError(f"Neuron {neuron} is in a layer that has no MLP ({self}).")
        if in_layer and not mlp:
            problem = "needs an `expert` in" if neuron.expert is None else "names an expert, unlike"
            raise SteeringError(f"Neuron {neuron} {problem} this layer of the model ({self}).")
        if mlp and 0 <= neuron.index < mlp.width and 0 <= (neuron.expert or 0) < (mlp.experts or 1):
            return mlp
        raise SteeringError(
            f"Neuron {neuron} is out of range for this model ({self}). Counting starts at 0."
        )

    def position(self, neuron: Neuron) -> int:
        """The neuron's place in an array with a value for each neuron."""
        mlp = self.mlp_of(neuron)
        return mlp.start + (neuron.expert or 0) * mlp.width + neuron.index

    def neuron_at(self, position: int) -> Neuron:
        mlp = next(mlp for mlp in self.mlps() if position < mlp.span.stop)
        expert, index = divmod(position - mlp.start, mlp.width)
        return Neuron(mlp.layer, index, expert if mlp.experts else None)

    def _widths(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        none, even = (0,) * self.layers, (self.neurons,) * self.layers
        dense, routed = (none, even) if self.experts else (even, none)
        return self.dense_by_layer or dense, self.expert_by_layer or routed
