"""The endpoint backend against a real server."""

import sys

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import BackendError
from emdash_guard.model.request import Sampling
from tests.support.asking import ask, responses
from tests.support.programs import free_port, running

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    port, log = free_port(), tmp_path_factory.mktemp("serve") / "log"
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", MODEL]
    command += ["--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32"]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with running(command, f"http://127.0.0.1:{port}/health", log, quiet):
        yield f"http://127.0.0.1:{port}/v1"


def test_greedy_text_is_the_local_backends(url):
    requests = [
        ask("What is the capital of France?", max_tokens=12),
        ask("Be brief.", system="You are a pirate.", max_tokens=5),
        ask("She waited all night—", format="raw", max_tokens=5),
    ]
    served = responses(open_backend(BackendSettings(MODEL, endpoint=url)), requests)
    local = responses(open_backend(BackendSettings(MODEL, device="cpu")), requests)
    assert "Paris" in served[0].answer
    assert [(r.answer.strip(), r.truncated) for r in served] == [
        (r.answer.strip(), r.truncated) for r in local
    ]


def test_temperature_and_top_k_take_effect(url):
    def answers(sampling):
        requests = [ask("Name a thing.", sampling=sampling, max_tokens=4, sample=i) for i in (0, 1)]
        backend = open_backend(BackendSettings(MODEL, endpoint=url))
        return {r.answer for r in responses(backend, requests)}

    assert len(answers(Sampling(2))) == 2
    assert len(answers(Sampling(2, top_k=1))) == 1


def test_an_unknown_model_is_an_error(url):
    with pytest.raises(BackendError, match="other-model"):
        responses(open_backend(BackendSettings("other-model", endpoint=url)), [ask()])
