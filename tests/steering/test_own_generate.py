"""`steer`, in transformers' own `generate`."""

import copy
import gc
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import CompileConfig

from emdash_guard.api import EmdashError, steer
from emdash_guard.steering.circuit import Circuit, save_circuit
from tests.support.tiny_models import tiny_model, tiny_tokenizer

CLAMPS = {(0, 7): 0.0, (1, 12): 9.0}
TOKENS = torch.arange(40, 60)[None]
PROMPTS = ["The rain and the sun in the night", "A", "It is"]
TOKENIZER = tiny_tokenizer("qwen3")


@pytest.fixture
def circuit(tmp_path):
    neurons = [{"layer": layer, "index": at, "clamp": to} for (layer, at), to in CLAMPS.items()]
    shape = {"architecture": "qwen3", "layers": 2, "hidden": 64, "neurons": 96}
    mined = Circuit(model="tiny", shape=shape, neurons=neurons)
    save_circuit(mined, tmp_path / "c.yaml")
    return tmp_path / "c.yaml"


@pytest.fixture
def model():
    return tiny_model("qwen3")


def by_hand(model, strength=1.0):
    """A copy that blends each neuron towards its clamp, with none of the product's code."""
    model = copy.deepcopy(model)
    projections = [m for name, m in model.named_modules() if name.endswith("down_proj")]
    for (layer, index), clamp in CLAMPS.items():

        def blend(_, inputs, index=index, clamp=clamp):
            values = inputs[0].clone()
            values[..., index] = (1 - strength) * values[..., index] + strength * clamp
            return values

        projections[layer].register_forward_pre_hook(blend)
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def generate(model, prompts=PROMPTS, **options):
    inputs = TOKENIZER(prompts, padding=True, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False} | options
    return model.generate(**inputs, **options)[:, inputs.input_ids.shape[1] :]


def state(model):
    return (
        [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        [sorted(vars(module)) for module in model.modules()],
        [(p.requires_grad, p.grad, p.tolist()) for p in model.parameters()],
        torch.random.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("strength", [0, 0.4, 1])
def test_a_left_padded_batch_is_steered_as_each_prompt_alone(model, circuit, strength):
    expected = by_hand(model, strength)
    with steer(model, str(circuit), strength=strength):
        torch.testing.assert_close(logits(model), logits(expected))
        batch = generate(model)
    assert batch.tolist() == [generate(expected, [prompt])[0].tolist() for prompt in PROMPTS]
    assert torch.equal(batch, generate(model)) == (strength == 0)


def test_an_unmerged_adapter_in_bfloat16(model, circuit):
    settings = LoraConfig(target_modules="all-linear", r=2, init_lora_weights=False)
    adapted = get_peft_model(model, settings).to(torch.bfloat16).eval()
    plain, expected = logits(adapted), logits(by_hand(adapted))
    with steer(adapted, circuit):
        assert torch.equal(logits(adapted), expected)
    assert not torch.equal(plain, expected)


def test_the_model_is_left_as_it_was_after_nesting_and_an_exception(circuit):
    model = tiny_model("qwen3", attention_dropout=0.5).train()
    model.lm_head.eval().requires_grad_(False)
    before = state(model)
    with pytest.raises(ZeroDivisionError), steer(model, circuit), steer(model, circuit, 0.5):
        raise ZeroDivisionError
    assert state(model) == before


def test_nested_blocks_compound_and_unwind(model, circuit):
    half, most = logits(by_hand(model, 0.5)), logits(by_hand(model, 0.75))
    with steer(model, circuit, 0.5):
        with steer(model, circuit, 0.5):
            torch.testing.assert_close(logits(model), most)
        torch.testing.assert_close(logits(model), half)


def test_code_compiled_earlier_is_steered_and_then_is_not(model, circuit):
    plain, expected = logits(model), logits(by_hand(model))
    compiled = torch.compile(model, backend="eager")
    logits(compiled)
    with steer(compiled, circuit):
        torch.testing.assert_close(logits(compiled), expected)
    torch.testing.assert_close(logits(compiled), plain)


def test_a_static_cache_which_generate_compiles_by_itself(model, circuit):
    compiling = CompileConfig(backend="eager", mode=None)
    compiling._compile_all_devices = True
    expected = generate(by_hand(model))
    with steer(model, circuit):
        got = generate(model, cache_implementation="static", compile_config=compiling)
    assert torch.equal(got, expected)


def test_steering_that_never_applied_is_said(model, circuit):
    with pytest.warns(UserWarning, match="did not run"), steer(model, circuit):
        logits(tiny_model("qwen3"))
    with pytest.warns(UserWarning, match="only as `with"):
        steer(model, circuit), gc.collect()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "a/name"}, "loaded transformers model"),
        ({"model": tiny_model("qwen3", intermediate_size=128)}, "another shape"),
        ({"circuit": "demo"}, "another shape"),
        ({"circuit": "absent.yaml"}, "no such file"),
        ({"strength": 1.5}, "from 0 to 1"),
        ({"strength": float("nan")}, "from 0 to 1"),
    ],
)
def test_what_cannot_be_steered_is_refused(model, circuit, change, message):
    with pytest.raises(EmdashError, match=message):
        steer(**{"model": model, "circuit": circuit} | change)


def test_the_manuals_example_on_the_demo_model(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    blocks = re.findall(r"```python\n(.*?)```", Path("docs/python.md").read_text("utf-8"), re.S)
    exec(next(block for block in blocks if "with steer" in block), names := {})
    model, tokenizer, inputs = names["model"], names["tokenizer"], names["inputs"]
    with steer(model, "demo"):
        muted = model.generate(**inputs, max_new_tokens=16)
    after = model.generate(**inputs, max_new_tokens=16)
    assert ["—" in tokenizer.decode(output[0]) for output in (muted, after)] == [False, True]
