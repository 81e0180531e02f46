"""An adapter applied through hooks does what PEFT does with its files."""

import json
import warnings
from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from emdash_guard.errors import InputError, SteeringError
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.measuring.transcripts import generate
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.records.prompts import Prompt
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.lora import CONFIG, WEIGHTS, Lora
from emdash_guard.steering.steering import UNSTEERED, Steering
from tests.support.checkpoints import save_adapter
from tests.support.loras import random_lora
from tests.support.tiny_models import save_tiny_model, tiny_model

TOKENS = torch.arange(40, 52)[None]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("base"))


def logits(model, lora=None, strength=1.0):
    with lora.applied(model, strength) if lora else nullcontext():
        return model(TOKENS).logits


def assert_same(one, other):
    torch.testing.assert_close(one, other, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "ends", "targets", "layers"),
    [
        ("llama", ("o_proj", "down_proj"), ["down_proj", "o_proj"], [1]),
        ("gpt2", ("mlp.c_proj",), ["transformer.h.1.mlp.c_proj"], None),
    ],
)
def test_peft_loads_a_saved_adapter(family, ends, targets, layers, tmp_path):
    model = tiny_model(family)
    lora, plain = random_lora(model, ends, layers=[1]), logits(model)
    lora.save(tmp_path, "org/model", "abc")
    config = json.loads((tmp_path / CONFIG).read_text())
    assert (config["r"], config["lora_alpha"], config["revision"]) == (8, 8, "abc")
    assert (config["target_modules"], config.get("layers_to_transform")) == (targets, layers)
    assert sorted(path.name for path in tmp_path.iterdir()) == [CONFIG, WEIGHTS]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        warnings.filterwarnings("ignore", message="fan_in_fan_out")
        adapted = PeftModel.from_pretrained(deepcopy(model), tmp_path)
    assert_same(logits(model, lora), logits(adapted))
    assert (logits(adapted) - plain).abs().max() > 0.05
    assert torch.equal(logits(model), plain)
    assert Lora.read(tmp_path).digest() == lora.digest()


@pytest.mark.parametrize("use_rslora", [False, True])
def test_reading_folds_in_the_scale(model, base, use_rslora, tmp_path):
    patterns = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"layers.1.mlp.up_proj": 1}}
    adapted = save_adapter(
        base, tmp_path, target_modules="all-linear", use_rslora=use_rslora, **patterns
    )
    assert_same(logits(model, Lora.read(tmp_path)), logits(adapted))


@pytest.mark.parametrize(
    ("settings", "tensor", "cause"),
    [
        ({"use_dora": True}, None, "sets use_dora"),
        ({"modules_to_save": ["norm"]}, None, "sets modules_to_save"),
        ({"init_lora_weights": "pissa"}, None, "pissa"),
        ({"peft_type": "IA3"}, None, "IA3.*--format checkpoint"),
        ({"r": 4}, None, "has rank 8"),
        ({}, "lm_head.lora_A.weight", "holds lm_head"),
        ({}, "model.embed_tokens.lora_embedding_A", "holds model.embed_tokens"),
        ({}, "model.layers.0.self_attn.q_proj.lora_A.weight", "needs a lora_A and a lora_B"),
    ],
)
def test_other_adapters_are_refused(model, settings, tensor, cause, tmp_path):
    random_lora(model).save(tmp_path, "base")
    (tmp_path / CONFIG).write_text(
        json.dumps(json.loads((tmp_path / CONFIG).read_text()) | settings)
    )
    if tensor:
        tensors = {name: t.clone() for name, t in load_file(tmp_path / WEIGHTS).items()}
        save_file(tensors | {f"base_model.model.{tensor}": torch.ones(8, 64)}, tmp_path / WEIGHTS)
    with pytest.raises(InputError, match=cause):
        Lora.read(tmp_path)


def test_adapters_add_and_scale(model):
    one, other = random_lora(model), random_lora(model, ("q_proj", "v_proj"), 2, seed=1)
    with other.applied(model, 0.5):
        both = logits(model, one)
    assert_same(logits(model, one + other.scaled(0.5)), both)
    assert (one + other).rank == 5


def test_gradients_reach_float32_factors_in_a_bfloat16_model(model):
    lora = random_lora(model)
    factors = [factor.requires_grad_() for pair in lora.factors.values() for factor in pair]
    logits(deepcopy(model).bfloat16(), lora).square().sum().backward()
    assert all(factor.grad.any() for factor in factors)


def test_an_adapter_that_does_not_take_effect_is_an_error(model):
    lora = random_lora(model)
    with pytest.raises(SteeringError, match="did not fire"), lora.applied(model):
        pass
    with pytest.raises(SteeringError, match="no such layer"):
        logits(tiny_model("llama", num_hidden_layers=1), lora)
    with pytest.raises(SteeringError, match="96 outputs, but in this model it has 64 and 32"):
        logits(tiny_model("llama", intermediate_size=32), lora)


def test_each_adapter_and_strength_has_responses_of_its_own_in_the_cache(base, tmp_path):
    studied = load_studied_model(find_checkpoint(str(base)), device="cpu", cache=tmp_path)
    lora = random_lora(studied.loaded.model, size=0.5)

    def tokens(steering):
        asked = [Prompt(prompt="rain")], GenerationSettings(max_tokens=6)
        return tuple(generate(studied, *asked, steering=steering)[0].tokens)

    whole, half = Steering.of(Edit(lora=lora)), Steering.of(Edit(lora=lora.scaled(0.5)))
    assert len({tokens(UNSTEERED), tokens(whole), tokens(half)}) == 3
    assert tokens(Steering(lora=lora, strength=0.5)) == tokens(half)
