"""Loading a model and its tokenizer, and refusing those that would be measured wrongly."""

import ctypes
import json
import os
import platform
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, modeling_utils
from transformers.utils.logging import set_tqdm_hook

from emdash_guard.errors import BackendError, InputError, RequestError
from emdash_guard.model import progress
from emdash_guard.model.checkpoint import Checkpoint, find_checkpoint
from emdash_guard.model.digests import digest
from emdash_guard.model.layout import auto_class
from emdash_guard.model.placement import Placement, place

# Linear layers that multiply through oneDNN on a CPU.
#
# PyTorch gives float32 products to MKL, which can run at half the speed on AMD's processors. The
# weights stay as they are, and no copy outlives a batch, so no edit to them is missed.

# Below this many weights, preparing the call takes longer than the product.
_SMALLEST = 2**16
# A packed copy doubles the weights' memory, so only a small model gets one.
_MOST_PACKED_BYTES = 3 * 2**29

Packed = Mapping[nn.Module, Tensor]
_in_use: ContextVar[Packed | None] = ContextVar("packed_weights", default=None)


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not (input.is_cpu and input.dtype == torch.float32 and input.numel()):
            return super().forward(input)
        if not torch.is_grad_enabled():
            # torch.compile's own entry point. It spares two conversions, and has no gradient.
            linear = torch.ops.mkldnn._linear_pointwise
            weight = (_in_use.get() or {}).get(self, self.weight)
            output: Tensor = linear(input.contiguous(), weight, self.bias, "none", [], "")
            return output
        rows = input.reshape(-1, self.in_features).to_mkldnn()
        return super().forward(rows).to_dense().reshape(*input.shape[:-1], self.out_features)


def use_onednn(model: nn.Module) -> None:
    if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
        return
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _SMALLEST:
            module.__class__ = OneDnnLinear


def pack(model: nn.Module, rows: int) -> Packed:
    """Copies of the weights in oneDNN's own layout, which it otherwise makes for every product."""
    layers = [module for module in model.modules() if isinstance(module, OneDnnLinear)]
    if sum(layer.weight.nbytes for layer in layers) > _MOST_PACKED_BYTES:
        return {}
    usable = (x for x in layers if x.weight.is_cpu and x.weight.dtype == torch.float32)
    return {x: torch.ops.mkldnn._reorder_linear_weight(x.weight.detach(), rows) for x in usable}


@contextmanager
def multiplying_by(packed: Packed) -> Iterator[None]:
    token = _in_use.set(packed)
    try:
        yield
    finally:
        _in_use.reset(token)


# Loading a model and its tokenizer, and refusing those that would measure wrongly.

_UNPACKABLE = ("mxfp4", "fp8", "mxfp8", "metal")
_TRUST = "If you trust it, add --trust-remote-code (--emdash-trust-remote-code in pytest)."
_PROBES = ("a—b c", "a – b", "a―b", "a -- b - c", "a: b; c", "a\n- b\n# c **d**")


@dataclass(frozen=True)
class LoadedModel:
    """A causal language model in evaluation mode, with any adapter merged into it."""

    model: Any
    tokenizer: Any
    fingerprint: str
    """A digest of the weight files, the adapter's included."""
    names: tuple[str, ...] = ()
    """What a circuit file may call this model."""

    @property
    def context(self) -> int | None:
        """The most tokens that a prompt and its response may have together."""
        config = self.model.config.get_text_config(decoder=True)
        return getattr(config, "max_position_embeddings", None)


def load_model(
    model: str | Checkpoint,
    *,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    unpack: bool = False,
) -> LoadedModel:
    """Load whatever `--model` takes, other than recorded responses.

    `trust_remote_code` is for a name: a checkpoint carries its own. Pass `unpack` to read or steer
    neurons, which packed MXFP4 or FP8 weights would hide.
    """
    placement = place(device, dtype)
    if isinstance(model, str):
        model = find_checkpoint(model, trust_remote_code=trust_remote_code)
    if placement.kind == "cuda" and not torch.cuda.is_available():
        raise BackendError("torch cannot use a GPU here. Check the driver, or choose device 'cpu'.")
    try:
        tokenizer = load_tokenizer(model)
        network = _load_weights(model, placement, unpack)
    except BackendError:
        raise
    except Exception as error:  # damaged files surface as almost any type
        raise BackendError(f"Cannot load {model.name}: {_explained(error)}") from error
    if placement == Placement("cpu", "float32"):
        use_onednn(network)
    return LoadedModel(network.eval(), tokenizer, model.fingerprint(), model.names)


def read_config(checkpoint: Checkpoint) -> Any:
    try:
        return AutoConfig.from_pretrained(
            checkpoint.base, trust_remote_code=checkpoint.trust_remote_code
        )
    except Exception as error:  # a damaged configuration surfaces as almost any type
        problem = _explained(error)
        raise InputError(
            f"Cannot read the configuration of {checkpoint.name}: {problem}"
        ) from error


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Always transformers' own kind. mistral_common's has no chat template or added tokens."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.tokenizer,
            trust_remote_code=checkpoint.trust_remote_code,
            mistral_format=False,
        )
    except Exception as error:  # damaged files surface as almost any type
        problem = _explained(error)
        raise BackendError(f"Cannot load the tokenizer of {checkpoint.name}: {problem}") from error
    check_round_trip(tokenizer, checkpoint.name)
    return tokenizer


def vocabulary_digest(tokenizer: Any) -> str:
    """Added tokens are left out, since post-training often names or appends a few."""
    added = tokenizer.added_tokens_decoder
    pieces = tokenizer.get_vocab().items()
    return digest(sorted((token, piece) for piece, token in pieces if token not in added))


def require_room(loaded: LoadedModel, tokens: Sequence[int]) -> None:
    """Checked ahead, since on a GPU an index out of range breaks every later call."""
    known = len(loaded.model.get_input_embeddings().weight)
    if max(tokens) >= known:
        raise RequestError(f"A context holds token {max(tokens)}, and this model has {known:,}.")
    if loaded.context is not None and len(tokens) > loaded.context:
        raise RequestError(
            f"A context has {len(tokens):,} tokens, and this model takes {loaded.context:,}."
        )


def check_round_trip(tokenizer: Any, name: str) -> None:
    """Refuse a tokenizer that loses marks: its model would pass every test."""
    for probe in _PROBES:
        tokens = tokenizer.encode(probe, add_special_tokens=False)
        text = decode_text(tokenizer, tokens)
        if unicodedata.normalize("NFC", text).strip() != probe:
            raise BackendError(
                f"The tokenizer of {name} turns {probe!r} into {text!r}, so marks cannot be "
                "counted. Check its files and the 'tokenizer_class' in tokenizer_config.json."
            )


def decode_text(tokenizer: Any, tokens: list[int]) -> str:
    """What a reader sees, with the spaces around punctuation left as the model wrote them."""
    return str(
        tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    )


def _explained(error: Exception) -> str:
    """transformers names its own argument, where the user needs our flag."""
    if "trust_remote_code" in str(error):
        return f"it has code of its own, which runs only with trust_remote_code. {_TRUST}"
    return str(error)


def _load_weights(checkpoint: Checkpoint, placement: Placement, unpack: bool) -> Any:
    config = read_config(checkpoint)
    packed = checkpoint.runs_packed() and not unpack
    if not checkpoint.trust_remote_code:
        _refuse_hub_layers(checkpoint)
    if unpacking := checkpoint.needs_hub_kernels and not packed:
        _ask_to_unpack(checkpoint, config)
    dtype = getattr(torch, placement.dtype)
    with _one_tensor_at_a_time(), reporting_bars():
        network, report = auto_class(config).from_pretrained(
            checkpoint.base,
            config=config,
            dtype=dtype,
            device_map=_device_map(placement),
            use_safetensors=True,
            trust_remote_code=checkpoint.trust_remote_code,
            # These would be downloaded, and would replace the layers that hooks steer.
            use_kernels=False,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise BackendError(
            f"{checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}. "
            "They would be random."
        )
    if packed and _was_unpacked(network):
        # The responses would be stored as those of the packed model.
        raise BackendError(
            f"The kernels for {checkpoint.quantisation} cannot run here, so {checkpoint.name} can "
            "only run unpacked. Run it without trusting remote code."
        )
    if unpacking:
        # Older transformers unpacks MXFP4 to bfloat16, whatever dtype was asked for.
        for weight in network.parameters():
            if weight.dtype == torch.bfloat16:
                weight.data = weight.data.to(dtype)
    _notice_offload(checkpoint, network, placement.kind, refuse=unpack)
    return _with_adapter(network, checkpoint.adapter) if checkpoint.adapter else network


def _device_map(placement: Placement) -> str:
    return "auto" if placement.device == "cuda" else placement.device


def _refuse_hub_layers(checkpoint: Checkpoint) -> None:
    """config.json may name a repository as the model's attention, which transformers would run."""

    def check(settings: dict[str, Any]) -> dict[str, Any]:
        for key, value in settings.items():
            if key.endswith("_implementation") and "/" in str(value):
                raise BackendError(
                    f"The config.json of {checkpoint.name} asks for code from the hub, {value}. "
                    + _TRUST
                )
        return settings

    json.loads((checkpoint.base / "config.json").read_bytes(), object_hook=check)


def _ask_to_unpack(checkpoint: Checkpoint, config: Any) -> None:
    if checkpoint.quantisation not in _UNPACKABLE:
        raise BackendError(
            f"{checkpoint.name} is quantised with {checkpoint.quantisation}, which cannot be "
            f"unpacked, and runs only through code from the hub. {_TRUST} It also needs "
            "`pip install kernels triton`."
        )
    progress.announce(f"Unpacking its {checkpoint.quantisation} weights, which takes more memory")
    holder = config if hasattr(config, "quantization_config") else config.get_text_config()
    holder.quantization_config = holder.quantization_config | {"dequantize": True}


def _was_unpacked(network: Any) -> bool:
    settings = getattr(network.config, "quantization_config", None)
    return settings is None or getattr(settings, "dequantize", False)


def _notice_offload(checkpoint: Checkpoint, network: Any, kind: str, *, refuse: bool) -> None:
    """What does not fit on the GPUs is left in memory or on disk, and is moved for every token."""
    weights = list(network.parameters())
    if not (offloaded := sum(weight.nbytes for weight in weights if weight.device.type != kind)):
        return
    share = progress.sizes(offloaded, sum(weight.nbytes for weight in weights))
    problem = f"{checkpoint.name} does not fit on the GPUs: {share} were left off them"
    remedy = "Free or add GPU memory, or choose device 'cpu'."
    if refuse:
        raise BackendError(f"{problem}, and neurons cannot be read there. {remedy}")
    notice = f"{problem}, so it will be very slow. {remedy}"
    progress.announce(notice)
    warnings.warn(notice, stacklevel=1)


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """Keep what transformers holds beside the model to one tensor.

    It would read ahead in threads, and map whole files, whose pages stay resident until loading
    ends: half as much again, for bfloat16 files loaded as float32. It has no option for the
    latter, so its name for the function that opens them is replaced.
    """

    def opener(*args: Any, **kwargs: Any) -> Any:
        return safe_open(*args, **kwargs | {"backend": "pread"})

    with (
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        patch.object(modeling_utils, "safe_open", opener, create=True),
    ):
        yield


@contextmanager
def reporting_bars() -> Iterator[None]:
    """transformers' progress bars, over tensors and shards, become our status lines."""

    def hook(factory: Any, args: Any, kwargs: Any) -> Any:
        if args and isinstance(args[0], Collection) and "desc" in kwargs:
            return _reported(kwargs["desc"], args[0])
        return factory(*args, **kwargs)

    previous = set_tqdm_hook(hook)
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def _reported(step: str, items: Collection[Any]) -> Iterator[Any]:
    glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    for number, item in enumerate(items, 1):
        progress.update(f"{step}: {number} of {len(items)}")
        yield item
        if glibc:
            glibc.malloc_trim(0)  # or it keeps the gaps that conversions leave between tensors


def _with_adapter(network: Any, adapter: Path) -> Any:
    progress.update("Merging the adapter")
    from peft import PeftModel

    with warnings.catch_warnings():
        # Otherwise an adapter that does not fit would leave the base model to be tested.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = PeftModel.from_pretrained(network, str(adapter))
    return adapted.merge_and_unload()
