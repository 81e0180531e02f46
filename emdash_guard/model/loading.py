"""Loading a model and its tokenizer, and refusing those that would measure wrongly."""

import unicodedata
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.quantization_config import Mxfp4Config

from emdash_guard.errors import BackendError, EmdashError, InputError, RequestError
from emdash_guard.model.checkpoint import Checkpoint, find_checkpoint
from emdash_guard.model.cpu_linear import use_onednn
from emdash_guard.model.digests import digest
from emdash_guard.model.placement import Placement, place
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.fit import check_steerable
from emdash_guard.steering.shape import shape_of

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

    `unpack` expands MXFP4 experts, whose packed form has no neurons to read or steer.
    """
    placement = place(device, dtype)
    if isinstance(model, str):
        model = find_checkpoint(model, trust_remote_code=trust_remote_code)
    trust_remote_code = model.trust_remote_code
    if placement.kind == "cuda" and not torch.cuda.is_available():
        raise BackendError("torch cannot use a GPU here. Check the driver, or choose device 'cpu'.")
    try:
        tokenizer = load_tokenizer(model)
        network = _load_weights(model, placement, trust_remote_code, unpack)
    except EmdashError:
        raise
    except Exception as error:  # damaged files surface as almost any type
        raise BackendError(f"Cannot load {model.name}: {error}") from error
    if placement == Placement("cpu", "float32"):
        use_onednn(network)
    return LoadedModel(network.eval(), tokenizer, model.fingerprint(), model.names)


def read_config(checkpoint: Checkpoint) -> Any:
    try:
        return AutoConfig.from_pretrained(
            checkpoint.base, trust_remote_code=checkpoint.trust_remote_code
        )
    except Exception as error:  # a damaged configuration surfaces as almost any type
        raise InputError(f"Cannot read the configuration of {checkpoint.name}: {error}") from error


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Always transformers' own kind. mistral_common's has no chat template or added tokens."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            checkpoint.tokenizer,
            trust_remote_code=checkpoint.trust_remote_code,
            mistral_format=False,
        )
    except Exception as error:  # damaged files surface as almost any type
        raise BackendError(f"Cannot load the tokenizer of {checkpoint.name}: {error}") from error
    check_round_trip(tokenizer, checkpoint.name)
    return tokenizer


def require_steerable(circuit: Circuit, checkpoint: Checkpoint, *, other_weights: bool) -> None:
    """Checked from the files alone, so that a circuit that does not fit costs no load."""
    shape, fingerprint = shape_of(read_config(checkpoint)), checkpoint.fingerprint()
    check_steerable(circuit, shape, checkpoint.names, fingerprint, other_weights=other_weights)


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


def _load_weights(
    checkpoint: Checkpoint, placement: Placement, trust_remote_code: bool, unpack: bool
) -> Any:
    unpacking = unpack and checkpoint.is_mxfp4
    with_report: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.base,
        dtype=getattr(torch, placement.dtype),
        device_map="auto" if placement.device == "cuda" else placement.device,
        use_safetensors=True,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        **({"quantization_config": Mxfp4Config(dequantize=True)} if unpacking else {}),
    )
    network, report = with_report
    if missing := sorted(report["missing_keys"]):
        raise BackendError(
            f"{checkpoint.name} lacks {len(missing)} of its weights, such as {missing[0]}. "
            "They would be random."
        )
    if checkpoint.adapter is None:
        return network
    from peft import PeftModel

    with warnings.catch_warnings():
        # Otherwise an adapter that does not fit would leave the base model to be tested.
        warnings.filterwarnings("error", message=".*missing adapter keys")
        adapted = PeftModel.from_pretrained(network, str(checkpoint.adapter))
    return adapted.merge_and_unload()
