"""`run_suite`, on names and on loaded models."""

import pytest
import torch

from emdash_guard.api import EmdashError, run_suite
from emdash_guard.gate.run_folder import read_run
from tests.pytest_plugin.conftest import pytester as pytester
from tests.support.gate_runs import CLEAN, DASHED, prompts, recording, suite, varied
from tests.support.loopback import LoopbackServer, refusal
from tests.support.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

TESTS = """
decoding:
  greedy: {temperature: 0}
  sampled: {temperature: 0.7, samples: 2, max_samples: 4}
tests:
  - {name: dashes, rate: {max: 0.5}}
  - {name: colons, share: {marker: colon, max: 20%}}
"""


@pytest.fixture
def house(pytester):
    recording(pytester.path, dict.fromkeys(prompts(30), CLEAN), "clean.jsonl")
    recording(pytester.path, dict.fromkeys(prompts(30), DASHED), "dashed.jsonl")
    return suite(pytester.path, prompts(30), TESTS, "house.suite.yaml").name


def test_it_gives_the_results_that_pytest_gives(house, pytester):
    with LoopbackServer(lambda body: varied(DASHED, body)) as server:
        result = run_suite(house, "m", endpoint=server.url, cache="cache")
        flags = [f"--emdash-endpoint={server.url}", "--emdash-cache=cache", "--emdash-out=run"]
        pytester.runpytest(house, "--model=m", *flags)
    assert result.results == read_run(pytester.path / "run").results
    assert (result.passed, bool(result)) == (False, False)
    assert str(result).startswith("FAIL: 2 failed")


def test_it_saves_nothing_unless_asked_and_its_run_is_a_baseline(house, pytester):
    before = set(pytester.path.iterdir())
    assert run_suite(house, "clean.jsonl").passed
    assert set(pytester.path.iterdir()) == before
    run_suite(".", "clean.jsonl", out="old")
    assert "ROSE since the baseline" in run_suite(house, "dashed.jsonl", baseline="old").summary
    assert pytester.runpytest(house, "--model=old", "--emdash-baseline=old").ret == 0


def test_a_model_in_training_is_judged_as_its_checkpoint_is_and_left_as_it_was(pytester):
    model, tokenizer = tiny_model("llama").train(), tiny_tokenizer("llama")
    model(torch.tensor([[5, 6, 7]])).logits.sum().backward()
    model.lm_head.weight.requires_grad_(False)
    before = [(p.clone(), p.grad.clone(), p.requires_grad) for p in model.parameters()]
    tests = "max_tokens: 12\nmax_unanswered: 100%\ntests: [{name: it, rate: {max: 0.5}}]"
    path = suite(pytester.path, prompts(4), tests)

    loaded = run_suite(path, model, tokenizer)
    assert all(module.training for module in model.modules())
    for now, (weights, grad, requires_grad) in zip(model.parameters(), before, strict=True):
        assert torch.equal(now, weights)
        assert torch.equal(now.grad, grad)
        assert now.requires_grad == requires_grad

    saved = save_tiny_model("llama", pytester.path / "saved")
    [named] = run_suite(path, saved, cache="cache", device="cpu").results.values()
    assert [result.worst for result in loaded.results.values()] == [named.worst]


@pytest.mark.parametrize(
    ("model", "options", "problem"),
    [
        ("./nowhere", {}, "nowhere"),
        ("clean.jsonl", {"endpont": "x"}, "Did you mean 'endpoint'"),
        ("clean.jsonl", {"circuit": "demo"}, "cannot apply a circuit"),
        (object(), {}, "needs its tokenizer"),
        (object(), {"tokenizer": object(), "circuit": "demo"}, "inside `with steer"),
    ],
)
def test_what_prevents_a_verdict_is_raised(house, model, options, problem):
    with pytest.raises(EmdashError, match=problem):
        run_suite(house, model, **options)


def test_a_server_that_fails_leaves_no_pass_in_the_folder(house, pytester):
    run_suite(house, "clean.jsonl", out="run")
    with LoopbackServer(lambda body: refusal(401, "who?")) as server, pytest.raises(EmdashError):
        run_suite(house, "m", endpoint=server.url, cache="cache", out="run")
    assert not read_run(pytester.path / "run").passed
