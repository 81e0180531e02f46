"""`emdash-guard serve --print`, which needs no vLLM."""

import json
import shlex
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from emdash_guard.backends.vllm import launch
from emdash_guard.backends.vllm.steering import from_config
from emdash_guard.cli.app import app
from emdash_guard.errors import BackendError, InputError, SteeringError
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.steering.circuit import save_circuit
from tests.vllm_plugin.subjects import make_subject


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    subject = make_subject("llama", tmp_path_factory.mktemp("it's a model"))
    save_circuit(subject.circuit, subject.folder / "circuit.yaml")
    return subject


def printed(*arguments):
    result = CliRunner().invoke(
        app, ["serve", "--print", *map(str, arguments)], catch_exceptions=False
    )
    command = shlex.split(result.stdout)
    return command, from_config(json.loads(command[command.index("--additional-config") + 1]))


def test_the_command_holds_the_whole_circuit_tied_to_the_weights(subject):
    circuit = subject.folder / "circuit.yaml"
    command, steering = printed(subject.folder, "--circuit", circuit, "--guard=BAN", "--", "-tp", 2)
    assert command[:3] + command[-2:] == ["vllm", "serve", str(subject.folder), "-tp", "2"]
    assert (steering.circuit.edit.clamps, steering.guard) == (subject.circuit.edit.clamps, "ban")
    assert steering.circuit.fingerprint == find_checkpoint(str(subject.folder)).fingerprint()


def test_an_adapter_is_merged_once_and_keeps_its_name(subject, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = LoraConfig(target_modules="all-linear", r=2, init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(subject.folder), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # merged in float32
    command, steering = printed(tmp_path / "adapter", "--circuit", subject.folder / "circuit.yaml")
    assert command[3:5] == ["--served-model-name", str(tmp_path / "adapter")]
    assert steering.circuit.fingerprint == find_checkpoint(command[2]).fingerprint()
    merged, tokens = AutoModelForCausalLM.from_pretrained(command[2]), torch.arange(9)[None]
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=0)
    assert printed(tmp_path / "adapter")[0][2] == command[2]


def test_other_weights_need_consent(subject, tmp_path):
    save_circuit(subject.circuit.model_copy(update={"fingerprint": "abc"}), tmp_path / "c.yaml")
    with pytest.raises(SteeringError, match="other weights"):
        printed(subject.folder, "--circuit", tmp_path / "c.yaml")
    _, steering = printed(subject.folder, "--circuit", tmp_path / "c.yaml", "--other-weights")
    assert steering.circuit.fingerprint != "abc"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--always-on"], "needs a --circuit"),
        (["--circuit", "0.5"], "Name a circuit file"),
        (["--guard", "bam"], "ban or redirect"),
        (["--", "--load_format=auto"], "--load-format"),
        (["--", "--additional-config.x", "1"], "--additional-config"),
    ],
)
def test_mistakes_are_named(subject, arguments, message):
    with pytest.raises(InputError, match=message):
        printed(subject.folder, *arguments)


def test_another_release_of_vllm_is_named_with_the_install_command(subject, monkeypatch):
    monkeypatch.setattr(launch, "version", lambda _: "0.35.0")
    with pytest.raises(BackendError, match=r"0\.35\.0.*emdash-guard\[vllm\].*export --format lora"):
        CliRunner().invoke(app, ["serve", str(subject.folder)], catch_exceptions=False)


def test_vllm_is_told_to_read_the_files_that_transformers_reads(subject, tmp_path):
    folder = shutil.copytree(subject.folder, tmp_path / "mistral")
    assert not {"--config-format", "--trust-remote-code"} & {*printed(folder)[0]}
    (folder / "tekken.json").write_text("{}")
    flags = "--trust-remote-code --config-format hf --tokenizer-mode hf --load-format emdash"
    assert flags in shlex.join(printed(folder, "--trust-remote-code")[0])
    own, _ = printed(folder, "--", "--tokenizer_mode=mistral")
    assert ("--config-format" in own, "--tokenizer-mode" in own) == (True, False)
