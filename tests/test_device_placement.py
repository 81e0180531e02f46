"""On one GPU or two, every tensor is where CUDA needs it. The GPUs are pretended."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from safetensors.torch import load_file
from transformers import AutoTokenizer
from transformers.integrations import moe
from typer.testing import CliRunner
from vllm_emdash.buffers import BypassCheck, DialReader, Strengths
from vllm_emdash.experts import ExpertMute, ExpertWeights
from vllm_emdash.neurons import DenseMute

from emdash_guard.api import GuardLogitsProcessor, steer
from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import open_backend
from emdash_guard.cli.app import app
from emdash_guard.fitting import fix
from emdash_guard.markers.marker import custom_marker
from emdash_guard.model import loading
from emdash_guard.model.layout import Layout
from emdash_guard.model.request import Sampling
from emdash_guard.steering.circuit import load_circuit
from emdash_guard.steering.steering import Steering
from tests.support.asking import ask, responses
from tests.support.pretend_gpu import PretendGpus, WrongDevice
from tests.vllm_plugin.subjects import make_subject


def spread(model, devices):
    """As `device_map="auto"` does: later layers on the last GPU, and hooks that move inputs."""
    model.to("cuda:0")
    if devices > 1:
        decoder = model.get_decoder()
        for module in (*decoder.layers[1:], decoder.norm):
            add_hook_to_module(module, AlignDevicesHook("cuda:1", place_submodules=True))
        add_hook_to_module(model.lm_head, AlignDevicesHook("cuda:0"))
    return model


@pytest.fixture
def on_gpus(monkeypatch):
    """Runs a function with every model that it loads on that many GPUs."""
    h100 = SimpleNamespace(memory_clock_rate=2_619_000, memory_bus_width=5120)
    load, histogram = loading._load_weights, torch.histc

    def run(devices, work):
        with monkeypatch.context() as patches, PretendGpus() as gpus:
            patches.setattr(loading, "_load_weights", lambda *how: spread(load(*how), devices))
            patches.setattr(loading, "use_onednn", lambda _: None)
            # What transformers asks of a GPU as it chooses a kernel for experts.
            patches.setattr(torch.cuda, "get_device_properties", lambda *_: h100)
            patches.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
            patches.setattr(moe, "is_cuda_stream_capturing", lambda: False, raising=False)
            patches.setattr(torch, "histc", lambda ids, **bins: histogram(ids.float(), **bins))
            result = work()
        assert gpus.used == set(range(devices))
        return result

    return run


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    "mistake",
    [
        lambda gpu: gpu + torch.ones(3),
        lambda gpu: gpu[1:].to("cuda:1") * gpu[1:],
        lambda gpu: gpu.exp().numpy(),
        lambda gpu: torch.ones(3)[gpu.long()],
        lambda gpu: gpu.index_select(0, torch.tensor([0])),
        lambda gpu: gpu.__setitem__([0, 1], torch.ones(2)),
        lambda gpu: torch.multinomial(gpu, 1, generator=torch.Generator()),
    ],
)
def test_the_pretended_gpu_refuses_what_cuda_does(mistake):
    with PretendGpus():
        gpu = torch.ones(3, device="cuda")
        assert (gpu[torch.tensor([0])] * torch.tensor(2)).cpu().numpy() == 2
        with pytest.raises(WrongDevice):
            mistake(gpu)


@pytest.mark.parametrize("devices", [1, 2])
def test_steered_guarded_generation_with_readings(habit_model, habit_circuit, on_gpus, devices):
    circuit, words = load_circuit(habit_circuit), (custom_marker("weather", words=["fog", "sun"]),)
    steering = Steering(circuit, guard="redirect", words=words)
    settings = BackendSettings(str(habit_model.folder), steering=steering, device="cpu")
    how = {"sampling": Sampling(1.0, 0.9, 20, 0.01, 1.1), "dial": circuit, "reasoning_tokens": 12}
    requests = [ask(f"Go {7**n}", max_tokens=4 + 4 * n, **how) for n in range(3)]

    def answers():
        return [response.answer for response in responses(open_backend(settings), requests)]

    assert on_gpus(devices, answers) == answers()


def test_steer_and_the_guard_in_transformers_generate(habit_model, habit_circuit, on_gpus):
    tokenizer = AutoTokenizer.from_pretrained(habit_model.folder)

    def tokens():
        model = loading.load_model(str(habit_model.folder), device="cpu").model
        inputs = tokenizer("bold", return_tensors="pt").to(model.device)
        with steer(model, habit_circuit):
            guard = [GuardLogitsProcessor(tokenizer)]
            return model.generate(**inputs, max_new_tokens=6, logits_processor=guard).tolist()

    assert on_gpus(2, tokens) == tokens()


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("\n".join(f"Go {number}" for number in range(48)))
    return path


@pytest.mark.usefixtures("toy_checks")
def test_mining_and_evaluating(habit_model, on_gpus, prompts, tmp_path):
    options = [*habit_model.options, f"--prompts={prompts}", f"--cache={tmp_path}"]
    options += ["--device=cpu", "--samples=1"]
    out, briefly = tmp_path / "circuit.yaml", ["--size=3", "--target=5%", "--budget=50%"]
    on_gpus(2, lambda: command("mine", *options, f"--out={out}", *briefly))
    options += [f"--circuit={out}", "--no-controls", "--json"]
    assert json.loads(on_gpus(2, lambda: command("evaluate", *options, "--budget=50%")))
    against = [f"--against={habit_model.folder}", "--budget=50%"]
    assert json.loads(on_gpus(2, lambda: command("evaluate", *options, *against)))


@pytest.mark.usefixtures("toy_checks")
def test_fixing(habit_model, on_gpus, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(fix, "_ANSWERS", 3)
    monkeypatch.setattr(fix, "_ROUNDS", [replace(each, steps=1) for each in fix._ROUNDS[:2]])
    options = [*habit_model.options, f"--prompts={prompts}", f"--cache={tmp_path}", "--device=cpu"]
    options += ["--marker=em_dash", "--words=oak", "--budget=50%", f"--out={tmp_path / 'fixed'}"]
    assert "To check that" in on_gpus(2, lambda: command("fix", *options))


@pytest.mark.parametrize("name", ["inspect", "probe", "patch", "entropy"])
def test_the_instruments(name, habit_model, habit_circuit, on_gpus, prompts):
    model, own = f"--model={habit_model.folder}", [f"--circuit={habit_circuit}", "--max-tokens=24"]
    arguments = {
        "inspect": [model, *own, "--prompt=Go 1"],
        "probe": [habit_model.folder, *own, f"--prompts={prompts}"],
        "patch": [model, *own, f"--prompts={prompts}", "--limit=5"],
        "entropy": [model, f"--contexts={prompts}"],
    }[name]
    assert json.loads(on_gpus(2, lambda: command(name, *arguments, "--device=cpu", "--json")))


@pytest.mark.parametrize("kind", ["qwen3", "mxfp4"])
@torch.no_grad()
def test_the_mutes_and_the_dial_of_a_vllm_worker(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    studied = make_subject(kind, tmp_path)
    entries, rows = (
        studied.circuit.neurons,
        ExpertWeights(studied.circuit.addresses, Layout(studied.model)),
    )
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        rows.collect(name, tensor)

    def step(device):
        strengths = Strengths(2, 8, torch.float32, torch.device(device))
        strengths.admit(1, 0.5)
        strengths.lay_out(np.array([1, 0]), np.array([2, 1]))
        if kind == "qwen3":
            mute, widths = DenseMute(entries, range(96), strengths.per_token), [96]
        else:
            mute = ExpertMute(entries, rows, strengths.per_token, "swigluoai", 2, True)
            widths = [64, 4]
        dial, check = (
            DialReader(studied.circuit, [mute], strengths.per_token),
            BypassCheck([mute], ""),
        )
        check.before_step("prefill", 3)
        output = mute(*(torch.linspace(-1, 1, 3 * n, device=device).view(3, n) for n in widths))
        check.after_step()
        return output.tolist(), dial.read(torch.tensor([1, 2], device=device)).tolist()

    with PretendGpus():
        on_a_gpu = step("cuda:1")
    assert on_a_gpu == step("cpu")
