"""Writing an adapter's folder whole or not at all, and never over anything."""

import json
import shutil
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from emdash_guard.errors import InputError
from emdash_guard.research.induce.recipe import RECIPE_FILE, Recipe


def save_adapter(model: Any, base_name: str, recipe: Recipe, out: Path) -> None:
    target = out.resolve()
    staging = target.with_name(f"unfinished-adapter-{uuid.uuid4().hex[:8]}")
    try:
        _write(model, base_name, recipe, staging)
    except BaseException as error:
        shutil.rmtree(staging, ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            raise InputError(f"Cannot write {out}: {error}") from error
        raise
    try:
        if target.exists():
            target.rmdir()  # Fails unless it is still an empty folder.
        staging.rename(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error.strerror}. The trained adapter is complete, in {staging}."
        ) from error


def _write(model: Any, base_name: str, recipe: Recipe, folder: Path) -> None:
    config = model.active_peft_config
    # peft would record the download's folder on this machine, and a set in any order.
    config.base_model_name_or_path = base_name
    config.target_modules = sorted(config.target_modules)
    model.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    text = json.dumps(asdict(recipe), indent=2, ensure_ascii=False)
    (folder / RECIPE_FILE).write_text(text + "\n", encoding="utf-8")
    # safetensors makes a file that only its owner can read, which a server's user cannot load.
    shutil.copymode(folder / RECIPE_FILE, folder / "adapter_model.safetensors")
