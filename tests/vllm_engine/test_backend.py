"""The gate with vLLM in process, against the transformers backend."""

import json
from contextlib import closing
from pathlib import Path

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import RequestError
from emdash_guard.model.request import Sampling
from emdash_guard.steering.circuit import save_circuit
from emdash_guard.steering.steering import Steering
from tests.support.asking import ask, responses
from tests.support.gate_runs import prompts, suite
from tests.vllm_engine.servers import run_gate
from tests.vllm_plugin.subjects import make_subject


def steered_settings(kind, folder):
    subject = make_subject(kind, folder / "model", clamp=0.0)
    save_circuit(subject.circuit, folder / "circuit.yaml")
    return {"model": str(subject.folder), "circuit": str(folder / "circuit.yaml"), "guard": "ban"}


@pytest.mark.parametrize("kind", ["qwen3", "mxfp4"])
def test_responses_equal_those_of_transformers(kind, tmp_path):
    typed = steered_settings(kind, tmp_path)
    settings = {"model": typed.pop("model"), "dtype": "float32", "batch_size": 4}
    settings["steering"] = Steering.parse(**typed)
    thinking = {"reasoning_effort": "low", "reasoning_tokens": 3}
    requests = [
        ask("The rain", max_tokens=6, **thinking),
        ask("The sea", max_tokens=3, reasoning_effort="default", reasoning_tokens=3),
        ask("The sun and", format="raw", max_tokens=5),
        ask("The night<think>", format="raw", max_tokens=4, **thinking),
        ask("It is", max_tokens=4, sampling=Sampling(repetition_penalty=1.5), **thinking),
    ]
    sampling = Sampling(temperature=1.5, top_p=0.9)
    sampled = [ask("A", format="raw", max_tokens=4, sampling=sampling, sample=n) for n in (0, 1, 0)]
    with closing(open_backend(BackendSettings(**settings, backend="transformers"))) as reference:
        expected = responses(reference, requests)
    with closing(open_backend(BackendSettings(**settings, backend="vllm"))) as backend:
        with pytest.raises(RequestError, match="leaves no room"):
            responses(backend, [ask("a " * 3000)])
        got = responses(backend, requests)
        first, second, again = (response.answer for response in responses(backend, sampled))
    assert any(response.details.get("reasoning_cut") for response in got)
    assert [vars(r) | {"expected": None} for r in expected] == [vars(r) for r in got]
    assert first == again != second


def test_an_adapter_gives_the_answers_that_it_gives_on_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    subject = make_subject("mistral", tmp_path / "model")
    adapter, answers = subject.add_adapter("own", tmp_path / "own").folder, []
    for model, name in ((adapter, "vllm"), (adapter, "transformers"), (subject.folder, None)):
        with closing(open_backend(BackendSettings(str(model), name, batch_size=2))) as backend:
            answers += [response.answer for response in responses(backend, [ask(max_tokens=4)])]
    assert answers[0] == answers[1] != answers[2]
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_mistrals_own_files_are_passed_over(tmp_path):
    model, circuit, guard = steered_settings("mistral", tmp_path).values()
    for name in ("params.json", "tekken.json", "consolidated.safetensors"):
        Path(model, name).write_text("{}")
    answers = []
    for name in ("transformers", "vllm"):
        settings = BackendSettings(
            model, name, batch_size=2, steering=Steering.parse(circuit, guard)
        )
        with closing(open_backend(settings)) as backend:
            answers += [response.answer for response in responses(backend, [ask(max_tokens=4)])]
    assert answers[0] == answers[1] != ""


def test_pytest_runs_a_suite_and_then_needs_no_engine(tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")  # the engine gets a process, as for users
    # Not Qwen3: a random model can write its closing tag by chance, and is then taken to reason.
    settings = steered_settings("mistral", tmp_path)
    body = "max_tokens: 8\ndecoding: {greedy: {temperature: 0}}\n"
    suite(tmp_path, prompts(3), body + "tests: [{name: none, share: {marker: em_dash, max: 0}}]")
    flags = [f"--emdash-{name}={value}" for name, value in settings.items()]
    for generated in (3, 0):
        result, folder = run_gate(
            tmp_path, *flags, "--emdash-backend=vllm", "--emdash-batch-size=4"
        )
        run = json.loads((folder / "run.json").read_text())
        assert result.returncode == 0, result.stdout
        assert (run["backend"]["backend"], run["generated"]) == ("vllm", generated)
