"""vLLM gets an adapter merged into its base. The result is kept for the next start."""

import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from safetensors import SafetensorError

from emdash_guard.backends.checkpoint import Checkpoint
from emdash_guard.errors import BackendError, InputError


def merged(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """A checkpoint of one folder that computes what this one does."""
    if checkpoint.adapter is None:
        return checkpoint
    folder = user_cache_path("emdash-guard") / "merged" / f"{checkpoint.content_digest()}-{dtype}"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder.parent) as draft:
                    _save(checkpoint, dtype, Path(draft) / "model").rename(folder)
    except (OSError, SafetensorError) as error:
        raise BackendError(f"Cannot write the merged {checkpoint.name}: {error}") from error
    return Checkpoint(checkpoint.name, folder)


def _save(checkpoint: Checkpoint, dtype: str, folder: Path) -> Path:
    from emdash_guard.backends.local.loading import load_model, read_config

    if getattr(read_config(checkpoint), "quantization_config", None):
        raise InputError(f"The base of {checkpoint.name} is quantised, so it cannot be merged.")
    loaded = load_model(checkpoint, device="cpu", dtype=dtype)
    loaded.model.save_pretrained(folder)
    loaded.tokenizer.save_pretrained(folder)
    return folder
