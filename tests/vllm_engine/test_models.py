"""Other architectures, circuits in the weights, and two ranks."""

import pytest
from vllm.exceptions import VLLMValidationError

from emdash_guard.errors import SteeringError
from tests.vllm_engine.engines import (
    Ask,
    assert_matches,
    engine,
    generate,
    mixed_batch,
    prompt,
    with_dials,
    workers,
)
from tests.vllm_plugin.subjects import make_subject


@pytest.mark.parametrize(
    "kind",
    [
        *("mistral", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2"),
        *("smollm3", "qwen2", "olmo", "olmo2", "opt"),
    ],
)
def test_dense_architectures(kind, tmp_path):
    subject = make_subject(kind, tmp_path)
    with engine(subject) as llm:
        assert_matches(subject, llm, [Ask(prompt(9, 0), s, tokens=2) for s in (1.0, 0.0, 0.5)])


@pytest.mark.parametrize(
    ("kind", "eager"),
    [
        ("gpt_oss", True),
        ("mxfp4", True),
        ("mxfp4", False),
        ("qwen3_moe", True),
        ("mixtral", True),
        ("qwen2_moe", True),
    ],
)
def test_experts_per_request(kind, eager, tmp_path):
    subject = make_subject(kind, tmp_path)
    with engine(subject, dial="full", enforce_eager=eager) as llm:
        assert_matches(subject, llm, with_dials(mixed_batch(subject)))


@pytest.mark.parametrize(
    ("kind", "clamp", "in_weights"),
    [
        ("qwen3", 0.0, True),
        ("llama", 0.0, True),
        ("llama", 1.5, False),  # no bias to hold the constant
        ("gpt_oss", 1.5, True),
        ("mxfp4", 0.0, True),
        ("qwen3_moe", 0.0, True),
        ("mixtral", 0.0, True),
        ("glm4_moe", 0.0, True),
    ],
)
def test_always_on(kind, clamp, in_weights, tmp_path):
    subject = make_subject(kind, tmp_path, clamp)
    with engine(subject, always_on=True) as llm:
        assert_matches(subject, llm, [Ask(prompt(20, seed), tokens=2) for seed in range(2)])
        assert workers(llm)[0]["in_weights"] == in_weights
        with pytest.raises(VLLMValidationError, match="always on"):
            generate(llm, [Ask(prompt(4, 0), strength=0.5)])


def test_experts_with_other_routing_are_refused_per_request(tmp_path):
    with (
        pytest.raises(SteeringError, match=r"sigmoid routing.*--always-on"),
        engine(make_subject("glm4_moe", tmp_path, 0.0)),
    ):
        pass


@pytest.mark.parametrize(
    ("kind", "split", "held"),
    [
        ("qwen3", "tensor", [["L0 N0", "L0 N7", "L1 N12"], ["L0 N95", "L1 N94"]]),
        ("llama", "pipeline", [["L0 N0", "L0 N7", "L0 N95"], ["L1 N12", "L1 N94"]]),
    ],
)
def test_two_ranks_each_take_their_own_neurons(kind, split, held, tmp_path):
    subject = make_subject(kind, tmp_path, num_key_value_heads=2)
    dial, asks = ("full", with_dials) if split == "tensor" else (None, list)
    with engine(subject, dial=dial, **{f"{split}_parallel_size": 2}) as llm:
        assert [worker["neurons"] for worker in workers(llm)] == held
        assert_matches(subject, llm, asks(mixed_batch(subject)))
