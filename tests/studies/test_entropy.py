"""Entropy, against unbatched passes and SciPy."""

import json

import numpy as np
import pytest
import torch
from scipy import stats
from typer.testing import CliRunner

from emdash_guard.cli.app import app
from emdash_guard.errors import InputError
from emdash_guard.model.loading import load_model
from emdash_guard.studies.entropy import entropies, measure_entropy
from emdash_guard.studies.entropy_contexts import read_clauses
from tests.support.tiny_models import save_tiny_model

CLAUSES = ["the rain", "It is night", "a well", "the sun is in", "and it", "to the well of rain"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_tiny_model("llama", tmp_path_factory.mktemp("model")))


@torch.no_grad()
def directly(loaded, text):
    tokens, bits = loaded.tokenizer.encode(text), []
    for _ in range(5):
        chances = loaded.model(torch.tensor([tokens])).logits[0, -1].softmax(-1)
        bits.append(stats.entropy(chances, base=2))
        tokens.append(int(chances.argmax()))
    return bits, tokens[-5:]


def run(folder, *arguments):
    arguments = ["entropy", f"--model={folder}", *arguments]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_the_command_equals_direct_computation(folder, tmp_path):
    (tmp_path / "own.txt").write_text("\ufeff" + ". \r\n\r\n".join(CLAUSES + CLAUSES[:1]))
    found = json.loads(
        run(folder, f"--contexts={tmp_path}/own.txt", "--mark=—", "--mark=;", "--json")
    )
    loaded = load_model(folder, device="cpu")
    dash, other = (np.array([directly(loaded, c + mark)[0] for c in CLAUSES]) for mark in "—;")
    levels = [level["bits"]["value"] for level in found["levels"]]
    assert levels == pytest.approx([*dash.mean(0), *other.mean(0)], abs=1e-4)
    for gap, a, b in zip(found["gaps"], dash.T, other.T, strict=True):
        interval = stats.ttest_rel(a, b).confidence_interval()
        assert (gap["bits"]["low"], gap["bits"]["high"]) == pytest.approx(interval, abs=1e-4)
        assert gap["p"] == pytest.approx(stats.wilcoxon(a, b).pvalue)
    least = min(found["gaps"], key=lambda gap: gap["p"])
    assert least["corrected_p"] == pytest.approx(min(1, 5 * least["p"]))


def test_nothing_is_measured_past_the_end_of_the_text(folder):
    loaded = load_model(folder, device="cpu")
    loaded.model.generation_config.eos_token_id = directly(loaded, CLAUSES[0] + ",")[1][0]
    bits = entropies(loaded, CLAUSES, "—,")
    assert np.isnan(bits[1, 0]).tolist() == [False, True, True, True, True]
    last = measure_entropy(loaded, "tiny", CLAUSES, "—,").gaps[-1]
    assert last.contexts == np.isfinite(bits[..., -1]).all(0).sum() < len(CLAUSES)
    assert np.isfinite(last.bits.value)


def test_the_shipped_contexts_and_marks(folder):
    shown = run(folder)
    assert len(read_clauses()) == 60
    assert "token 5" in shown
    assert "corrected for all 20" in " ".join(shown.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mark=comma", "--mark=;"], "the punctuation itself"),
        (["--mark=;", "--mark=;"], "at least twice"),
        (["--contexts=few.txt"], "has 1 different contexts"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "few.txt").write_text("One\nOne.\n...")
    with pytest.raises(InputError, match=message):
        run("./absent", *options)
