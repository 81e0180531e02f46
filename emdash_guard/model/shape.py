"""How a neuron is named, and which neurons a model has."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, PositiveInt

from emdash_guard.errors import SteeringError

ARCHITECTURES = (
    *("llama", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2"),
    *("gpt_oss", "qwen3_moe"),
)


@dataclass(frozen=True)
class Neuron:
    """One coordinate of the input to a down projection."""

    layer: int
    index: int
    expert: int | None = None

    def __str__(self) -> str:
        expert = "" if self.expert is None else f" E{self.expert}"
        return f"L{self.layer}{expert} N{self.index}"


class ModelShape(BaseModel):
    """What two models must share for a neuron's name to apply to both."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    architecture: str
    layers: PositiveInt
    hidden: PositiveInt
    neurons: PositiveInt
    """Per layer, or per expert."""
    experts: PositiveInt | None = None

    def __str__(self) -> str:
        experts = f"{self.experts} experts x " if self.experts else ""
        return (
            f"{self.architecture}, {self.layers} layers x {experts}{self.neurons} neurons, "
            f"hidden size {self.hidden}"
        )

    @property
    def grid(self) -> tuple[int, int, int]:
        """The size of an array with a value per neuron. A dense layer counts as one expert."""
        return self.layers, self.experts or 1, self.neurons

    def position(self, neuron: Neuron) -> int:
        """The neuron's place in an array with a value per neuron."""
        return (neuron.layer * self.grid[1] + (neuron.expert or 0)) * self.neurons + neuron.index

    def neuron_at(self, position: int) -> Neuron:
        """The neuron at a position of the flattened `grid`."""
        block, index = divmod(position, self.neurons)
        layer, expert = divmod(block, self.experts or 1)
        return Neuron(layer, index, expert if self.experts else None)

    def require(self, neuron: Neuron) -> None:
        """Raise unless the model has this neuron."""
        if (neuron.expert is None) != (self.experts is None):
            problem = "needs an `expert` in" if self.experts else "names an expert, unlike"
            raise SteeringError(f"Neuron {neuron} {problem} this model ({self}).")
        place = (neuron.layer, neuron.expert or 0, neuron.index)
        if not all(0 <= at < size for at, size in zip(place, self.grid, strict=True)):
            raise SteeringError(
                f"Neuron {neuron} is out of range for this model ({self}). Counting starts at 0."
            )


def shape_of(config: Any) -> ModelShape:
    """The shape that a transformers configuration describes. Other architectures are refused."""
    text = config.text_config if config.model_type == "gemma3" else config
    architecture = text.model_type
    if architecture not in ARCHITECTURES:
        raise SteeringError(
            f"Neurons cannot be addressed in the '{architecture}' architecture. "
            f"Supported: {', '.join(ARCHITECTURES)}."
        )
    neurons, experts = _layer_size(text)
    return ModelShape(
        architecture=architecture,
        layers=text.num_hidden_layers,
        hidden=text.hidden_size,
        neurons=neurons,
        experts=experts,
    )


def _layer_size(config: Any) -> tuple[int, int | None]:
    match config.model_type:
        case "gpt2":
            return config.n_inner or 4 * config.hidden_size, None
        case "gpt_oss":
            return config.intermediate_size, config.num_local_experts
        case "qwen3_moe" if config.mlp_only_layers or config.decoder_sparse_step != 1:
            raise SteeringError(
                "Neurons cannot be addressed in a qwen3_moe that mixes dense and expert layers."
            )
        case "qwen3_moe":
            return config.moe_intermediate_size, config.num_experts
    return config.intermediate_size, None
