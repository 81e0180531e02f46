"""A LoRA that `export` writes does in PEFT what the edit does through hooks.

tests/servers and tests/vllm_engine run the same files in llama-server, ollama and vLLM.
"""

import json
import shlex

import pytest
import torch
from gguf import GGUFReader
from peft import PeftModel
from safetensors.torch import load_file
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import EmdashError
from emdash_guard.model.loading import load_model
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.export import export
from emdash_guard.steering.lora import CONFIG, WEIGHTS, Lora
from tests.support.checkpoints import dequantised, edit_config, save_mxfp4
from tests.support.loras import TinyBase, random_lora
from tests.support.tiny_models import tiny_tokenizer

TOKENS = list(range(40, 52))


def assert_equals_hooked(base, exported, edit):
    found = exported(torch.tensor([TOKENS])).logits[0].log_softmax(-1)
    torch.testing.assert_close(found, base.logprobs(TOKENS, edit), atol=2e-4, rtol=0)
    assert (found - base.logprobs(TOKENS)).abs().max() > 0.02


def loaded(folder):
    """PEFT merges the adapter, and an error is raised if it expects a tensor that is missing."""
    return load_model(str(folder), device="cpu", dtype="float32").model


@pytest.fixture
def base(tmp_path):
    return TinyBase.save("llama", tmp_path)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "family",
    [
        *("llama", "gpt2", "gemma3", "gpt_oss", "granitemoe", "mixtral"),
        *("qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe"),
    ],
)
def test_a_circuit_on_an_adapter_becomes_one_lora(family, tmp_path):
    base = TinyBase.save(family, tmp_path)
    lora = random_lora(base.model, ("o_proj", "mlp.c_proj", "mlp.down_proj"))
    _, edit = base.export("out", "lora", lora, base.circuit())
    assert_equals_hooked(base, loaded(tmp_path / "out"), edit)


def test_a_circuit_alone_names_its_base_from_anywhere(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    circuit = base.circuit()
    export("base", circuit, tmp_path / "out", format="lora")
    monkeypatch.chdir(tmp_path / "out")
    assert_equals_hooked(base, loaded(tmp_path / "out"), circuit.edit)
    config = json.loads((tmp_path / "out" / CONFIG).read_text())
    assert (config["target_modules"], config["r"], config["lora_alpha"]) == (["down_proj"], 8, 8)


def test_a_lora_can_scale_the_neurons_of_mxfp4_experts(tmp_path):
    base = TinyBase(dequantised(save_mxfp4(tmp_path / "base")), tmp_path)
    _, edit = base.export("out", "lora", circuit=base.circuit())
    exported = PeftModel.from_pretrained(dequantised(tmp_path / "base"), tmp_path / "out")
    assert_equals_hooked(base, exported, edit)


def test_sglang_finds_q_beside_v_and_gate_beside_up(base, tmp_path):
    lora = random_lora(base.model, ("v_proj", "up_proj"), layers=[1])
    _, edit = base.export("out", "lora", lora)
    layers = {key.split(".")[-3] for key in load_file(tmp_path / "out" / WEIGHTS)}
    assert layers == {"q_proj", "v_proj", "gate_proj", "up_proj"}
    assert_equals_hooked(base, loaded(tmp_path / "out"), edit)
    assert Lora.read(tmp_path / "out").digest() == lora.digest()


def test_the_command_needs_no_circuit_for_an_adapter_and_says_how_to_serve(base, tmp_path):
    lora = random_lora(base.model, rank=17)
    lora.save(tmp_path / "fix", str(tmp_path / "base"))

    def command(out, *flags):
        flags = ["export", f"--model={tmp_path / 'fix'}", f"--out={tmp_path / out}", *flags]
        output = CliRunner().invoke(app, flags, catch_exceptions=False).stdout
        return " ".join(shlex.split(output.splitlines()[-1])).replace(f"{tmp_path}/", "")

    assert command("whole") == "vllm serve whole"
    assert_equals_hooked(base, loaded(tmp_path / "whole"), base.export("same", "lora", lora)[1])
    assert command("plain", "--format=lora") == (
        "vllm serve base --enable-lora --max-lora-rank 32 --lora-modules plain=plain"
    )
    assert command("a.gguf", "--format=GGUF") == "llama-server --model base.gguf --lora a.gguf"
    assert len(GGUFReader(tmp_path / "a.gguf").tensors) == 2 * len(lora.factors)
    for out, flags, message in [
        ("a.gguf", ["--format=gguf"], "already exists"),
        ("plain", ["--format=gguf"], "is a folder"),
        ("b.gguf", [], "add --format gguf"),
        ("b", ["--format=lora", "--dtype=float32"], "only for --format checkpoint"),
    ]:
        with pytest.raises(EmdashError, match=message):
            command(out, *flags)


def test_an_adapter_that_vllm_would_apply_in_part_is_refused(tmp_path):
    base = TinyBase.save("phi3", tmp_path)
    with pytest.raises(EmdashError, match=r"qkv_proj.*--format gguf"):
        base.export("out", "lora", random_lora(base.model, ("qkv_proj",)))


def test_an_adapters_own_template_is_served_or_refused(base, tmp_path):
    random_lora(base.model).save(tmp_path / "fix", str(tmp_path / "base"))
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    tokenizer.save_pretrained(tmp_path / "fix")
    command = export(str(tmp_path / "fix"), None, tmp_path / "out", format="lora")
    assert command[command.index("--tokenizer") + 1] == str(tmp_path / "out")
    assert (tmp_path / "out" / "chat_template.jinja").read_text() == tokenizer.chat_template
    with pytest.raises(EmdashError, match="chat template of its own"):
        export(str(tmp_path / "fix"), None, tmp_path / "out.gguf", format="gguf")


@pytest.mark.parametrize(
    ("family", "format", "neuron", "config", "message"),
    [
        ("llama", "lora", None, {}, "no edit to export"),
        ("llama", "gguf", {"clamp": 1.5}, {}, "needs a bias.*emdash-guard serve"),
        ("llama", "lora", {}, {"quantization_config": {"quant_method": "awq"}}, "unquantised"),
        ("llama", "lora", {}, {"intermediate_size": 128}, "has the shape"),
        ("opt", "gguf", {}, {}, "'opt'.*--format checkpoint"),
        ("phimoe", "lora", {"expert": 1}, {}, "'phimoe'.*--format checkpoint"),
    ],
)
def test_what_a_lora_cannot_hold_is_refused(family, format, neuron, config, message, tmp_path):
    source = TinyBase.save(family, tmp_path).folder / "base"
    edit_config(source, **config)
    neurons = [{"layer": 1, "index": 5, **(neuron or {})}]
    circuit = None if neuron is None else Circuit(model=str(source), neurons=neurons)
    with pytest.raises(EmdashError, match=message):
        export(str(source), circuit, tmp_path / "out", format=format)
    assert list(tmp_path.iterdir()) == [source]
