"""An inspection's figures, held against plain forward passes and the gate's own decoding."""

from dataclasses import replace

import pytest
import torch

from emdash_guard.dial.inspection import (
    InspectedPassage,
    Inspection,
    InspectOptions,
    instructed,
    instructions,
    load_inspection,
    save_inspection,
)
from emdash_guard.dial.inspector import Inspector
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import custom_marker
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model.loading import LoadedModel
from emdash_guard.model.request import Sampling
from emdash_guard.model.sequence import render
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.hooks import Reader
from emdash_guard.steering.steering import UNSTEERED, Steering
from tests.support.asking import ask
from tests.support.inspecting import assert_readings_are_the_models, tiny_circuit
from tests.support.tiny_models import EXPERTS, tiny_model, tiny_tokenizer

TEXT = "The rain—and the sun, in the night. " * 12
MUTING = Steering.of(Edit({Neuron(0, 3): 0.0}))


def opened(architecture="llama", fingerprint="weights", other_weights=False, **settings):
    model = tiny_model(architecture, **settings)
    studied = StudiedModel(LoadedModel(model, tiny_tokenizer(architecture), "weights", ("tiny",)))
    circuit = tiny_circuit(expert=1 if architecture in EXPERTS else None, fingerprint=fingerprint)
    options = InspectOptions("tiny", circuit, other_weights, Sampling(1.0, 0.95), max_tokens=24)
    return studied, circuit, Inspector(MarkChoice(studied, BUILT_IN["em_dash"]), options)


def written(inspector, kept=(), steering=UNSTEERED):
    passage = InspectedPassage(request=inspector.request("q/m"), edits=steering)
    inspector.generate(inspector.setup, passage, kept, passage.tokens.extend)
    return passage


def read(inspector, text, request=None):
    passage = InspectedPassage(request=request or inspector.request("Hi"))
    tokens = inspector.encode(passage.request, text)
    inspector.read(inspector.setup, passage, tokens, passage.tokens.extend)
    return passage


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {}), ("gpt2", {}), ("qwen3_moe", {})]
    + [(name, {"sliding_window": 8}) for name in ("gemma2", "gpt_oss")],
)
def test_each_token_carries_the_readings_that_decided_it(architecture, settings):
    studied, circuit, inspector = opened(architecture, **settings)
    given = read(inspector, TEXT)
    assert given.text == TEXT
    assert len(given.tokens) > 64, "long enough to be read in several passes"
    assert [token.text for token in given.tokens if token.wrote == "mark"] == ["—and"] * 12
    assert_readings_are_the_models(studied, circuit, given)
    assert_readings_are_the_models(studied, circuit, written(inspector, given.ids[:9]))


def test_it_follows_a_phrase_and_a_saved_file_still_knows_it(tmp_path):
    _, _, dashes = opened()
    inspector = dashes.for_test(custom_marker("pets", words=["the night", "sun"]))
    passage = read(inspector, "The sunset, the sun, in the night.")
    marks = [at for at, token in enumerate(passage.tokens) if token.wrote == "mark"]
    following = ["".join(token.text for token in passage.tokens[at:]).strip() for at in marks]
    assert following == ["sun, in the night.", "night."]
    assert all(passage.tokens[at].p_mark >= passage.tokens[at].probability for at in marks)
    assert not inspector.setup.has_dial, "the circuit's dial reads dashes"
    save_inspection(Inspection(setup=inspector.setup, passage=passage), tmp_path / "i.json")
    saved = load_inspection(tmp_path / "i.json")
    assert (saved.format, saved.setup.followed.phrasing.words) == (3, ("the night", "sun"))
    assert dashes.for_test(BUILT_IN["any_dash"]) is dashes
    assert inspector.for_test(BUILT_IN["em_dash"]).setup.has_dial


def test_it_writes_what_a_gate_would_and_regenerates_the_same_from_anywhere():
    studied, _, inspector = opened()
    first = written(inspector)
    [row] = studied.decoder.generate([first.request])
    assert first.ids == row.tokens
    assert len(first.ids) > 12
    for position in (1, 7, len(first.ids) - 1):
        assert written(inspector, first.ids[:position]).ids == first.ids


def test_edits_act_on_the_model_and_leave_nothing_behind():
    studied, circuit, inspector = opened()
    plain = written(inspector)
    clamps, scales = {Neuron(0, 3): 0.0}, {Neuron(1, 7): 3.0}
    edited = written(inspector, plain.ids[:5], Steering.of(Edit(clamps, scales)))
    with Edit(clamps, scales).applied(studied.layout):
        assert_readings_are_the_models(studied, circuit, edited)
    assert edited.tokens[5].p_mark != plain.tokens[5].p_mark
    assert written(inspector) == plain


def test_the_guard_stops_a_mark_that_the_model_still_wants():
    studied, _, inspector = opened()
    lift = torch.zeros(512).index_fill(0, torch.tensor(studied.all_mark_tokens), 9.0)
    studied.loaded.model.lm_head.register_forward_hook(lambda _, __, logits: logits + lift)
    kept = inspector.encode(inspector.request("Hi"), "The rain")
    assert written(inspector, kept).tokens[len(kept)].wrote == "mark"
    guarded = written(inspector, kept, Steering(guard="ban")).tokens[len(kept)]
    assert guarded.near_miss
    assert (guarded.p_mark > 0.9, guarded.p_mark_sampled) == (True, 0)


def test_other_weights_are_read_but_steered_only_with_consent():
    _, _, inspector = opened(fingerprint="others")
    assert written(inspector).tokens
    with pytest.raises(SteeringError, match="other weights"):
        written(inspector, steering=MUTING)
    _, _, inspector = opened(fingerprint="others", other_weights=True)
    assert written(inspector, steering=MUTING).tokens
    assert inspector.setup.circuit.fingerprint == "weights"


def test_outsiders_are_the_strongest_and_one_can_be_added():
    studied, _, inspector = opened()
    passage, everyone = written(inspector), [Neuron(a, b) for a in (0, 1) for b in range(96)]
    prompt = render(studied.loaded.tokenizer, passage.request).tokens
    with Reader(studied.layout, everyone) as reader:
        studied.loaded.model(torch.tensor([[*prompt, *passage.ids]]))
        activations = reader.activations()[0, len(prompt) - 1 : -1]
    push = MarkChoice(studied, BUILT_IN["em_dash"]).push
    order = (activations[6] * push).abs().argsort(descending=True).tolist()
    outside = [at for at in order if str(everyone[at]) not in inspector.setup.neurons]
    found = inspector.other_neurons(inspector.setup, passage, 6)
    assert [row.entry.neuron for row in found] == [everyone[at] for at in outside[:20]]
    column = inspector.activations(inspector.setup.adding(found[0].entry), passage, found[0].name)
    assert column == pytest.approx(activations[:, outside[0]].tolist(), abs=1e-4)


def test_a_replay_reads_the_same_text_under_another_prompt():
    _, _, inspector = opened()
    passage = read(inspector, TEXT[:36])
    row = inspector.replay(inspector.setup, passage, 4, "mine", "Be brief.")
    token = read(inspector, TEXT[:36], inspector.request("Hi\n\nBe brief.")).tokens[4]
    assert (row.dial, row.p_mark) == pytest.approx((token.dial, token.p_mark), abs=1e-4)
    assert row.dial != pytest.approx(passage.tokens[4].dial, abs=1e-4)


def test_an_instruction_already_in_the_prompt_is_replaced():
    typed = InspectedPassage(request=ask("A slogan. Do not use em dashes."))
    assert instructed(typed, BUILT_IN["em_dash"], "").prompt == "A slogan."
    tested = InspectedPassage(request=ask("A slogan.\n\nGo easy."), instruction="Go easy.")
    assert instructions(tested, BUILT_IN["em_dash"])["the test's"] == "Go easy."
    assert instructed(tested, BUILT_IN["em_dash"], "No.").prompt == "A slogan.\n\nNo."
    raw = replace(typed.request, format="raw")
    assert (
        instructed(InspectedPassage(request=raw), BUILT_IN["em_dash"], "No.").prompt
        == "No.\n\nA slogan."
    )


def test_split_characters_and_control_tokens_are_read_as_text():
    _, _, inspector = opened()
    passage = read(inspector, "猫<|im_end|>")
    assert [(token.text, token.label) for token in passage.tokens[:3]] == [
        ("", "\\xe7"),
        ("", "\\x8c"),
        ("猫", "\\xab"),
    ]
    assert passage.text == "猫<|im_end|>"


@pytest.mark.parametrize("text", ["ab " * 2000, "a" * 10**7], ids=["long", "huge"])
def test_text_past_the_context_is_refused(text):
    _, _, inspector = opened()
    with pytest.raises(InputError, match="too long: there is room for 2,0"):
        read(inspector, text)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt_oss"])
def test_a_runs_answer_in_the_models_own_mode_is_read_as_an_answer(architecture):
    studied, circuit, inspector = opened(architecture)
    passage = read(inspector, TEXT[:36], ask(reasoning_effort="default"))
    assert passage.text == TEXT[:36]
    assert_readings_are_the_models(studied, circuit, passage)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt_oss"])
def test_a_runs_answer_is_read_after_its_reasoning(architecture):
    studied, circuit, inspector = opened(architecture)
    passage = InspectedPassage(request=ask(reasoning_tokens=2))
    tokens = inspector.encode(passage.request, "Rain, then sun.", "Think of rain.")
    inspector.read(inspector.setup, passage, tokens, passage.tokens.extend)
    reasoning, answer = (
        "".join(token.text for token in passage.tokens if token.phase == phase).strip()
        for phase in ("reasoning", "answer")
    )
    assert reasoning.startswith("Think of rain.")
    assert answer.endswith("Rain, then sun.")
    assert "Think" not in answer
    assert_readings_are_the_models(studied, circuit, passage)


def test_a_prompt_is_asked_in_the_models_own_mode():
    assert opened("qwen3")[2].request("Hello").reasoning_effort == "default"
