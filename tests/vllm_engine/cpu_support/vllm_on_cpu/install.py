"""Puts the stand-ins in place. The scheduler, caches, runner, sampler and server stay vLLM's."""

import gc
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import torch

from vllm_on_cpu import attention, experts


def install():
    from vllm import _cpu_ops as ops

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    # Looked up as an activation is built, though its PyTorch form is what runs.
    torch.ops._C.gelu_new = torch.ops._C.gelu_fast = torch.ops._C.gelu_quick = None
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = attention.write_cache
    ops.cpu_attention_with_kv_cache = attention.attend
    ops.cpu_prepack_moe_weight = lambda weight, isa: weight.data
    ops.cpu_fused_moe = experts.run_plain
    ops.fused_experts_cpu = experts.run_mxfp4
    _allow_mxfp4()
    _allow_adapters_on_experts()
    _inspect_models_in_this_process()
    _blank_warm_up_attention()
    _mend_the_interpreter()
    _speed_up_the_interpreter()
    _collect_only_young_garbage()
    _truncate_in_pytorch()
    _choose_greedily_in_pytorch()
    _default_to_what_runs()


def _allow_mxfp4():
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config

    cpu_moe.prepare_mxfp4_moe_layer_for_cpu = lambda *tensors: tensors
    cpu_moe.CPUExpertsMxfp4._supports_current_device = staticmethod(lambda: True)
    Mxfp4Config.get_supported_act_dtypes = classmethod(lambda _: [torch.bfloat16, torch.float32])


def _allow_adapters_on_experts():
    """vLLM reads, packs and stacks the adapters. Only its GPU kernels could then apply them."""
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
    from vllm.model_executor.layers.fused_moe.oracle import unquantized

    class WithAdapters(LoRAExpertsMixin):
        def apply(self, *arguments, **named):
            if self._lora_context is None:
                return super().apply(*arguments, **named)
            with patch.object(experts, "ADAPTERS", self._lora_context):
                return super().apply(*arguments, **named)

    for name in ("CPUUnquantizedExperts", "CPUExpertsMxfp4"):
        setattr(cpu_moe, name, type(name, (WithAdapters, getattr(cpu_moe, name)), {}))
    oracle, on_cpu = unquantized.UnquantizedMoEKernelOracle, unquantized.UnquantizedMoeBackend.CPU
    choose = oracle.return_or_raise
    oracle.return_or_raise = lambda self, *_, **__: choose(self, on_cpu)


def _inspect_models_in_this_process():
    """vLLM starts a Python for each architecture, only to keep CUDA from being initialised."""
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()


def _blank_warm_up_attention():
    """A warm-up leaves the output unwritten, and Triton's interpreter raises on NaNs."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    stock = CPUAttentionBackendImpl.forward

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, *rest, **named):
        output.zero_()
        return stock(
            self, layer, query, key, value, kv_cache, attn_metadata, output, *rest, **named
        )

    CPUAttentionBackendImpl.forward = forward


def _mend_the_interpreter():
    """It makes integers of `scalar & mask` and then rejects them, which stops structured output."""
    from triton.runtime.interpreter import InterpreterBuilder

    stock = InterpreterBuilder.create_masked_store

    def create_masked_store(self, pointers, value, mask, *rest):
        mask.data = mask.data.astype(bool)
        return stock(self, pointers, value, mask, *rest)

    InterpreterBuilder.create_masked_store = create_masked_store


def _speed_up_the_interpreter():
    """Over a third of its time goes to work that cannot change a result."""
    from triton.language.core import is_builtin
    from triton.runtime import interpreter

    # It computes each sum twice to look for overflow, and reports that only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    @cache
    def builtins_of(package):
        return [name for name in dir(package) if is_builtin(getattr(package, name, None))]

    def patch_builtin(package, builder, scope):  # it searches these packages again at every call
        for name in builtins_of(package):
            if is_builtin(member := getattr(package, name)):
                interpreter._patch_attr(package, name, member, builder, scope)

    interpreter._patch_builtin = patch_builtin


def _collect_only_young_garbage():
    """To measure memory, each engine asks for ten full collections, which take four seconds."""
    collect = gc.collect
    gc.collect = lambda generation=1: collect(generation)


def _truncate_in_pytorch():
    """Top-k and top-p are a C++ function on a CPU, so vLLM's own fallback runs instead."""
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch


def _choose_greedily_in_pytorch():
    """Interpreted, the kernel takes over a second for each token of a large vocabulary."""
    from vllm.v1.worker.gpu.sample import sampler

    stock = sampler.gumbel_sample

    def sample(logits, slots, temperatures, *rest, **named):
        if logits.shape[1] > 40_000 and not temperatures[slots].any():
            return logits.argmax(-1)
        return stock(logits, slots, temperatures, *rest, **named)

    sampler.gumbel_sample = sample


def _default_to_what_runs():
    """So that `vllm serve MODEL` needs no flag."""
    from vllm.engine.arg_utils import EngineArgs

    stock = EngineArgs.create_engine_config

    def create_engine_config(self, *rest, **named):
        self.dtype = "float32" if self.dtype == "auto" else self.dtype
        self.compilation_config.custom_ops = ["none"]
        self.kernel_config.enable_jit_warmup = False
        return stock(self, *rest, **named)

    EngineArgs.create_engine_config = create_engine_config
