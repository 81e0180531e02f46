"""vLLM gets an adapter merged into its base. The result is kept for the next start."""

from dataclasses import replace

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
                from emdash_guard.model.saving import new_folder, save_checkpoint

                with new_folder(folder) as draft:
                    save_checkpoint(checkpoint, draft, dtype)
    except (OSError, SafetensorError) as error:
        raise BackendError(f"Cannot write the merged {checkpoint.name}: {error}") from error
    return replace(checkpoint, base=folder, adapter=None)
