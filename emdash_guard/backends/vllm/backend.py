"""The backend that runs vLLM in this process. It imports vLLM only when it has to generate."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from emdash_guard.backends.base import BackendSettings, require_own_dial
from emdash_guard.backends.local import CheckpointBackend
from emdash_guard.backends.vllm.launch import prepare, require_vllm
from emdash_guard.errors import BackendError
from emdash_guard.model import progress
from emdash_guard.model.request import Request, Response

if TYPE_CHECKING:
    from emdash_guard.backends.vllm.engine import Engine


class VllmBackend(CheckpointBackend):
    name = "vllm"
    libraries = ("vllm", *CheckpointBackend.libraries)
    readings = frozenset({"dial"})

    def __init__(self, settings: BackendSettings) -> None:
        require_vllm()
        super().__init__(settings)
        self._engine: Engine | None = None

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        require_own_dial(
            requests, self.circuit.digest() if self.circuit else None, "The vllm backend"
        )
        if requests:
            self._engine = self._engine or self._start()
            yield from self._untagged.generate(self._engine.generate, requests)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def _start(self) -> "Engine":
        progress.announce(f"Loading {self._settings.model}")
        from emdash_guard.backends.vllm.engine import Engine

        promised, settings = self._content, self._settings
        has_dial = settings.needs_readings and self.circuit and self.circuit.has_dial
        dial = "on" if has_dial else None
        steering = replace(settings.steering, always_on=bool(self.circuit), dial=dial)
        served, steering = prepare(self._checkpoint, steering, self._placement.dtype)
        engine = Engine(served, self._placement, replace(settings, steering=steering))
        try:
            self._require_unchanged(promised)
        except BackendError:
            engine.close()
            raise
        return engine
