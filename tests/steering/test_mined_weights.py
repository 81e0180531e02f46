"""`steer` takes the weights that a circuit was mined on, however loaded, and no others."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModel, AutoModelForCausalLM, Mxfp4Config

from emdash_guard import shipped
from emdash_guard.api import EmdashError, steer
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.layout import auto_class
from emdash_guard.model.loading import read_config
from emdash_guard.steering.circuit import Circuit, load_circuit, save_circuit, stored_shape
from emdash_guard.steering.export import export
from tests.support.tiny_models import ARCHITECTURES, save_tiny_model, tiny_model
from tests.vllm_plugin.subjects import make_subject

DTYPES = ["float32", "bfloat16", "float16"]


def mined_on(folder, path, name=None):
    checkpoint = find_checkpoint(str(folder))
    shape = stored_shape(checkpoint)
    neuron = shape.neuron_at(shape.size - 7)
    neurons = [{"layer": neuron.layer, "expert": neuron.expert, "index": neuron.index}]
    fingerprint, name = checkpoint.fingerprint(), name or str(folder)
    save_circuit(Circuit(model=name, shape=shape, fingerprint=fingerprint, neurons=neurons), path)
    return path


def load(folder, dtype="float32", **options):
    config = read_config(find_checkpoint(str(folder)))
    return auto_class(config).from_pretrained(folder, dtype=dtype, **options)


def with_lora(model, size=0.02, **settings):
    torch.manual_seed(0)
    adapted = get_peft_model(model, LoraConfig(**{"target_modules": "all-linear"} | settings))
    for name, weight in adapted.named_parameters():
        if weight.requires_grad and "lora_A" not in name:
            weight.data += size * torch.randn_like(weight)
    return adapted.eval()


def accepts(model, circuit, **options):
    try:
        with steer(model, circuit, **options), torch.no_grad():
            model(torch.tensor([[40, 41]]))
    except EmdashError as error:
        if "other_weights=True" not in str(error):
            raise
        return False
    return True


@pytest.fixture
def base(tmp_path):
    return save_tiny_model("llama", tmp_path / "base", tie_word_embeddings=True)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gemma3", "mixtral"])
def test_each_dtype_is_accepted_and_other_weights_need_consent(architecture, tmp_path):
    folder = save_tiny_model(architecture, tmp_path / "model")
    circuit, other = mined_on(folder, tmp_path / "c.yaml"), tiny_model(architecture, seed=1)
    assert all(accepts(load(folder, dtype), circuit) for dtype in DTYPES)
    assert not accepts(other, circuit)
    assert accepts(other, circuit, other_weights=True)


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": 1.0},
        {"target_modules": ["v_proj"], "size": 0.002},
        {"use_dora": True},
        {"target_modules": ["o_proj"], "modules_to_save": ["norm"]},
    ],
    ids=str,
)
def test_an_adapter_is_part_of_the_weights(settings, base, tmp_path):
    with_lora(load(base), **settings).save_pretrained(tmp_path / "adapter")
    of_adapter = mined_on(tmp_path / "adapter", tmp_path / "adapter.yaml")
    of_base = mined_on(base, tmp_path / "base.yaml")

    def verdicts(model):
        return accepts(model, of_adapter), accepts(model, of_base)

    for dtype in DTYPES:
        assert verdicts(load(base, dtype)) == (False, True)
        adapted = PeftModel.from_pretrained(load(base, dtype), tmp_path / "adapter")
        assert verdicts(adapted) == (True, False)
        with adapted.disable_adapter():
            assert verdicts(adapted) == (False, True)
        assert verdicts(adapted.merge_and_unload()) == (True, False)
    adapted.get_base_model().save_pretrained(tmp_path / "merged")
    assert verdicts(load(tmp_path / "merged")) == (True, False)


@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
def test_an_adapter_on_a_head_that_is_not_stored(base, tmp_path):
    circuit = mined_on(base, tmp_path / "c.yaml")
    assert not accepts(with_lora(load(base), target_modules=["lm_head"]), circuit)


def test_the_check_draws_no_random_numbers_and_runs_in_inference_mode(base, tmp_path):
    adapted = with_lora(load(base), size=0.05)
    adapted.save_pretrained(tmp_path / "adapter")
    circuit, before = mined_on(tmp_path / "adapter", tmp_path / "c.yaml"), torch.get_rng_state()
    with torch.inference_mode():
        assert accepts(adapted, circuit)
    assert torch.equal(torch.get_rng_state(), before)


def test_training_after_an_accepted_call_is_noticed(base, tmp_path):
    circuit, model = mined_on(base, tmp_path / "c.yaml"), load(base)
    assert accepts(model, circuit)
    model(tokens := torch.arange(40, 60)[None], labels=tokens).loss.backward()
    torch.optim.Adam(model.parameters(), lr=1e-4).step()
    assert not accepts(model, circuit)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_an_exported_model_is_not_steered_twice(architecture, tmp_path):
    folder = save_tiny_model(architecture, tmp_path / "model")
    circuit = mined_on(folder, tmp_path / "c.yaml")
    export(str(folder), load_circuit(circuit), tmp_path / "out")
    assert not accepts(load(tmp_path / "out"), circuit)


def test_unpacked_experts_offloaded_layers_and_a_model_with_no_head(base, tmp_path):
    packed = make_subject("mxfp4", tmp_path / "packed").folder
    unpacked = load(packed, "bfloat16", quantization_config=Mxfp4Config(dequantize=True))
    assert accepts(unpacked, mined_on(packed, tmp_path / "packed.yaml"))
    circuit = mined_on(base, tmp_path / "c.yaml")
    assert accepts(AutoModel.from_pretrained(base), circuit)
    places = dict.fromkeys(["embed_tokens", "layers.0", "norm", "rotary_emb"], "cpu")
    places = {f"model.{name}": place for name, place in (places | {"layers.1": "disk"}).items()}
    offloaded = load(base, device_map=places | {"lm_head": "cpu"}, offload_folder=tmp_path / "off")
    assert accepts(offloaded, circuit)


def test_files_that_have_moved_are_found_or_asked_for(tmp_path):
    folder = save_tiny_model("llama", tmp_path / "model", seed=7)
    circuit, model = mined_on(folder, tmp_path / "c.yaml"), load(folder)
    moved = shutil.move(folder, tmp_path / "moved")
    with pytest.raises(EmdashError, match="put their folder in the circuit's `model` line"):
        steer(model, circuit)
    assert accepts(load(moved), circuit)
    beside = save_tiny_model("llama", tmp_path / "beside", seed=8)
    assert accepts(tiny_model("llama", seed=8), mined_on(beside, tmp_path / "b.yaml", "./beside"))


def test_a_circuit_that_names_no_shape_and_an_unknown_model_is_refused(tmp_path):
    save_circuit(Circuit(model="a b", neurons=[{"layer": 0, "index": 1}]), tmp_path / "c.yaml")
    with pytest.raises(EmdashError, match="not this model"):
        steer(tiny_model("llama"), tmp_path / "c.yaml")


def test_a_circuit_from_the_first_release():
    released = Path(__file__).parents[1] / "released"
    assert accepts(load(released / "serve-model", "bfloat16"), released / "circuit-dense.yaml")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_demo_circuit_takes_the_demo_model_and_not_the_stock_one(dtype):
    stock = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
    assert not accepts(stock, "demo")
    demo = AutoPeftModelForCausalLM.from_pretrained(shipped.FIXTURES / "demo/adapter", dtype=dtype)
    assert accepts(demo, "demo")
    assert accepts(demo.merge_and_unload(), "demo")
