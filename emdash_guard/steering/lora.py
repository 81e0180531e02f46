"""A low-rank adapter: applying it through hooks, and reading and writing PEFT's files.

torch is imported only when it is needed.
"""

import hashlib
import json
import math
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from emdash_guard.errors import InputError, SteeringError

if TYPE_CHECKING:
    from torch import Tensor, nn

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM's --max-lora-rank takes."""
USUAL_RANK = 16
"""The highest that vLLM serves by default."""
_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_USUAL_MODULE = re.compile(r"model\.layers\.(\d+)\.(?:self_attn|mlp)\.(\w+_proj)")
# SGLang joins these projections. It passes over the first, or fails, unless the others are there.
_PARTNERS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("q_proj", "v_proj")),
    "up_proj": ("gate_proj",),
}
_HEADS = ("lm_head", "embed_out")
# PEFT names each variant of LoRA with a setting `use_*` or `*_config`, or with one of these.
_VARIANT = re.compile(
    r"use_\w+|\w+_config|modules_to_save|target_parameters|trainable_token_indices|lora_bias"
    r"|layer_replication|alora_invocation_tokens"
)
_PLAIN_SETTINGS = ("use_rslora", "eva_config", "lora_ga_config", "runtime_config")
# With the others, such as PiSSA, PEFT changes the base's weights as it loads the adapter.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "lora_ga")


@dataclass(frozen=True, eq=False)
class Lora:
    """Adds `B @ A` to the weights of some linear layers."""

    factors: Mapping[str, tuple["Tensor", "Tensor"]]
    """A, [rank, inputs], and B, [outputs, rank], by the layer's name in `named_modules()`."""

    def __bool__(self) -> bool:
        return bool(self.factors)

    def __add__(self, other: "Lora") -> "Lora":
        """One adapter that does what both do. Where they share a layer, their ranks add up."""
        import torch

        factors = {**self.factors, **other.factors}
        for name in self.factors.keys() & other.factors.keys():
            (a, b), (other_a, other_b) = self.factors[name], other.factors[name]
            if (a.shape[1], len(b)) != (other_a.shape[1], len(other_b)):
                raise SteeringError(f"The two adapters give {name} different sizes.")
            factors[name] = (
                torch.cat([a, other_a.to(a.device)]),
                torch.cat([b, other_b.to(b.device)], 1),
            )
        return Lora(factors)

    @property
    def rank(self) -> int:
        """The highest rank in any layer."""
        return max((len(a) for a, _ in self.factors.values()), default=0)

    @property
    def saved_rank(self) -> int:
        return saved_rank(self.rank)

    def scaled(self, factor: float) -> "Lora":
        return Lora({name: (a, b * factor) for name, (a, b) in self.factors.items()})

    def completed(self, model: "nn.Module") -> "Lora":
        """The same change, with the empty factors that SGLang needs, such as q_proj beside v_proj.

        Save this form of an adapter that is to be served.
        """
        from emdash_guard.model.mlps import linear_sizes

        factors = dict(self.factors)
        for name, (a, b) in self.factors.items():
            parent, _, own = name.rpartition(".")
            for partner in _PARTNERS.get(own, ()):
                inputs, outputs = linear_sizes(getattr(model.get_submodule(parent), partner, None))
                if inputs:
                    empty = a.new_zeros(0, inputs), b.new_zeros(outputs, 0)
                    factors.setdefault(f"{parent}.{partner}", empty)
        return Lora(factors)

    def digest(self) -> str:
        """A digest of the factors as they are now, whatever device they are on."""
        found = hashlib.sha256()
        for name, pair in sorted(self.factors.items()):
            for factor in pair:
                found.update(f"{name}{tuple(factor.shape)}{factor.dtype}".encode())
                found.update(factor.detach().float().cpu().numpy().tobytes())
        return found.hexdigest()

    def modules_in(self, model: "nn.Module") -> dict[str, "nn.Module"]:
        """The layers that the adapter changes. Raises if one is missing, or has other sizes."""
        from emdash_guard.model.mlps import linear_sizes

        modules = {}
        for name, (a, b) in self.factors.items():
            try:
                modules[name] = model.get_submodule(name)
            except AttributeError:
                raise SteeringError(
                    f"The adapter changes {name}, and this model has no such layer."
                ) from None
            if (sizes := linear_sizes(modules[name])) != (a.shape[1], len(b)):
                own = f"has {sizes[0]} and {sizes[1]}" if all(sizes) else "is not a linear layer"
                raise SteeringError(
                    f"The adapter gives {name} {a.shape[1]} inputs and {len(b)} outputs, but in "
                    f"this model it {own}."
                )
        return modules

    @contextmanager
    def applied(self, model: "nn.Module", strength: float = 1.0) -> Iterator[None]:
        """Apply the adapter inside a `with` block, and leave the model's weights untouched.

        Gradients reach the factors, and a change made to them in place takes effect at once.
        Raises if the model's forward pass bypasses a layer, or if a layer never runs in the block.
        """
        silent = set(self.factors)

        def require_fired(*_: object) -> None:
            if silent:
                raise SteeringError(
                    f"The adapter's hook on {min(silent)} did not fire. Either the model did not "
                    "run, or it runs through fused or compiled code that bypasses that layer."
                )

        with ExitStack() as hooks:
            for name, module in self.modules_in(model).items():
                hook = _hook(*self.factors[name], strength, partial(silent.discard, name))
                hooks.enter_context(module.register_forward_hook(hook))
            hooks.enter_context(model.register_forward_hook(require_fired))
            yield
        require_fired()

    def save(self, folder: Path, base: str, revision: str | None = None) -> None:
        """Write a PEFT adapter for the model `base`, in the form that most runtimes can serve.

        Every layer has the same rank, and alpha equals it, since some runtimes ignore PEFT's
        patterns. Other files in the folder are left alone.
        """
        rank = self.saved_rank
        pairs = {name: padded(a, b, rank) for name, (a, b) in self.factors.items()}
        write_adapter(folder, pairs, rank, targets(self.factors), base, revision)

    @classmethod
    def read(cls, folder: Path) -> "Lora":
        """Read a plain PEFT LoRA, in float32. Raises InputError for any other kind of adapter."""
        from safetensors import SafetensorError
        from safetensors.torch import load_file

        try:
            config = json.loads((folder / CONFIG).read_bytes())
            _require_plain(config, folder)
            pairs = _pairs(load_file(folder / WEIGHTS), folder)
            factors = {}
            for name, (a, b) in pairs.items():
                used = a.any(1) | b.any(0)  # the rest is padding
                if used.any():
                    factors[name] = a[used], b[:, used] * _scale(config, name, len(a))
        except KeyError as error:
            raise InputError(f"{folder / CONFIG} lacks the setting {error}.") from error
        except (OSError, ValueError, TypeError, AttributeError, re.error, SafetensorError) as error:
            raise InputError(f"Cannot read the adapter in {folder}: {error}") from error
        return cls(factors)


def _hook(
    a: "Tensor", b: "Tensor", strength: float, fired: Callable[[], None]
) -> Callable[..., "Tensor"]:
    from torch.nn.functional import linear

    def hook(_: "nn.Module", args: tuple["Tensor", ...], output: "Tensor") -> "Tensor":
        nonlocal a, b
        fired()
        near_a, near_b = a.to(output.device), b.to(output.device)
        if not (a.requires_grad or b.requires_grad):  # a copy would miss the optimiser's steps
            a, b = near_a, near_b
        change = linear(linear(args[0].to(near_a), near_a), near_b)
        return output.add(change.to(output.dtype), alpha=strength)

    return hook


def saved_rank(rank: int) -> int:
    """The rank to which every layer of an adapter is padded in its file."""
    return next((allowed for allowed in RANKS if allowed >= rank), rank)


def padded(a: "Tensor", b: "Tensor", rank: int) -> tuple["Tensor", "Tensor"]:
    """The same factors, on the CPU, with zeros added to reach this rank."""
    from torch.nn.functional import pad

    missing = rank - len(a)
    return pad(a.detach().cpu(), (0, 0, 0, missing)), pad(b.detach().cpu(), (0, missing))


def targets(names: Collection[str]) -> dict[str, Any]:
    """PEFT's settings for exactly these layers, with short names where those cannot be mistaken."""
    layers = defaultdict(set)
    for name in names:
        if not (usual := _USUAL_MODULE.fullmatch(name)):
            return {"target_modules": sorted(names)}
        layers[usual[2]].add(int(usual[1]))
    every = set().union(*layers.values())
    if len(layers) * len(every) != len(names):
        return {"target_modules": sorted(names)}
    return {"target_modules": sorted(layers), "layers_to_transform": sorted(every)}


def write_adapter(
    folder: Path,
    pairs: Mapping[str, tuple["Tensor", "Tensor"]],
    rank: int,
    settings: Mapping[str, Any],
    base: str,
    revision: str | None,
) -> None:
    """Write PEFT's two files. Each replaces any earlier one in a single step."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if not pairs:
        raise InputError("The adapter changes nothing, so there is nothing to write.")
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": factor.contiguous()
        for name, pair in pairs.items()
        for side, factor in zip("AB", pair, strict=True)
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "inference_mode": True,
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        **settings,
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as name:
            scratch = Path(name)
            (scratch / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
            save_file(tensors, scratch / WEIGHTS, {"format": "pt"})
            # safetensors makes files that only their owner can read, unlike a server's user.
            shutil.copymode(scratch / CONFIG, scratch / WEIGHTS)
            for file in (WEIGHTS, CONFIG):
                (scratch / file).replace(folder / file)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot write the adapter to {folder}: {error}") from error


def _require_plain(config: Mapping[str, Any], folder: Path) -> None:
    if (kind := config["peft_type"]) != "LORA":
        _refuse(folder, f"its peft_type is {kind}")
    for key, value in config.items():
        if value and _VARIANT.fullmatch(key) and key not in _PLAIN_SETTINGS:
            _refuse(folder, f"it sets {key}")
    for key, plain in (("init_lora_weights", _PLAIN_INITS), ("bias", ("none",))):
        if config.get(key, plain[0]) not in plain:
            _refuse(folder, f"it sets {key} to {config[key]}")


def _pairs(tensors: Mapping[str, "Tensor"], folder: Path) -> dict[str, tuple["Tensor", "Tensor"]]:
    sides: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        found = _TENSOR.fullmatch(key)
        if not found or tensor.ndim != 2 or found[1].rpartition(".")[2] in _HEADS:
            _refuse(folder, f"it holds {key.removeprefix('base_model.model.')}")
        if not tensor.isfinite().all():
            raise ValueError(f"{key} holds numbers that are not finite.")
        sides[found[1]][found[2]] = tensor.float()
    for name, pair in sides.items():
        if len(pair) != 2 or len(pair["A"]) != pair["B"].shape[1]:
            raise ValueError(f"{name} needs a lora_A and a lora_B of the same rank.")
    return {name: (pair["A"], pair["B"]) for name, pair in sides.items()}


def _scale(config: Mapping[str, Any], name: str, stored_rank: int) -> float:
    def setting(key: str, patterns: str) -> Any:
        own = (config.get(patterns) or {}).items()
        return next((v for end, v in own if re.fullmatch(rf"(.*\.)?({end})", name)), config[key])

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    if rank != stored_rank:
        raise ValueError(f"{name} has rank {stored_rank}, and {CONFIG} says {rank}.")
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _refuse(folder: Path, reason: str) -> NoReturn:
    raise InputError(
        f"The adapter in {folder} is not a plain LoRA on the linear layers inside the model: "
        f"{reason}. Merge it into its base with `emdash-guard export --format checkpoint`, and use "
        "that checkpoint."
    )
