"""The backends that run a model in this process: from a checkpoint, or one already in memory.

torch is imported only when something must be generated, so that a cached run starts quickly.
"""

import gc
import re
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from emdash_guard import __version__
from emdash_guard.backends import migration
from emdash_guard.backends.base import GENERATION_VERSION, Backend, BackendSettings
from emdash_guard.backends.untagged import UntaggedReasoning
from emdash_guard.errors import BackendError, InputError
from emdash_guard.model import progress
from emdash_guard.model.checkpoint import Checkpoint, find_checkpoint
from emdash_guard.model.digests import digest
from emdash_guard.model.placement import place
from emdash_guard.model.request import Request, Response
from emdash_guard.steering.guard.modes import RULES
from emdash_guard.steering.steering import UNSTEERED, Steering

if TYPE_CHECKING:
    from emdash_guard.model.decoding import Observer
    from emdash_guard.steering.decoding import SteeredDecoder

_FULL_BATCH = 128


class CheckpointBackend(Backend):
    """What the transformers and vLLM backends share, since both load a checkpoint's files."""

    libraries: tuple[str, ...] = ("torch", "transformers", "tokenizers", "peft")
    """The libraries whose version can change a response."""

    def __init__(self, settings: BackendSettings) -> None:
        settings.steering.require_own_circuit()
        self.circuit = settings.steering.circuit
        self._settings = settings
        self._placement = place(settings.device, settings.dtype)
        self._fingerprint: str | None = None
        self._is_adapter = False
        self._reasoning_switch: bool | None = None
        self.notes: list[str] = []
        """What the run's summary should say about the backend."""
        self.full_batch = settings.batch_size or _FULL_BATCH

    def identity(self) -> str:
        return _identity(self.model_key(), self._settings.steering)

    def former_scopes(self) -> list[str]:
        return migration.local_scopes(self.model_key(), self._settings.steering)

    def model_key(self) -> dict[str, Any]:
        """Everything about the model, and how it is run, that can change a response."""
        return {
            "backend": self.name,
            "files": self._content,
            "device": self._placement.kind,
            "dtype": self._placement.dtype,
            "weights": self._weight_form().get("weights"),
            "trust_remote_code": self._settings.trust_remote_code,
            "versions": self._versions,
        }

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.name,
            "model": self._settings.model,
            "fingerprint": self._fingerprint,
            **({"adapter": True} if self._is_adapter else {}),
            "device": self._placement.device,
            "dtype": self._placement.dtype,
            "batch_size": self._settings.batch_size,
            "circuit": self.circuit and self.circuit.digest(),
            "guard": self._settings.steering.guard,
            **({"words": words} if (words := self._settings.steering.words_digest) else {}),
            "reasoning_switch": self._reasoning_switch,
            "versions": {"emdash-guard": __version__, **self._versions},
            **({"notes": self.notes} if self.notes else {}),
        }

    def _weight_form(self) -> dict[str, str]:
        """How quantised weights are run, where the backend has a choice."""
        return {}

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        settings = self._settings
        return find_checkpoint(settings.model, trust_remote_code=settings.trust_remote_code)

    @cached_property
    def _untagged(self) -> UntaggedReasoning:
        return UntaggedReasoning(self._tokenizer_files("tokenizer*.json"))

    @cached_property
    def _content(self) -> str:
        # These are kept so that `describe` never downloads, and still works after a failure.
        self._fingerprint = self._checkpoint.fingerprint()
        self._is_adapter = self._checkpoint.adapter is not None
        content = self._checkpoint.content_digest()
        self._reasoning_switch = _has_reasoning_switch(
            self._tokenizer_files("tokenizer_config.json")
        )
        return content

    def _tokenizer_files(self, pattern: str) -> bytes:
        """The chat template, together with the tokenizer's files that match `pattern`."""
        folder = self._checkpoint.tokenizer
        files = [*folder.glob("chat_template.*"), *folder.glob(pattern)]
        return b"\n".join(file.read_bytes() for file in files)

    @cached_property
    def _versions(self) -> dict[str, str]:
        return _versions(self.libraries)

    def _require_unchanged(self, expected: str) -> None:
        """Responses are cached under the digest that the files had before the model loaded."""
        if self._checkpoint.content_digest() != expected:
            raise BackendError(
                f"The files of {self._settings.model} changed during this run. "
                "Run it again once they are fully written."
            )


def _identity(model: dict[str, Any], steering: Steering) -> str:
    steered: dict[str, Any] = {}
    if circuit := steering.circuit:
        # A cached run never checks that the circuit fits, so what that check reads is included.
        fit = circuit.model_dump(include={"model", "shape", "fingerprint"}, exclude_none=True)
        steered["circuit"] = [circuit.digest(), steering.strength, fit, steering.other_weights]
    if steering.lora:
        steered["lora"] = [steering.lora.digest(), steering.strength]
    if steering.guards:
        steered["guard"] = [steering.guard, RULES, steering.words_digest]
    return digest([GENERATION_VERSION, model, steered])


def _has_reasoning_switch(template: bytes) -> bool:
    """Whether the chat template takes an argument that turns reasoning down or off."""
    return bool(re.search(b"enable_thinking|reasoning_effort", template))


class TransformersBackend(CheckpointBackend):
    name = "transformers"
    readings = frozenset({"expected", "dial", "separation"})

    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._decoder: SteeredDecoder | None = None
        self._unpack = bool(settings.steering.edit) or settings.needs_readings

    def describe(self) -> dict[str, Any]:
        # Running out of memory lowers the batch size.
        in_use = {"batch_size": self._decoder.decoder.batch_size} if self._decoder else {}
        # With no fingerprint, the files may not have been found.
        return super().describe() | in_use | (self._weight_form() if self._fingerprint else {})

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        if not requests:
            return
        self._decoder = self._decoder or self._load()
        yield from self._untagged.generate(self._decoder.generate, requests)

    def close(self) -> None:
        if self._decoder is not None:
            import torch

            self._decoder = None
            gc.collect()
            torch.cuda.empty_cache()

    def _weight_form(self) -> dict[str, str]:
        if not self._checkpoint.needs_hub_kernels:
            return {}
        packed = self._checkpoint.runs_packed() and not self._unpack
        return {"weights": "packed" if packed else "unpacked"}

    def _load(self) -> "SteeredDecoder":
        expected = self._content
        progress.announce(f"Loading {self._settings.model}")
        from emdash_guard.model.decoding import Decoder
        from emdash_guard.model.loading import load_model
        from emdash_guard.steering.circuit import require_steerable
        from emdash_guard.steering.decoding import SteeredDecoder

        steering = self._settings.steering
        if self.circuit:
            require_steerable(self.circuit, self._checkpoint, other_weights=steering.other_weights)
        loaded = load_model(
            self._checkpoint,
            device=self._placement.device,
            dtype=self._placement.dtype,
            unpack=self._unpack,
        )
        self._require_unchanged(expected)
        return SteeredDecoder(Decoder(loaded, self._settings.batch_size), steering)


def loaded_backend(model: Any, tokenizer: Any, *, batch_size: int | None = None) -> Backend:
    """A backend for a transformers or PEFT model in memory, even one in the middle of training.

    The model and the tokenizer are left exactly as they were. No response is cached on disk,
    since the weights may have changed by the next call.
    """
    from emdash_guard.model.decoding import Decoder
    from emdash_guard.model.loading import borrow_model
    from emdash_guard.steering.decoding import SteeredDecoder

    if batch_size is not None and batch_size < 1:
        raise InputError(f"The batch size must be above 0, not {batch_size}.")
    decoder = Decoder(borrow_model(model, tokenizer), batch_size)
    return LoadedBackend(SteeredDecoder(decoder, UNSTEERED))


class LoadedBackend(Backend):
    """Generates from a model that its caller loaded, and goes on using."""

    name = TransformersBackend.name
    readings = TransformersBackend.readings

    def __init__(self, decoder: "SteeredDecoder") -> None:
        self._decoder = decoder
        self._loaded = decoder.decoder.loaded
        self._untagged = UntaggedReasoning(tokenizer_text(self._loaded.tokenizer))
        self.full_batch = decoder.decoder.batch_size or _FULL_BATCH

    def identity(self) -> str | None:
        return None

    def describe(self) -> dict[str, Any]:
        model, template = self._loaded.model, str(self._loaded.tokenizer.chat_template)
        return {
            "backend": self.name,
            # The bare name would point later commands at files whose weights may be different.
            "model": f"{model.name_or_path or model.config.model_type} (in memory)",
            "fingerprint": None,
            "device": str(model.device),
            "dtype": str(model.dtype).removeprefix("torch."),
            "batch_size": self._decoder.decoder.batch_size,
            "circuit": None,
            "guard": None,
            "reasoning_switch": _has_reasoning_switch(template.encode()),
            "versions": {"emdash-guard": __version__, **_versions(TransformersBackend.libraries)},
        }

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        from emdash_guard.model.loading import left_unchanged

        with left_unchanged(self._loaded.model):
            yield from self._untagged.generate(self._decoder.generate, requests)


class StudiedBackend(LoadedBackend):
    """A checkpoint that mining has loaded. It shares its cached responses with the gate.

    `files` is the backend with which the gate would run the checkpoint. Without it, nothing is
    cached on disk.
    """

    def __init__(self, decoder: "SteeredDecoder", files: CheckpointBackend | None) -> None:
        super().__init__(decoder)
        self._model_key = files.model_key() if files else None

    def with_steering(
        self, steering: Steering, watchers: "Sequence[Callable[[], Observer]]" = ()
    ) -> "StudiedBackend":
        circuit, other = steering.circuit, copy(self)
        # A gate run must not find these responses unless it would accept the circuit too.
        is_foreign = circuit is not None and circuit.fingerprint != self._loaded.fingerprint
        steering = replace(steering, other_weights=is_foreign)
        other._decoder = self._decoder.with_steering(steering, watchers)
        return other

    def identity(self) -> str | None:
        return _identity(self._model_key, self._decoder.steering) if self._model_key else None

    def former_scopes(self) -> list[str]:
        key = self._model_key
        return migration.mining_scopes(key, self._decoder.steering) if key else []

    def can_reuse(self, response: Response) -> bool:
        """A replay can measure missing probabilities, but cannot repeat what the guard did."""
        if self._decoder.steering.guards:
            recorded = response.probabilities
            return recorded is not None and recorded.keys() >= set(self._decoder.tracked or ())
        return response.token_ids is not None

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        return self._untagged.generate(self._decoder.generate, requests)


def tokenizer_text(tokenizer: Any) -> bytes:
    """A loaded tokenizer's chat template and vocabulary, to search for tags."""
    return "\n".join([str(tokenizer.chat_template), *tokenizer.get_vocab()]).encode()


def _versions(libraries: Sequence[str]) -> dict[str, str]:
    return {name: version(name) for name in libraries}
