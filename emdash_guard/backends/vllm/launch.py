"""Starting stock vLLM with the plugin: the files that it loads, and its arguments."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from emdash_guard.backends.vllm.adapters import NamedAdapter, loadable, lora_arguments
from emdash_guard.backends.vllm.steering import as_config
from emdash_guard.errors import BackendError, InputError, SteeringError
from emdash_guard.model.checkpoint import Checkpoint, find_checkpoint, locate
from emdash_guard.model.placement import place
from emdash_guard.steering.steering import Steering

SUPPORTED_VLLM = "0.36"
# Users keep printed commands that hold these names, so they must not change.
LOAD_FORMAT = "emdash"
PROCESSOR = "vllm_emdash.processor:GuardProcessor"
WORKER_EXTENSION = "vllm_emdash.status.WorkerStatus"
SCHEDULER = "vllm_emdash.scheduler.SteeringScheduler"
MIDDLEWARE = "vllm_emdash.routes.Routes"
STATUS_METHOD = "emdash_status"
_LONGEST_ARGUMENT = 131_000
# With any of these, vLLM may have to be reached from other machines.
_CLUSTER_ARGUMENTS = (
    *("nnodes", "n", "distributed_executor_backend", "headless", "config"),
    *("data_parallel_address", "dpa", "data_parallel_backend", "dpb"),
    *("kv_transfer_config", "kv_events_config", "ec_transfer_config", "weight_transfer_config"),
)


def vllm_version() -> str | None:
    try:
        return version("vllm")
    except PackageNotFoundError:
        return None


def vllm_problem() -> str | None:
    """Why the plugin cannot run in this environment, if it cannot."""
    if (found := vllm_version()) is None:
        return "vLLM is not installed"
    if not found.startswith(f"{SUPPORTED_VLLM}."):
        return f"vLLM {found} is installed, and this release works with {SUPPORTED_VLLM}"
    return None


def require_vllm() -> None:
    if problem := vllm_problem():
        raise BackendError(
            f"{problem}. Run: pip install 'emdash-guard[vllm]'. Or serve without the plugin, on "
            "any version of vLLM: `emdash-guard export --format lora` writes a circuit as an "
            "ordinary LoRA adapter."
        )


def environment(own: Sequence[str] = ()) -> dict[str, str]:
    """The variables to start vLLM with, given the user's `own` arguments. Those already set win.

    vLLM sends no usage statistics. On one machine, its processes also talk to each other only over
    loopback. Without an address, it would open a socket to a public one to learn its own.
    """
    defaults = {"VLLM_NO_USAGE_STATS": "1"}
    if not _has_any(own, _CLUSTER_ARGUMENTS):
        defaults["VLLM_HOST_IP"] = "127.0.0.1"
        defaults["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return defaults | dict(os.environ)


def prepare(checkpoint: Checkpoint, steering: Steering, dtype: str) -> tuple[Checkpoint, Steering]:
    """Check that the circuit fits, and return the checkpoint and the steering for the workers.

    The circuit is given the fingerprint of the files to be served, so a worker refuses any others.
    """
    if steering.lora:
        raise SteeringError("vLLM cannot apply an adapter that is only in memory. Save it first.")
    if (circuit := steering.circuit) is None:
        return loadable(checkpoint, dtype), steering
    from emdash_guard.steering.circuit import require_steerable

    shape = require_steerable(circuit, checkpoint, other_weights=steering.other_weights)
    served = loadable(checkpoint, dtype)
    tied = {"shape": shape, "fingerprint": served.fingerprint(), "evidence": {}}
    return served, replace(steering, circuit=circuit.model_copy(update=tied))


def checkpoint_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """Keyword arguments for `vllm.LLM`, so that it reads the files that transformers does."""
    arguments: dict[str, Any] = {"trust_remote_code": True} if checkpoint.trust_remote_code else {}
    # vLLM prefers Mistral's own files, which name other tensors and have no chat template.
    if any((checkpoint.base / name).exists() for name in ("params.json", "tekken.json")):
        arguments |= {"config_format": "hf", "tokenizer_mode": "hf"}
    if checkpoint.tokenizer != checkpoint.base:
        arguments["tokenizer"] = str(checkpoint.tokenizer.resolve())
    return arguments


def engine_arguments(steering: Steering, adapter: Path | None = None) -> dict[str, Any]:
    """Keyword arguments for `vllm.LLM`. The plugin refuses to start if one is missing.

    `adapter` is merged into the weights as they load.
    """
    return {
        "load_format": LOAD_FORMAT,
        "logits_processors": [PROCESSOR],
        "worker_extension_cls": WORKER_EXTENSION,
        "scheduler_cls": SCHEDULER,
        "additional_config": as_config(steering, adapter),
    }


def allows_a_dial(own: Sequence[str]) -> bool:
    """False if the user's own vLLM arguments might rule out the dial. `--dial` overrides this."""
    risky = ("scheduler_cls", "pipeline_parallel_size", "pp", "enable_expert_parallel", "ep")
    return not _has_any(own, risky)


def check_own_arguments(own: Sequence[str], steering: Steering) -> None:
    """Refuse a user's vLLM argument that would replace one that the plugin needs."""
    for name in engine_arguments(Steering()):
        is_needed = name != "scheduler_cls" or steering.words or steering.dial
        if is_needed and _flag(name) in _flags(own):
            raise InputError(
                f"Steering needs {_flag(name)}, and giving it again would replace it. "
                "Use --print, and add your own value to the command by hand."
            )


def serve_command(
    model: str,
    steering: Steering,
    own: Sequence[str] = (),
    *,
    adapters: Sequence[NamedAdapter] = (),
    trust_remote_code: bool = False,
) -> list[str]:
    """`vllm serve` with the plugin on, followed by the user's `own` arguments."""
    given = _flags(own)
    if adapters and "--lora-modules" in given:
        raise InputError("--lora-modules would replace each --adapter. Give all with --adapter.")
    trusted = trust_remote_code or "--trust-remote-code" in given
    checkpoint = find_checkpoint(model, trust_remote_code=trusted)
    loras = lora_arguments(adapters, checkpoint, other_weights=steering.other_weights)
    served, steering = prepare(checkpoint, steering, place().dtype)
    source = str(served.base if checkpoint.adapter else locate(model))
    command = ["vllm", "serve", source]
    if source != model and "--served-model-name" not in given:
        command += ["--served-model-name", model, *([] if checkpoint.adapter else [source])]
    arguments = checkpoint_arguments(served) | loras | engine_arguments(steering, served.adapter)
    for name, value in arguments.items():
        if _flag(name) not in given:
            command += [_flag(name), *_flag_values(value)]
    if max(len(word.encode()) for word in command) > _LONGEST_ARGUMENT:
        raise InputError(
            "The circuit and the guarded words do not fit on a command line, where an argument "
            f"holds at most {_LONGEST_ARGUMENT:,} bytes. Use fewer than about 20,000 words."
        )
    return [*command, "--middleware", MIDDLEWARE, *own]


def _flag_values(value: Any) -> list[str]:
    """A keyword argument's value, as the words that follow its flag on a command line."""
    if isinstance(value, dict):
        return [json.dumps(value, separators=(",", ":"))]
    return [] if value is True else value if isinstance(value, list) else [str(value)]


def _has_any(own: Sequence[str], names: Sequence[str]) -> bool:
    return not _flags(own).isdisjoint(map(_flag, names))


def _flags(own: Sequence[str]) -> set[str]:
    return {_flag(word) for word in own if word.startswith("-")}


def _flag(argument: str) -> str:
    """The standard form of a flag, given any of the spellings that vLLM accepts."""
    return "--" + re.split("[=.]", argument)[0].lstrip("-").replace("_", "-")
