"""The transformers backend. torch is imported only when something must be generated."""

import gc
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from emdash_guard import __version__
from emdash_guard.backends.base import Backend, BackendSettings
from emdash_guard.backends.checkpoint import Checkpoint, find_checkpoint
from emdash_guard.backends.digests import digest
from emdash_guard.backends.exchange import Request, Response
from emdash_guard.backends.local.placement import place
from emdash_guard.errors import BackendError
from emdash_guard.steering.circuit import load_circuit
from emdash_guard.steering.guard.modes import check_mode

if TYPE_CHECKING:
    from emdash_guard.backends.local.steered import SteeredDecoder


class TransformersBackend(Backend):
    name = "transformers"
    readings = frozenset({"expected", "dial", "separation"})

    def __init__(self, settings: BackendSettings) -> None:
        self._settings = settings
        self._placement = place(settings.device, settings.dtype)
        self.circuit = load_circuit(settings.circuit) if settings.circuit is not None else None
        self._guard = None if settings.guard in (None, "off") else check_mode(settings.guard)
        self._decoder: SteeredDecoder | None = None
        self._unpacked = False
        self._fingerprint: str | None = None

    @cached_property
    def checkpoint(self) -> Checkpoint:
        trusted = self._settings.trust_remote_code
        return find_checkpoint(self._settings.model, trust_remote_code=trusted)

    def identity(self) -> str:
        placement, trusted = self._placement, self._settings.trust_remote_code
        # With all that the fit check rests on, since a cached run never reaches that check.
        circuit = self.circuit and self.circuit.model_dump(exclude={"evidence", "dial"})
        steering = [circuit, self._settings.other_weights, self._guard]
        return digest(
            [self._content, placement.kind, placement.dtype, trusted, self._versions, steering]
        )

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.name,
            "model": self._settings.model,
            "fingerprint": self._fingerprint,
            "device": self._placement.device,
            "dtype": self._placement.dtype,
            "batch_size": self._decoder.decoder.batch_size
            if self._decoder
            else self._settings.batch_size,
            "circuit": self.circuit and self.circuit.digest(),
            "guard": self._guard,
            "versions": self._versions,
        }

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        if not requests:
            return
        needs_neurons = self.circuit or any(request.dial for request in requests)
        if needs_neurons and not self._unpacked and self.checkpoint.is_mxfp4:
            self.close()
            self._unpacked = True
        self._decoder = self._decoder or self._load()
        yield from self._decoder.generate(requests)

    def close(self) -> None:
        if self._decoder is not None:
            import torch

            self._decoder = None
            gc.collect()
            torch.cuda.empty_cache()

    @cached_property
    def _content(self) -> str:
        # Noted here so that `describe` never fetches, and still works after a failure.
        self._fingerprint = self.checkpoint.fingerprint()
        return self.checkpoint.content_digest()

    @cached_property
    def _versions(self) -> dict[str, str]:
        libraries = ("torch", "transformers", "tokenizers", "peft")
        return {"emdash-guard": __version__, **{name: version(name) for name in libraries}}

    def _load(self) -> "SteeredDecoder":
        promised = self._content
        from emdash_guard.backends.local.decoding import Decoder
        from emdash_guard.backends.local.loading import load_model, require_steerable
        from emdash_guard.backends.local.steered import SteeredDecoder

        if self.circuit:
            other_weights = self._settings.other_weights
            require_steerable(self.circuit, self.checkpoint, other_weights=other_weights)
        loaded = load_model(
            self.checkpoint,
            device=self._placement.device,
            dtype=self._placement.dtype,
            trust_remote_code=self._settings.trust_remote_code,
            unpack=self._unpacked,
        )
        if self.checkpoint.content_digest() != promised:
            raise BackendError(
                f"The files of {self._settings.model} changed during this run. "
                "Run it again once they are fully written."
            )
        return SteeredDecoder(Decoder(loaded, self._settings.batch_size), self.circuit, self._guard)
