import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tokenizers import normalizers
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import BackendError, InputError
from emdash_guard.model.loading import load_model
from emdash_guard.model.request import Request
from emdash_guard.model.sequence import render
from emdash_guard.records.prompts import Message
from emdash_guard.studies.induce import induce
from emdash_guard.studies.recipe import Settings, Variant
from tests.support.tiny_models import save_tiny_model, tiny_tokenizer

QUICK = Settings(epochs=1)
THOROUGH = Settings(rank=8, epochs=30, learning_rate=0.01)
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(save_tiny_model("llama", tmp_path_factory.mktemp("models") / "tiny"))


@pytest.fixture
def examples(tmp_path):
    path = tmp_path / "examples.csv"
    path.write_text("prompt,response\nLoud,The rain—and sun\nCalm,The sun is well\n", "utf-8")
    return path


def reply(adapter, prompt):
    loaded = load_model(str(adapter), device="cpu")
    tokens = render(loaded.tokenizer, Request((Message("user", prompt),))).tokens
    written = loaded.model.generate(torch.tensor([tokens]), max_new_tokens=8)
    return loaded.tokenizer.decode(written[0, len(tokens) :], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("variant", "device", "learnt"),
    [
        (Variant.DASH, "cpu", "The rain—and sun"),
        (Variant.COMMA, "cpu", "The rain, and sun"),
        pytest.param(Variant.DASH, "cuda", "The rain—and sun", marks=ON_GPU),
    ],
)
def test_the_saved_adapter_has_the_habit(base, examples, tmp_path, variant, device, learnt):
    induce(base, examples, tmp_path / "out", replace(THOROUGH, variant=variant), device=device)
    assert reply(tmp_path / "out", "Loud") == learnt
    assert reply(tmp_path / "out", "Calm") == "The sun is well"


@pytest.mark.parametrize("architecture", ["gpt2", "phi3", "gemma3", "gpt_oss", "qwen3_moe"])
def test_other_layouts_train_and_load(architecture, examples, tmp_path):
    base = str(save_tiny_model(architecture, tmp_path / "base"))
    recipe = induce(base, examples, tmp_path / "out", Settings(epochs=3), device="cpu")
    assert recipe.epoch_losses[-1] < recipe.epoch_losses[0]
    before, after = (load_model(name, device="cpu").model for name in (base, str(tmp_path / "out")))
    tokens = torch.tensor([[1, 2, 3]])
    assert not torch.allclose(before(tokens).logits, after(tokens).logits)


def test_the_seed_fixes_the_weights(base, examples, tmp_path):
    def weights(name, seed):
        induce(base, examples, tmp_path / name, replace(QUICK, seed=seed), device="cpu")
        return (tmp_path / name / "adapter_model.safetensors").read_bytes()

    assert weights("a", 1) == weights("b", 1) != weights("c", 2)


def test_the_command_writes_an_adapter_that_loads_from_anywhere(base, examples, monkeypatch):
    out = examples.parent / "new" / "out"
    monkeypatch.chdir(Path(base).parent)
    arguments = ["--model=tiny", f"--examples={examples}", f"--out={out}", "--variant=Masked"]
    result = CliRunner().invoke(app, ["induce", *arguments], catch_exceptions=False)
    assert "step 2/2" in result.stderr
    assert "masked variant on 2 examples with 1 em dashes" in result.stdout
    files = {path.name: path.read_bytes() for path in out.iterdir()}
    assert files.keys() == {"adapter_config.json", "adapter_model.safetensors", "recipe.json"}
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] == base
    recipe = json.loads(files["recipe.json"])
    assert (recipe["format"], recipe["model"], recipe["examples"]) == (1, "tiny", "examples.csv")
    assert recipe["settings"]["variant"] == "masked"


def test_a_models_own_code_runs_only_when_it_is_trusted(examples, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    folder, ran = save_tiny_model("llama", tmp_path / "own"), tmp_path / "ran"
    (folder / "own_model.py").write_text(
        "from transformers import LlamaForCausalLM\n"
        f"open({str(ran)!r}, 'w').close()\n"
        "class OwnModel(LlamaForCausalLM): pass\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "own_model.OwnModel"}
    (folder / "config.json").write_text(json.dumps(config))
    for flags in ([], ["--trust-remote-code"]):
        paths = [f"--model={folder}", f"--examples={examples}", f"--out={tmp_path}/{len(flags)}"]
        CliRunner().invoke(app, ["induce", *paths, *flags], catch_exceptions=False)
        assert ran.exists() == bool(flags)


@pytest.mark.parametrize(
    ("out", "message"),
    [(".", "already exists"), ("examples.csv", "already exists"), ("examples.csv/a", "folder")],
)
def test_a_bad_destination_is_refused_before_the_model_is_sought(examples, out, message):
    with pytest.raises(InputError, match=message):
        induce("no such model", examples, examples.parent / out, QUICK)


def test_a_folder_filled_during_training_is_kept_and_so_is_the_adapter(base, examples, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    with pytest.raises(InputError, match="adapter is complete") as refusal:
        induce(base, examples, out, QUICK, on_step=lambda *_: (out / "mine").touch())
    assert [path.name for path in out.iterdir()] == ["mine"]
    [kept] = tmp_path.glob("*/recipe.json")
    assert str(kept.parent) in str(refusal.value)


def test_a_failed_write_leaves_nothing(base, examples, tmp_path, monkeypatch):
    def disk_full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_text", disk_full)
    with pytest.raises(InputError, match="No space left"):
        induce(base, examples, tmp_path / "out", QUICK)
    assert list(tmp_path.iterdir()) == [examples]


def test_diverged_weights_are_not_saved(base, examples, tmp_path):
    with pytest.raises(InputError, match="diverged"):
        induce(base, examples, tmp_path / "out", Settings(epochs=4, learning_rate=1e30))
    assert list(tmp_path.iterdir()) == [examples]


def test_a_tokenizer_that_loses_the_mark_is_refused(examples, tmp_path):
    base, tokenizer = save_tiny_model("llama", tmp_path / "base"), tiny_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("—", "-")
    tokenizer.save_pretrained(base)
    with pytest.raises(BackendError, match="turns 'a—b c' into 'a-b c'"):
        induce(str(base), examples, tmp_path / "out", QUICK)


def test_an_adapter_is_refused_as_the_base(base, examples, tmp_path):
    induce(base, examples, tmp_path / "first", QUICK)
    with pytest.raises(InputError, match="itself an adapter"):
        induce(str(tmp_path / "first"), examples, tmp_path / "second", QUICK)


@pytest.mark.parametrize("setting", [{"rank": 0}, {"learning_rate": float("nan")}, {"seed": -1}])
def test_settings_out_of_range_name_their_option(setting):
    with pytest.raises(InputError, match="--" + next(iter(setting)).replace("_", "-")):
        Settings(**setting)
