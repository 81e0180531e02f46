"""Engine options under which steering would be wrong, or partly missing."""

from typing import Any

from emdash_guard.backends.vllm.launch import LOAD_FORMAT, PROCESSOR, WORKER_EXTENSION
from emdash_guard.backends.vllm.steering import from_config
from emdash_guard.errors import SteeringError
from emdash_guard.steering.steering import Steering

_MOVES_TOKENS = "it moves tokens within a batch"
_REPLACES_WEIGHTS = "it replaces the weights that the circuit was fitted to"


def checked_steering(config: Any, *, rust_front_end: bool = False) -> Steering:
    """The steering in vLLM's configuration. Raises unless the engine can apply all of it."""
    steering = from_config(config.additional_config)
    if missing := _missing_flags(config):
        raise SteeringError(
            f"Steering also needs {' and '.join(missing)}. "
            "`emdash-guard serve --print` writes the whole command."
        )
    conflicts = _conflicts(config)
    conflicts.append((rust_front_end, "the Rust front end", "it skips the check of each request"))
    if steering.circuit:
        conflicts += _circuit_conflicts(config)
    for present, option, reason in conflicts:
        if present:
            raise SteeringError(f"Steering cannot be used with {option}: {reason}.")
    return steering


def _missing_flags(config: Any) -> list[str]:
    processors = config.model_config.logits_processors or ()
    extension = config.parallel_config.worker_extension_cls
    given = {
        f"--load-format {LOAD_FORMAT}": config.load_config.load_format == LOAD_FORMAT,
        f"--logits-processors {PROCESSOR}": PROCESSOR in processors,
        f"--worker-extension-cls {WORKER_EXTENSION}": extension == WORKER_EXTENSION,
    }
    return [flag for flag, present in given.items() if not present]


def _conflicts(config: Any) -> list[tuple[Any, str, str]]:
    parallel = config.parallel_config
    one_token = "the guard follows one token a step"
    return [
        (config.speculative_config, "speculative decoding", one_token),
        (config.model_config.is_diffusion, "a diffusion model", one_token),
        (parallel.enable_batch_sharded_sampling, "batch-sharded sampling", _MOVES_TOKENS),
        (parallel.enable_elastic_ep, "elastic expert parallelism", "new workers skip the loader"),
    ]


def _circuit_conflicts(config: Any) -> list[tuple[Any, str, str]]:
    parallel = config.parallel_config
    context = max(parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size)
    return [
        (config.lora_config, "--enable-lora", _REPLACES_WEIGHTS),
        (config.weight_transfer_config, "weight transfer", _REPLACES_WEIGHTS),
        (config.model_config.enable_sleep_mode, "--enable-sleep-mode", _REPLACES_WEIGHTS),
        (parallel.use_ubatching, "micro-batching", _MOVES_TOKENS),
        (context > 1, "context parallelism", _MOVES_TOKENS),
        (config.cache_config.kv_sharing_fast_prefill, "--kv-sharing-fast-prefill", _MOVES_TOKENS),
        (config.kv_transfer_config, "a KV connector", "it may ignore the cache salt"),
    ]
