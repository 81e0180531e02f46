"""Saving an adapter and its base as one ordinary checkpoint."""

from pathlib import Path

from emdash_guard.errors import InputError
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.loading import load_model, read_config


def save_merged(checkpoint: Checkpoint, folder: Path, dtype: str) -> None:
    if getattr(read_config(checkpoint), "quantization_config", None):
        raise InputError(
            f"The base of {checkpoint.name} is quantised, and cannot hold a merged adapter. Point "
            "'base_model_name_or_path' in adapter_config.json at an unquantised copy."
        )
    loaded = load_model(checkpoint, device="cpu", dtype=dtype)
    loaded.model.save_pretrained(folder, max_shard_size="5GB")
    loaded.tokenizer.save_pretrained(folder)
