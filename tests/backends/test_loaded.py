"""A model in memory as a backend, which must leave the model as it found it."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.backends.local import loaded_backend
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import BackendError, InputError
from emdash_guard.model.layout import shape_of
from emdash_guard.model.request import Sampling
from emdash_guard.steering.circuit import Circuit
from tests.support.asking import ask, responses
from tests.support.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

REQUESTS = [ask(p, max_tokens=12, sampling=Sampling(1)) for p in ("Rain?", "And what of the sun?")]
TOKENS = torch.arange(5, 13)[None]
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


def with_lora(model, **settings):
    settings = {"target_modules": ["q_proj", "down_proj"], "lora_dropout": 0.5} | settings
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **settings))


def draw_a_random_number(*_):
    torch.rand(1)


def in_training():
    """Large enough for the oneDNN layers, after a backward pass, with one module frozen."""
    model = tiny_model("llama", intermediate_size=1024, rope_parameters=DYNAMIC_ROPE)
    model.config.use_cache = False
    model.gradient_checkpointing_enable()
    model = with_lora(model).train()
    model.get_input_embeddings().eval()
    # Dynamic RoPE replaces its buffer when the input is longer than this.
    model.get_decoder().rotary_emb.max_seq_len_cached = 8
    model.get_decoder().register_forward_hook(draw_a_random_number)
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    tokenizer = tiny_tokenizer()
    tokenizer.padding_side = "left"
    tokenizer(["a", "a b"], padding=True, truncation=True, max_length=4)
    return model, tokenizer


def state(model, tokenizer):
    def own(value):
        return {k: id(v) for k, v in value.items()} if isinstance(value, dict) else id(value)

    def numbers(tensor):
        return None if tensor is None else (tensor.dtype, tensor.device, tensor.tolist())

    return {
        "modules": [(type(m), {k: own(v) for k, v in vars(m).items()}) for m in model.modules()],
        "weights": [(numbers(p), numbers(p.grad), p.requires_grad) for p in model.parameters()],
        "buffers": [numbers(buffer) for buffer in model.buffers()],
        "configs": copy.deepcopy([vars(model.config), vars(model.generation_config)]),
        "tokenizer": [tokenizer.backend_tokenizer.to_str(), tokenizer.padding_side],
        "random": [torch.get_rng_state().tolist(), random.getstate()],
        "gradients": [torch.is_grad_enabled(), torch.is_inference_mode_enabled()],
    }


def test_it_answers_as_its_checkpoint_does_and_caches_nothing(tmp_path):
    folder = save_tiny_model("llama", tmp_path / "model")
    stored = responses(open_backend(BackendSettings(str(folder), device="cpu")), REQUESTS)
    backend = loaded_backend(tiny_model("llama").train(), tiny_tokenizer())
    assert ResponseGenerator(backend, tmp_path / "cache").respond(REQUESTS) == stored
    assert not (tmp_path / "cache").exists()
    assert backend.describe()["model"] == "llama (in memory)"


def test_an_adapter_is_applied_without_its_dropout_and_later_training_is_followed():
    def answers(backend):
        return [response.answer for response in responses(backend, REQUESTS)]

    model, tokenizer = with_lora(tiny_model("llama")).train(), tiny_tokenizer()
    backend = loaded_backend(model, tokenizer, batch_size=1)
    merged = copy.deepcopy(model).merge_and_unload()
    base = answers(loaded_backend(tiny_model("llama"), tokenizer))
    assert answers(backend) == answers(loaded_backend(merged, tokenizer)) != base
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.zero_()
    assert answers(backend) == base


@pytest.mark.parametrize("ending", ["finished", "failed", "abandoned"])
def test_a_model_in_training_is_left_as_it_was(ending):
    model, tokenizer = in_training()
    if ending == "failed":
        model.get_output_embeddings().register_forward_hook(lambda *_: 1 / 0)
    neuron = {"layer": 1, "index": 2, "at_mark": 1, "at_contrast": 0}
    dial = Circuit(model="tiny", shape=shape_of(model.config), neurons=[neuron])
    before = state(model, tokenizer)
    backend = loaded_backend(model, tokenizer)
    if ending == "failed":
        with pytest.raises(BackendError, match="division by zero"):
            responses(backend, REQUESTS)
    elif ending == "abandoned":
        next(unfinished := backend.generate(REQUESTS))
        unfinished.close()
    else:
        assert responses(backend, [*REQUESTS, ask(max_tokens=2, dial=dial)])[-1].dial
    backend.close()
    assert state(model, tokenizer) == before
    if ending != "failed":
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()


def test_experts_that_train_with_a_router_loss_can_generate():
    plain, training = tiny_model("qwen3_moe"), tiny_model("qwen3_moe", output_router_logits=True)
    found = [responses(loaded_backend(m, tiny_tokenizer()), REQUESTS) for m in (plain, training)]
    assert found[0] == found[1]


def test_what_would_be_tested_wrongly_is_refused():
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    prompt_tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    activated = with_lora(tiny_model("llama"), task_type="CAUSAL_LM", alora_invocation_tokens=[5])
    for arguments, cause in [
        ((model.model, tokenizer), "AutoModelForCausalLM"),
        ((tokenizer, model), "AutoModelForCausalLM"),
        ((model, None), "needs its tokenizer"),
        ((get_peft_model(model, prompt_tuning), tokenizer), "PROMPT_TUNING"),
        ((activated, tokenizer), "activated LoRA"),
    ]:
        with pytest.raises(InputError, match=cause):
            loaded_backend(*arguments)
