"""Mine, evaluate, export and gate, on tiny models that really have the habit."""

import json
import shlex
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.fitting import neurons
from emdash_guard.fitting.from_run import read_failed_run
from emdash_guard.fitting.mine import Miner
from emdash_guard.harm.trial import Trial
from emdash_guard.harm.writing import _CHECKS as EVERY_CHECK
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.answers import require_marks, sample_answers
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.corpus import pair_splits, prompt_splits, text_splits
from emdash_guard.measuring.options import (
    Clock,
    GenerationSettings,
    Options,
    Ranking,
    Source,
    Stage,
)
from emdash_guard.measuring.replay import read_neurons, replays
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.measuring.transcripts import Marks, generate, respond
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.decoding import Decoder
from emdash_guard.steering.circuit import load_circuit
from emdash_guard.steering.hooks import dial_reading
from tests.support.gate_runs import DASHED, prompts, recording, suite, write_rows
from tests.support.tiny_models import save_tiny_model

SHORT = GenerationSettings(max_tokens=24)
pytestmark = pytest.mark.usefixtures("toy_checks")
dense_only = pytest.mark.parametrize("habit_model", ["llama"], indirect=True)


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def dash_of(studied):
    return MarkChoice(studied, BUILT_IN["em_dash"])


def held_out_dashes(circuit):
    """How many were written without the circuit, and how many with it."""
    return circuit.evidence["held_out"]["markers"]["em_dash"]["written"]


def mine(studied, options, clock=None):
    return Miner(options, clock).mine(studied, "tiny", dash_of(studied))


@pytest.fixture(scope="module")
def studied(habit_model):
    return load_studied_model(find_checkpoint(str(habit_model.folder)), dtype="float32")


@pytest.fixture(scope="module")
def transcripts(studied, habit_model):
    return generate(studied, prompt_splits(habit_model.prompts).test, SHORT)


@pytest.fixture
def options(habit_model):
    return Options(prompts=habit_model.prompts, text=habit_model.text, generation=SHORT, budget=0.1)


@pytest.mark.parametrize("splits", [prompt_splits, text_splits, pair_splits])
def test_the_shipped_splits_are_disjoint_and_even(splits):
    thirds = splits().thirds
    assert len(set().union(*thirds)) == sum(map(len, thirds))
    assert max(map(len, thirds)) - min(map(len, thirds)) <= 1


def test_splits_do_not_depend_on_the_order_of_the_file(tmp_path):
    paragraphs = [f"Paragraph number {n}." for n in range(12)]
    (tmp_path / "a.txt").write_text("\n\n".join(paragraphs))
    (tmp_path / "b.md").write_text("\r\n\r\n".join(reversed(paragraphs)), newline="")
    assert text_splits(tmp_path / "a.txt") == text_splits(tmp_path / "b.md")
    (tmp_path / "a.txt").write_text("One paragraph only.")
    with pytest.raises(InputError, match="give at least 9"):
        text_splits(tmp_path / "a.txt")


def test_the_shipped_text_has_kinds_that_people_wrote():
    kinds = [{sample.kind for sample in part} for part in text_splits().thirds]
    assert kinds[0] == kinds[1] == kinds[2] > {"python_manual", "python_source", "typeset"}
    assert not any("—" in sample.text for part in text_splits().thirds for sample in part)


def test_the_gates_prompts_are_left_out_even_with_an_instruction():
    splits = prompt_splits()
    one, other = splits.train[0], splits.test[0]
    kept = prompt_splits(without=[one.text, f"{other.text}\n\nDo not use em dashes."])
    assert (kept.train, kept.test) == (splits.train[1:], splits.test[1:])
    with pytest.raises(InputError, match="will test it"):
        prompt_splits(without=[prompt.text for prompt in splits.train])


def test_a_transcripts_odds_are_those_that_decided_each_answer_token(studied, transcripts):
    transcript = next(t for t in transcripts if t.marks["em_dash"].written)
    marks = transcript.marks["em_dash"]
    [replay] = replays(studied, [transcript.whole_answer()])
    odds = dash_of(studied).log_odds(replay.logits()).sigmoid().tolist()
    # A dash straight after another is no new mark.
    follows = [transcript.tokens[at] in studied.all_mark_tokens for at in marks.chances]
    odds = [0 if repeat else p for p, repeat in zip(odds, follows, strict=True)]
    assert odds == pytest.approx(list(marks.chances.values()), abs=1e-4)
    # gpt-oss's reasoning holds a dash too, which is no decision.
    assert len(marks.written) == transcript.answer.count("—")
    assert all(transcript.tokens[at + 1] in studied.all_mark_tokens for at in marks.written)


@dense_only
def test_the_mined_circuit_removes_the_habit_within_its_budget(habit_circuit, studied):
    circuit = load_circuit(habit_circuit)
    (before, after), steps = held_out_dashes(circuit), circuit.evidence["steps"]
    assert after < before / 5
    chosen = [step for step in steps if step["neurons"] == len(circuit.neurons)]
    assert any(max(step["perplexity"], step["kl"]) <= 0.1 for step in chosen)
    assert circuit.format == 2
    assert all(-1 <= scale <= 3 for scale in circuit.edit.scales.values())
    assert circuit.fingerprint == studied.loaded.fingerprint


@pytest.mark.parametrize("habit_model", ["gpt_oss"], indirect=True)
def test_experts_neurons_are_fitted_too_and_remove_the_habit_on_held_out_prompts(studied, options):
    circuit, mined = mine(studied, replace(options, budget=0.02, target=0.7))
    [held_out] = mined.evaluation.circuit.markers
    assert held_out.suppression.value > 0.5
    assert held_out.expected_suppression.low > 0
    # A model that gives no answer writes no dash either.
    assert mined.evaluation.circuit.unanswered == 0
    assert max(step["removed"] for step in circuit.evidence["steps"]) > 0.5
    assert all(neuron.expert is not None for neuron in circuit.edit.neurons)


@dense_only
def test_muting_only_scales_no_neuron(studied, options):
    circuit, _ = mine(studied, replace(options, mute_only=True, budget=0.5))
    assert (circuit.edit.scales, set(circuit.edit.clamps.values())) == ({}, {0})


@dense_only
def test_tight_limits_are_kept_and_named(studied, options):
    circuit, mined = mine(studied, replace(options, budget=0.02, size=30))
    steps = [s for s in circuit.evidence["steps"] if s["neurons"] == len(circuit.neurons) <= 30]
    within = [step["removed"] for step in steps if max(step["perplexity"], step["kl"]) <= 0.02]
    assert ("reached its target" in mined.stopped) == (max(within) >= 0.99)


@dense_only
def test_several_markers_share_a_circuit_that_carries_their_definitions(habit_model, tmp_path):
    (tmp_path / "own.yaml").write_text("markers: {ending: {pattern: 'fog\\.'}}")
    out, flags = tmp_path / "c.yaml", ["--words=oak", f"--markers={tmp_path / 'own.yaml'}"]
    said = run("mine", *habit_model.options, *flags, "--budget=50%", "--out", out).stdout
    (tmp_path / "own.yaml").unlink()
    circuit = load_circuit(out)
    assert (circuit.marker, circuit.other_markers) == ("ending", ("words",))
    assert circuit.contrast == "any_token"
    assert all(name in said.casefold() for name in ("ending", "oak"))
    shown = run("evaluate", *habit_model.options, "--circuit", out, "--budget=50%", "--json")
    before, after = (json.loads(shown.stdout)[side]["markers"] for side in ("unsteered", "circuit"))
    assert [each["marker"] for each in after] == ["ending", "words"]
    assert sum(each["expected"] for each in after) < sum(each["expected"] for each in before)
    assert max(step["removed"] for step in circuit.evidence["steps"]) > 0.5
    assert after[1]["literal"].keys() == {"quote", "define"}
    assert json.loads(shown.stdout)["harm"]["verdict"] != "fail"


@dense_only
def test_a_habit_that_is_out_of_reach_leaves_the_rest_and_points_to_fix(habit_model, tmp_path):
    flags = ["--marker=emoji", "--marker=em_dash", "--dial=em_dash", "--size=2", "--samples=2"]
    said = run("mine", *habit_model.options, *flags, "--budget=10%", "--out", tmp_path / "c.yaml")
    before, after = held_out_dashes(load_circuit(tmp_path / "c.yaml"))
    assert 0 < after < before
    words = " ".join(said.stdout.split())
    assert "rounds of sampling the model" in words
    assert "emdash-guard fix --model" in words


@dense_only
def test_the_order_of_the_markers_changes_nothing_once_the_dial_is_named(habit_model, tmp_path):
    (tmp_path / "own.yaml").write_text("markers: {tree: {words: [oak]}}")
    common = [*habit_model.options, f"--markers={tmp_path / 'own.yaml'}", "--dial=em_dash"]
    circuits = []
    for first, second in (("em_dash", "tree"), ("tree", "em_dash")):
        out, markers = tmp_path / f"{first}.yaml", [f"--marker={first}", f"--marker={second}"]
        run("mine", *common, *markers, "--budget=50%", "--size=5", "--samples=1", f"--out={out}")
        circuits.append(load_circuit(out))
    assert circuits[0] == circuits[1]
    assert (circuits[1].marker, circuits[1].contrast) == ("em_dash", "comma")


@dense_only
def test_a_failed_run_is_mined_on_other_prompts_and_its_command_then_passes(habit_model, pytester):
    gate_prompts = [f"Go {number}" for number in range(30)]
    body = """
        max_tokens: 24
        allow_answers: [alike, loop]
        decoding: {sampled: {temperature: 0.7, top_p: 0.9, samples: 1}}
        tests:
          - {name: dashes, share: {marker: em_dash, max: 40%}}
          - {name: colons, share: {marker: colon, max: 40%}}
    """
    suite(pytester.path, gate_prompts, body)
    cache = f"--emdash-cache={pytester.path}"
    red = pytester.runpytest(f"--model={habit_model.folder}", "--emdash-out=red", cache)
    red.assert_outcomes(failed=1, passed=1)
    asked, generating = [], Decoder.generate

    def spy(self, requests, observer=None):
        asked.extend(request.prompt for request in requests)
        return generating(self, requests, observer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoder, "generate", spy)
        files = [f"--prompts={habit_model.prompts}", f"--text={habit_model.text}", "--cache=."]
        said = run("mine", "--run=red", "--out=a circuit.yaml", "--budget=10%", *files).stdout
    assert asked
    assert not set(asked) & set(gate_prompts)
    assert [marker.name for marker in load_circuit("a circuit.yaml").find_markers()] == ["em_dash"]
    program, *arguments = shlex.split(said.splitlines()[-1])
    assert program == "pytest"
    pytester.runpytest(*arguments, cache, "--emdash-out=green").assert_outcomes(passed=2)
    with pytest.raises(InputError, match="nothing to mine"):
        run("mine", "--run=green", "--out=other.yaml")


def test_a_run_gives_its_failed_markers_its_system_prompt_and_its_reasoning(pytester):
    body = """
        system: Be kind.
        reasoning_effort: default
        markers: {claims: {words: [bold claim]}}
        tests:
          - {name: claims, share: {marker: claims, max: 5%}}
          - {name: too few colons, rate: {marker: colon, min: 5}}
    """
    suite(pytester.path, asked := prompts(20), body)
    recorded = recording(pytester.path, dict.fromkeys(asked, DASHED))
    pytester.runpytest(f"--model={recorded}", "--emdash-out=red").assert_outcomes(failed=2)
    gate = read_failed_run(pytester.path / "red")
    assert [marker.phrasing.words for marker in gate.markers] == [("bold claim",)]
    assert (gate.generation.system, gate.generation.reasoning_effort) == ("Be kind.", "default")
    assert gate.prompts == set(asked)
    with pytest.raises(InputError, match="no weights of its own"):
        run("mine", "--run=red", "--out=c.yaml")


@dense_only
def test_a_killed_run_goes_on_from_its_responses_and_its_steps(habit_model, options, tmp_path):
    def load():
        return load_studied_model(find_checkpoint(str(habit_model.folder)), cache=tmp_path)

    def killed(*_, **__):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trial, "evaluate", killed)
        with pytest.raises(KeyboardInterrupt):
            mine(load(), options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neurons.Fit, "__init__", killed)
        resumed, _ = mine(load(), options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoder, "generate", killed)
        again, _ = mine(load(), options)
    assert resumed.edit.scales == again.edit.scales


@dense_only
def test_with_no_time_it_returns_its_first_circuit_and_says_so(habit_model, options, tmp_path):
    studied = load_studied_model(find_checkpoint(str(habit_model.folder)), cache=tmp_path)
    circuit, mined = mine(studied, replace(options, target=1), Clock(0))
    assert mined.evaluation.responses == 16
    assert {"sampling", "reading ordinary text"} < set(mined.cut_short)
    assert held_out_dashes(circuit)[1] < mined.evaluation.unsteered.markers[0].marks


def looping_under(is_harmful):
    """Sampling in which the circuits that `is_harmful` picks make every answer loop."""

    def looping(studied, asked, generation, samples, steering):
        written = generate(studied, asked, generation, samples, steering)
        loops = steering.circuit and is_harmful(steering.circuit)
        return [replace(t, answer="sun fog " * 40) if loops else t for t in written]

    return looping


@dense_only
def test_no_circuit_comes_of_it_if_every_one_breaks_words(studied, options, monkeypatch):
    monkeypatch.setattr("emdash_guard.harm.writing._CHECKS", EVERY_CHECK)
    monkeypatch.setattr("emdash_guard.fitting.loop._MOST_TRIES", 2)
    with pytest.raises(SteeringError, match=r"No circuit was written.*misspelt"):
        mine(studied, options)


@dense_only
def test_it_steps_back_from_a_circuit_that_harms_the_answers(studied, options, monkeypatch):
    tried = []

    def is_first(circuit):
        tried.append(circuit)
        return circuit is tried[0]

    monkeypatch.setattr("emdash_guard.harm.trial.generate", looping_under(is_first))
    circuit, mined = mine(studied, replace(options, samples=1, target=0.5))
    first, kept = ([abs((n.scale or 0) - 1) for n in c.neurons] for c in (tried[0], circuit))
    assert kept == pytest.approx([0.7 * change for change in first], abs=0.01)
    assert "stuck in a loop" in mined.rejected[0]
    assert mined.evaluation.harm.verdict == circuit.evidence["held_out"]["harm"] != "fail"


@dense_only
def test_it_steps_back_until_the_held_out_damage_is_within_the_budget(studied, options):
    """A ranking pays no heed to damage, so only the held-out text can stop it."""
    circuit, mined = mine(studied, replace(options, ranking=Ranking.PUSH, size=40, budget=0.01))
    assert "over the budget of 1.00%" in mined.rejected[0]
    assert len(circuit.neurons) < 40
    assert mined.evaluation.circuit.damage.worst.cost <= 0.01


@dense_only
def test_short_of_marks_it_samples_on_while_there_is_time(studied, options, monkeypatch):
    now = [0.0]

    def slow_and_unmarked_at_first(studied, requests):
        now[0] += 10
        written = respond(studied, requests)
        unmarked = [replace(t, marks={"em_dash": Marks({}, [], 0)}) for t in written]
        return unmarked if now[0] <= 50 else written

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("emdash_guard.measuring.answers.respond", slow_and_unmarked_at_first)
    prompts = prompt_splits(options.prompts)
    require_marks(studied, sample_answers(studied, prompts, SHORT, 8, clock := Clock(2)), clock)
    # Its usual share of the two minutes ended at 29 seconds.
    assert 50 < now[0] <= 70
    now[0] = -50
    with pytest.raises(InputError, match="run the same command again"):
        sample_answers(studied, prompts, SHORT, 8, Clock(2))


def test_a_stage_that_overruns_takes_its_time_from_all_the_later_ones(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    clock, ends = Clock(10), []
    for stage, overrun in ((Stage("one", 0.25), 150), (Stage("two", 0.5), 0), (Stage("end", 1), 0)):
        for _ in clock.within(stage, range(1000)):
            now[0] += 10
        now[0] += overrun
        ends.append(now[0])
    assert ends == [300, 450, 600]


@dense_only
def test_its_dial_reads_one_at_marks_and_zero_at_contrasts(habit_circuit, studied, transcripts):
    circuit = load_circuit(habit_circuit)
    readings = [
        dial_reading(circuit, read_neurons(studied, circuit.addresses, replays(studied, side)))
        for side in dash_of(studied).decisions(transcripts)
    ]
    assert [side.mean().item() for side in readings] == pytest.approx([1, 0], abs=0.15)
    assert circuit.dial.auc > 0.95


def test_the_published_ranking_orders_by_gap_times_push(studied, options):
    circuit, _ = mine(studied, replace(options, ranking=Ranking.PUSH, size=5))
    scores = [entry.gap * entry.push for entry in circuit.neurons if entry.gap]
    assert len(circuit.neurons) == 5
    assert scores == sorted(scores, reverse=True)
    assert scores[-1] > 0


@dense_only
def test_mining_from_minimal_pairs(studied, options, tmp_path):
    rows = [{"mark": f"{'calm, fog oak. ' * (n % 2)}bold—sun {n}."} for n in range(66)]
    pairs = write_rows(
        tmp_path / "pairs.jsonl", [r | {"contrast": r["mark"].replace("—", ", ")} for r in rows]
    )
    chosen = replace(options, source=Source.PAIRS, pairs=pairs, budget=0.1, target=0.3)
    circuit, _ = mine(studied, chosen)
    assert circuit.evidence["decisions"] == {"mark": 22, "contrast": 22}
    assert max(step["removed"] for step in circuit.evidence["steps"]) >= 0.3


def test_too_few_marks_is_a_message_and_no_file(tmp_path):
    folder = save_tiny_model("qwen3", tmp_path / "model")
    (tmp_path / "few.txt").write_text("\n".join(f"Go {number}" for number in range(9)))
    with pytest.raises(InputError, match=r"Too few marks.*--from pairs"):
        run(
            "mine",
            "--model",
            folder,
            "--out",
            tmp_path / "c.yaml",
            "--max-tokens=2",
            "--prompts",
            tmp_path / "few.txt",
            "--cache",
            tmp_path,
        )
    assert not (tmp_path / "c.yaml").exists()


@pytest.mark.parametrize(
    ("option", "advice"),
    [
        ("--budget=5", "like 2%"),
        ("--target=most", "like 2%"),
        ("--size=3", "exists"),
        ("--dial=colon", r"markers to remove \(em_dash\)"),
        ("--marker=emdash", "em_dash"),
        ("--words=,", "needs 'words'"),
        ("--run=nowhere", "Give a run folder"),
    ],
)
def test_mistakes_are_found_before_a_model_loads(tmp_path, option, advice):
    (tmp_path / "c.yaml").write_text("mine")
    with pytest.raises(InputError, match=advice):
        run("mine", "--model=./nowhere", "--out", tmp_path / "c.yaml", option)
    assert (tmp_path / "c.yaml").read_text() == "mine"
