import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.steering.circuit import Circuit, save_circuit
from emdash_guard.steering.export import export
from tests.support.checkpoints import (
    dequantised,
    edit_config,
    save_adapter,
    save_mxfp4,
    stored_tensors,
)
from tests.support.tiny_models import (
    ARCHITECTURES,
    EXPERTS,
    save_tiny_model,
    tiny_model,
    tiny_tokenizer,
)

TOKENS = torch.randint(300, (2, 12), generator=torch.Generator().manual_seed(0))


def circuit_for(folder, architecture="llama", clamps=(0, 0), **fields):
    expert = 2 if architecture in EXPERTS else None
    neurons = [
        {"layer": layer, "expert": expert, "index": 5 + layer, "clamp": clamp}
        for layer, clamp in enumerate(clamps)
    ]
    return Circuit(model=str(folder), neurons=neurons, **fields)


def assert_equals_hooked(exported, model, circuit):
    with circuit.edit.applied(Layout(model)):
        hooked = model(TOKENS).logits
    torch.testing.assert_close(exported(TOKENS).logits, hooked, atol=5e-5, rtol=0)
    assert (hooked - model(TOKENS).logits).abs().max() > 0.01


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


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_export_holds_scales(tmp_path, architecture):
    source = save_tiny_model(architecture, tmp_path / "source")
    muted = circuit_for(source, architecture)
    scaled = [
        e.model_copy(update={"scale": s}) for e, s in zip(muted.neurons, (-1, 3), strict=True)
    ]
    circuit = muted.model_copy(update={"neurons": tuple(scaled)})
    export(str(source), circuit, tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_equals_hooked(exported, tiny_model(architecture), circuit)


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
    source = save_mxfp4(tmp_path / "source")
    circuit = circuit_for(source, "gpt_oss", (0, 1.5))
    export(str(source), circuit, tmp_path / "out")
    assert_equals_hooked(dequantised(tmp_path / "out"), dequantised(source), circuit)


def differences(base, out):
    """The names of the files, weights aside, and of the tensors that are not the base's own."""
    files = [
        {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".safetensors"}
        for folder in (base, out)
    ]
    tensors = [
        {name: (t.dtype, t.view(torch.uint8).numpy().tobytes()) for name, t in stored.items()}
        for stored in map(stored_tensors, (base, out))
    ]
    return [{name for name, _ in old.items() ^ new.items()} for old, new in (files, tensors)]


def export_adapter(source, architecture="llama", dtype="auto", tokenizer=None, **settings):
    adapter, out = source.with_name("adapter"), source.with_name("out")
    adapted = save_adapter(source, adapter, **settings)
    if tokenizer:
        tokenizer.save_pretrained(adapter)
    export(str(adapter), circuit_for(source, architecture), out, dtype=dtype)
    return adapted, out


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_an_exported_adapter_differs_only_in_the_edited_tensors(source, dtype):
    (source / "model.safetensors").unlink()
    tiny_model("llama").bfloat16().save_pretrained(source, max_shard_size="100KB")
    # As transformers 4 wrote it, and as ollama reads it.
    config = json.loads((source / "config.json").read_text())
    del config["rope_parameters"]
    (source / "config.json").write_text(json.dumps(config | {"rope_theta": 100000}))
    resaved = tiny_tokenizer()
    resaved.pad_token, resaved.model_max_length = resaved.eos_token, 99
    adapted, out = export_adapter(source, "llama", dtype, resaved, target_modules=["v_proj"])
    parts = ("self_attn.v_proj", "mlp.down_proj")
    edited = {f"model.layers.{layer}.{part}.weight" for layer in (0, 1) for part in parts}
    assert differences(source, out) == [{"emdash-circuit.yaml"}, edited]
    exported = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    if dtype == "float32":
        assert_equals_hooked(exported, adapted, circuit_for(source))
    else:
        assert {tensor.dtype for tensor in stored_tensors(out).values()} == {torch.bfloat16}
        name = "model.layers.0.self_attn.v_proj.weight"
        merged = adapted.merge_and_unload().get_parameter(name)
        torch.testing.assert_close(exported.get_parameter(name), merged, atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("architecture", ["gpt2", "gemma3", "qwen3_moe"])
def test_an_adapter_is_merged_under_the_names_that_its_base_stores(tmp_path, architecture):
    source = save_tiny_model(architecture, tmp_path / "source")
    stored = {k.removeprefix("transformer."): v for k, v in stored_tensors(source).items()}
    save_file(stored, source / "model.safetensors")
    adapted, out = export_adapter(source, architecture, target_modules=["c_attn", "v_proj"])
    assert stored_tensors(out).keys() == stored.keys()
    exported = AutoModelForCausalLM.from_pretrained(out)
    assert_equals_hooked(exported, adapted, circuit_for(source, architecture))


@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_that_trained_a_tied_head_gets_one_of_its_own(source):
    (source / "model.safetensors").unlink()
    tiny_model("llama", tie_word_embeddings=True).save_pretrained(source, max_shard_size="100KB")
    adapted, out = export_adapter(source, target_modules=["v_proj"], modules_to_save=["lm_head"])
    assert_equals_hooked(AutoModelForCausalLM.from_pretrained(out), adapted, circuit_for(source))
    assert not json.loads((out / "config.json").read_text())["tie_word_embeddings"]
    assert "lm_head.weight" in (out / "model.safetensors.index.json").read_text()


def test_an_adapter_trained_with_another_template_keeps_it(source):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    _, out = export_adapter(source, tokenizer=tokenizer, target_modules=["v_proj"])
    assert AutoTokenizer.from_pretrained(out).chat_template == tokenizer.chat_template
    assert differences(source, out)[0] == {"emdash-circuit.yaml", "chat_template.jinja"}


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
