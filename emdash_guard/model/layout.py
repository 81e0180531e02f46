"""The neurons of a loaded transformers model: what they write, and which way they push."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from emdash_guard.errors import SteeringError
from emdash_guard.model import shape
from emdash_guard.model.mlps import DenseLayer, GptOssLayer, Layer, Qwen3MoeLayer, plain_weight
from emdash_guard.model.shape import ModelShape, Neuron


def shape_of(config: Any) -> ModelShape:
    return shape.shape_of(config)


def auto_class(config: Any) -> Any:
    """What builds this model. A multimodal wrapper may have no causal-LM class."""
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    wrapper = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if wrapper and not remote and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


class Layout:
    """Finds a causal language model's neurons. Making one changes nothing in the model."""

    def __init__(self, model: Any) -> None:
        self.shape = shape_of(model.config)
        self._model = model.get_base_model() if hasattr(model, "get_base_model") else model
        backbone = self._model.base_model
        self.decoder = getattr(backbone, "language_model", backbone)
        self._blocks = self.decoder.h if self._is("gpt2") else self.decoder.layers
        self.layers = [self._layer(block.mlp) for block in self._blocks]

    def by_layer(self, neurons: Iterable[Neuron]) -> dict[int, list[Neuron]]:
        """Group neurons, refusing any that the model lacks."""
        groups: dict[int, list[Neuron]] = {}
        for neuron in neurons:
            self.shape.require(neuron)
            groups.setdefault(neuron.layer, []).append(neuron)
        return groups

    def push(self, mark_tokens: Sequence[int], contrast_tokens: Sequence[int]) -> Tensor:
        """Each neuron's direct pull towards the mark and from the contrast, as `shape.grid`."""
        if not mark_tokens or not contrast_tokens:
            raise SteeringError("A push needs at least one token for each of the two marks.")
        unembedding = plain_weight(self._model.get_output_embeddings(), "weight")
        mark, contrast = (
            unembedding[list(tokens)].float().mean(0).cpu()
            for tokens in (mark_tokens, contrast_tokens)
        )
        readout = self._through_final_norm(mark - contrast)
        pushes = torch.empty(self.shape.grid)
        for number, layer in enumerate(self.layers):
            directions = layer.directions()
            scaled = (readout * self._output_scale(number)).to(directions.device)
            # An expert at a time, since a float32 copy of a whole layer can take gigabytes.
            pushes[number] = torch.stack([expert.float() @ scaled for expert in directions]).cpu()
        return pushes

    def _is(self, *architectures: str) -> bool:
        return self.shape.architecture in architectures

    def _layer(self, mlp: Any) -> Layer:
        if self._is("gpt_oss"):
            return GptOssLayer(mlp)
        if self._is("qwen3_moe"):
            return Qwen3MoeLayer(mlp)
        if self._is("gpt2"):
            return DenseLayer(mlp.c_proj, self.shape.neurons, transposed=True)
        return DenseLayer(mlp.down_proj, self.shape.neurons, transposed=False)

    def _output_scale(self, layer: int) -> Tensor:
        """Of a norm after the MLP. Its divisor is positive and differs by position: left out."""
        if self._is("gemma2", "gemma3_text"):
            return self._norm_scale(self._blocks[layer].post_feedforward_layernorm)
        return torch.ones(self.shape.hidden)

    def _through_final_norm(self, readout: Tensor) -> Tensor:
        if not self._is("gpt2"):
            return readout * self._norm_scale(self.decoder.norm)
        scaled = readout * self._norm_scale(self.decoder.ln_f)
        return scaled - scaled.mean()  # LayerNorm removes the mean of whatever is written

    def _norm_scale(self, norm: Any) -> Tensor:
        weight = plain_weight(norm, "weight").float().cpu()
        return 1 + weight if self._is("gemma", "gemma2", "gemma3_text") else weight
