"""Following requests through vLLM's model runner, by the state class that a model may name."""

from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls

from emdash_guard.steering.steering import Steering
from vllm_emdash.admission import request_steering
from vllm_emdash.muting import Muting
from vllm_emdash.processor import GuardProcessor
from vllm_emdash.strengths import Strengths


def make_steerable(model: Any, config: Any, steering: Steering, muting: Muting | None) -> None:
    limits = config.scheduler_config
    strengths = Strengths(
        limits.max_num_seqs,
        max(
            limits.max_num_batched_tokens, config.compilation_config.max_cudagraph_capture_size or 0
        ),
        config.model_config.dtype,
        next(model.parameters()).device,
    )
    strengths.per_token.fill_(steering.always_on)
    with torch.no_grad(), set_forward_context(None, config):
        neurons = muting.finish(strengths.per_token) if muting else []
    per_request = muting is not None and not steering.always_on
    stock: Any = resolve_model_state_cls(config, model)

    class SteeredState(stock):
        guard: GuardProcessor | None = None
        """Only the last pipeline stage samples."""

        def custom_sampler(self, sampler: Any) -> Any:
            [self.guard] = [p for p in sampler.logits_processors if isinstance(p, GuardProcessor)]
            return super().custom_sampler(sampler)

        def add_request(self, req_index: int, new_req_data: Any) -> None:
            super().add_request(req_index, new_req_data)
            asked = request_steering(steering, new_req_data.sampling_params)
            strengths.admit(req_index, asked.strength)
            if self.guard:
                tokens, prompt_length = new_req_data.prefill_token_ids, new_req_data.prompt_len
                self.guard.rows.admit(req_index, asked.guard, tokens, prompt_length)

        def prepare_inputs(self, input_batch: Any, req_states: Any) -> Any:
            if per_request:
                strengths.lay_out(input_batch.idx_mapping_np, input_batch.num_scheduled_tokens)
            return super().prepare_inputs(input_batch, req_states)

        def applied(self) -> dict[str, Any]:
            return {
                "neurons": [str(neuron) for neuron in neurons],
                "in_weights": bool(muting and muting.in_weights),
                "guard": self.guard is not None,
            }

    model.get_model_state_cls = lambda: SteeredState
