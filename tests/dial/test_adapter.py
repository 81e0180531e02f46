"""An adapter beside its base, held against the two models as `--model` loads them."""

import json
import weakref

import peft
import pytest
import torch
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.config.markers import definitions_of
from emdash_guard.dial import adapter
from emdash_guard.dial.inspection import InspectedPassage, InspectOptions, load_inspection
from emdash_guard.dial.opening import load_inspector
from emdash_guard.errors import EmdashError
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import custom_marker
from emdash_guard.measuring.fix_record import FIX_FILE, FixRecord
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.model.decoding import Decoder
from emdash_guard.model.loading import load_model
from emdash_guard.model.sequence import render
from emdash_guard.steering.vocabulary import read_vocabulary
from tests.support.inspecting import save_any_adapter
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")  # about the tied head
LORA = {"r": 2, "target_modules": ["down_proj", "o_proj"]}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_model(
        "llama", tmp_path_factory.mktemp("base"), mlp_bias=True, tie_word_embeddings=True
    )


@torch.no_grad()
def assert_figures_are_the_models(passage, writer, **models):
    for name, loaded in models.items():
        prompt = render(loaded.tokenizer, passage.request).tokens
        logits = loaded.model(torch.tensor([[*prompt, *passage.ids]]), use_cache=False).logits
        probabilities = logits[0, len(prompt) - 1 : -1].softmax(-1)
        dashes = read_vocabulary(loaded.tokenizer).whole_marks(BUILT_IN["em_dash"])
        for token, row in zip(passage.tokens, probabilities, strict=True):
            reading = token if name == writer else token.other_model
            assert reading.probability == pytest.approx(row[token.id].item(), abs=2e-5)
            assert reading.alternatives[0].probability == pytest.approx(row.max().item(), abs=2e-5)
        first = getattr(passage.tokens[0].habits["em_dash"], name)
        assert first == pytest.approx(probabilities[0, dashes].sum().item(), abs=2e-5)


@pytest.mark.parametrize(
    ("config", "reloads"),
    [
        (peft.LoraConfig(**LORA, use_dora=True, modules_to_save=["lm_head"]), False),
        (peft.LoraConfig(r=2, target_modules=["lm_head"]), False),
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), False),
        (peft.LoraConfig(**LORA, bias="all"), True),
        (peft.LoraConfig(**LORA, init_lora_weights="pissa"), True),
        (peft.LoraConfig(**LORA, layer_replication=[(0, 2), (1, 2)]), True),
    ],
    ids=["DoRA and a saved head", "tied head", "IA3", "trained biases", "PiSSA", "repeated layers"],
)
def test_any_adapter_is_compared_with_its_true_base(base, tmp_path, monkeypatch, config, reloads):
    folder, copies = save_any_adapter(base, tmp_path, config), []

    def load_one_copy(*args, **kwargs):
        assert not any(copy() for copy in copies)
        loaded = load_model(*args, **kwargs)
        copies.append(weakref.ref(loaded.model))
        return loaded

    monkeypatch.setattr(adapter, "load_model", load_one_copy)
    inspector = load_inspector(InspectOptions(str(folder)))
    passage = InspectedPassage(request=inspector.request("Hi"))
    tokens = inspector.encode(passage.request, "The rain—and sun")
    inspector.read(inspector.setup, passage, tokens, passage.tokens.extend)
    models = {"base": load_model(str(base)), "adapter": load_model(str(folder))}
    assert_figures_are_the_models(passage, "adapter", **models)
    assert any(abs(t.probability - t.other_model.probability) > 1e-4 for t in passage.tokens)
    assert len(copies) == 1 + reloads


def test_an_adapter_that_cannot_be_applied_is_refused(base, tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(EmdashError, match="works outside the model's layers"):
        load_inspector(InspectOptions(str(save_any_adapter(base, tmp_path, config))))


def test_the_command_prints_both_answers_with_the_habits_of_the_fix(base, tmp_path):
    folder = save_any_adapter(base, tmp_path / "fix", peft.LoraConfig(**LORA))
    pets = definitions_of([custom_marker("pets", words=["the night"])])
    asked = GenerationSettings(system="Be brief.")
    fix = FixRecord(
        edit="adapter", model="m", habits=["pets", "em_dash"], markers=pets, generation=asked
    )
    (folder / FIX_FILE).write_text(fix.model_dump_json())

    def inspect(*more, model=folder):
        flags = [f"--model={model}", "--prompt=Hi", "--max-tokens=6", "--seed=3", "--json", *more]
        return CliRunner().invoke(app, ["inspect", *flags], catch_exceptions=False).stdout

    (path := tmp_path / "i.json").write_text(inspect())
    printed = load_inspection(path)
    assert (printed.setup.base, printed.setup.habits) == (str(base), ("pets", "em_dash"))
    assert printed.passage.request.messages[0].content == "Be brief."
    assert printed.before.ids != printed.passage.ids
    models = {"base": load_model(str(base)), "adapter": load_model(str(folder))}
    for (writer, loaded), passage in zip(models.items(), printed.passages, strict=True):
        [sequence] = Decoder(loaded).generate([printed.passage.request])
        assert passage.ids == sequence.tokens
        assert_figures_are_the_models(passage, writer, **models)

    assert json.loads(inspect("--marker=bold", "--words=sun"))["setup"]["habits"] == [
        "bold",
        "words",
    ]
    alone = json.loads(inspect("--no-base", "--system=Be brief."))
    assert alone["before"] is None
    for then, now in zip(alone["passage"]["tokens"], printed.passage.tokens, strict=True):
        assert (then["id"], then["p_mark"]) == pytest.approx((now.id, now.p_mark), abs=2e-5)
    with pytest.raises(EmdashError, match="Choose one of bold, words"):
        inspect("--marker=bold", "--words=sun", model=base)
