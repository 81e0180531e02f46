"""Loading a model and its tokenizer, and refusing those that would give wrong measurements."""

import ctypes
import json
import os
import platform
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import (
    AutoConfig,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    modeling_utils,
)
from transformers.utils.logging import set_tqdm_hook

from emdash_guard.errors import BackendError, InputError, RequestError
from emdash_guard.model import progress
from emdash_guard.model.checkpoint import Checkpoint, find_checkpoint
from emdash_guard.model.digests import digest
from emdash_guard.model.layout import auto_class
from emdash_guard.model.onednn import use_onednn
from emdash_guard.model.placement import Placement, place

_NO_READ_AHEAD = "HF_DEACTIVATE_ASYNC_LOAD"
_UNPACKABLE = ("mxfp4", "fp8", "mxfp8", "metal")
_TRUST = "If you trust it, add --trust-remote-code (--emdash-trust-remote-code in pytest)."
_PROBES = ("a—b c", "a – b", "a―b", "a -- b - c", "a: b; c", "a\n- b\n# c **d**")


@dataclass(frozen=True)
class LoadedModel:
    """A causal language model and its tokenizer."""

    model: Any
    tokenizer: Any
    fingerprint: str
    """A digest of the weight files, the adapter's included. It is empty for a borrowed model."""
    names: tuple[str, ...] = ()
    """What a circuit file may call this model."""

    @property
    def context(self) -> int | None:
        """The most tokens that a prompt and its response may have together."""
        config = self.model.config.get_text_config(decoder=True)
        return getattr(config, "max_position_embeddings", None)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())


def load_model(
    model: str | Checkpoint,
    *,
    device: str = "auto",
    dtype: str = "auto",
    trust_remote_code: bool = False,
    unpack: bool = False,
) -> LoadedModel:
    """Load the model that `--model` names, in evaluation mode and with any adapter merged into it.

    `trust_remote_code` applies only to a name, since a checkpoint carries its own. Pass `unpack` to
    read or steer neurons, which packed MXFP4 or FP8 weights would hide.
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


def borrow_model(model: Any, tokenizer: Any) -> LoadedModel:
    """Use a model that the caller loaded. Run it only inside `left_unchanged`."""
    # PEFT, torch.compile and DistributedDataParallel each wrap the transformers model.
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    network = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if network is None or not network.can_generate() or network.config.is_encoder_decoder:
        raise InputError(
            f"The model must be a causal language model, and this is a {type(model).__name__}. "
            "Load it with AutoModelForCausalLM."
        )
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(
            f"A loaded model needs its tokenizer, and this is a {type(tokenizer).__name__}. "
            "Load it with AutoTokenizer."
        )
    for wrapper in modules[: modules.index(network)]:
        _require_adapter_in_layers(wrapper)
    # Every call of a fast tokenizer resets its padding and truncation.
    tokenizer, name = deepcopy(tokenizer), network.name_or_path
    check_round_trip(tokenizer, name or "this model")
    return LoadedModel(network, tokenizer, "", (name,) if name else ())


def _require_adapter_in_layers(wrapper: nn.Module) -> None:
    """Only the model inside the wrapper is run, so an adapter outside it would be left out."""
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner

    if not isinstance(wrapper, PeftModel):
        return
    config: Any = wrapper.active_peft_config
    # AdaLoRA's own forward pass only adds a term to the loss.
    has_own_pass = type(wrapper.base_model).forward is not BaseTuner.forward
    has_own_pass = has_own_pass and config.peft_type != "ADALORA"
    is_activated = getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or has_own_pass or is_activated:
        kind = "activated LoRA" if is_activated else config.peft_type.value
        raise InputError(
            f"This adapter ({kind}) works outside the model's layers, so it cannot be tested in "
            "memory. Serve the model, and test its endpoint."
        )


@contextmanager
def left_unchanged(model: nn.Module) -> Iterator[None]:
    """Run a model without dropout, and afterwards undo whatever running it changed.

    A forward pass may replace a buffer (dynamic RoPE does), set an attribute, add a hook or draw
    random numbers. A tensor made during inference would also break the next backward pass.
    """
    devices = {weight.device for weight in model.parameters()}
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([]))
        for device in (one for one in devices if one.type not in ("cpu", "meta")):
            undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
        for module in model.modules():
            attributes = vars(module)
            # Buffers and hooks are kept in dicts. Offloading moves parameters, and tracks them.
            tables = [
                v for k, v in attributes.items() if isinstance(v, dict) and k != "_parameters"
            ]
            undo.callback(_restore, [(table, copy(table)) for table in (attributes, *tables)])
            # Some adapters override `eval` to merge their weights.
            module.training = False
        yield


def _restore(saved: Sequence[tuple[dict[Any, Any], dict[Any, Any]]]) -> None:
    for table, contents in saved:
        table.clear()
        table.update(contents)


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
    """Load transformers' own tokenizer. mistral_common's has no chat template or added tokens."""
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
    """A digest of the vocabulary without added tokens, which post-training often changes."""
    added = tokenizer.added_tokens_decoder
    pieces = tokenizer.get_vocab().items()
    return digest(sorted((token, piece) for piece, token in pieces if token not in added))


def require_room(loaded: LoadedModel, tokens: Sequence[int]) -> None:
    """Refuse tokens that the model cannot take. On a GPU they would break every later call."""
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
    """The error's message, with our flag in place of transformers' `trust_remote_code`."""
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
    if checkpoint.adapter is None:
        return network
    progress.update("Merging the adapter")
    adapted = attach_adapter(network, checkpoint.adapter)
    _unshare_weights(adapted)
    return adapted.merge_and_unload()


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

    It would read ahead in threads, and map whole files, whose pages stay in memory until loading
    ends. For bfloat16 files loaded as float32, that takes half as much memory again. No option
    stops the mapping, so the function that transformers opens files with is replaced. That is
    private, so pyproject.toml caps transformers at the newest version that the tests passed on.
    """

    def opener(*args: Any, **kwargs: Any) -> Any:
        return safe_open(*args, **kwargs | {"backend": "pread"})

    names, setting = vars(modeling_utils), os.environ.get(_NO_READ_AHEAD)
    own_opener, names["safe_open"] = names["safe_open"], opener
    os.environ[_NO_READ_AHEAD] = "1"
    try:
        yield
    finally:
        names["safe_open"] = own_opener
        if setting is None:
            del os.environ[_NO_READ_AHEAD]
        else:
            os.environ[_NO_READ_AHEAD] = setting


@contextmanager
def reporting_bars() -> Iterator[None]:
    """Show transformers' progress bars as our own status lines."""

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
            glibc.malloc_trim(0)  # give back the memory that converting the tensor freed


def attach_adapter(network: Any, adapter: Path) -> Any:
    """Add the adapter's layers to the model, without merging them. Returns PEFT's wrapper."""
    from peft import PeftModel

    with warnings.catch_warnings():
        # Otherwise an adapter that does not fit would leave the base model to be tested.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return PeftModel.from_pretrained(network, str(adapter))


def _unshare_weights(adapted: nn.Module) -> None:
    """Give each adapted layer its own weights, so that merging into it changes no other layer.

    An output head may share the embedding's weights, and repeated layers share all of theirs.
    """
    from peft.tuners.trainable_tokens import TrainableTokensLayer
    from peft.tuners.tuners_utils import BaseTunerLayer

    users = Counter(w.data_ptr() for _, w in adapted.named_parameters(remove_duplicate=False))
    for layer in adapted.modules():
        # PEFT means trained tokens to change both the embedding and the head.
        if isinstance(layer, BaseTunerLayer) and not isinstance(layer, TrainableTokensLayer):
            base = layer.get_base_layer()
            for name, weight in list(base.named_parameters(recurse=False)):
                if users[weight.data_ptr()] > 1 and not weight.is_meta:
                    setattr(base, name, nn.Parameter(weight.detach().clone(), requires_grad=False))
