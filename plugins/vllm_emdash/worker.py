"""Following requests through vLLM's model runner, by the state class that a model may name."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls

from emdash_guard.backends.vllm.steering import from_arguments
from emdash_guard.steering.steering import Steering
from vllm_emdash.config import has_scheduler
from vllm_emdash.neurons import BypassCheck, NeuronEdit, Strengths
from vllm_emdash.processor import GuardProcessor
from vllm_emdash.readings import Readings, carry_notes, note_step
from vllm_emdash.scheduler import AVOIDED_KEY


class WorkerSteering:
    """One worker's steering of the requests in its slots."""

    def __init__(
        self, config: Any, device: Any, steering: Steering, muting: NeuronEdit | None
    ) -> None:
        self._steering, self._muting = steering, muting
        limits, graphs = config.scheduler_config, config.compilation_config
        tokens = max(limits.max_num_batched_tokens, graphs.max_cudagraph_capture_size or 0)
        self._strengths = Strengths(limits.max_num_seqs, tokens, config.model_config.dtype, device)
        per_token = self._strengths.per_token.fill_(steering.always_on)
        with torch.no_grad(), set_forward_context(None, config):
            self._neurons = muting.finish(per_token) if muting else []
        self.check = BypassCheck(muting.mutes, muting.remedy) if muting else BypassCheck([], "")
        self._request_ids: dict[int, str] = {}
        self._readings = None
        if steering.circuit and muting and steering.dial:
            self._readings = Readings(config, steering.circuit, muting.mutes, per_token)
        self._takes_notes = has_scheduler(config)
        if self._takes_notes:
            carry_notes()
        self._batch: Any = None
        self.guard: GuardProcessor | None = None
        """Only the last pipeline stage samples."""

    def admit(self, slot: int, request: Any) -> None:
        arguments = dict(request.sampling_params.extra_args or {})
        position, *rewound = arguments.pop(AVOIDED_KEY, [None])
        asked = from_arguments(self._steering, arguments)
        self._request_ids[slot] = request.req_id
        self._strengths.admit(slot, asked.strength)
        if self._readings:
            self._readings.admit(slot, asked.dial)
        if self.guard:
            tokens = request.prefill_token_ids
            rewound = rewound if position == len(tokens) else []
            self.guard.rows.admit(slot, asked.guard, tokens, request.prompt_len, *rewound)

    def begin_step(self, batch: Any) -> None:
        self._batch = batch
        # vLLM's trial runs have no requests, and may leave out attention and take other paths.
        is_real = self._request_ids.get(batch.idx_mapping_np[0]) == batch.req_ids[0]
        kind = is_real, batch.has_prefill, batch.num_tokens_after_padding
        # With one strength for all and no dial, it does not matter which tokens a layer is given.
        by_token = not self._steering.always_on or self._steering.dial
        self.check.before_step(kind, batch.num_tokens if by_token else 1)
        if self._muting and not self._steering.always_on:
            self._strengths.lay_out(batch.idx_mapping_np, batch.num_scheduled_tokens)

    def see(self, logits: Tensor) -> None:
        self.check.after_step()
        if self._takes_notes and self.guard and self._batch is not None:
            self.guard.stepped_in = None
            if self._readings:
                self._readings.see(self._batch, logits)
            note_step(self._batch.req_ids, self._notes)

    def applied(self) -> dict[str, Any]:
        return {
            "neurons": [str(neuron) for neuron in self._neurons],
            "in_weights": bool(self._muting and self._muting.in_weights),
            "guard": self.guard is not None,
        }

    def _notes(self, sampled: Tensor) -> dict[str, Tensor]:
        notes = self._readings.take(self._batch, sampled) if self._readings else {}
        if self.guard and self.guard.stepped_in is not None:
            notes["stepped_in"] = self.guard.stepped_in
        return notes


def make_steerable(model: Any, config: Any, steering: Steering, muting: NeuronEdit | None) -> None:
    own = WorkerSteering(config, next(model.parameters()).device, steering, muting)
    stock: Any = resolve_model_state_cls(config, model)

    class SteeredState(stock):
        applied = own.applied

        def custom_sampler(self, sampler: Any) -> Any:
            [own.guard] = [p for p in sampler.logits_processors if isinstance(p, GuardProcessor)]
            return super().custom_sampler(sampler)

        def add_request(self, req_index: int, new_req_data: Any) -> None:
            super().add_request(req_index, new_req_data)
            own.admit(req_index, new_req_data)

        def prepare_inputs(self, input_batch: Any, req_states: Any) -> Any:
            own.begin_step(input_batch)
            return super().prepare_inputs(input_batch, req_states)

        def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> Any:
            own.check.before_capture()
            return super().prepare_dummy_inputs(num_reqs, num_tokens)

        def compute_sample_logits(self, hidden_states: Tensor) -> Any:
            own.see(logits := super().compute_sample_logits(hidden_states))
            return logits

    model.get_model_state_cls = lambda: SteeredState
