"""Fitting an adapter, on tiny models that really have the habit."""

import shutil
from dataclasses import replace

import pytest
import torch

from emdash_guard.errors import InputError
from emdash_guard.fitting import fix as fixing
from emdash_guard.fitting.adapter import Trainer, _divergence, _Sampler
from emdash_guard.fitting.examples import Batch, Examples, Kind
from emdash_guard.fitting.fix import Fixer, plan
from emdash_guard.harm.ability import Graded
from emdash_guard.harm.outcome import OWN_ANSWERS
from emdash_guard.harm.trial import Trial
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import custom_marker
from emdash_guard.measuring.corpus import TextSample, fixing_splits, text_splits
from emdash_guard.measuring.options import Clock, FixOptions, GenerationSettings
from emdash_guard.measuring.replay import replays
from emdash_guard.measuring.snapshots import Snapshots, TopLayers
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.measuring.transcripts import request_for, respond
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.mlps import linear_sizes
from emdash_guard.records.prompts import Prompt
from emdash_guard.steering.lora import Lora
from tests.support.checkpoints import pack_experts
from tests.support.tiny_models import ARCHITECTURES, save_tiny_model

SHORT, DASH = GenerationSettings(max_tokens=24), BUILT_IN["em_dash"]
pytestmark = pytest.mark.usefixtures("toy_checks")
dense_only = pytest.mark.parametrize("habit_model", ["llama"], indirect=True)


@pytest.fixture(autouse=True)
def _less_work(monkeypatch):
    monkeypatch.setattr(fixing, "_ANSWERS", 42)
    monkeypatch.setattr(fixing, "_GPU_WORK", 1)
    monkeypatch.setattr(fixing, "_EXPERTS_WORK", 1)
    monkeypatch.setattr(fixing, "_ROUNDS", [replace(each, steps=40) for each in fixing._ROUNDS])


@pytest.fixture
def fix(habit_model):
    def fix(markers=(DASH,), clock=None, folder=habit_model.folder, budget=0.1, target=0.95, **how):
        files = {"prompts": habit_model.prompts, "text": habit_model.text}
        options = FixOptions(**files, generation=SHORT, budget=budget, target=target)
        studied = load_studied_model(find_checkpoint(str(folder)), markers, **how)
        return Fixer(options, clock).fix(studied, "tiny")

    return fix


def marks(fitted):
    sides = fitted.evaluation.unsteered.markers, fitted.evaluation.circuit.markers
    return {old.marker: (old.marks, new.marks) for old, new in zip(*sides, strict=True)}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_snapshots_give_the_models_own_logits_under_an_edit_of_its_last_layer(
    architecture, tmp_path
):
    studied = load_studied_model(find_checkpoint(str(save_tiny_model(architecture, tmp_path))))
    layers = TopLayers(studied, studied.layout.shape.layers - 1)
    asked = [
        request_for(studied, Prompt(prompt=text), SHORT) for text in ("Go", "Go on and on", "Go")
    ]
    with layers.recording() as recorder:
        answers = respond(studied, asked, watchers=[recorder.observer])
    [projection] = layers.attention_outputs
    lora = Lora({studied.layout.names[projection]: factors_for(projection)})
    recorded, every = recorder.snapshots(), torch.arange(len(studied.vocabulary.spellings))
    for answer in answers:
        snapshots = recorded[tuple(answer.tokens)]
        plain = layers.forward(snapshots, every)[0]
        with lora.applied(studied.loaded.model):
            [replay] = replays(studied, [answer.whole_response()])
            whole, alone = replay.logits()[:, every], layers.forward(snapshots, every)[0]
        # Snapshots are kept in 16 bits.
        assert (alone - whole).norm() < 0.1 * (plain - whole).norm()


def factors_for(module):
    (inputs, outputs), generator = linear_sizes(module), torch.Generator().manual_seed(0)
    return tuple(torch.randn(size, generator=generator) / 2 for size in ((2, inputs), (outputs, 2)))


def test_the_shipped_prompts_that_test_a_fix_are_not_trained_on_and_nor_are_a_gates():
    splits = fixing_splits()
    assert len({p.text for third in splits.thirds for p in third}) == sum(map(len, splits.thirds))
    barred = {prompt.text for prompt in splits.train[:3]}
    assert not barred & {prompt.text for prompt in fixing_splits(without=barred).train}


@dense_only
def test_training_favours_the_places_where_ordinary_text_needs_a_mark(habit_model):
    studied = load_studied_model(find_checkpoint(str(habit_model.folder)), [DASH])
    examples = Examples(studied, TopLayers(studied, 1))
    examples.add_text([TextSample("toy", "calm, sun fog. bold—oak rim.")] * 200)
    batches = examples.batches()
    every, drawn = torch.arange(len(batches.kinds)), _Sampler(batches).draw()[0]
    first = studied.loaded.tokenizer.encode("—", add_special_tokens=False)[0]
    usual, share = (
        (batches.of(at).snapshots.written == first).float().mean() for at in (every, drawn)
    )
    assert share > 2 * usual > 0


def test_a_fit_of_one_round_reads_every_kind_of_text_and_the_few_passages_that_have_bold():
    text = text_splits()
    passages = [*text.train, *text.validation]
    ordered = fixing._marked_early(passages, [BUILT_IN["triad"], BUILT_IN["bold"], DASH])
    assert len(ordered) == len(passages)
    assert set(ordered) == set(passages)
    first = ordered[: fixing._PASSAGES]
    assert {each.kind for each in first} == {each.kind for each in passages}
    bold = {each for each in passages if each.kind == "formatted" and "**" in each.text}
    assert bold
    assert bold <= set(first)


def test_a_mark_that_was_avoided_is_not_counted_as_harm():
    # Token 0 begins a mark, and token 1 is a later part of one. Both have now been removed.
    unedited = torch.tensor([[0.9, 0.01, 0.06, 0.03], [0.01, 0.9, 0.06, 0.03]]).repeat(2, 1)
    hazards = torch.eye(4)[[0, 1, 0, 1]]
    kinds = torch.tensor([Kind.ANSWER, Kind.ANSWER, Kind.MARK, Kind.TEXT])
    written = Snapshots(torch.zeros(4), torch.tensor([[3, 2], [3, 2], [3, 0], [3, 1]]), kinds)
    batch = Batch(written, kinds, kinds != Kind.TEXT, torch.arange(4), hazards, unedited.log())
    kl, counted = _divergence(batch, unedited.log() - 20 * hazards, meant=torch.tensor([0]))
    assert counted.tolist() == pytest.approx([0.1, 0.1, 0.1, 0], abs=1e-5)
    assert kl[[0, 2]].tolist() == pytest.approx([0, 0], abs=1e-5)
    assert kl[1] > 1


@dense_only
@pytest.mark.parametrize(("harmless", "strength"), [(1, 1), (0.9, 0.85), (0.5, 1)])
def test_it_steps_back_a_little_only_if_that_lets_the_right_answers_pass(
    fix, monkeypatch, harmless, strength
):
    sizes = []

    def answer(studied, questions, generation, steering):
        """Five answers in 200 are lost above some strength, which is too few to prove harm."""
        if steering.lora:
            sizes.append(sum(float((b @ a).norm()) for a, b in steering.lora.factors.values()))
        lost = 5 * bool(steering.lora and sizes[-1] > 1.001 * harmless * sizes[0])
        return [Graded(str(number), "", number >= lost) for number in range(200)]

    monkeypatch.setattr("emdash_guard.harm.ability.answer", answer)
    monkeypatch.setattr("emdash_guard.harm.writing._CHECKS", [])
    monkeypatch.setattr(fixing, "_ROUNDS", fixing._ROUNDS[:1])
    _, fitted = fix(budget=10)
    assert sizes[-1] / sizes[0] == pytest.approx(strength, abs=1e-3)
    assert fitted.evaluation.harm.ability[0].status == ("pass" if harmless > 0.7 else "not shown")
    assert ["5 lost" in sentence for sentence in fitted.rejected] == [True] * (strength < 1)


@dense_only
def test_a_mark_a_word_and_a_pattern_are_removed_together(fix, monkeypatch):
    # Without two of its six words, this model really does write worse.
    monkeypatch.setattr("emdash_guard.harm.writing._CHECKS", [])
    own = custom_marker("tree", words=["oak"]), custom_marker("weather", pattern=r"fog\.")
    _, fitted = fix([DASH, *own], budget=0.5)
    assert all(after <= before / 3 for before, after in marks(fitted).values())
    assert fitted.evaluation.harm.verdict != "fail"
    assert fitted.rounds > 1


@pytest.mark.parametrize("habit_model", ["gpt_oss"], indirect=True)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_reasoning_model_with_mxfp4_experts_is_fixed_in_its_attention(
    fix, habit_model, tmp_path, device
):
    packed = shutil.copytree(habit_model.folder, tmp_path / "packed")
    pack_experts(packed)
    lora, fitted = fix(folder=packed, device=device, budget=0.3)
    before, after = marks(fitted)["em_dash"]
    assert after < before / 4
    assert fitted.evaluation.circuit.unanswered <= fitted.evaluation.unsteered.unanswered + 2
    assert {name.rpartition(".")[2] for name in lora.factors} == {"o_proj"}


@dense_only
def test_a_habit_that_the_model_lacks_does_not_stop_the_others(fix):
    _, fitted = fix([BUILT_IN["emoji"], DASH])
    assert marks(fitted)["em_dash"][1] < marks(fitted)["em_dash"][0] / 4
    assert fitted.evaluation.notes == ["The unedited model wrote no emoji on these prompts."]


@dense_only
def test_with_nothing_to_remove_it_stops_before_it_trains(fix, monkeypatch):
    monkeypatch.delattr(Trainer, "train")
    with pytest.raises(InputError, match="never came near writing emoji"):
        fix([BUILT_IN["emoji"]])


@dense_only
def test_within_a_tight_budget_it_writes_what_it_can_and_says_what_is_left(fix):
    _, fitted = fix(budget=1e-4)
    assert fitted.evaluation.circuit.damage.worst.cost <= 1e-4
    assert "less than the target of 95%" in fitted.left["em_dash"]


@dense_only
def test_with_no_time_it_still_writes_an_adapter_and_says_what_it_cut(fix):
    _, fitted = fix(clock=Clock(0))
    assert {"sampling", "training"} < set(fitted.cut_short)
    assert [each.bits for each in fitted.evaluation.harm.divergence.rounded] == [6]
    assert marks(fitted)["em_dash"][1] < marks(fitted)["em_dash"][0]


@dense_only
def test_an_adapter_that_was_scaled_down_still_says_that_the_time_ran_out(fix):
    _, fitted = fix(clock=Clock(0), budget=1e-4)
    assert fitted.rounds == 1
    assert "did not pass the harm verdict, and the time ran out" in fitted.left["em_dash"]


@dense_only
def test_a_killed_run_goes_on_from_its_last_round(fix, tmp_path, monkeypatch):
    train, started = Trainer.train, []

    def killed_in_round_two(self, batches, state, *rest):
        started.append(Lora(state.factors).digest() if state.factors else None)
        if len(started) == 2:
            raise KeyboardInterrupt
        return train(self, batches, state, *rest)

    monkeypatch.setattr(Trainer, "train", killed_in_round_two)
    with pytest.raises(KeyboardInterrupt):
        fix(cache=tmp_path)
    _, fitted = fix(cache=tmp_path)
    assert started[2] == started[1] is not None
    assert marks(fitted)["em_dash"][1] < marks(fitted)["em_dash"][0] / 4


@pytest.fixture
def too_changed(monkeypatch):
    """Makes the next verdict on KL fail on the kind of text that is put in the list."""
    # The tiny model writes no Markdown, so its dash stands in for that.
    monkeypatch.setattr(fixing, "FORMATTING", (DASH.name,))
    measure, kinds = Trial.divergence, []

    def divergence(self, *edit):
        damage, found = measure(self, *edit)
        if kinds:
            failure = {"status": "fail", "worst_kind": kinds.pop(), "spent": 2 * found.budget}
            found = found.model_copy(update=failure)
        return damage, found

    monkeypatch.setattr(Trial, "divergence", divergence)
    return kinds


@dense_only
@pytest.mark.parametrize("is_killed", [False, True])
def test_an_adapter_that_changes_documents_trains_on_them_and_keeps_its_strength(
    fix, too_changed, is_killed, tmp_path, monkeypatch
):
    add_text, read = Examples.add_text, []

    def watched(self, passages):
        if {each.kind for each in passages} == {"formatted"}:
            read.append([each.text for each in passages])
            if is_killed and len(read) == 1:
                too_changed.append("formatted")
                raise KeyboardInterrupt
        add_text(self, passages)

    monkeypatch.setattr(Examples, "add_text", watched)
    too_changed.append("formatted")
    if is_killed:
        with pytest.raises(KeyboardInterrupt):
            fix(cache=tmp_path)
    _, fitted = fix(cache=tmp_path)
    assert len(read) == 1 + is_killed
    assert {"—" in text for text in read[-1]} == {True}
    assert fitted.rejected == []
    assert "trained further to leave documents alone" in fitted.evaluation.notes[0]
    assert marks(fitted)["em_dash"][1] < marks(fitted)["em_dash"][0] / 4


@dense_only
@pytest.mark.parametrize(("kinds", "notes"), [([OWN_ANSWERS], 0), (["formatted"] * 2, 1)])
def test_where_training_on_documents_cannot_help_the_adapter_is_scaled_down(
    fix, too_changed, kinds, notes
):
    too_changed += kinds
    _, fitted = fix()
    assert len(fitted.rejected) == 1
    assert len(fitted.evaluation.notes) == notes


def test_the_plan_loads_no_weights_and_grows_with_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(fixing, "_operations_per_second", lambda _: 1e11)
    folders = [save_tiny_model("llama", tmp_path / str(n), num_hidden_layers=n) for n in (2, 8)]
    small, large = map(find_checkpoint, map(str, folders))
    for folder in folders:
        (folder / "model.safetensors").write_bytes(b"")
    plans = [plan(each, FixOptions(), device="cpu", dtype="auto") for each in (small, large)]
    assert plans[0].minutes < plans[1].minutes
    assert plans[0].gigabytes < plans[1].gigabytes
