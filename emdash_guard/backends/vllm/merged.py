"""vLLM gets an adapter merged into its base. The result is kept for the next start."""

import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from safetensors import SafetensorError

from emdash_guard.errors import BackendError
from emdash_guard.model.checkpoint import Checkpoint


def merged(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """A checkpoint of one folder that computes what this one does."""
    if checkpoint.adapter is None:
        return checkpoint
    folder = user_cache_path("emdash-guard") / "merged" / f"{checkpoint.content_digest()}-{dtype}"
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                from emdash_guard.model.merging import save_merged

                with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder.parent) as draft:
                    save_merged(checkpoint, Path(draft, "model"), dtype)
                    Path(draft, "model").rename(folder)
    except (OSError, SafetensorError) as error:
        raise BackendError(f"Cannot write the merged {checkpoint.name}: {error}") from error
    return Checkpoint(checkpoint.name, folder)
