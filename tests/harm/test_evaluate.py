"""`evaluate`, as a user runs it, on tiny models that really have a habit."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.harm.divergence import round_to
from emdash_guard.harm.outcome import Evaluation
from emdash_guard.steering.circuit import load_circuit
from tests.support.bad_edits import Edits
from tests.support.gate_runs import write_rows
from tests.support.tiny_models import save_tiny_model, tiny_tokenizer

pytestmark = pytest.mark.usefixtures("toy_checks")
dense_only = pytest.mark.parametrize("habit_model", ["llama"], indirect=True)
RELEASED = Path(__file__).parents[1] / "released" / "4e998bd" / "circuits" / "evaluate.json"


def run(*arguments):
    return CliRunner().invoke(app, ["evaluate", *map(str, arguments)], catch_exceptions=False)


def evaluated(habit_model, *arguments):
    """The evaluation, whose verdict the exit code must agree with."""
    result = run(*habit_model.options, "--json", *arguments)
    evaluation = Evaluation.model_validate_json(result.stdout)
    assert result.exit_code == (evaluation.harm.verdict == "fail")
    return evaluation


def failed_writing(evaluation):
    return {(c.name, c.decoding) for c in evaluation.harm.writing if c.status == "fail"}


@pytest.fixture(scope="module")
def edits(habit_model):
    answers = ("bold—sun fog. calm, map tide.", "calm, oak rim. bold—fog map.")
    return Edits(habit_model.folder, [(f"Go {n}", answers[n % 2]) for n in range(12)])


@dense_only
def test_an_empty_adapter_passes_but_ability_at_the_floor_is_not_shown(
    habit_model, edits, tmp_path
):
    evaluation = evaluated(habit_model, f"--model={edits.empty(tmp_path)}")
    harm = evaluation.harm
    assert (evaluation.edit, evaluation.base) == ("adapter", str(habit_model.folder))
    assert (harm.divergence.spent, harm.divergence.less_than_bits) == (0, 8)
    assert {check.status for check in harm.writing} == {"pass"}
    assert (harm.ability[0].status, harm.verdict) == ("not shown", "not shown")
    assert not evaluation.circuit.markers


@dense_only
def test_a_noisy_adapter_fails_for_its_divergence(habit_model, edits, tmp_path):
    evaluation = evaluated(habit_model, f"--model={edits.noisy(tmp_path, 0.3)}")
    assert evaluation.harm.divergence.status == "fail"


@dense_only
def test_naming_common_words_as_habits_does_not_excuse_a_ban(habit_model, edits, tmp_path):
    banned = edits.banning(tmp_path, [","])
    evaluation = evaluated(habit_model, f"--model={banned}", "--marker=comma")
    assert evaluation.circuit.markers[0].marks < evaluation.unsteered.markers[0].marks
    assert evaluation.harm.divergence.status == "fail"
    assert max(kind.kl.value for kind in evaluation.circuit.damage.kinds) > 0.1


@dense_only
def test_an_adapter_that_only_shortens_fails_whatever_the_budget(habit_model, edits, tmp_path):
    adapter = edits.shortening(tmp_path, 9)
    evaluation = evaluated(habit_model, f"--model={adapter}", "--budget=100%")
    assert {("length", "sampled"), ("length", "greedy")} <= failed_writing(evaluation)


@dense_only
def test_a_quantised_copy_is_set_beside_the_same_rounding(habit_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(habit_model.folder)
    for weight in (w for w in model.model.layers.parameters() if w.ndim > 1):
        weight.data = round_to(weight.data, 8)
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    evaluation = evaluated(habit_model, f"--model={tmp_path}", f"--against={habit_model.folder}")
    eight = evaluation.harm.divergence.rounded[0]
    assert evaluation.circuit.kl.value == pytest.approx(eight.damage.kl.value, rel=0.02)
    assert evaluation.edit == "model"
    assert evaluation.harm.verdict != "fail"


@dense_only
def test_an_exported_circuit_has_its_habit_found_and_its_figures(
    habit_model, habit_circuit, tmp_path
):
    flags = [f"--model={habit_model.folder}", f"--circuit={habit_circuit}", f"--out={tmp_path}/m"]
    CliRunner().invoke(app, ["export", *flags], catch_exceptions=False)
    hooked = evaluated(habit_model, f"--circuit={habit_circuit}", "--budget=10%")
    merged = evaluated(habit_model, f"--model={tmp_path}/m", f"--against={habit_model.folder}")
    assert hooked.harm.verdict != "fail"
    assert not merged.habits_named
    [found], [named] = merged.circuit.markers, hooked.circuit.markers
    assert (found.marker, found.marks, found.literal) == ("em_dash", named.marks, named.literal)
    for side in (lambda d: d.kl.value, lambda d: d.own_answers.kl.value):
        assert side(merged.circuit.damage) == pytest.approx(side(hooked.circuit.damage), rel=0.01)


@dense_only
def test_a_users_questions_can_fail_it(habit_model, edits, tmp_path):
    rows = [{"prompt": f"Go {number}", "expected": "calm"} for number in range(200, 230)]
    questions = write_rows(tmp_path / "mine.jsonl", rows)
    adapter = edits.banning(tmp_path / "adapter", ["calm", " calm"])
    evaluation = evaluated(habit_model, f"--model={adapter}", f"--questions={questions}")
    [own] = [each for each in evaluation.harm.ability if each.name == "mine.jsonl"]
    assert (own.status, own.before, own.gained) == ("fail", 30, 0)


@dense_only
def test_the_controls_are_opt_in_and_the_json_keeps_its_released_keys(habit_model, habit_circuit):
    assert not evaluated(habit_model, f"--circuit={habit_circuit}").controls
    output = run(*habit_model.options, "--circuit", habit_circuit, "--json", "--controls").stdout
    evaluation = json.loads(output)
    controls = {control["name"]: control for control in evaluation["controls"]}
    dashes = {name: control["markers"][0] for name, control in controls.items()}
    [own], held_out = evaluation["circuit"]["markers"], load_circuit(habit_circuit).evidence
    assert own["marks"] == held_out["held_out"]["markers"]["em_dash"]["written"][1]
    removed = own["suppression"]
    assert removed["low"] < removed["value"] <= removed["high"]
    assert dashes["random, same layers"]["suppression"]["value"] < removed["value"] - 0.3
    assert dashes["guard alone: ban"]["marks"] == dashes["circuit and guard"]["marks"] == 0
    named = {"top 25 by gap x push", "its promoters", "circuit at its mean", "circuit reversed"}
    assert named < set(controls)
    assert [step["neurons"] for step in evaluation["ladder"]][:2] == [1, 2]
    assert len(evaluation["neurons"]) == evaluation["circuit"]["neurons"]
    released = json.loads(RELEASED.read_text("utf-8"))
    old, new = released["circuit"], evaluation["circuit"]
    assert released.keys() <= evaluation.keys()
    assert old.keys() - new.keys() == {"marks", "suppression", "rate", "substitutes"}
    assert old["markers"][0].keys() <= own.keys()
    assert old["damage"].keys() <= new["damage"].keys()


def test_it_prints_its_page_and_writes_it_as_html_and_markdown(
    habit_model, habit_circuit, tmp_path
):
    html, markdown = tmp_path / "page.html", tmp_path / "page.md"
    files = [f"--html={html}", f"--markdown={markdown}", "--budget=50%"]
    printed = run(*habit_model.options, "--circuit", habit_circuit, "--no-controls", *files).stdout
    for page in (printed, html.read_text("utf-8"), markdown.read_text("utf-8")):
        assert all(word in page for word in ("KL", "6-bit", "—"))


def test_it_refuses_a_circuit_from_other_weights(habit_model, habit_circuit, tmp_path):
    other = save_tiny_model(load_circuit(habit_circuit).shape.architecture, tmp_path / "other")
    with pytest.raises(SteeringError, match="--other-weights"):
        run("--model", other, "--circuit", habit_circuit)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "not an adapter"),
        (["--controls"], "is for a --circuit"),
        (["--against=gpt2"], "different vocabularies"),
        (["--against=gpt2", "--budget=0"], "like 2%"),
        (["--against=gpt2", "--questions=nowhere.jsonl"], "nowhere.jsonl"),
    ],
)
def test_mistakes_are_found_before_a_model_loads(arguments, advice, tmp_path, monkeypatch):
    folder = save_tiny_model("llama", tmp_path / "model")
    monkeypatch.setattr(torch.nn.Module, "eval", lambda _: pytest.fail("A model was loaded."))
    with pytest.raises(InputError, match=advice):
        run("--model", folder, *arguments)
