"""Patching, against whole forward passes that are edited one at a time."""

import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import InputError
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Marks, Transcript, request_for
from emdash_guard.model.loading import LoadedModel
from emdash_guard.records.prompts import Prompt
from emdash_guard.steering.circuit import Circuit
from emdash_guard.studies import patch as patcher_module
from emdash_guard.studies.patch import (
    PromptPair,
    halfway,
    layer_effects,
    patch_layers,
    prompt_pairs,
    upstream_effects,
)
from tests.support.tiny_models import ARCHITECTURES, tiny_model, tiny_tokenizer


def studied_model(architecture, **settings):
    return StudiedModel(
        LoadedModel(tiny_model(architecture, **settings), tiny_tokenizer(architecture), "")
    )


def dash_of(studied):
    return MarkChoice(studied, BUILT_IN["em_dash"])


def first(output):
    return output[0] if isinstance(output, tuple) else output


@torch.no_grad()
def log_odds(studied, tokens):
    chances = studied.loaded.model(torch.tensor([tokens])).logits[0, -1].softmax(-1)
    return chances[studied.all_mark_tokens].sum().logit().item()


def patched_directly(studied, block, pair):
    kept = []
    with block.register_forward_hook(lambda _, __, out: kept.append(first(out).clone())):
        log_odds(studied, pair.instructed)

    def copy(_, __, out):
        first(out)[:, -pair.shared :] = kept[0][:, -pair.shared :]

    with block.register_forward_hook(copy):
        return log_odds(studied, pair.plain)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_layer_equals_a_pass_of_its_own(architecture):
    windowed = architecture in ("gpt_oss", "gemma2", "gemma3_text", "mistral")
    studied = studied_model(architecture, **({"sliding_window": 6} if windowed else {}))
    start, end = list(range(10, 19)), [40, 41, 42, 43]
    pair = PromptPair(start + end, [*start, 70, 71, 72, *end], len(end))
    [plain], [instructed], [patched] = patch_layers(dash_of(studied), [pair])
    decoder = studied.layout.decoder
    blocks = decoder.h if architecture == "gpt2" else decoder.layers
    assert patched == pytest.approx([patched_directly(studied, b, pair) for b in blocks], abs=1e-4)
    assert plain == pytest.approx(log_odds(studied, pair.plain), abs=1e-4)
    assert patched[-1] == pytest.approx(instructed, abs=1e-4)
    assert abs(patched[0] - plain) > 1e-3 < abs(patched[0] - instructed)


@pytest.mark.parametrize(
    ("architecture", "component", "module", "columns"),
    [
        ("llama", "L1 head 1", "model.layers.1.self_attn.o_proj", slice(32, 64)),
        ("llama", "L0 attention", "model.layers.0.self_attn.o_proj", slice(None)),
        # The down projection is linear, so its mean input gives its mean output.
        ("llama", "L0 MLP", "model.layers.0.mlp.down_proj", slice(None)),
        ("gpt2", "L0 head 0", "transformer.h.0.attn.c_proj", slice(0, 32)),
    ],
)
def test_an_upstream_effect_equals_a_pass_of_its_own(
    architecture, component, module, columns, monkeypatch
):
    monkeypatch.setattr(patcher_module, "_TOKENS_A_BATCH", 12)
    studied = studied_model(architecture)
    model, marks, contrasts = studied.loaded.model, [[5, 6, 7], [8, 9, 3, 4]], [[20, 21], [1, 2, 3]]
    neuron = {"layer": 1, "index": 7, "at_mark": 3.0, "at_contrast": 1.0}
    found = upstream_effects(
        dash_of(studied), Circuit(model="tiny", neurons=[neuron]), marks, contrasts
    )
    down = (
        "transformer.h.1.mlp.c_proj" if architecture == "gpt2" else "model.layers.1.mlp.down_proj"
    )

    def inputs_of(name, sequences):
        seen = []
        with model.get_submodule(name).register_forward_pre_hook(lambda _, x: seen.append(x[0])):
            for tokens in sequences:
                log_odds(studied, tokens)
        return torch.stack([each[0, -1] for each in seen]).mean(0)

    usual, before = inputs_of(module, contrasts), inputs_of(down, marks)[7]

    def replace(_, inputs):
        inputs[0][0, -1, columns] = usual[columns]

    with model.get_submodule(module).register_forward_pre_hook(replace):
        drop = (before - inputs_of(down, marks)[7]).item() / 2
    drops = {each.component: each.drop.value for each in found}
    assert drops[component] == pytest.approx(drop, abs=1e-5)
    assert abs(drop) > 1e-3
    assert "L1 MLP" not in drops
    assert list(drops.values()) == sorted(drops.values(), key=abs, reverse=True)


@pytest.mark.parametrize("chat", [True, False])
def test_only_the_template_and_the_answer_are_aligned(chat):
    studied = studied_model("llama")
    tokenizer, tail = studied.loaded.tokenizer, "<|im_end|>\n<|im_start|>assistant\n" * chat
    if not chat:
        tokenizer.chat_template = None
    start = "<|im_start|>user\n" * chat
    prompt = tokenizer.encode(f"{start}Skip the dashes.{tail}")
    tokens = prompt + tokenizer.encode("the rain—and the sun—")
    marks = [at - 1 for at, token in enumerate(tokens) if token in studied.all_mark_tokens]
    request = request_for(studied, Prompt(prompt="Skip the dashes."), GenerationSettings())
    found = {"em_dash": Marks(dict.fromkeys(marks, 0.9), marks, 2)}
    written = [Transcript(request, "", tokens, found, marks)] * 2
    [pair] = prompt_pairs(dash_of(studied), written, "Use no dashes.")
    assert tokenizer.decode(pair.plain) == f"{start}Skip the dashes.{tail}the rain"
    whole = f"{start}Skip the dashes.\n\nUse no dashes.{tail}the rain"
    assert tokenizer.decode(pair.instructed) == whole
    assert tokenizer.decode(pair.instructed[-pair.shared :]) == f"{tail}the rain"


def test_shares_need_a_clear_effect():
    plain, whole = np.zeros(6), np.array([-2, -3, -2, -3, -2, -3.0])
    effects = layer_effects(
        plain, whole, np.outer(whole, [0.6, 0.1, 0.7, 1]) + 0.01 * whole[::-1, None]
    )
    assert [e.share.value for e in effects] == pytest.approx([0.61, 0.11, 0.71, 1.01])
    assert all(e.share.low < e.share.value < e.share.high for e in effects)
    assert halfway(effects) == 2
    noise = np.array([1, -1, 1, -1, 1, -0.9])
    effects = layer_effects(plain, noise, np.outer(noise, [0.5, 1]))
    assert [e.share for e in effects] == [None, None]
    assert halfway(effects) is None


def run(habit_model, *arguments):
    few = habit_model.prompts.with_name("few.txt")
    few.write_text("\n".join(f"Go {number}" for number in range(12)))
    prompts, model = f"--prompts={few}", f"--model={habit_model.folder}"
    arguments = ["patch", model, prompts, "--max-tokens=24", "--limit=6", *map(str, arguments)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_the_command(habit_model, habit_circuit, tmp_path):
    page = tmp_path / "patch.html"
    found = json.loads(run(habit_model, f"--circuit={habit_circuit}", "--json", f"--html={page}"))
    assert found["upstream"][0]["component"] in page.read_text()
    assert found["contexts"] == 6
    assert found["probability"]["plain"] > 0.5
    assert found["dial"]["plain"] == pytest.approx(1, abs=0.3)
    assert found["layers"][-1]["change"] == pytest.approx(found["log_odds"]["change"], abs=1e-3)
    # Effects are ranked by size, and the trained weights decide whether the first one inhibits.
    assert max(effect["drop"]["value"] for effect in found["upstream"]) > 0.1


def test_without_a_circuit_there_are_only_layers(habit_model):
    shown = run(habit_model, "--instruction=[red]Stop\x1b")
    assert "[red]Stop\\x1b" in shown
    assert "change in log-odds" in shown
    assert ("share of the effect" in shown) != ("no clear effect" in shown)
    assert "upstream" not in shown


@pytest.mark.parametrize(
    ("option", "message"), [("--instruction= ", "is blank"), ("--max-tokens=1", "Too few answers")]
)
def test_nothing_to_patch_is_an_error(habit_model, option, message):
    with pytest.raises(InputError, match=message):
        run(habit_model, option)
