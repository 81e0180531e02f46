# The names of vLLM's that we use, by their module or class. Where we call or override a function,
# its parameters are here too. An entry with no name has the parameters of the class itself. Under a
# function are the attributes that it sets or looks for on another object.

# The front end.
vllm:LLM: [llm_engine]
vllm.v1.engine.llm_engine:LLMEngine:
  - add_request(request_id, prompt, params, arrival_time, lora_request, tokenization_kwargs,
    trace_headers, priority, session_id, prompt_text, kv_hints)
  - step()
  - abort_request(request_ids, internal)
  - engine_core
  - model_config
vllm.v1.engine.core_client:EngineCoreClient: [shutdown]
vllm.outputs:RequestOutput: [request_id, outputs, finished]
vllm.outputs:CompletionOutput: [token_ids, finish_reason]
vllm.sampling_params:SamplingParams: [extra_args, eos_token_id, stop_token_ids_set,
  structured_outputs]
vllm.sampling_params:StructuredOutputsParams: [structural_tag, grammar]
vllm.sampling_params:RequestOutputKind: [DELTA]
vllm.exceptions: [VLLMValidationError]
vllm.logger: [init_logger]
vllm: [envs]
vllm.envs: [VLLM_USE_RUST_FRONTEND]
vllm.v1.engine.input_processor:InputProcessor: [process_inputs, vllm_config]
vllm.v1.engine:EngineCoreRequest: [request_id, prompt_token_ids, sampling_params, cache_salt,
  resumable, lora_request]
vllm.v1.engine.output_processor:OutputProcessor:
  - add_request(request, prompt, parent_req, request_index, queue)
  - request_states
vllm.v1.engine.output_processor:RequestState:
  - make_request_output(new_token_ids, pooling_output, finish_reason, stop_reason,
    kv_transfer_params, ec_transfer_params, error)
  - request_index
  - queue
vllm.entrypoints.launchers.api_server.app_state:init_app_state: [engine_client,
  openai_serving_models]
vllm.engine.protocol:EngineClient: [collective_rpc, vllm_config, model_config]
vllm.entrypoints.openai.models.serving:OpenAIServingModels: [base_model_paths, lora_requests]
vllm.entrypoints.openai.models.protocol:BaseModelPath: [name]

# The configuration.
vllm.config:VllmConfig: [additional_config, cache_config, compilation_config, kernel_config,
  kv_transfer_config, load_config, lora_config, model_config, parallel_config, scheduler_config,
  speculative_config, weight_transfer_config]
vllm.config:ModelConfig:
  - model
  - revision
  - dtype
  - hf_config
  - tokenizer
  - tokenizer_revision
  - trust_remote_code
  - served_model_name
  - max_model_len
  - logits_processors
  - is_diffusion
  - enable_sleep_mode
  - get_vocab_size()
  - get_layers_start_end_indices(parallel_config)
  - get_total_num_hidden_layers()
  - try_get_generation_config()
vllm.config:ParallelConfig: [worker_extension_cls, pipeline_parallel_size,
  prefill_context_parallel_size, decode_context_parallel_size, enable_batch_sharded_sampling,
  enable_elastic_ep, use_sequence_parallel_moe, use_ubatching]
vllm.config:SchedulerConfig: [scheduler_cls, async_scheduling, max_num_seqs, max_num_batched_tokens]
vllm.config:CacheConfig: [kv_sharing_fast_prefill]
vllm.config:CompilationConfig: [max_cudagraph_capture_size]
vllm.config:KernelConfig: [monokernel]
vllm.config:LoadConfig: [load_format]

# The scheduler.
vllm.v1.core.sched.async_scheduler: [AsyncScheduler]
vllm.v1.core.sched.scheduler:Scheduler:
  - add_request(request)
  - update_from_output(scheduler_output, model_runner_output)
  - _preempt_request(request, timestamp, drop_stale_output)
  - requests
  - running
  - collect_stats
  - hash_block_size
  - max_model_len
vllm.v1.request:RequestStatus: [RUNNING]
vllm.v1.request:Request:
  - sampling_params
  - prompt_token_ids
  - resumable
  - status
  - events
  - max_tokens
  - num_tokens
  - num_prompt_tokens
  - num_output_tokens
  - _all_token_ids
  - _output_token_ids
  - drop_stale_output
  - num_stale_output_tokens
  - structured_output_request
  - is_finished()
  - truncate_block_hashes(hash_block_size, num_hash_lookahead_tokens)
vllm.v1.structured_output.request:StructuredOutputRequest: [reasoning_ended, grammar]
vllm.v1.structured_output.backend_types:StructuredOutputGrammar:
  - rollback(num_tokens)
vllm.v1.outputs:ModelRunnerOutput: [req_ids, sampled_token_ids]

# The guard holds outputs back and reorders them, so every field of these three matters.
vllm.v1.engine:EngineCoreOutputs:
  - (engine_index, outputs, scheduler_stats, timestamp, utility_output, finished_requests,
    wave_complete, start_wave, weight_version, packed_logprobs)
  - outputs
  - packed_logprobs
vllm.v1.engine:EngineCoreOutput:
  - (request_id, new_token_ids, new_prompt_logprobs_tensors, pooling_output, finish_reason,
    stop_reason, events, kv_transfer_params, ec_transfer_params, trace_headers, prefill_stats,
    routed_experts, num_nans_in_logits, mm_cache_miss_hashes, new_sampling_mask,
    spec_decode_metrics, prompt_token_id_logprobs, error, watermarking, aux_objects)
  - request_id
  - finished
  - events
  - prefill_stats
  - kv_transfer_params
vllm.v1.outputs:LogprobsLists:
  - (logprob_token_ids, logprobs, sampled_token_ranks, cu_num_generated_tokens)
  - slice_request(req_idx, num_positions)
  - logprob_token_ids
  - logprobs
  - sampled_token_ranks

# The workers.
vllm.model_executor.model_loader:
  - register_model_loader(load_format)
vllm.model_executor.model_loader.default_loader:DefaultModelLoader:
  - (load_config)
  - load_model(vllm_config, model_config, prefix)
  - get_all_weights(model_config, model)
  - reload_model(vllm_config, model_config, model, *, is_checkpoint_format)
  - _prepare_weights(model_name_or_path, subfolder, revision, fall_back_to_pt,
    allow_patterns_overrides)
vllm.v1.worker.gpu_worker:Worker: [model_runner, rank]
vllm.v1.worker.gpu.model_runner: [AsyncOutput]
vllm.v1.worker.gpu.model_runner:GPUModelRunner: [model_state]
vllm.v1.worker.gpu.async_utils:AsyncOutput:
  - (model_runner_output, sampler_output, num_sampled_tokens, main_stream, copy_stream,
    check_ep_fault, pending_aux_output, num_drafted_tokens_per_req, num_verified_tokens_per_req,
    take_kv_transfer_results)
  - get_output()
vllm.v1.worker.gpu.model_states:
  - resolve_model_state_cls(vllm_config, model)
vllm.v1.worker.gpu.model_states:resolve_model_state_cls: [get_model_state_cls]
vllm.v1.worker.gpu.model_states.default:DefaultModelState:
  - add_request(req_index, new_req_data)
  - prepare_inputs(input_batch, req_states)
  - prepare_dummy_inputs(num_reqs, num_tokens)
  - compute_sample_logits(hidden_states)
  - custom_sampler(sampler)
vllm.v1.core.sched.output:NewRequestData: [req_id, prefill_token_ids, prompt_len, sampling_params,
  lora_request]
vllm.v1.worker.gpu.input_batch:InputBatch: [req_ids, idx_mapping_np, num_scheduled_tokens,
  num_tokens, num_tokens_after_padding, has_prefill, logits_indices]
vllm.v1.worker.gpu.sample.sampler:Sampler: [logits_processors]
vllm.v1.worker.gpu.sample.output:SamplerOutput: [sampled_token_ids]
vllm.v1.worker.gpu.sample.logits_processor.interface:LogitsProcessor:
  - (vllm_config, req_states)
  - add_request(req_idx, sampling_params)
  - apply_staged_writes()
  - apply(logits, ctx)
vllm.v1.worker.gpu.sample.logits_processor.interface:LogitsProcRequestState: [device, max_num_reqs,
  vocab_size]
vllm.v1.worker.gpu.sample.logits_processor.interface:LogitsContext: [idx_mapping_np,
  expanded_idx_mapping, input_ids, pos]
vllm.forward_context: [set_forward_context]
vllm.distributed:
  - get_tp_group()
  - tensor_model_parallel_all_reduce(input_)
vllm.distributed.parallel_state:GroupCoordinator: [rank_in_group, world_size]

# The model's layers.
vllm.model_executor.layers.linear:RowParallelLinear:
  - forward(input_)
  - input_size
  - output_size
  - input_is_parallel
  - tp_rank
  - tp_size
  - requires_unquantized_input
vllm.model_executor.layers.fused_moe.runner.moe_runner:MoERunner:
  - forward(hidden_states, router_logits, input_ids, shared_experts_input)
  - gate
  - router
  - routed_experts
  - moe_config
  - routed_output_transform
  - routed_scaling_factor
vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts: [activation, top_k, renormalize,
  scoring_func, custom_routing_function, use_grouped_topk, e_score_correction_bias,
  apply_router_weight_on_input, routed_scaling_factor, swiglu_alpha, swiglu_beta, swiglu_limit]
vllm.model_executor.layers.fused_moe.config:FusedMoEConfig: [is_sequence_parallel,
  skip_final_all_reduce]
vllm.model_executor.layers.fused_moe.router.fused_topk_router: [FusedTopKRouter]
vllm.model_executor.layers.fused_moe.router.cpu_router: [CPURouter]
vllm.model_executor.layers.fused_moe.router.aiter_shared_routed_fused_moe_router:
  [AiterSharedRoutedFusedMoERouter]

# Adapters.
vllm.lora.request:LoRARequest: [lora_name, lora_int_id, lora_path]
vllm.lora.utils:
  - get_adapter_absolute_path(lora_path)
vllm.lora.worker_manager:LRUCacheWorkerLoRAManager:
  - add_adapter(lora_request)
  - _adapter_manager
vllm.lora.model_manager:LoRAModelManager:
  - model
  - modules
  - list_adapters()
  - get_adapter(adapter_id)
  - remove_adapter(adapter_id)
  - _get_lora_layer_weights(lora_model, module_name)
vllm.lora.lora_model:LoRAModel: [loras]
vllm.lora.lora_weights:LoRALayerWeights: [lora_b]
vllm.lora.layers:RowParallelLinearWithLoRA:
  - base_layer
  - forward(input_)

not vLLM's: [add_api_route, body, error, from_dict, from_pretrained, greedy, inc, labels,
  middleware_stack, model_type, of_expert, parameter, part, value]
