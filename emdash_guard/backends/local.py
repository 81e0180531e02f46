"""The transformers backend. torch is imported only when something must be generated."""

import gc
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.in_process import InProcessBackend
from emdash_guard.model.exchange import Request, Response

if TYPE_CHECKING:
    from emdash_guard.steering.decoding import SteeredDecoder


class TransformersBackend(InProcessBackend):
    name = "transformers"
    readings = frozenset({"expected", "dial", "separation"})

    def __init__(self, settings: BackendSettings) -> None:
        super().__init__(settings)
        self._decoder: SteeredDecoder | None = None
        self._unpacked = False

    def describe(self) -> dict[str, Any]:
        # Running out of memory lowers the batch size.
        in_use = {"batch_size": self._decoder.decoder.batch_size} if self._decoder else {}
        return super().describe() | in_use

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        if not requests:
            return
        needs_neurons = self.circuit or any(request.dial for request in requests)
        if needs_neurons and not self._unpacked and self._checkpoint.is_mxfp4:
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

    def _load(self) -> "SteeredDecoder":
        promised = self._content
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
            trust_remote_code=self._settings.trust_remote_code,
            unpack=self._unpacked,
        )
        self._require_unchanged(promised)
        return SteeredDecoder(Decoder(loaded, self._settings.batch_size), steering)
