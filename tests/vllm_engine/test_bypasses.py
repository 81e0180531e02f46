"""vLLM's fast paths either run the mute, or stop the engine before it answers."""

import pytest
import torch
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.model_executor.models.qwen3 import Qwen3MLP
from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

from emdash_guard.errors import SteeringError
from tests.vllm_engine.engines import Ask, assert_matches, engine, generate, prompt
from tests.vllm_plugin.subjects import make_subject

ASKS = [Ask(prompt(9, 0), strength, tokens=2) for strength in (1.0, 0.0, 0.5)]


@pytest.mark.parametrize("kind", ["mistral", "llama"], ids=["native", "through transformers"])
def test_a_projection_that_asks_for_fp8_inputs(kind, tmp_path, monkeypatch):
    """As FP8 kernels do on an H100. The C++ function is missing here, and is stood in for."""
    monkeypatch.setattr(torch.ops._C, "silu_and_mul_quant", lambda *_: None, raising=False)
    monkeypatch.setattr(RowParallelLinear, "_input_quant_key", kFp8StaticTensorSym, raising=False)
    monkeypatch.setattr(RowParallelLinear, "input_scale", torch.ones(1), raising=False)
    subject = make_subject(kind, tmp_path)
    with engine(subject) as llm:
        assert_matches(subject, llm, ASKS)

        # The same model does quantise its neurons once nothing asks it not to.
        [model] = llm.apply_model(lambda model: model)
        down, given = model.get_submodule("model.layers.0.mlp.down_proj"), []
        down.requires_unquantized_input = False
        down.register_forward_pre_hook(lambda _, inputs: given.extend(inputs), prepend=True)
        with pytest.raises(SteeringError, match="quantises its neurons"):
            generate(llm, ASKS)
        assert isinstance(given[0], QuantizedActivation)


@pytest.mark.parametrize(
    "option",
    [{"monokernel": True}, {"kernel_config": {"monokernel": True}}],
    ids=["flag", "configuration"],
)
def test_the_monokernel_is_refused(option, tmp_path):
    with (
        pytest.raises(SteeringError, match=r"--monokernel.*--always-on"),
        engine(make_subject("qwen3", tmp_path), **option),
    ):
        pass


def skipping_the_projection(mlp, hidden, _stock):
    return mlp.act_fn(mlp.gate_up_proj(hidden)[0])[:, : hidden.shape[1]]


def half_at_a_time(mlp, hidden, stock):
    return torch.cat([stock(mlp, half) for half in hidden.chunk(2)])


@pytest.mark.parametrize(("fast_path", "got"), [(skipping_the_projection, 0), (half_at_a_time, 1)])
def test_a_fast_path_for_one_size_of_batch(fast_path, got, tmp_path, monkeypatch):
    subject, stock = make_subject("qwen3", tmp_path), Qwen3MLP.forward

    def forward(mlp, hidden):
        return fast_path(mlp, hidden, stock) if len(hidden) == 3 else stock(mlp, hidden)

    monkeypatch.setattr(Qwen3MLP, "forward", forward)
    with engine(subject) as llm:
        assert_matches(subject, llm, ASKS[:2])
        with pytest.raises(SteeringError, match=rf"layer 0, which got {got} of a step's 3 tokens"):
            generate(llm, ASKS)


def test_a_layer_that_calls_its_experts_another_way(tmp_path, monkeypatch):
    stock = Qwen3MoeSparseMoeBlock.forward

    def forward(block, hidden):
        if len(hidden) == 1:
            return stock(block, hidden)
        return type(block.experts).forward(block.experts, hidden, hidden)

    monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "forward", forward)
    with (
        pytest.raises(SteeringError, match="bypassed the circuit in layer 0"),
        engine(make_subject("qwen3_moe", tmp_path)) as llm,
    ):
        generate(llm, ASKS)


def test_experts_that_are_routed_at_random(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_ROUTING_SIMULATION_STRATEGY", "uniform_random")
    with (
        pytest.raises(SteeringError, match="simulated routing"),
        engine(make_subject("qwen3_moe", tmp_path)),
    ):
        pass
