"""Checking each adapter that vLLM's own multi-LoRA loads in a worker.

vLLM passes over any of an adapter's layers that it knows by another name, or does not support, and
the adapter's name then gives an answer that is partly or wholly the base model's.
"""

from functools import cache, wraps
from pathlib import Path
from typing import Any

from vllm.lora.utils import get_adapter_absolute_path
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

from emdash_guard.backends.vllm.adapters import adapter_digest
from emdash_guard.errors import SteeringError
from vllm_emdash.experts import ExpertMute
from vllm_emdash.neurons import layer_of


class LoadedAdapters:
    """The adapters that one worker has accepted. `elsewhere` are other pipeline stages' layers."""

    def __init__(self, elsewhere: set[int]) -> None:
        self._elsewhere = elsewhere
        self.digests: dict[str, str] = {}
        _check_each_load()

    def accept(self, request: Any, manager: Any, loaded: Any) -> None:
        used = set()
        for name, module in manager.modules.items():
            if (factors := manager._get_lora_layer_weights(loaded, name)) is None:
                continue
            used.add(id(factors))
            if isinstance(getattr(module, "emdash_mute", None), ExpertMute) and _acts(factors):
                raise SteeringError(
                    f"The adapter '{request.lora_name}' and the circuit both change the experts in "
                    f"layer {layer_of(name)}, and cannot be served together. `emdash-guard export "
                    "--format lora` can write the circuit as an adapter of its own."
                )
        skipped = [
            name
            for name, factors in loaded.loras.items()
            if id(factors) not in used and layer_of(name) not in self._elsewhere and _acts(factors)
        ]
        if skipped:
            raise SteeringError(
                f"vLLM would skip {len(skipped)} of the layers of the adapter "
                f"'{request.lora_name}', such as {min(skipped)}. Serve that adapter alone, with "
                f"`emdash-guard serve {request.lora_path}`, which merges it into the weights."
            )
        folder = Path(get_adapter_absolute_path(request.lora_path))
        self.digests[request.lora_name] = adapter_digest(folder)


def _acts(factors: Any) -> bool:
    """A layer that was never trained, such as one in a vision tower, has only zeros in B."""
    parts = factors.lora_b if isinstance(factors.lora_b, list) else [factors.lora_b]
    return any(part is not None and bool(part.any()) for part in parts)


@cache
def _check_each_load() -> None:
    stock = LRUCacheWorkerLoRAManager.add_adapter

    @wraps(stock)
    def add_adapter(self: Any, lora_request: Any) -> Any:
        """vLLM calls this at start-up, and again at each step for the adapters in its batch."""
        manager, number = self._adapter_manager, lora_request.lora_int_id
        before = manager.list_adapters().get(number)
        added = stock(self, lora_request)
        loaded, own = manager.get_adapter(number), getattr(manager.model, "emdash_adapters", None)
        if own and loaded is not before:
            try:
                own.accept(lora_request, manager, loaded)
            except BaseException:
                manager.remove_adapter(number)
                raise
        return added

    LRUCacheWorkerLoRAManager.add_adapter = add_adapter
