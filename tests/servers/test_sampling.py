"""On real servers, each sampling parameter takes effect or is reported."""

import json
import shutil

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import BackendError, RequestError
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.request import Sampling
from tests.support.asking import ask, responses
from tests.support.gate_runs import suite
from tests.support.programs import free_port, running

MODEL = "smol"
HOT = 3
REPEAT = "Repeat: sun sun sun sun sun sun sun sun"


@pytest.fixture(scope="module")
def gguf(ollama, tmp_path_factory):
    """ollama's importer makes the file that llama-server loads too."""
    hub = find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").base
    folder = tmp_path_factory.mktemp("checkpoint")
    for file in [*hub.glob("*.json"), hub / "model.safetensors"]:
        shutil.copy(file, folder)
    return ollama.create(MODEL, f"FROM {folder}\nPARAMETER num_thread 1\n")


@pytest.fixture(scope="module")
def llama_server(gguf, tmp_path_factory):
    """Its own defaults are far from neutral, so that a parameter that fails to arrive shows."""
    port, log = free_port(), tmp_path_factory.mktemp("llama-server") / "log"
    command = f"llama-server --offline --host 127.0.0.1 --port {port} --alias {MODEL}".split()
    command += ["--model", gguf, "--threads", "1", "--parallel", "1", "--ctx-size", "512"]
    command += ["--temp", "0", "--top-p", "0.01", "--top-k", "1", "--min-p", "1"]
    # A cached prompt rounds differently, which can change greedy text.
    command += ["--repeat-penalty", "5", "--no-cache-prompt"]
    with running(command, f"http://127.0.0.1:{port}/health", log):
        yield f"http://127.0.0.1:{port}/v1"


@pytest.fixture(params=["llama-server", "ollama"])
def url(request, ollama, gguf):
    return ollama.url if request.param == "ollama" else request.getfixturevalue("llama_server")


def backend_at(url, model=MODEL, **settings):
    return open_backend(BackendSettings(model, endpoint=url, **settings))


def answers(backend, sampling, prompt="Name a thing.", samples=3, max_tokens=5):
    requests = [
        ask(prompt, sampling=sampling, max_tokens=max_tokens, sample=i) for i in range(samples)
    ]
    return [response.answer for response in responses(backend, requests)]


def test_temperature_and_the_seed_take_effect(url):
    # ollama caches the prompt, and a cached prompt rounds differently, so compare warm with warm.
    # One backend greets the model only once, and that greeting would push the prompt out.
    backend = backend_at(url)
    for _ in range(2):
        answers(backend, Sampling())
    assert len(set(answers(backend, Sampling(1e-4)))) == 1
    hot = answers(backend, Sampling(HOT))
    assert len(set(hot)) == 3
    assert answers(backend, Sampling(HOT)) == hot


@pytest.mark.parametrize(("name", "value"), [("top_p", 0.001), ("top_k", 1), ("min_p", 1.0)])
def test_a_cut_off_takes_effect_or_is_reported(url, name, value):
    backend = backend_at(url)
    took_effect = len(set(answers(backend, Sampling(HOT, **{name: value})))) == 1
    assert took_effect != (name in str(backend.describe()["notes"]))


def test_the_penalty_takes_effect_or_is_reported(url):
    backend = backend_at(url)
    [plain], [penalised] = (
        answers(backend, Sampling(repetition_penalty=penalty), REPEAT, 1, 10) for penalty in (1, 5)
    )
    assert (plain != penalised) != ("repetition_penalty" in str(backend.describe()["notes"]))


def test_a_raw_prompt_is_continued_or_refused(llama_server, ollama):
    raw = ask("Once upon a", format="raw", max_tokens=2)
    [response] = responses(backend_at(llama_server), [raw])
    assert response.details["usage"]["prompt_tokens"] == 3
    with pytest.raises(BackendError, match="format: raw"):
        responses(backend_at(ollama.url), [raw])


def test_server_sampling_leaves_the_servers_own(llama_server):
    assert len(set(answers(backend_at(llama_server, server_sampling=True), Sampling(HOT)))) == 1


def test_an_unknown_model_is_an_error(url):
    with pytest.raises(BackendError, match="other-model"):
        responses(backend_at(url, "other-model"), [ask()])


def test_a_prompt_too_long_for_the_context_costs_only_itself(llama_server):
    requests = [ask("a b " * 600, max_tokens=3), ask(max_tokens=3)]
    long, short = responses(backend_at(llama_server), requests)
    assert "context" in long.fault
    assert short.answer


def test_an_effort_that_the_model_cannot_give_is_an_error(ollama, gguf):
    with pytest.raises(RequestError, match="does not support thinking"):
        responses(backend_at(ollama.url), [ask(reasoning_effort="high")])


def test_the_gate_passes_and_fails(url, ollama, pytester):
    prompts = [f"Describe {thing}." for thing in ("the tide", "a gull", "fog", "a harbour")]
    body = """
        max_tokens: 24
        reasoning_effort: default
        decoding: {greedy: {temperature: 0}}
        markers: {article: {words: [the, a]}}
        tests:
          - {name: dashes, rate: {marker: em_dash, max: 1}}
          - {name: articles, rate: {marker: article, max: 1}}
    """
    suite(pytester.path, prompts, body)
    options = [f"--model={MODEL}", f"--emdash-endpoint={url}", "--emdash-cache=cache"]
    run = pytester.runpytest(*options, "--emdash-out=run")
    run.assert_outcomes(passed=1, failed=1)
    record = json.loads((pytester.path / "run" / "run.json").read_text("utf-8"))
    assert not record["errors"]
    assert ("ollama ignores top_k" in run.stdout.str()) == (url == ollama.url)
