"""Loading real checkpoints: quantised, multimodal, large, or with their own code."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedModel
from transformers.integrations import hub_kernels
from transformers.quantizers import quantizer_mxfp4

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import BackendError
from emdash_guard.model import checkpoint, loading, progress
from emdash_guard.model.loading import load_model
from emdash_guard.model.request import Sampling
from emdash_guard.model.sequence import render
from tests.support.asking import ask, responses
from tests.support.checkpoints import dequantised, edit_config, save_mxfp4, stored_tensors
from tests.support.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer
from tests.support.versions import needs_transformers

TOKENS = torch.tensor([[1, 2, 3]])


@pytest.fixture
def folder(tmp_path):
    return save_tiny_model("llama", tmp_path / "model")


def backend_for(path, **settings):
    return open_backend(BackendSettings(str(path), device="cpu", **settings))


def install_kernels(monkeypatch, installed=True):
    """As if `kernels` and triton were installed, or were not. Fetching a kernel is an error."""

    def fetch(name, **_):
        raise RuntimeError(f"fetched {name}")

    monkeypatch.setattr(checkpoint, "find_spec", lambda _: installed)
    monkeypatch.setattr(quantizer_mxfp4, "is_kernels_available", lambda: installed)
    monkeypatch.setattr(quantizer_mxfp4, "is_triton_available", lambda *_: installed)
    monkeypatch.setattr(hub_kernels, "get_kernel", fetch)


@pytest.mark.parametrize(
    ("installed", "settings"),
    [
        (True, {}),
        (False, {}),
        (False, {"trust_remote_code": True}),
        (True, {"trust_remote_code": True, "unpack": True}),
    ],
)
def test_mxfp4_is_unpacked_and_says_so(tmp_path, monkeypatch, installed, settings):
    install_kernels(monkeypatch, installed)
    with progress.listen((lines := []).append):
        loaded = load_model(str(save_mxfp4(tmp_path)), device="cpu", **settings)
    torch.testing.assert_close(loaded.model(TOKENS).logits, dequantised(tmp_path)(TOKENS).logits)
    assert any("Unpacking its mxfp4 weights" in line for line in lines)


@needs_transformers("5.25", "a CPU always unpacks")
def test_mxfp4_runs_packed_when_asked(tmp_path, monkeypatch):
    install_kernels(monkeypatch)
    with pytest.raises(BackendError, match="fetched kernels-community/"):
        load_model(str(save_mxfp4(tmp_path)), device="cpu", trust_remote_code=True)


def test_packed_mxfp4_never_falls_back_unseen(tmp_path, monkeypatch):
    install_kernels(monkeypatch)
    monkeypatch.setattr(quantizer_mxfp4, "is_triton_available", lambda *_: False)
    with pytest.raises(BackendError, match="can only run unpacked"):
        load_model(str(save_mxfp4(tmp_path)), device="cpu", trust_remote_code=True)


def test_the_cache_tells_packed_from_unpacked(tmp_path, folder, monkeypatch):
    def identities(installed, **settings):
        install_kernels(monkeypatch, installed)
        paths = (tmp_path / "packed", folder)
        return [backend_for(path, trust_remote_code=True, **settings).identity() for path in paths]

    save_mxfp4(tmp_path / "packed")
    packed, unpacked = identities(True), identities(False)
    assert packed[0] != unpacked[0]
    assert packed[1] == unpacked[1]
    assert identities(True, needs_readings=True) == unpacked


def test_fp8_is_unpacked_too(folder):
    tensors, expected = stored_tensors(folder), tiny_model("llama")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 4).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = torch.full(
            [size // 32 for size in tensors[name].shape], 0.25
        )
        expected.get_parameter(name).data = tensors[name].float() / 4
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    loaded = load_model(str(folder), device="cpu")
    torch.testing.assert_close(loaded.model(TOKENS).logits, expected(TOKENS).logits)


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_implementation": "kernels-community/flash-attn"},
        {"_attn_implementation": {"": "kernels-community/flash-attn"}},
        {"quantization_config": {"quant_method": "eetq"}},
    ],
)
def test_a_configuration_that_needs_code_from_the_hub_is_refused(folder, monkeypatch, changes):
    install_kernels(monkeypatch)
    edit_config(folder, **changes)
    with pytest.raises(BackendError, match=r"code from the hub.*--trust-remote-code"):
        load_model(str(folder), device="cpu")


def test_layers_are_never_swapped_for_the_hubs_kernels(folder, monkeypatch):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda _, use, *__: asked.append(use))
    load_model(str(folder), device="cpu", trust_remote_code=True)
    assert asked == [False]


def test_a_model_that_does_not_fit_is_noticed_and_not_mined(folder, monkeypatch):
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.layers.0"], "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers.1": "disk"}
    monkeypatch.setattr(loading, "_device_map", lambda _: places)
    with pytest.warns(UserWarning, match="does not fit"), progress.listen((lines := []).append):
        load_model(str(folder), device="cpu")
    assert "very slow" in lines[-1]
    with pytest.raises(BackendError, match="does not fit"):
        load_model(str(folder), device="cpu", unpack=True)


_VISION = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 14}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
_WRAPPERS = {
    "mistral3": ({}, {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}),
    "qwen3_vl": (
        {"rope_parameters": _MROPE},
        {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "deepstack_visual_indexes": []},
    ),
    "qwen2_5_vl": ({"rope_parameters": _MROPE}, {"depth": 1, "num_heads": 2}),
}


@pytest.mark.parametrize("wrapper", _WRAPPERS)
def test_a_multimodal_wrapper_answers_as_generate_does(tmp_path, wrapper):
    tokenizer, (own, vision) = tiny_tokenizer(), _WRAPPERS[wrapper]
    text = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"initializer_range": 0.2, "sliding_window": None, "eos_token_id": None}
    text |= {"model_type": "mistral"} if wrapper == "mistral3" else own
    torch.manual_seed(0)
    config = AutoConfig.for_model(wrapper, text_config=text, vision_config=_VISION | vision)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    requests = [ask(prompt, max_tokens=8) for prompt in ("Hi", "The rain in the night.")]
    for request, response in zip(requests, responses(backend_for(tmp_path), requests), strict=True):
        prompt = torch.tensor([render(tokenizer, request).tokens])
        expected = model.generate(prompt, max_new_tokens=8)[0, prompt.shape[1] :]
        assert response.answer == loading.decode_text(tokenizer, expected.tolist())
        assert response.answer


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_of_weights_is_mapped_while_it_is_widened(folder):
    """Mapped pages would add the files' size to the peak. benchmarks/loading_memory measures it."""
    tiny_model("llama").bfloat16().save_pretrained(folder)
    mapped = []

    def look(line):
        if line.startswith("Loading weights"):
            mapped.append(str(folder) in Path("/proc/self/maps").read_text())

    with progress.listen(look, every=0):
        assert load_model(str(folder), device="cpu").model.dtype == torch.float32
    assert mapped == [False] * len(stored_tensors(folder))


def test_the_gate_hears_of_every_stage(folder):
    (folder / "notes.json").write_text(json.dumps("x" * 2**22))
    requests = [ask(prompt, max_tokens=3, sampling=Sampling(1.0)) for prompt in ("Hi", "Rain")]
    with progress.listen((lines := []).append, every=0):
        backend = backend_for(folder)
        backend.identity()
        responses(backend, requests)
    stages = ["Hashing", f"Loading {folder}", "Loading weights", "Reading prompts", "Generating"]
    first = [[line.startswith(stage) for line in lines].index(True) for stage in stages]
    assert first == sorted(first)
    assert "Reading prompts: 0 of 2 done, layer 2 of 2" in lines


def test_updates_are_spaced_out_and_steps_are_not():
    with progress.listen((lines := []).append, every=60):
        progress.update("quick")
        progress.announce("one")
        progress.announce("two")
        progress.update("soon after")
    progress.announce("unheard")
    assert lines == ["one", "two"]
