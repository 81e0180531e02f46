"""The server's status: a report of the steering that its workers really applied."""

from collections.abc import Sequence
from typing import Any

from emdash_guard import __version__
from emdash_guard.backends.vllm.launch import vllm_version
from emdash_guard.errors import SteeringError
from emdash_guard.steering.guard.modes import MODES
from emdash_guard.steering.steering import Steering


class WorkerStatus:
    """vLLM mixes this into each worker, so that the front end can call its method."""

    model_runner: Any
    rank: int

    def emdash_status(self) -> dict[str, Any]:
        return {"rank": self.rank, **self.model_runner.model_state.emdash_applied()}


def status(
    steering: Steering,
    workers: list[dict[str, Any]],
    takes_back: bool = True,
    models: Sequence[str] = (),
    adapters: Sequence[str] = (),
) -> dict[str, Any]:
    """The body of the status route. Raises if the workers lack a neuron, the guard or an adapter.

    `models` are the names under which the weights are served, and `adapters` the other names.
    """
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
        "versions": {"emdash-guard": __version__, "vllm": vllm_version()},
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
        "adapters": _adapters(workers, models, adapters),
        "workers": workers,
    }


def _adapters(
    workers: list[dict[str, Any]], models: Sequence[str], adapters: Sequence[str]
) -> dict[str, Any]:
    merged = workers[0].get("merged_adapter")
    found = {name: {"digest": merged, "in_weights": True} for name in models if merged}
    for name in adapters:
        digests = {worker.get("adapters", {}).get(name) for worker in workers}
        if len(digests) > 1 or None in digests:
            raise SteeringError(f"The workers have not all loaded the same adapter '{name}'.")
        found[name] = {"digest": digests.pop(), "in_weights": False}
    return found
