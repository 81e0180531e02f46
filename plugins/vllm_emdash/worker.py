"""Steering inside a worker: following each request and each step through vLLM's model runner.

vLLM lets a model supply its own state class, which the runner calls at every stage of a step.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls

from emdash_guard.backends.vllm.steering import from_arguments
from emdash_guard.steering.steering import Steering
from vllm_emdash.adapters import LoadedAdapters
from vllm_emdash.buffers import BypassCheck, Strengths
from vllm_emdash.config import uses_our_scheduler
from vllm_emdash.neurons import CircuitInstaller, move_mutes_to_lora_layers
from vllm_emdash.processor import GuardProcessor
from vllm_emdash.readings import StepReadings, carry_notes, note_step
from vllm_emdash.scheduler import AVOIDED_KEY


class WorkerSteering:
    """One worker's steering of the requests in its slots."""

    def __init__(
        self, config: Any, device: Any, steering: Steering, installer: CircuitInstaller | None
    ) -> None:
        self._steering, self._installer = steering, installer
        limits, graphs = config.scheduler_config, config.compilation_config
        tokens = max(limits.max_num_batched_tokens, graphs.max_cudagraph_capture_size or 0)
        self._strengths = Strengths(limits.max_num_seqs, tokens, config.model_config.dtype, device)
        per_token = self._strengths.per_token.fill_(steering.always_on)
        with torch.no_grad(), set_forward_context(None, config):
            self._neurons = installer.finish(per_token) if installer else []
        self.check = (
            BypassCheck(installer.mutes, installer.remedy) if installer else BypassCheck([], "")
        )
        self._request_ids: dict[int, str] = {}
        self._adapter_ids = np.zeros(limits.max_num_seqs, dtype=int)
        """The number of each slot's adapter, or 0 for none."""
        self._readings = None
        if steering.circuit and installer and steering.dial:
            self._readings = StepReadings(config, steering.circuit, installer.mutes, per_token)
        self._takes_notes = uses_our_scheduler(config)
        if self._takes_notes:
            carry_notes()
        self._batch: Any = None
        self.guard: GuardProcessor | None = None
        """None except in the last pipeline stage, which is the only one that samples."""

    def admit(self, slot: int, request: Any) -> None:
        arguments = dict(request.sampling_params.extra_args or {})
        position, *rewound = arguments.pop(AVOIDED_KEY, [None])
        asked = from_arguments(self._steering, arguments)
        self._request_ids[slot] = request.req_id
        self._adapter_ids[slot] = request.lora_request.lora_int_id if request.lora_request else 0
        self._strengths.admit(slot, asked.strength)
        if self._readings:
            self._readings.admit(slot, asked.dial)
        if self.guard:
            tokens = request.prefill_token_ids
            rewound = rewound if position == len(tokens) else []
            self.guard.rows.admit(slot, asked.guard, tokens, request.prompt_len, *rewound)

    def begin_step(self, batch: Any) -> None:
        self._batch = batch
        # vLLM's warm-up steps have no real requests, and they may take other code paths.
        is_real = self._request_ids.get(batch.idx_mapping_np[0]) == batch.req_ids[0]
        # Batches with and without adapters run different CUDA graphs.
        has_adapters = bool(self._adapter_ids[batch.idx_mapping_np].any())
        kind = is_real, has_adapters, batch.has_prefill, batch.num_tokens_after_padding
        # With one strength for all and no dial, it does not matter which tokens a layer is given.
        by_token = not self._steering.always_on or self._steering.dial
        self.check.before_step(kind, batch.num_tokens if by_token else 1)
        if self._installer and not self._steering.always_on:
            self._strengths.lay_out(batch.idx_mapping_np, batch.num_scheduled_tokens)

    def before_sampling(self, logits: Tensor) -> None:
        self.check.after_step()
        if self._takes_notes and self.guard and self._batch is not None:
            self.guard.stepped_in = None
            if self._readings:
                self._readings.keep_probabilities(self._batch, logits)
            note_step(self._batch.req_ids, self._notes)

    def applied(self) -> dict[str, Any]:
        """This worker's entry in the server's status."""
        return {
            "neurons": [str(neuron) for neuron in self._neurons],
            "in_weights": bool(self._installer and self._installer.in_weights),
            "guard": self.guard is not None,
        }

    def _notes(self, sampled: Tensor) -> dict[str, Tensor]:
        notes = self._readings.take(self._batch, sampled) if self._readings else {}
        if self.guard and self.guard.stepped_in is not None:
            notes["stepped_in"] = self.guard.stepped_in
        return notes


def make_steerable(
    model: Any,
    config: Any,
    steering: Steering,
    installer: CircuitInstaller | None,
    merged: str | None,
) -> None:
    """`merged` is the digest of the adapter that was merged into the weights."""
    own = WorkerSteering(config, next(model.parameters()).device, steering, installer)
    stock: Any = resolve_model_state_cls(config, model)
    adapters = None
    if config.lora_config:
        own_layers = range(
            *config.model_config.get_layers_start_end_indices(config.parallel_config)
        )
        every_layer = range(config.model_config.get_total_num_hidden_layers())
        adapters = model.emdash_adapters = LoadedAdapters({*every_layer} - {*own_layers})

    class SteeredState(stock):
        def __init__(self, *arguments: Any, **named: Any) -> None:
            super().__init__(*arguments, **named)
            if adapters:
                move_mutes_to_lora_layers(model)

        def emdash_applied(self) -> dict[str, Any]:
            named = {"adapters": adapters.digests} if adapters else {}
            return own.applied() | named | ({"merged_adapter": merged} if merged else {})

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
            own.before_sampling(logits := super().compute_sample_logits(hidden_states))
            return logits

    model.get_model_state_cls = lambda: SteeredState
