"""Reading vLLM's configuration: the steering, the tokenizer, and options that are refused."""

from functools import lru_cache
from typing import Any

from transformers import AutoTokenizer

from emdash_guard.backends.vllm.launch import LOAD_FORMAT, PROCESSOR, SCHEDULER, WORKER_EXTENSION
from emdash_guard.backends.vllm.steering import PRINT_AGAIN, from_config, merged_adapter
from emdash_guard.errors import SteeringError
from emdash_guard.steering.steering import Steering
from emdash_guard.steering.vocabulary import Vocabulary, read_vocabulary

_MOVES_TOKENS = "it moves tokens within a batch"
_BYPASSES_THE_CIRCUIT = "it bypasses the circuit. Use --always-on, without --dial"
_REWINDS = "the guard has to take tokens back"
_SHARES = "it may share cached prompts between an adapter and other models"
_REPLACES_WEIGHTS = "it replaces the weights that the circuit was fitted to"


def checked_steering(config: Any, *, rust_front_end: bool = False) -> Steering:
    """The steering in vLLM's configuration. Raises if any option would keep part of it off."""
    steering = from_config(config.additional_config)
    if missing := _missing_flags(config, steering):
        raise SteeringError(
            f"This command cannot steer, because it lacks {' and '.join(missing)}. {PRINT_AGAIN}"
        )
    conflicts = _conflicts(config)
    conflicts.append((rust_front_end, "the Rust front end", "it skips the check of each request"))
    if steering.circuit:
        conflicts += _circuit_conflicts(config)
    if steering.circuit and (steering.dial or not steering.always_on):
        conflicts.append((config.kernel_config.monokernel, "--monokernel", _BYPASSES_THE_CIRCUIT))
    if config.lora_config:
        conflicts.append((config.kernel_config.monokernel, "--monokernel", "it bypasses adapters"))
    if config.lora_config or merged_adapter(config.additional_config):
        conflicts.append((config.kv_transfer_config, "both adapters and a KV connector", _SHARES))
    if steering.words:
        conflicts.append(
            (config.kv_transfer_config, "both guarded words and a KV connector", _REWINDS)
        )
    if steering.dial:
        conflicts += _dial_conflicts(config.parallel_config)
    for present, option, reason in conflicts:
        if present:
            raise SteeringError(f"Steering cannot be used with {option}: {reason}.")
    return steering


def uses_our_scheduler(config: Any) -> bool:
    """False if the user chose another scheduler, which rules out guarded words and the dial."""
    return bool(config.scheduler_config.scheduler_cls == SCHEDULER)


def can_rewind(config: Any) -> bool:
    """Whether tokens can be taken back. If not, the guard can only ban them in advance."""
    return uses_our_scheduler(config) and not config.kv_transfer_config


def _missing_flags(config: Any, steering: Steering) -> list[str]:
    processors = config.model_config.logits_processors or ()
    extension = config.parallel_config.worker_extension_cls
    given = {
        f"--load-format {LOAD_FORMAT}": config.load_config.load_format == LOAD_FORMAT,
        f"--logits-processors {PROCESSOR}": PROCESSOR in processors,
        f"--worker-extension-cls {WORKER_EXTENSION}": extension == WORKER_EXTENSION,
    }
    if steering.words or steering.dial or not config.scheduler_config.scheduler_cls:
        given[f"--scheduler-cls {SCHEDULER}"] = uses_our_scheduler(config)
    return [flag for flag, present in given.items() if not present]


def _conflicts(config: Any) -> list[tuple[Any, str, str]]:
    parallel = config.parallel_config
    one_token = "the guard needs each step to produce one token"
    return [
        (config.speculative_config, "speculative decoding", one_token),
        (config.model_config.is_diffusion, "a diffusion model", one_token),
        (parallel.enable_batch_sharded_sampling, "batch-sharded sampling", _MOVES_TOKENS),
        (parallel.enable_elastic_ep, "elastic expert parallelism", "new workers skip the loader"),
    ]


def _dial_conflicts(parallel: Any) -> list[tuple[Any, str, str]]:
    reason = "the worker that samples would not have the activations. Add --no-dial"
    return [
        (parallel.pipeline_parallel_size > 1, "a dial and pipeline stages", reason),
        (parallel.use_sequence_parallel_moe, "a dial and sequence parallelism", reason),
    ]


def _circuit_conflicts(config: Any) -> list[tuple[Any, str, str]]:
    parallel = config.parallel_config
    context = max(parallel.prefill_context_parallel_size, parallel.decode_context_parallel_size)
    return [
        (config.weight_transfer_config, "weight transfer", _REPLACES_WEIGHTS),
        (config.model_config.enable_sleep_mode, "--enable-sleep-mode", _REPLACES_WEIGHTS),
        (parallel.use_ubatching, "micro-batching", _MOVES_TOKENS),
        (context > 1, "context parallelism", _MOVES_TOKENS),
        (config.cache_config.kv_sharing_fast_prefill, "--kv-sharing-fast-prefill", _MOVES_TOKENS),
        (
            config.kv_transfer_config,
            "a KV connector",
            "it may share cached prompts between steered and unsteered requests",
        ),
    ]


def tokens_of(vllm_config: Any) -> tuple[Any, Vocabulary]:
    """The served model's tokenizer and vocabulary. Each process reads them only once."""
    model = vllm_config.model_config
    return _read(model.tokenizer, model.tokenizer_revision, model.trust_remote_code)


@lru_cache(maxsize=1)
def _read(name: str, revision: str | None, trusted: bool) -> tuple[Any, Vocabulary]:
    tokenizer = AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=trusted, mistral_format=False
    )
    return tokenizer, read_vocabulary(tokenizer)
