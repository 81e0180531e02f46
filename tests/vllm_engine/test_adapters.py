"""Adapters, chosen per request or merged as the weights load, against transformers with PEFT."""

import json
from dataclasses import replace
from itertools import count

import pytest
import torch
from vllm.lora.request import LoRARequest

from emdash_guard.backends.vllm.adapters import NamedAdapter, adapter_digest, lora_arguments
from emdash_guard.errors import SteeringError
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.steering.export import export
from emdash_guard.steering.lora import write_adapter
from tests.vllm_engine.engines import (
    TOLERANCE,
    Ask,
    assert_matches,
    engine,
    generate,
    mixed_batch,
    output_error,
    prompt,
    with_dials,
    workers,
)
from tests.vllm_plugin.subjects import make_subject

ATTENTION = ["v_proj", "o_proj"]
NUMBERS = count(9)


@pytest.fixture(scope="module", params=["qwen3", "llama"], ids=["native", "through transformers"])
def running(request, tmp_path_factory):
    subject = make_subject(request.param, tmp_path_factory.mktemp(request.param))
    subject.add_adapter("plain", tmp_path_factory.mktemp("plain"))
    subject.add_adapter("terse", tmp_path_factory.mktemp("terse"), r=12, use_rslora=True)
    with engine(subject, dial="full", enable_lora=True, max_loras=2) as llm:
        yield subject, llm


def assert_own_adapter(subject, llm, asks):
    """Each response is what its own adapter gives, and measurably not what any other gives."""
    outputs = assert_matches(subject, llm, asks)
    for ask, output in zip(asks, outputs, strict=True):
        for other in {None, *subject.adapters} - {ask.adapter}:
            assert output_error(subject, replace(ask, adapter=other), output) > 10 * TOLERANCE
    return outputs


def test_a_mixed_batch_of_adapters_strengths_guards_and_dials(running):
    subject, llm = running
    names = ["plain", None, "terse", "plain", None, "terse"]
    asks = with_dials(mixed_batch(subject))
    asks = [replace(ask, adapter=name) for ask, name in zip(asks, names, strict=True)]
    assert_own_adapter(subject, llm, asks)
    digests = {name: adapter_digest(own.folder) for name, own in subject.adapters.items()}
    assert workers(llm)[0]["adapters"] == digests


def test_a_cached_prefix_serves_only_the_adapter_that_computed_it(running):
    subject, llm = running
    plain, terse, base = (
        Ask(prompt(40, 20), tokens=2, adapter=name) for name in ("plain", "terse", None)
    )
    unsteered = replace(plain, strength=0.0)
    for asks, cached in (
        ([plain], [0]),
        ([terse, base, unsteered, plain], [0, 0, 0, 32]),
        ([base, terse, plain], [32, 32, 32]),
    ):
        outputs = assert_own_adapter(subject, llm, asks)
        assert [output.num_cached_tokens for output in outputs] == cached


def test_a_mute_in_front_of_a_lora_layer_compiles(running):
    """On a CPU, vLLM turns compilation off beside LoRA, so one MLP is compiled here."""
    subject, llm = running
    generate(llm, [Ask(prompt(5, 0), tokens=1)])
    [model] = llm.apply_model(lambda model: model)
    mlp, hidden = model.get_submodule("model.layers.0.mlp"), torch.ones(1, 5, 64)
    if not llm.llm_engine.model_config.using_transformers_backend():
        hidden = hidden[0]
    own = subject.model.model.layers[0].mlp
    with torch.inference_mode():
        found = torch.compile(mlp, backend="eager", fullgraph=True)(hidden)
        torch.testing.assert_close(found, mlp(hidden))
        assert (found - own(hidden)).abs().max() > 10 * TOLERANCE


def handmade(folder, sizes):
    """An adapter on layers of these names and sizes, whether or not the model has them."""
    pairs = {name: (torch.ones(8, i), torch.ones(o, 8)) for name, (i, o) in sizes.items()}
    write_adapter(folder, pairs, 8, {"target_modules": list(sizes)}, "base", None)
    return LoRARequest("odd", next(NUMBERS), str(folder))


@pytest.mark.parametrize("layer", ["lm_head", "model.layers.1.attention.o_proj"])
def test_an_adapter_with_a_layer_that_vllm_would_skip_is_refused(running, layer, tmp_path):
    _, llm = running
    odd = handmade(tmp_path, {"model.layers.0.self_attn.o_proj": (64, 64), layer: (64, 64)})
    for _ in range(2):  # it is not kept, to be found already loaded
        with pytest.raises(SteeringError, match=f"would skip 1 .* 'odd', such as {layer}"):
            llm.llm_engine.add_lora(odd)
    assert "odd" not in workers(llm)[0]["adapters"]


def test_an_adapter_never_sees_a_neuron_that_is_always_muted(tmp_path):
    subject = make_subject("qwen3", tmp_path / "model", clamp=0.0)
    subject.add_adapter("plain", tmp_path / "plain")
    with engine(subject, always_on=True, enable_lora=True) as llm:
        asks = [Ask(prompt(9, 0), tokens=2, adapter=name) for name in ("plain", None)]
        assert_own_adapter(subject, llm, asks)
        assert not workers(llm)[0]["in_weights"]


def test_a_circuit_in_the_experts_takes_only_adapters_that_leave_them_alone(tmp_path):
    subject = make_subject("qwen3_moe", tmp_path / "model")
    subject.add_adapter("plain", tmp_path / "plain", target_modules=ATTENTION)
    parts = {"gate_proj": (64, 32), "up_proj": (64, 32), "down_proj": (32, 64)}
    experts = {
        f"model.layers.1.mlp.experts.{expert}.{part}": sizes
        for expert in range(4)
        for part, sizes in parts.items()
    }
    with engine(subject, enable_lora=True) as llm:
        asks = [Ask(prompt(9, 0), tokens=2, adapter=name) for name in ("plain", None)]
        assert_own_adapter(subject, llm, asks)
        with pytest.raises(SteeringError, match="both change the experts in layer 1"):
            llm.llm_engine.add_lora(handmade(tmp_path / "odd", experts))


@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss", "mixtral"])
def test_a_circuit_in_the_experts_can_be_served_as_an_exported_adapter(kind, tmp_path):
    subject = make_subject(kind, tmp_path / "model", clamp=0.0)
    export(str(subject.folder), subject.circuit, tmp_path / "lora", format="lora")
    adapter = NamedAdapter.parse(f"own={tmp_path / 'lora'}")
    arguments = lora_arguments([adapter], find_checkpoint(str(subject.folder)))
    [module] = arguments.pop("lora_modules")
    is_stacked = module[0] == "{" and json.loads(module)["is_3d_lora_weight"]
    with engine(replace(subject, circuit=None), **arguments) as llm:
        llm.adapters["own"] = LoRARequest(
            "own", 1, str(adapter.folder), is_3d_lora_weight=is_stacked
        )
        ask = Ask(prompt(9, 0), 0.0, tokens=2)
        [output] = generate(llm, [replace(ask, adapter="own")])
        assert output_error(subject, ask, output, strength=1.0) < TOLERANCE
        assert output_error(subject, ask, output) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
        ("mxfp4", {"target_modules": ATTENTION}),
    ],
)
def test_an_adapter_and_then_a_circuit_are_written_into_the_weights(kind, settings, tmp_path):
    subject = make_subject(kind, tmp_path / "model", clamp=0.0)
    adapted = subject.add_adapter("own", tmp_path / "own", **settings)
    with engine(subject, always_on=True, merged=adapted.folder) as llm:
        ask = Ask(prompt(9, 0), tokens=2)
        [output] = assert_matches(adapted, llm, [ask])
        assert output_error(subject, ask, output) > 10 * TOLERANCE
        [worker] = workers(llm)
        assert worker["in_weights"]
        assert worker["merged_adapter"] == adapter_digest(adapted.folder)
