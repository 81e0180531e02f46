"""The server's status: a report of the steering that its workers really applied."""

from importlib.metadata import version
from typing import Any

from emdash_guard import __version__
from emdash_guard.errors import SteeringError
from emdash_guard.steering.guard.modes import MODES
from emdash_guard.steering.steering import Steering


class WorkerStatus:
    """vLLM mixes this into each worker, so that the front end can call its method."""

    model_runner: Any
    rank: int

    def emdash_status(self) -> dict[str, Any]:
        return {"rank": self.rank, **self.model_runner.model_state.applied()}


def status(
    steering: Steering, workers: list[dict[str, Any]], takes_back: bool = True
) -> dict[str, Any]:
    """The body of the status route. Raises if a neuron or the guard is missing from the workers."""
    circuit = None
    if steering.circuit:
        wanted = [str(neuron) for neuron in steering.circuit.addresses]
        applied = {neuron for worker in workers for neuron in worker["neurons"]}
        if missing := [neuron for neuron in wanted if neuron not in applied]:
            raise SteeringError(f"No worker steers {', '.join(missing)}.")
        circuit = {
            "digest": steering.circuit.digest(),
            "fingerprint": steering.circuit.fingerprint,
            "neurons": wanted,
            "always_on": steering.always_on,
        }
    if not any(worker["guard"] for worker in workers):
        raise SteeringError("No worker runs the guard.")
    return {
        "format": 1,
        "versions": {"emdash-guard": __version__, "vllm": version("vllm")},
        "circuit": circuit,
        "guard": {
            "default": steering.guard or "off",
            "modes": list(MODES),
            "takes_back": takes_back,
        },
        "words": steering.words_digest
        and {
            "digest": steering.words_digest,
            "markers": [marker.name for marker in steering.words],
        },
        "dial": bool(steering.dial),
        "workers": workers,
    }
