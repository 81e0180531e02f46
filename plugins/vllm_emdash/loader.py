"""The `emdash` load format: vLLM's own loader, extended to apply an adapter and a circuit."""

from collections.abc import Iterator
from copy import copy
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from emdash_guard.backends.vllm.adapters import AdapterMerger
from emdash_guard.backends.vllm.steering import merged_adapter
from emdash_guard.errors import SteeringError
from emdash_guard.model.checkpoint import Checkpoint


class SteeringLoader(DefaultModelLoader):
    """Every vLLM in the environment imports this class, so it imports the rest only when used."""

    def __init__(self, load_config: Any) -> None:
        load_config = copy(load_config)
        load_config.load_format = "safetensors"
        super().__init__(load_config)
        self._installer: Any = None
        self._merger: AdapterMerger | None = None

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        from emdash_guard.model.layout import shape_of
        from emdash_guard.steering.circuit import check_steerable
        from vllm_emdash.config import checked_steering
        from vllm_emdash.neurons import CircuitInstaller, layer_of
        from vllm_emdash.worker import make_steerable

        steering = checked_steering(vllm_config, rust_front_end=envs.VLLM_USE_RUST_FRONTEND)
        adapter, parallel = (
            merged_adapter(vllm_config.additional_config),
            vllm_config.parallel_config,
        )
        layers = range(*model_config.get_layers_start_end_indices(parallel))
        if steering.circuit or adapter:
            checkpoint, config = self._stored(model_config, adapter)
        if adapter:
            self._merger = AdapterMerger(checkpoint, config)
        if steering.circuit:
            names, fingerprint = [checkpoint.name], checkpoint.fingerprint()
            check_steerable(steering.circuit, shape_of(config), names, fingerprint)
            # The dial shows unedited activations, so with a dial the weights must stay unedited.
            # And vLLM's LoRA layers would read a neuron that is muted only in the weights.
            in_weights = steering.always_on and not (steering.dial or vllm_config.lora_config)
            self._installer = CircuitInstaller(
                steering.circuit, config, layers, always_on=in_weights
            )
        model = super().load_model(
            vllm_config=vllm_config, model_config=model_config, prefix=prefix
        )
        unapplied = self._merger.unapplied if self._merger else ()
        if missed := [name for name in unapplied if layer_of(name) in layers]:
            raise SteeringError(f"vLLM did not load {min(missed)}, which the adapter changes.")
        merged = self._merger.digest if self._merger else None
        make_steerable(model, vllm_config, steering, self._installer, merged)
        return model

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        if self._installer:
            self._installer.locate(model)
        for name, tensor in super().get_all_weights(model_config, model):
            if self._merger:
                tensor = self._merger.apply(name, tensor, model_config.dtype)
            yield name, self._installer.edit(name, tensor) if self._installer else tensor

    def reload_model(self, *_: Any, **__: Any) -> None:
        raise SteeringError("A steered model's weights cannot be reloaded. Restart the server.")

    def _prepare_weights(self, *args: Any, **named: Any) -> Any:
        """Leave out Mistral's second copy of the weights, whose tensors have other names."""
        folder, files, *rest = super()._prepare_weights(*args, **named)
        own = [file for file in files if not Path(file).name.startswith("consolidated")]
        return folder, own or files, *rest

    def _stored(self, model_config: Any, adapter: Path | None) -> tuple[Checkpoint, Any]:
        """The files that vLLM is about to load, and their transformers configuration."""
        name = model_config.model
        folder, *_ = self._prepare_weights(name, None, model_config.revision, False, None)
        return Checkpoint(name, Path(folder), adapter), _as_stored(folder) or model_config.hf_config


def _as_stored(folder: str) -> Any:
    """The configuration as the checkpoint stores it, or None for an unknown model type.

    vLLM edits its own copy, and for some families it registers its own class with AutoConfig.
    """
    import transformers
    from transformers.models.auto.configuration_auto import (  # type: ignore[attr-defined]
        CONFIG_MAPPING_NAMES,
    )

    stored, _ = transformers.PreTrainedConfig.get_config_dict(folder)
    own = CONFIG_MAPPING_NAMES.get(stored.get("model_type", ""))
    return own and getattr(transformers, own).from_dict(stored)
