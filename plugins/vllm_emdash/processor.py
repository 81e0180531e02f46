"""The guard as a logits processor. Importing this module also installs the `admission` hooks."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from emdash_guard.steering.guard.runner import Guard
from vllm_emdash.admission import watch_requests
from vllm_emdash.config import can_rewind, checked_steering, tokens_of
from vllm_emdash.guard_rows import GuardRows

# The front end imports this module as it starts, but only if the command names `GuardProcessor`.
watch_requests()


class GuardProcessor(LogitsProcessor):
    """vLLM does not show a processor the prompt, so `worker` adds each request to `rows`."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        checked_steering(vllm_config)
        vocabulary, bare = tokens_of(vllm_config)[1], not can_rewind(vllm_config)
        guard = Guard(vocabulary, req_states.vocab_size, req_states.device, bare=bare)
        self.stepped_in: Tensor | None = None
        """For each row of the latest step, whether its likeliest token was a banned dash."""
        self.rows = GuardRows(guard, req_states.max_num_reqs)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return bool(self.rows.guarded[req_idx])

    def apply_staged_writes(self) -> None:
        self.rows.flush()

    def apply(self, logits: Tensor, ctx: Any) -> Tensor:
        if self.rows.guarded[ctx.idx_mapping_np].any():
            highest = logits.amax(-1)
            banned = self.rows.apply(logits, ctx.expanded_idx_mapping, ctx.input_ids, ctx.pos)
            self.stepped_in = banned >= highest
        return logits
