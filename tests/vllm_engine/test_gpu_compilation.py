"""What a GPU would compile, compiled without one. Capturing CUDA graphs is all that is left out."""

import os
import subprocess
import sys

import pytest
import torch
from vllm.compilation.counter import compilation_counter
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.platforms.cpu import CpuPlatform

from tests.vllm_engine.engines import assert_matches, engine, mixed_batch, with_dials
from tests.vllm_plugin.subjects import make_subject


def test_the_guards_kernel_compiles_for_three_generations_of_gpu(tmp_path, pytestconfig):
    """In a process of its own, since Triton chooses its interpreter as it is imported."""
    architectures = ["80", "90", "100"]
    result = subprocess.run(
        [sys.executable, "-m", "tests.vllm_engine.kernel_compiler", *architectures],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert {f"sm_{name}" for name in architectures} == set(result.stdout.split())


@pytest.fixture
def _compiling_as_on_a_gpu(monkeypatch):
    """A GPU splits the graph at attention, runs vLLM's passes, and keeps experts opaque."""
    for_cpu = CpuPlatform.check_and_update_config

    def keep_the_mode(config):
        compilation = config.compilation_config
        asked = compilation.mode
        for_cpu(config)
        compilation.mode, compilation.compile_sizes = asked, []

    def opaque_experts(runner):
        shared = runner.shared_experts is not None
        return torch.ops.vllm.moe_forward_shared if shared else torch.ops.vllm.moe_forward

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_the_mode))
    monkeypatch.setattr(moe_runner.MoERunner, "_select_forward", opaque_experts)
    # This pass only saves copies around C++ functions, which a CPU lacks.
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)


@pytest.mark.usefixtures("_compiling_as_on_a_gpu")
def test_a_dense_layer_and_experts_compiled_piecewise_and_then_read_from_the_cache(tmp_path):
    subject = make_subject("qwen3_moe", tmp_path, mlp_only_layers=[0])
    assert {neuron.expert is None for neuron in subject.circuit.addresses} == {True, False}
    for counter in ("num_piecewise_graphs_seen", "num_aot_artifacts_loaded"):
        before = getattr(compilation_counter, counter)
        with engine(subject, dial="full", enforce_eager=False, max_model_len=128) as llm:
            compilation = llm.llm_engine.vllm_config.compilation_config
            assert compilation.mode == CompilationMode.VLLM_COMPILE
            assert getattr(compilation_counter, counter) > before
            assert_matches(subject, llm, with_dials(mixed_batch(subject))[:4])
