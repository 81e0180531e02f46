"""vLLM in process. It is imported only when something must be generated."""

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
from emdash_guard.backends.vllm.launch import prepare, require_vllm
from emdash_guard.backends.vllm.steering import ServedSteering, guard_mode
from emdash_guard.errors import BackendError
from emdash_guard.steering.circuit import load_circuit

if TYPE_CHECKING:
    from emdash_guard.backends.vllm.engine import Engine


class VllmBackend(Backend):
    name = "vllm"

    def __init__(self, settings: BackendSettings) -> None:
        require_vllm()
        self._settings = settings
        self._placement = place(dtype=settings.dtype)
        self.circuit = None if settings.circuit is None else load_circuit(settings.circuit)
        self._guard = guard_mode(settings.guard or "off")
        self._engine: Engine | None = None
        self._fingerprint: str | None = None

    def identity(self) -> str:
        settings, placement = self._settings, self._placement
        # With all that the fit check rests on, since a cached run never reaches that check.
        circuit = self.circuit and self.circuit.model_dump(exclude={"evidence", "dial"})
        how = [placement.kind, placement.dtype, settings.trust_remote_code, self._versions]
        return digest([self.name, self._content, how, circuit, settings.other_weights, self._guard])

    def describe(self) -> dict[str, Any]:
        return {
            "backend": self.name,
            "model": self._settings.model,
            "fingerprint": self._fingerprint,
            "device": self._placement.device,
            "dtype": self._placement.dtype,
            "batch_size": self._settings.batch_size,
            "circuit": self.circuit and self.circuit.digest(),
            "guard": self._guard,
            "versions": self._versions,
        }

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        if requests:
            self._engine = self._engine or self._start()
            yield from self._engine.generate(requests)

    def close(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        settings = self._settings
        return find_checkpoint(settings.model, trust_remote_code=settings.trust_remote_code)

    @cached_property
    def _content(self) -> str:
        self._fingerprint = self._checkpoint.fingerprint()
        return self._checkpoint.content_digest()

    @cached_property
    def _versions(self) -> dict[str, str]:
        libraries = ("vllm", "torch", "transformers", "tokenizers", "peft")
        return {"emdash-guard": __version__, **{name: version(name) for name in libraries}}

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
        if self._checkpoint.content_digest() != promised:
            engine.close()
            raise BackendError(f"The files of {settings.model} changed while they were loading.")
        return engine
