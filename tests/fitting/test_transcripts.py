"""Mining's responses come through the gate's generator and cache."""

from contextlib import closing

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.backends.select import open_backend
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring import transcripts
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.decoding import Decoder
from emdash_guard.model.shape import Neuron
from emdash_guard.records.prompts import Prompt
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.steering import UNSTEERED, Steering
from tests.support.tiny_models import save_tiny_model

PROMPTS = [Prompt(prompt=text) for text in ("Rain?", "And what of the sun?", "Fog")]
SETTINGS = GenerationSettings(max_tokens=12, reasoning_tokens=4)
STEERED = Steering.of(Edit({Neuron(1, 3): 8.0}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("model"))


def load(folder, cache, *markers):
    chosen = [BUILT_IN[name] for name in markers]
    return load_studied_model(find_checkpoint(str(folder)), chosen, device="cpu", cache=cache)


def sample(studied, steering=UNSTEERED):
    return transcripts.generate(studied, PROMPTS, SETTINGS, range(2), steering)


def gate(folder, cache, requests):
    backend = open_backend(BackendSettings(str(folder), device="cpu"))
    with closing(ResponseGenerator(backend, cache)) as generator:
        return generator.respond(requests)


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: pytest.fail(f"{name} was called"))


def assert_same(found, fresh):
    assert [(t.answer, t.tokens) for t in found] == [(t.answer, t.tokens) for t in fresh]
    for one, other in zip(found, fresh, strict=True):
        for name, marks in other.marks.items():
            assert all(marks.chances.values()) or marks.written
            assert one.marks[name].chances == pytest.approx(marks.chances, rel=1e-3)
            assert one.marks[name].expected == pytest.approx(marks.expected, rel=1e-3)
            assert one.marks[name].written == marks.written


@pytest.mark.parametrize("steering", [UNSTEERED, STEERED])
def test_another_marker_is_measured_by_one_replay(folder, tmp_path, monkeypatch, steering):
    with monkeypatch.context() as patch:
        forbid(patch, transcripts, "replays")
        fresh = sample(load(folder, None, "em_dash", "colon"), steering)
        sample(load(folder, tmp_path, "em_dash"), steering)
    forbid(monkeypatch, Decoder, "generate")
    both = load(folder, tmp_path, "em_dash", "colon")
    assert_same(sample(both, steering), fresh)
    forbid(monkeypatch, transcripts, "replays")
    assert_same(sample(both, steering), fresh)


def test_mining_and_the_gate_reuse_each_others_responses(folder, tmp_path, monkeypatch):
    fresh = sample(load(folder, tmp_path / "mined", "em_dash"))
    requests = [transcript.request for transcript in fresh]
    gated = gate(folder, tmp_path / "gated", requests)
    forbid(monkeypatch, Decoder, "generate")
    assert_same(sample(load(folder, tmp_path / "gated", "em_dash")), fresh)
    reused = gate(folder, tmp_path / "mined", requests)
    assert [response.as_data() for response in reused] == [one.as_data() for one in gated]


def test_steered_and_guarded_responses_are_kept_apart(folder, tmp_path):
    studied = load(folder, tmp_path, "em_dash")
    plain, steered = sample(studied), sample(studied, STEERED)
    assert [t.tokens for t in plain] != [t.tokens for t in steered]
    guard = Steering(guard="ban")
    sample(load(folder, tmp_path, "colon"), guard)
    banned, free = (
        sum(t.marks["em_dash"].expected for t in side) for side in (sample(studied, guard), plain)
    )
    assert banned < free / 10
