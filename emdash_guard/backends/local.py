"""The transformers backend. torch is imported only when something must be generated."""

import gc
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.in_process import InProcessBackend
from emdash_guard.model import progress
from emdash_guard.model.exchange import Request, Response

if TYPE_CHECKING:
    from emdash_guard.steering.decoding import SteeredDecoder


class TransformersBackend(InProcessBackend):
    name = "transformers"
    readings = frozenset({"expected", "dial", "separation"})

    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._decoder: SteeredDecoder | None = None
        self._unpack = bool(self.circuit) or settings.needs_readings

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
        promised = self._content
        progress.announce(f"Loading {self._settings.model}")
        from emdash_guard.model.decoding import Decoder
        from emdash_guard.model.loading import load_model
        from emdash_guard.steering.decoding import SteeredDecoder
        from emdash_guard.steering.fit import require_steerable

        steering = self._settings.steering
        if self.circuit:
            require_steerable(self.circuit, self._checkpoint, other_weights=steering.other_weights)
        loaded = load_model(
            self._checkpoint,
            device=self._placement.device,
            dtype=self._placement.dtype,
            unpack=self._unpack,
        )
        self._require_unchanged(promised)
        return SteeredDecoder(Decoder(loaded, self._settings.batch_size), steering)
