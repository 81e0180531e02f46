"""Giving adapters to vLLM, in one of two ways. torch is imported only when there is an adapter.

When the model itself is an adapter, it is merged into the weights as they load, so no request can
reach the base. Adapters that requests choose by name go to vLLM's own multi-LoRA.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from filelock import FileLock
from platformdirs import user_cache_path
from pydantic import BaseModel, BeforeValidator, ValidationError
from safetensors import SafetensorError, safe_open

from emdash_guard.config.problems import first_problem
from emdash_guard.errors import BackendError, EmdashError, InputError, SteeringError
from emdash_guard.files import read_text
from emdash_guard.model import progress
from emdash_guard.model.checkpoint import Checkpoint, find_checkpoint, locate, without_downloads
from emdash_guard.model.digests import digest, file_digest
from emdash_guard.steering.lora import CONFIG, RANKS, WEIGHTS, Lora, saved_rank

if TYPE_CHECKING:
    from torch import Tensor

_NAME = re.compile(r"\w[\w./:@+-]*")
_UNQUANTISED = ("F32", "BF16", "F16")


def adapter_digest(folder: Path) -> str:
    """A digest of an adapter's weights and settings: the same wherever the files are copied."""
    return digest([file_digest(folder / name) for name in (WEIGHTS, CONFIG)])


class AdapterMerger:
    """Adds a plain LoRA to its base's tensors, one at a time. `config` is the base's.

    Raises unless every layer that the adapter changes is one unquantised tensor in the files.
    """

    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        from emdash_guard.model.layout import empty_model
        from emdash_guard.model.mlps import by_output
        from emdash_guard.model.saving import StoredNames

        assert checkpoint.adapter
        self.digest = adapter_digest(checkpoint.adapter)
        lora, model = Lora.read(checkpoint.adapter), empty_model(config)
        modules, names = lora.modules_in(model), StoredNames(model)
        self._changes: dict[str, tuple[Tensor, Tensor, bool]] = {}
        """By a tensor's name, A and B, and whether it is stored as [inputs, outputs]."""
        for name in _unquantised_tensors(checkpoint.base):
            stored = names.find(name)
            layer = stored.parameter.removesuffix(".weight") if stored else None
            if stored and layer in modules and stored.swapped is None and stored.expert is None:
                module: Any = modules.pop(layer)
                is_turned = by_output(module, module.weight) is not module.weight
                self._changes[name] = *lora.factors[layer], is_turned
        if modules:
            raise SteeringError(f"{min(modules)} is not stored as one unquantised tensor.")
        self.unapplied = set(self._changes)

    def apply(self, name: str, tensor: "Tensor", dtype: Any) -> "Tensor":
        """The sum is taken in float32, and rounded once to the `dtype` that the model runs in."""
        if name not in self._changes:
            return tensor
        self.unapplied.discard(name)
        a, b, is_turned = self._changes[name]
        change = b.to(tensor.device) @ a.to(tensor.device)
        return (tensor.float() + (change.T if is_turned else change)).to(dtype)


def _unquantised_tensors(folder: Path) -> list[str]:
    names = []
    for path in folder.glob("*.safetensors"):
        if not path.name.startswith("consolidated"):
            with safe_open(path, "pt") as file:
                keys = file.keys()
                names += [key for key in keys if file.get_slice(key).get_dtype() in _UNQUANTISED]
    return names


def loadable(checkpoint: Checkpoint, dtype: str) -> Checkpoint:
    """The checkpoint itself, unless its adapter is of a kind that only PEFT can merge, as DoRA is.

    PEFT then writes a merged copy to the user's cache, once.
    """
    if checkpoint.adapter is None:
        return checkpoint
    from emdash_guard.model.loading import read_config
    from emdash_guard.model.saving import new_folder, save_checkpoint

    folder = user_cache_path("emdash-guard") / "merged" / f"{checkpoint.content_digest()}-{dtype}"
    try:
        try:
            AdapterMerger(checkpoint, read_config(checkpoint))
        except (InputError, SteeringError):
            _require_unquantised(checkpoint)
        else:
            return checkpoint
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                progress.announce(f"Only PEFT can merge this adapter, so a copy goes to {folder}")
                with new_folder(folder) as draft:
                    save_checkpoint(checkpoint, draft, dtype)
    except (OSError, SafetensorError) as error:
        raise BackendError(f"Cannot merge {checkpoint.name} with its base: {error}") from error
    return replace(checkpoint, base=folder, adapter=None)


def _require_unquantised(checkpoint: Checkpoint) -> None:
    if checkpoint.quantisation:
        raise InputError(
            f"The adapter {checkpoint.name} cannot be merged into its base, which is quantised "
            f"with {checkpoint.quantisation}. Serve the two side by side, with `emdash-guard serve "
            "BASE --adapter NAME=DIR`. To gate it, test that server, or use transformers."
        )


@dataclass(frozen=True)
class NamedAdapter:
    """An adapter that a request chooses by giving its name as the model."""

    name: str
    folder: Path

    @classmethod
    def parse(cls, typed: str) -> "NamedAdapter":
        name, equals, place = (part.strip() for part in typed.partition("="))
        if not (equals and place):
            raise InputError(f"--adapter takes NAME=DIR, such as plain=./fix, and got '{typed}'.")
        if not _NAME.fullmatch(name):
            raise InputError(
                f"'{name}' cannot be an adapter's name. Use letters and digits, with any of "
                ". _ - / : @ + between them."
            )
        folder = locate(place) if place.casefold() == "demo" else place
        folder = Path(folder).expanduser().resolve()
        for file in (CONFIG, WEIGHTS):
            if not (folder / file).is_file():
                raise InputError(f"'{place}' is not an adapter's folder: it has no {file}.")
        return cls(name, folder)


def lora_arguments(
    adapters: Sequence[NamedAdapter], base: Checkpoint, *, other_weights: bool = False
) -> dict[str, Any]:
    """vLLM's arguments for serving these adapters on `base`. Raises if one does not fit it."""
    if not adapters:
        return {}
    if base.adapter:
        raise InputError(
            f"{base.name} is an adapter itself, so it cannot take others. Serve its base, "
            f"{base.without_adapter().name}, and give each adapter with --adapter NAME=DIR."
        )
    from emdash_guard.model.layout import empty_model
    from emdash_guard.model.loading import read_config

    names = [base.name, *(adapter.name for adapter in adapters)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two models are named '{twice[0]}'. Give each adapter its own name.")
    config = read_config(base)
    model, modules, ranks = empty_model(config), [], []
    arguments: dict[str, Any] = {"enable_lora": True, "max_loras": len(adapters)}
    for adapter in adapters:
        settings = _checked_settings(adapter, base, model, other_weights)
        ranks += [settings.r, *settings.rank_pattern.values()]
        module: dict[str, Any] = {"name": adapter.name, "path": str(adapter.folder)}
        # PEFT stacks the factors of a layer's experts, and vLLM expects that only in some families.
        if settings.target_parameters and config.model_type != "gpt_oss":
            arguments["enable_mixed_moe_lora_format"] = module["is_3d_lora_weight"] = True
        is_simple = len(module) == 2 and "," not in module["path"]
        modules.append("=".join(module.values()) if is_simple else json.dumps(module))
    if max(ranks) > RANKS[-1]:
        raise InputError(f"An adapter has rank {max(ranks)}, and vLLM serves at most {RANKS[-1]}.")
    return arguments | {"max_lora_rank": saved_rank(max(ranks)), "lora_modules": modules}


class _Settings(BaseModel):
    """The part of adapter_config.json that decides how vLLM is started."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int
    rank_pattern: Annotated[dict[str, int], BeforeValidator(lambda value: value or {})] = {}
    target_parameters: list[str] | None = None


def _checked_settings(
    adapter: NamedAdapter, base: Checkpoint, model: Any, other_weights: bool
) -> _Settings:
    """vLLM checks none of this. It even pads factors that are too small for their layer."""
    from emdash_guard.model.saving import own_tokenizer

    path, called = adapter.folder / CONFIG, f"The adapter '{adapter.name}'"
    try:
        settings = _Settings.model_validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(f"Cannot read {path} as a LoRA: {first_problem(error)}") from error
    if not (other_weights or _was_made_for(base, adapter.folder, settings)):
        raise SteeringError(
            f"{called} was made for {settings.base_model_name_or_path or 'an unnamed model'}"
            f"{f' at revision {settings.revision}' if settings.revision else ''}, and {base.name} "
            "is not known to have the same weights. If it is a copy of that model, such as a "
            "quantised one, add --other-weights."
        )
    # Factors for experts have no linear layer to be compared with. The workers check those.
    if not settings.target_parameters:
        factors = Lora.read(adapter.folder).factors
        try:
            Lora({k: pair for k, pair in factors.items() if ".experts." not in k}).modules_in(model)
        except SteeringError as error:
            raise SteeringError(f"{called} does not fit {base.name}. {error}") from error
    if own_tokenizer(replace(base, adapter=adapter.folder)):
        raise InputError(
            f"{called} has a tokenizer or chat template of its own, and vLLM would use the "
            f"base's. Serve it alone, with `emdash-guard serve {adapter.folder}`."
        )
    return settings


def _was_made_for(base: Checkpoint, folder: Path, settings: _Settings) -> bool:
    """Whether the adapter names this model, or one on this machine that has the same weights."""
    named = settings.base_model_name_or_path or ""
    try:
        if not settings.revision and locate(named) == locate(base.name):
            return True
        with without_downloads():
            own = find_checkpoint(str(folder)).without_adapter()
    except EmdashError:
        return False
    return own.base.samefile(base.base) or own.fingerprint() == base.fingerprint()
