"""vLLM in process. It is imported only when something must be generated."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.in_process import InProcessBackend
from emdash_guard.backends.vllm.launch import prepare, require_vllm
from emdash_guard.backends.vllm.steering import ServedSteering
from emdash_guard.errors import BackendError
from emdash_guard.model.exchange import Request, Response

if TYPE_CHECKING:
    from emdash_guard.backends.vllm.engine import Engine


class VllmBackend(InProcessBackend):
    name = "vllm"
    libraries = ("vllm", *InProcessBackend.libraries)

    def __init__(self, settings: BackendSettings) -> None:
        require_vllm()
        super().__init__(settings)
        self._engine: Engine | None = None

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        if requests:
            self._engine = self._engine or self._start()
            yield from self._engine.generate(requests)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def _start(self) -> "Engine":
        from emdash_guard.backends.vllm.engine import Engine

        promised, settings = self._content, self._settings
        served, circuit = prepare(
            self._checkpoint,
            self.circuit,
            self._placement.dtype,
            other_weights=settings.other_weights,
        )
        steering = None
        if circuit or self._guard:
            steering = ServedSteering(circuit=circuit, always_on=bool(circuit), guard=self._guard)
        engine = Engine(served, steering, self._placement, settings)
        try:
            self._require_unchanged(promised)
        except BackendError:
            engine.close()
            raise
        return engine
