"""The probe, against unbatched passes, and its interval against simulation."""

import json
import shutil
import weakref

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import InputError
from emdash_guard.gate.separation import Context, at_marks, load_contexts, separation
from emdash_guard.model.layout import Layout
from emdash_guard.model.loading import load_model
from emdash_guard.steering.circuit import load_circuit
from emdash_guard.steering.hooks import Reader, dial_reading
from emdash_guard.studies import probe as probing
from tests.support.tiny_models import save_tiny_model


def run(*arguments):
    arguments = ["probe", "--max-tokens=24", "--device=cpu", *map(str, arguments)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def options(habit_circuit, tmp_path_factory):
    prompts = tmp_path_factory.mktemp("probe") / "prompts.txt"
    prompts.write_text("\n".join(f"Go {number}" for number in range(200, 240)))
    return [f"--circuit={habit_circuit}", f"--prompts={prompts}"]


@pytest.fixture(scope="module")
def untrained(habit_circuit, tmp_path_factory):
    architecture = load_circuit(habit_circuit).shape.architecture
    # The short context stops a random gpt-oss from reasoning at length.
    folder = tmp_path_factory.mktemp("untrained")
    save_tiny_model(architecture, folder, max_position_embeddings=128)
    (folder / "chat_template.jinja").unlink()
    return folder


@pytest.fixture(scope="module")
def probed(habit_model, untrained, options):
    saved = untrained / "contexts.json"
    shown = run(habit_model.folder, untrained, *options, f"--save-contexts={saved}", "--json")
    return json.loads(shown), saved


@torch.no_grad()
def directly(folder, circuit, contexts):
    model, readings = load_model(str(folder), device="cpu").model, []
    with Reader(Layout(model), circuit.addresses) as reader:
        for each in contexts:
            model(torch.tensor([each.tokens]))
            readings += dial_reading(circuit, reader.activations())[0, each.positions].tolist()
    return np.array(readings)


def test_separation_equals_direct_computation(probed, habit_model, untrained, habit_circuit):
    (first, second), contexts = probed[0]["models"], load_contexts(probed[1]).contexts
    circuit, marked = load_circuit(habit_circuit), at_marks(contexts)
    dials = [directly(each, circuit, contexts) for each in (habit_model.folder, untrained)]
    expected = [dial[marked].mean() - dial[~marked].mean() for dial in dials]
    found = [each["separation"]["value"] for each in (first, second)]
    assert found == pytest.approx(expected, abs=1e-4)
    assert found[0] == pytest.approx(1, abs=0.15)
    assert second["change"]["value"] == pytest.approx(found[1] - found[0])
    paired = separation(contexts, dials[1] - dials[0])
    assert second["change"] == pytest.approx(vars(paired), abs=1e-3)
    assert first["probability"] > 0.5 > second["probability"]
    assert "has no chat template" in probed[0]["notes"][0]
    assert first["written"]["marks"] >= probed[0]["mark_contexts"] >= 20


def test_saved_contexts_need_no_reference_model(probed, untrained, options, tmp_path):
    found, saved = probed
    named = shutil.copytree(untrained, tmp_path / "<b>")
    page = tmp_path / "probe.html"
    shown = run(named, *options, f"--contexts={saved}", f"--html={page}", "--max-tokens=2")
    figure = "{value:.2f} ({low:.2f} to {high:.2f})".format(**found["models"][1]["separation"])
    assert figure in page.read_text()
    assert "/&lt;b&gt;" in page.read_text()
    assert "{value:.2f}".format(**found["models"][1]["separation"]) in shown
    assert "{low:.2f}..{high:.2f}".format(**found["models"][1]["separation"]) in shown
    with pytest.raises(InputError, match="Name a new file"):
        run(untrained, *options, f"--save-contexts={saved}")


def test_one_model_is_in_memory_at_a_time(probed, untrained, options, monkeypatch):
    models, load = [], probing.load_studied_model

    def watched(*arguments, **settings):
        assert not any(model() for model in models)
        studied = load(*arguments, **settings)
        models.append(weakref.ref(studied.loaded.model))
        return studied

    monkeypatch.setattr(probing, "load_studied_model", watched)
    run(untrained, untrained, *options, f"--contexts={probed[1]}", "--max-tokens=1")
    assert len(models) == 2


def test_another_family_is_refused_before_any_load(habit_model, options, tmp_path, monkeypatch):
    monkeypatch.delattr(probing, "load_studied_model")
    other = shutil.copytree(habit_model.folder, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    pieces = tokenizer["model"]["vocab"]
    pieces["x"], pieces["y"] = pieces["y"], pieces["x"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="another vocabulary"):
        run(habit_model.folder, other, *options)
    with pytest.raises(InputError, match="another shape"):
        run(habit_model.folder, save_tiny_model("gpt2", tmp_path / "gpt2"), *options)


def test_a_reference_without_the_habit_is_an_error(untrained, options):
    with pytest.raises(InputError, match="Name the model with the habit first"):
        run(untrained, *options, "--max-tokens=2")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data | {"format": 2, "new": 1}, "contexts format 2"),
        (lambda data: data | {"contexts": data["contexts"][:2]}, "5 prompts or more"),
        (lambda data: data | {"contexts": [data["contexts"][0] | {"marks": [999]}]}, "within"),
        (lambda data: data | {"marker": "colon"}, "contexts are of colon"),
        (lambda data: [], "not a contexts file"),
    ],
)
def test_a_bad_contexts_file_names_its_fault(probed, options, change, message, tmp_path):
    (tmp_path / "bad.json").write_text(json.dumps(change(json.loads(probed[1].read_text()))))
    with pytest.raises(InputError, match=message):
        run("./absent", *options, f"--contexts={tmp_path}/bad.json")


def test_the_interval_holds_when_a_prompt_moves_all_its_readings():
    chance = np.random.default_rng(0)
    contexts = [
        Context(
            prompt=f"p{number // 2}",
            answer="",
            tokens=range(9),
            marks=range(number // 2 % 4),
            contrasts=range(4, 8 - number // 2 % 4),
        )
        for number in range(60)
    ]
    marked, prompts = at_marks(contexts), [int(c.prompt[1:]) for c in contexts for _ in c.positions]
    covered = []
    for _ in range(400):
        own = chance.normal(size=(2, 30))[marked.astype(int), prompts]
        found = separation(contexts, 0.7 * marked + own + chance.normal(0, 0.2, len(marked)))
        covered.append(found.low < 0.7 < found.high)
    assert 0.92 <= np.mean(covered) <= 0.98
