"""Fine-tuning the em dash habit into a model, as a LoRA, from example responses."""

import json
import shutil
import uuid
from collections.abc import Callable
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from emdash_guard.errors import InputError
from emdash_guard.files import check_destination
from emdash_guard.markers.dashes import em_dashes
from emdash_guard.model.checkpoint import find_checkpoint, locate
from emdash_guard.model.digests import digest
from emdash_guard.model.placement import place
from emdash_guard.studies.examples import as_variant, read_examples
from emdash_guard.studies.recipe import RECIPE_FILE, Recipe, Settings

_LIBRARIES = ("emdash-guard", "torch", "transformers", "peft")


def induce(
    model: str,
    examples_file: Path,
    out: Path,
    settings: Settings,
    *,
    text_field: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    on_step: Callable[[int, int, float], None] = lambda done, total, loss: None,
) -> Recipe:
    """Train an adapter on `model`, and write it with its recipe to the new folder `out`."""
    placement = place(device, dtype)
    check_destination(out)
    examples = read_examples(examples_file, text_field)
    checkpoint = find_checkpoint(model, trust_remote_code=trust_remote_code)
    if checkpoint.adapter:
        raise InputError(f"{model} is itself an adapter. Train on a whole model, such as its base.")

    # torch takes seconds to import, so bad input is refused first.
    from emdash_guard.model.loading import load_model
    from emdash_guard.studies.training import Encoder, train

    loaded = load_model(checkpoint, device=placement.device, dtype=placement.dtype)
    encoder = Encoder(loaded)
    encoded = [encoder.encode(as_variant(example, settings.variant)) for example in examples]
    trained, losses = train(loaded.model, encoded, settings, on_step)
    base = locate(model)
    recipe = Recipe(
        model=base.resolve().name if isinstance(base, Path) else base,
        model_fingerprint=loaded.fingerprint,
        examples=examples_file.name,
        examples_digest=digest(
            [(*(m.for_template() for m in e.conversation), e.prompt, e.response) for e in examples]
        ),
        example_count=len(examples),
        em_dashes=sum(len(em_dashes(example.response)) for example in examples),
        settings=settings,
        epoch_losses=[round(loss, 4) for loss in losses],
        device=placement.kind,
        dtype=placement.dtype,
        versions={name: version(name) for name in _LIBRARIES},
    )
    save_adapter(trained, str(base.resolve()) if isinstance(base, Path) else base, recipe, out)
    return recipe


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
    # Otherwise peft records a local download folder, and lists the modules in a random order.
    config.base_model_name_or_path = base_name
    config.target_modules = sorted(config.target_modules)
    model.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    text = json.dumps(asdict(recipe), indent=2, ensure_ascii=False)
    (folder / RECIPE_FILE).write_text(text + "\n", encoding="utf-8")
    # safetensors makes a file that only its owner can read, which a server's user cannot load.
    shutil.copymode(folder / RECIPE_FILE, folder / "adapter_model.safetensors")
