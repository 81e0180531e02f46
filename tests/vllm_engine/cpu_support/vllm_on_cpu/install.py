"""Puts the stand-ins in place. The scheduler, caches, runner, sampler and server stay vLLM's."""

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
    _blank_warm_up_attention()
    _mend_the_interpreter()
    _truncate_in_pytorch()
    _choose_greedily_in_pytorch()
    _default_to_what_runs()


def _allow_mxfp4():
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config

    cpu_moe.prepare_mxfp4_moe_layer_for_cpu = lambda *tensors: tensors
    cpu_moe.CPUExpertsMxfp4._supports_current_device = staticmethod(lambda: True)
    Mxfp4Config.get_supported_act_dtypes = classmethod(lambda _: [torch.bfloat16, torch.float32])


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


def _truncate_in_pytorch():
    """The interpreter cannot run the top-k and top-p kernel, so vLLM's own fallback does."""
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    def truncate(logits, k, p, **_):
        return sampler.apply_top_k_top_p_pytorch(logits, k, p)

    sampler.apply_top_k_top_p_triton = truncate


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
