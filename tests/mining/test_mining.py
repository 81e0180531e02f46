"""Mine, evaluate, export and gate, on tiny models that really have the habit."""

import json
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.mining.contrast import decisions
from emdash_guard.mining.corpus import pair_parts, prompt_parts, text_parts
from emdash_guard.mining.damage import DamageMeter, excerpts_of
from emdash_guard.mining.mine import Miner
from emdash_guard.mining.options import Options, Ranking, Source
from emdash_guard.mining.replay import read_neurons, replays
from emdash_guard.mining.scores import best, costs, effects
from emdash_guard.mining.selection import Step, steps_that_keep_answers
from emdash_guard.mining.subject import load_subject
from emdash_guard.mining.transcripts import generate
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.steering.circuit import load_circuit
from emdash_guard.steering.hooks import dial_reading
from tests.support.gate_runs import write_rows
from tests.support.tiny_models import save_tiny_model


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def subject(habit_model):
    return load_subject(find_checkpoint(str(habit_model.folder)), dtype="float32")


@pytest.fixture(scope="module")
def transcripts(subject, habit_model):
    return generate(subject, prompt_parts(habit_model.prompts).final, 24)


@pytest.fixture
def options(habit_model):
    return Options(prompts=habit_model.prompts, text=habit_model.text, max_tokens=24)


@pytest.mark.parametrize("parts", [prompt_parts, text_parts, pair_parts])
def test_the_shipped_parts_are_disjoint_and_even(parts):
    hands = list(vars(parts()).values())
    assert len(set().union(*hands)) == sum(map(len, hands))
    assert max(map(len, hands)) - min(map(len, hands)) <= 1


def test_parts_do_not_depend_on_the_order_of_the_file(tmp_path):
    paragraphs = [f"Paragraph number {n}." for n in range(12)]
    (tmp_path / "a.txt").write_text("\n\n".join(paragraphs))
    (tmp_path / "b.md").write_text("\r\n\r\n".join(reversed(paragraphs)), newline="")
    assert text_parts(tmp_path / "a.txt") == text_parts(tmp_path / "b.md")
    (tmp_path / "a.txt").write_text("One paragraph only.")
    with pytest.raises(InputError, match="give at least 9"):
        text_parts(tmp_path / "a.txt")


def test_a_transcripts_odds_are_those_that_decided_each_answer_token(subject, transcripts):
    transcript = next(t for t in transcripts if t.wrote_mark)
    [replay] = replays([transcript.whole_answer()])
    odds = subject.log_odds(replay.logits(subject.loaded.model)).sigmoid().tolist()
    assert odds == pytest.approx(list(transcript.p_mark.values()), abs=1e-4)
    # gpt-oss's reasoning holds a dash too, which is no decision.
    assert len(transcript.wrote_mark) == transcript.answer.count("—")
    assert all(transcript.tokens[at + 1] in subject.mark_tokens for at in transcript.wrote_mark)


def test_an_effect_is_the_slope_of_the_habit(subject, transcripts):
    answers = [transcripts[0].whole_answer()]
    [replay] = replays(answers)

    def habit():
        odds = subject.log_odds(replay.logits(subject.loaded.model))
        return torch.nn.functional.softplus(odds.double()).sum().item()

    estimated = effects(subject, answers)
    [position] = best(estimated, 1)
    with subject.steered({}, {subject.layout.shape.neuron_at(position): 0.99}):
        nudged = habit()
    assert (1 - nudged / habit()) / 0.01 == pytest.approx(estimated[position].item(), rel=0.1)


def test_damage_is_the_change_in_the_models_own_loss(subject, habit_model):
    passages = text_parts(habit_model.text).final
    excerpts, model = excerpts_of(subject, passages), subject.loaded.model

    def loss():
        rows = [torch.tensor([e.tokens], device=model.device) for e in excerpts]
        total = sum(model(input_ids=r, labels=r).loss * (r.shape[1] - 1) for r in rows)
        return total / sum(r.shape[1] - 1 for r in rows)

    meter, before = DamageMeter(subject, excerpts), loss()
    assert meter.damage().kl.value == pytest.approx(0, abs=1e-6)
    costliest = map(subject.layout.shape.neuron_at, best(costs(subject, excerpts), 20))
    with subject.steered(dict.fromkeys(costliest, 0.0)):
        damage, after = meter.damage(), loss()
    assert damage.perplexity.value == pytest.approx((after - before).expm1().item(), abs=1e-3)
    assert damage.kl.value > 0.001


def test_steps_that_silence_the_model_are_undone(subject, transcripts):
    steps = [Step(size, size / 4, 0.0, 0.0) for size in (1, 2, 3)]
    spoken = [replace(transcript, answer="Rain.") for transcript in transcripts]
    silenced = [replace(transcript, answer=" ") for transcript in spoken[:4]] + spoken[4:]

    def kept(unsteered, *samples):
        waiting = iter(samples)

        def sample():
            subject.loaded.model(torch.tensor([[1]], device=subject.loaded.model.device))
            return next(waiting)

        return steps_that_keep_answers(subject, [0, 1, 2], steps, unsteered, sample, print)

    assert kept(spoken, spoken) == steps
    assert kept(silenced, silenced) == steps
    assert kept(spoken, silenced, spoken) == steps[:2]
    with pytest.raises(SteeringError, match="stop the model from answering"):
        kept(spoken, silenced, silenced, silenced)


def test_the_mined_circuit_removes_the_habit_within_its_budget(habit_circuit, subject):
    circuit = load_circuit(habit_circuit)
    held_out, steps = circuit.evidence["held_out"], circuit.evidence["steps"]
    assert held_out["marks_after"] < held_out["marks_before"] / 2
    assert all(step["perplexity"] <= 0.1 and step["kl"] <= 0.1 for step in steps)
    assert steps[-1]["neurons"] == len(circuit.neurons)
    assert set(circuit.clamps.values()) == {0}
    assert circuit.fingerprint == subject.loaded.fingerprint


def test_its_dial_reads_one_at_marks_and_zero_at_contrasts(habit_circuit, subject, transcripts):
    circuit = load_circuit(habit_circuit)
    readings = [
        dial_reading(circuit, read_neurons(subject, list(circuit.clamps), side)).mean().item()
        for side in decisions(transcripts)
    ]
    assert readings == pytest.approx([1, 0], abs=0.15)
    assert circuit.dial.auc > 0.95


def test_the_published_ranking_orders_by_gap_times_push(subject, options):
    circuit = Miner(replace(options, ranking=Ranking.PUSH, size=5)).mine(subject, "tiny")
    scores = [entry.gap * entry.push for entry in circuit.neurons if entry.gap]
    assert len(circuit.neurons) == 5
    assert scores == sorted(scores, reverse=True)
    assert scores[-1] > 0


def test_mining_from_minimal_pairs(subject, options, tmp_path):
    rows = [{"mark": f"{'calm, fog oak. ' * (n % 2)}bold—sun {n}."} for n in range(66)]
    pairs = write_rows(
        tmp_path / "pairs.jsonl", [r | {"contrast": r["mark"].replace("—", ", ")} for r in rows]
    )
    chosen = replace(options, source=Source.PAIRS, pairs=pairs, budget=0.1, target=0.3)
    circuit = Miner(chosen).mine(subject, "tiny")
    assert circuit.evidence["decisions"] == {"mark": 22, "contrast": 22}
    assert circuit.evidence["steps"][-1]["removed"] >= 0.3


def test_too_few_decisions_is_a_message_and_no_file(tmp_path):
    folder = save_tiny_model("qwen3", tmp_path / "model")
    with pytest.raises(InputError, match=r"Too few decisions.*--from pairs"):
        run("mine", "--model", folder, "--out", tmp_path / "c.yaml", "--max-tokens=2")
    assert not (tmp_path / "c.yaml").exists()


@pytest.mark.parametrize(
    ("option", "advice"),
    [("--budget=5", "like 2%"), ("--target=most", "like 2%"), ("--size=3", "exists")],
)
def test_mistakes_are_found_before_a_model_loads(tmp_path, option, advice):
    (tmp_path / "c.yaml").write_text("mine")
    with pytest.raises(InputError, match=advice):
        run("mine", "--model=./nowhere", "--out", tmp_path / "c.yaml", option)
    assert (tmp_path / "c.yaml").read_text() == "mine"


def test_evaluate_sets_the_circuit_beside_its_controls(habit_model, habit_circuit):
    output = run("evaluate", *habit_model.options, "--circuit", habit_circuit, "--json").stdout
    evaluation = json.loads(output)
    controls = {control["name"]: control for control in evaluation["controls"]}
    held_out = load_circuit(habit_circuit).evidence["held_out"]
    assert evaluation["circuit"]["marks"] == held_out["marks_after"]
    removed = evaluation["circuit"]["suppression"]
    assert removed["low"] < removed["value"] <= removed["high"]
    assert controls["random, same layers"]["suppression"]["value"] < removed["value"] - 0.3
    assert controls["guard alone: ban"]["marks"] == controls["circuit and guard"]["marks"] == 0
    assert {
        "top 25 by gap x push",
        "its promoters",
        "circuit at its mean",
        "circuit doubled",
    } < set(controls)
    assert [step["neurons"] for step in evaluation["ladder"]][:3] == [1, 2, 5]
    assert len(evaluation["neurons"]) == evaluation["circuit"]["neurons"]


def test_evaluate_prints_tables_and_examples(habit_model, habit_circuit):
    output = run(
        "evaluate", *habit_model.options, "--circuit", habit_circuit, "--no-controls"
    ).stdout
    assert all(word in output for word in ("perplexity", "substitutes", "before: ", "—"))


def test_evaluate_refuses_a_circuit_from_other_weights(habit_model, habit_circuit, tmp_path):
    architecture = load_circuit(habit_circuit).shape.architecture
    other = save_tiny_model(architecture, tmp_path / "other")
    with pytest.raises(SteeringError, match="--other-weights"):
        run("evaluate", "--model", other, "--circuit", habit_circuit)
