"""Finding the responses that version 0.1.0 cached.

Its scopes and keys were made differently, and a digest cannot be converted. So when a response is
missing, its old scope and key are worked out here and looked up. Nothing is written to them.
Guarded responses are not looked for, since the guard's rules have changed since.
"""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.cache import ResponseCache
from emdash_guard.model.digests import digest, effective
from emdash_guard.model.request import Request, Response
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import UNSTEERED, Steering

_VERSION = "0.1.0"
_CIRCUIT_FORMATS = (1, 2)
_CIRCUIT_KEYS = ("model", "marker", "contrast", "shape", "fingerprint", "neurons")
_NEURON_KEYS = ("layer", "expert", "index", "clamp", "at_mark", "at_contrast", "push")
_SHAPE_KEYS = ("architecture", "layers", "hidden", "neurons", "experts")


def find_responses(
    cache: ResponseCache,
    scopes: Sequence[str],
    requests: Mapping[str, Request],
    *,
    has_one_mode: bool,
) -> dict[str, Response]:
    """The responses to `requests` that these old scopes hold, under the keys of `requests`.

    `has_one_mode` says that the model's reasoning cannot be turned up, down or off.
    """
    found: dict[str, Response] = {}
    for key, request in requests.items():
        old_keys = _keys(request, has_one_mode)
        stored = (old for scope in scopes for old in cache.get(scope, old_keys).values())
        if response := next(stored, None):
            found[key] = _converted(response)
    return found


def endpoint_scopes(url: str, settings: BackendSettings, arguments: Mapping[str, Any]) -> list[str]:
    """`arguments` are those with which each request asks the server to steer."""
    steering = settings.steering
    if steering.guards:
        return []
    steered = [arguments, steering.circuit and steering.circuit.digest()]
    scope: list[Any] = ["endpoint", url, settings.model, _VERSION, steered]
    if settings.server_sampling or settings.served_as:
        scope += [settings.server_sampling, settings.served_as]
    return [digest(scope)]


def local_scopes(model: Mapping[str, Any], steering: Steering) -> list[str]:
    """`model` is what `CheckpointBackend.model_key` gives."""
    if steering.guards or steering.lora:
        return []
    versions = {"emdash-guard": _VERSION, **model["versions"]}
    how = [model["device"], model["dtype"], model["trust_remote_code"], versions]
    how += [model["weights"]] if model["weights"] else []
    circuit = steering.circuit
    forms = [_circuit(circuit, form) for form in _CIRCUIT_FORMATS] if circuit else [None]
    return [
        digest([model["backend"], model["files"], how, form, steering.other_weights, None])
        for form in forms
    ]


def mining_scopes(model: Mapping[str, Any], steering: Steering) -> list[str]:
    """Mining kept its responses apart from those of the gate."""
    if steering.guards or steering.lora:
        return []
    # It always unpacked quantised weights, but its scope could say that they were packed.
    models = [model, {**model, "weights": "packed"}] if model["weights"] else [model]
    identities = (scope for one in models for scope in local_scopes(one, UNSTEERED))
    circuit = steering.circuit and steering.circuit.digest()
    return [digest(["transcripts", identity, circuit, None]) for identity in identities]


def _keys(request: Request, has_one_mode: bool) -> list[str]:
    if request.sampling.greedy:
        request = replace(request, seed=0, sample=0)
    data = replace(request, sampling=effective(request.sampling)).as_data()
    if not request.replay:
        del data["replay"]
    # A request that named no effort was stored with None, and got the least reasoning.
    is_least = has_one_mode or request.format == "raw" or request.reasoning_effort == "none"
    efforts = [request.reasoning_effort, *([None] if is_least else [])]
    return [digest(data | {"reasoning_effort": effort}) for effort in efforts]


def _circuit(circuit: Circuit, form: int) -> dict[str, Any]:
    def part(data: dict[str, Any], always: Sequence[str], *if_set: str) -> dict[str, Any]:
        extra = [key for key in if_set if data.get(key) or data.get(key) == 0]
        return {key: data[key] for key in (*always, *extra)}

    data = part(circuit.model_dump(), _CIRCUIT_KEYS, "other_markers", "markers")
    shape = data["shape"] and part(data["shape"], _SHAPE_KEYS, "dense_by_layer", "expert_by_layer")
    neurons = [part(neuron, _NEURON_KEYS, "scale") for neuron in data["neurons"]]
    return data | {"format": form, "shape": shape, "neurons": neurons}


def _converted(response: Response) -> Response:
    """Mining kept tokens and probabilities in `details`, and the tokens included the prompt."""
    details = response.details
    if "drawn" not in details:
        return response
    written = details["tokens"][len(details["tokens"]) - (response.tokens or 0) :]
    probabilities = {"drawn": details["drawn"], **details["chances"]}
    return replace(response, details={}, token_ids=array("i", written), probabilities=probabilities)
