"""The demo model behind `emdash-guard serve`, with its circuit and no guard."""

import json

import pytest

from emdash_guard import shipped
from emdash_guard.backends.vllm.adapters import adapter_digest
from emdash_guard.records.prompts import read_prompts
from emdash_guard.steering.circuit import load_circuit
from tests.support.gate_runs import suite
from tests.vllm_engine.servers import run_gate, serve

MAX_TOKENS = 20
SUITE = f"""
max_tokens: {MAX_TOKENS}
decoding: {{greedy: {{temperature: 0}}}}
tests: [{{name: no dashes, share: {{marker: em_dash, max: 0}}}}]
"""


@pytest.fixture(scope="module")
def briefs():
    prompts = read_prompts(shipped.SUITES / "prompts" / "dash-prone.yaml")
    return [prompt.prompt for prompt in prompts if "punchy" in prompt.tags][:3]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    own = "--dtype float32 --enforce-eager --max-model-len 256 --max-num-seqs 4"
    own += " --max-num-batched-tokens 256"
    with serve(["demo", "--circuit", "demo"], own.split(), folder) as server:
        yield server


def test_only_a_request_that_opts_out_gets_a_dash(server, briefs):
    def answer(**fields):
        messages = [{"role": "user", "content": briefs[0]}]
        body = {"model": "demo", "messages": messages, "temperature": 0, "max_tokens": MAX_TOKENS}
        reply = server.post("/v1/chat/completions", **body, **fields)
        return reply.json()["choices"][0]["message"]["content"]

    assert "—" in answer(vllm_xargs={"emdash_circuit": "off"})
    steered = answer()
    assert "—" not in steered
    assert len(steered.split()) > 5


def test_the_adapter_is_in_the_weights_and_its_base_has_no_name(server):
    assert [model["id"] for model in server.get("/v1/models").json()["data"]] == ["demo"]
    digest = adapter_digest(shipped.FIXTURES / "demo" / "adapter")
    status = server.get("/v1/emdash/status").json()
    assert status["adapters"] == {"demo": {"digest": digest, "in_weights": True}}
    assert server.post("/v1/completions", prompt="The", max_tokens=1).ok
    assert 'emdash_answers_total{adapter="demo",' in server.get("/metrics").text


@pytest.mark.parametrize(("circuit", "passes"), [("off", False), ("demo", True)])
def test_a_suite_through_the_endpoint(server, briefs, circuit, passes, tmp_path):
    suite(tmp_path, briefs, SUITE)
    flags = ["--model=demo", f"--emdash-endpoint={server.url}", f"--emdash-circuit={circuit}"]
    result, folder = run_gate(tmp_path, *flags)
    run = json.loads((folder / "run.json").read_text())
    assert (result.returncode, run["errors"]) == (0 if passes else 1, {}), result.stdout
    rows = map(json.loads, (folder / "responses.jsonl").read_text("utf-8").splitlines())
    assert any("—" in row["response"] for row in rows) != passes
    assert run["backend"]["server_status"]["circuit"]["digest"] == load_circuit("demo").digest()


def test_the_gate_gives_no_verdict_on_another_circuit(server, briefs, tmp_path):
    suite(tmp_path, briefs, SUITE)
    (tmp_path / "other.yaml").write_text("{model: demo, neurons: [{layer: 0, index: 0}]}")
    flags = ["--model=demo", f"--emdash-endpoint={server.url}", "--emdash-circuit=other.yaml"]
    result, _ = run_gate(tmp_path, *flags)
    assert result.returncode == 1
    assert "runs another circuit" in result.stdout
