import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.mining.export import export
from emdash_guard.steering.circuit import Circuit, save_circuit
from emdash_guard.steering.hooks import steer
from emdash_guard.steering.neurons import ModelNeurons
from tests.support.tiny_models import ARCHITECTURES, EXPERTS, save_tiny_model, tiny_model

TOKENS = torch.randint(300, (2, 12), generator=torch.Generator().manual_seed(0))


def circuit_for(folder, architecture="llama", clamps=(0, 0), **fields):
    expert = 2 if architecture in EXPERTS else None
    neurons = [
        {"layer": layer, "expert": expert, "index": 5 + layer, "clamp": clamp}
        for layer, clamp in enumerate(clamps)
    ]
    return Circuit(model=str(folder), neurons=neurons, **fields)


def assert_equals_hooked(exported, model, circuit):
    with steer(ModelNeurons(model), circuit.clamps):
        hooked = model(TOKENS).logits
    torch.testing.assert_close(exported(TOKENS).logits, hooked, atol=5e-5, rtol=0)
    assert (hooked - model(TOKENS).logits).abs().max() > 0.01


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def source(tmp_path):
    return save_tiny_model("llama", tmp_path / "source")


@pytest.mark.parametrize(
    ("architecture", "clamps", "settings"),
    [
        *[(architecture, (0, 0), {}) for architecture in (*ARCHITECTURES, "gemma3")],
        ("gpt2", (1.5, -2), {}),
        ("gpt_oss", (1.5, -2), {}),
        ("llama", (1.5, -2), {"mlp_bias": True}),
    ],
)
def test_the_export_equals_the_hooked_model(tmp_path, architecture, clamps, settings):
    source = save_tiny_model(architecture, tmp_path / "source", **settings)
    circuit = circuit_for(source, architecture, clamps)
    export(str(source), circuit, tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_equals_hooked(exported, tiny_model(architecture, **settings), circuit)


def test_the_command_exports_shards_and_leaves_other_copies_of_the_weights(tmp_path, source):
    (source / "model.safetensors").rename(source / "consolidated.safetensors")
    tiny_model("llama").save_pretrained(source, max_shard_size="100KB")
    out, circuit = tmp_path / "new" / "out", circuit_for(source)
    save_circuit(circuit, tmp_path / "c.yaml")
    arguments = [f"--model={source}", f"--circuit={tmp_path / 'c.yaml'}", f"--out={out}"]
    assert "L0 N5, L1 N6" in CliRunner().invoke(app, ["export", *arguments]).output
    assert_equals_hooked(AutoModelForCausalLM.from_pretrained(out), tiny_model("llama"), circuit)
    assert AutoTokenizer.from_pretrained(out).chat_template
    assert not (out / "consolidated.safetensors").exists()
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1


def test_mxfp4_stays_packed(tmp_path):
    source = save_tiny_model("gpt_oss", tmp_path / "source")
    tensors, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    packed = [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]
    for name in packed:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.randint(121, 124, groups, generator=generator).byte()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "packed")
    (tmp_path / "packed").replace(source / "model.safetensors")
    edit_config(source, quantization_config={"quant_method": "mxfp4"})

    def dequantised(folder):
        stored, model = load_file(folder / "model.safetensors"), tiny_model("gpt_oss")
        for name in packed:
            parts = stored.pop(f"{name}_blocks"), stored.pop(f"{name}_scales")
            stored[name] = convert_moe_packed_tensors(*parts, dtype=torch.float32).cpu()
        model.load_state_dict(stored)
        return model

    circuit = circuit_for(source, "gpt_oss", (0, 1.5))
    export(str(source), circuit, tmp_path / "out")
    assert_equals_hooked(dequantised(tmp_path / "out"), dequantised(source), circuit)


def test_an_adapter_is_merged_first(tmp_path, source):
    torch.manual_seed(0)
    settings = LoraConfig(target_modules="all-linear", r=2, init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(source), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    export(str(tmp_path / "adapter"), circuit_for(source), tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_equals_hooked(exported, adapted, circuit_for(source))


def rename_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace("down_proj", "w2"): value.clone() for name, value in tensors.items()}
    save_file(renamed, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "fields", "message"),
    [
        (None, {"clamps": (0, 1)}, "no MLP bias"),
        (None, {"fingerprint": "other"}, "other weights"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "awq"}), {}, "with awq"),
        (lambda f: edit_config(f, intermediate_size=128), {}, "has the shape"),
        (rename_tensors, {}, "L0 N5 was not steered"),
        (lambda f: (f / "model.safetensors").write_bytes(b"cut"), {}, "Cannot export"),
    ],
)
def test_a_refused_export_leaves_nothing(tmp_path, source, damage, fields, message):
    if damage:
        damage(source)
    with pytest.raises((SteeringError, InputError), match=message):
        export(str(source), circuit_for(source, **fields), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]


def test_nothing_is_overwritten(source):
    before = (source / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="already exists"):
        export(str(source), circuit_for(source), source)
    assert (source / "model.safetensors").read_bytes() == before
