"""`emdash-guard serve --print`, which needs no vLLM."""

import json
import shlex
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from emdash_guard.backends.vllm import launch
from emdash_guard.backends.vllm.steering import from_config, merged_adapter
from emdash_guard.cli.app import app
from emdash_guard.errors import BackendError, InputError, SteeringError
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.steering.circuit import save_circuit
from tests.support.tiny_models import save_tiny_model, tiny_tokenizer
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


@pytest.fixture(scope="module")
def adapters(subject, tmp_path_factory):
    """By name, each one's folder."""
    for name, settings in {
        "plain": {},
        "wide": {"rank_pattern": {"q_proj": 20}},
        "dora": {"use_dora": True},
    }.items():
        subject.add_adapter(name, tmp_path_factory.mktemp(name), **settings)
    return {name: own.folder for name, own in subject.adapters.items()}


def value(command, flag):
    return command[command.index(flag) + 1]


def test_an_adapter_is_served_under_its_own_name_alone_and_needs_no_copy(
    subject, adapters, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = adapters["plain"]
    command, steering = printed(folder, "--circuit", subject.folder / "circuit.yaml")
    assert command[2:6] == [
        str(subject.folder),
        "--served-model-name",
        str(folder),
        "--load-format",
    ]
    assert merged_adapter(json.loads(value(command, "--additional-config"))) == folder
    assert steering.circuit.fingerprint == find_checkpoint(str(folder)).fingerprint()
    assert not list(tmp_path.rglob("*.safetensors"))


def test_an_adapter_that_only_peft_can_merge_is_merged_once(
    subject, adapters, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # merged in float32
    folder, adapted = adapters["dora"], subject.adapters["dora"].model
    command, steering = printed(folder, "--circuit", subject.folder / "circuit.yaml")
    assert command[3:5] == ["--served-model-name", str(folder)]
    assert merged_adapter(json.loads(value(command, "--additional-config"))) is None
    assert steering.circuit.fingerprint == find_checkpoint(command[2]).fingerprint()
    merged, tokens = AutoModelForCausalLM.from_pretrained(command[2]), torch.arange(9)[None]
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, atol=1e-4, rtol=0)
    assert printed(folder)[0][2] == command[2]


def test_the_limits_of_multi_lora_come_from_the_adapters(subject, adapters):
    named = [f"{name}={adapters[name]}" for name in ("plain", "wide")]
    command, _ = printed(subject.folder, "--adapter", named[0], "--adapter", named[1])
    expected = ["--enable-lora", "--max-loras", "2", "--max-lora-rank", "32", "--lora-modules"]
    assert command[3:11] == [*expected, *named]
    command, _ = printed(subject.folder, "--adapter", named[0], "--", "--max_loras=5")
    assert ("--max-loras" in command, value(command, "--max-lora-rank")) == (False, "8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{base} --adapter {plain}", "takes NAME=DIR"),
        ("{base} --adapter a,b={plain}", "cannot be an adapter's name"),
        ("{base} --adapter a={base}", "has no adapter_config.json"),
        ("{base} --adapter a={plain} --adapter a={wide}", "Two models are named 'a'"),
        ("{base} --adapter a={dora}", "use_dora"),
        ("{wide} --adapter a={plain}", "is an adapter itself"),
        ("{base} --adapter a={plain} -- --lora-modules b=c", "would replace each --adapter"),
    ],
)
def test_mistakes_with_adapters_are_named(subject, adapters, arguments, message):
    with pytest.raises(InputError, match=message):
        printed(*(word.format(base=subject.folder, **adapters) for word in arguments.split()))


def test_an_adapter_is_served_only_on_its_own_base(subject, adapters, tmp_path):
    own = f"--adapter=a={adapters['plain']}"
    assert printed(shutil.copytree(subject.folder, tmp_path / "copy"), own)
    other = save_tiny_model("llama", tmp_path / "other", seed=1)
    with pytest.raises(SteeringError, match=r"'a' was made for .* add --other-weights"):
        printed(other, own)
    assert printed(other, own, "--other-weights")
    wider = save_tiny_model("llama", tmp_path / "wider", intermediate_size=128)
    with pytest.raises(SteeringError, match="'a' does not fit"):
        printed(wider, own, "--other-weights")


def test_an_adapter_with_its_own_chat_template_is_served_only_alone(subject, adapters, tmp_path):
    folder, tokenizer = shutil.copytree(adapters["plain"], tmp_path / "a"), tiny_tokenizer()
    tokenizer.chat_template = "Be brief. " + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    with pytest.raises(InputError, match="chat template of its own"):
        printed(subject.folder, f"--adapter=a={folder}")
    assert value(printed(folder)[0], "--tokenizer") == str(folder)


def test_vllm_stays_on_loopback_unless_it_is_part_of_a_cluster(monkeypatch):
    monkeypatch.setattr(launch.os, "environ", {})
    alone = launch.environment(["-tp", "2", "--served-model-name", "n"])
    assert (alone["VLLM_HOST_IP"], alone["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")
    assert launch.environment(["--nnodes=2"]) == {"VLLM_NO_USAGE_STATS": "1"}
    launch.os.environ["VLLM_HOST_IP"] = "127.0.0.2"
    assert launch.environment()["VLLM_HOST_IP"] == "127.0.0.2"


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
