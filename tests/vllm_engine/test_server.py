"""`emdash-guard serve`, over HTTP."""

import json
import re
import shlex
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from emdash_guard.backends.vllm.adapters import adapter_digest
from emdash_guard.measuring.fix_record import FIX_FILE, FixRecord
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.steering.circuit import load_circuit, save_circuit
from tests.vllm_engine.engines import (
    TOLERANCE,
    Ask,
    assert_readings,
    error,
    mixed_batch,
    prompt,
    with_dials,
)
from tests.vllm_engine.servers import COMMAND, KEY, run, run_gate, serve, start
from tests.vllm_plugin.subjects import ReferenceModel, make_subject

HELLO = [{"role": "user", "content": "The rain"}]
SMALL = (
    "--dtype float32 --enforce-eager --max-model-len 256 --max-num-seqs 4 --block-size 32 "
    "--max-num-batched-tokens 48 --enable-prompt-tokens-details --served-model-name tiny"
)


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    subject = make_subject("qwen3", tmp_path_factory.mktemp("qwen3"))
    save_circuit(subject.circuit, subject.folder.parent / "served.yaml")
    subject.add_adapter("terse", tmp_path_factory.mktemp("with, a comma"), r=20)
    fix = subject.add_adapter("plain", tmp_path_factory.mktemp("plain")).folder
    record = FixRecord(
        edit="adapter",
        model=str(subject.folder),
        habits=["weather"],
        markers={"weather": {"words": ["rain"]}},
        generation=GenerationSettings(),
    )
    (fix / FIX_FILE).write_text(record.model_dump_json(exclude_unset=True))
    return subject


@pytest.fixture(scope="module")
def server(subject, tmp_path_factory):
    arguments = [subject.folder, "--circuit", subject.folder.parent / "served.yaml", "--guard=ban"]
    arguments += [f"--adapter={name}={own.folder}" for name, own in subject.adapters.items()]
    with serve(arguments, SMALL.split(), tmp_path_factory.mktemp("server")) as server:
        yield server


def assert_matches(subject, ask, reply):
    """Not for threads: it puts hooks on the one reference model."""
    assert_readings(subject, ask, reply.written, reply.readings)
    assert error(subject, ask, reply.written, reply.steps) < TOLERANCE
    assert error(subject, ask, reply.written, reply.steps, strength=float(not ask.strength)) > 0.01


def counted(server, circuit, guard):
    line = rf'^emdash_requests_total{{adapter="",circuit="{circuit}",guard="{guard}"}} (\S+)'
    found = re.search(line, server.get("/metrics").text, re.M)
    return float(found[1]) if found else 0


@pytest.mark.parametrize("stream", [False, True])
def test_concurrent_requests_match_transformers(subject, server, stream):
    asks = [
        replace(ask, guard=None, bias={}, adapter=name)
        for ask, name in zip(
            with_dials(mixed_batch(subject, seed=10 * stream)),
            cycle([None, "plain", "terse", None]),
        )
    ]
    with ThreadPoolExecutor(len(asks)) as pool:
        replies = list(pool.map(lambda ask: server.complete(ask, stream), asks))
    for ask, reply in zip(asks, replies, strict=True):
        assert_matches(subject, ask, reply)


def test_the_prefix_cache_is_warm_and_kept_apart(subject, server):
    cached = []
    for strength, adapter in 2 * [(1.0, None), (0.0, None), (1.0, "plain"), (1.0, "terse")]:
        ask = Ask(prompt(70, 50), strength, tokens=2, adapter=adapter)
        reply = server.complete(ask, stream=True)
        assert_matches(subject, ask, reply)
        cached.append(reply.usage["prompt_tokens_details"]["cached_tokens"])
    assert cached == 4 * [0] + 4 * [64]


def test_the_guard_is_on_unless_a_request_opts_out(subject, server):
    bias = dict.fromkeys(mixed_batch(subject)[2].bias, 100)

    def answer(**fields):
        body = {"messages": HELLO, "max_tokens": 3, "logit_bias": bias, "seed": 0, **fields}
        choices = server.post("/v1/chat/completions", **body).json()["choices"]
        return "".join(choice["message"]["content"] for choice in choices)

    assert answer(vllm_xargs={"emdash_guard": "off"}) == "———"
    assert "—" not in answer(model="plain")
    assert "—" not in answer(n=2, top_k=1)
    assert "—" not in answer(top_p=0.9, min_p=0.1, frequency_penalty=0.5)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"vllm_xargs": {"emdash_circuit": 1.5}}, "a strength from 0 to 1"),
        ({"vllm_xargs": {"emdash_circuit": [1]}}, "a strength from 0 to 1"),
        ({"vllm_xargs": {"emdash_guard": "bam"}}, "ban or redirect"),
        ({"vllm_xargs": {"emdash_gaurd": "ban"}}, "Did you mean 'emdash_guard'"),
        ({"vllm_xargs": {"emdash_words": "on"}}, "guards no words"),
        ({"vllm_xargs": {"emdash_dial": "all"}}, "on or full"),
        ({"emdash_circuit": "off"}, "inside vllm_xargs"),
        ({"use_beam_search": True}, "Beam search"),
    ],
)
def test_a_bad_request_gets_a_400(server, fields, message, stream):
    reply = server.post("/v1/chat/completions", messages=HELLO, stream=stream, **fields)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]
    assert server.post("/v1/completions", prompt="rain", max_tokens=1).ok


def test_the_status_is_the_workers_own_and_needs_the_key(subject, server):
    assert server.get("/v1/emdash/status", headers={"Authorization": None}).status_code == 401
    status = server.get("/v1/emdash/status").json()
    assert status["circuit"]["digest"] == subject.circuit.digest()
    assert (status["guard"]["default"], status["guard"]["takes_back"]) == ("ban", True)
    assert status["workers"][0]["neurons"] == [str(neuron) for neuron in subject.circuit.addresses]
    assert status["adapters"] == {
        name: {"digest": adapter_digest(own.folder), "in_weights": False}
        for name, own in subject.adapters.items()
    }


def test_prometheus_counts_requests_by_their_steering(server):
    labels = [("on", "ban"), ("partial", "redirect"), ("off", "off")]
    before = [counted(server, *pair) for pair in labels]
    for arguments in ({}, {}, {"emdash_circuit": 0.3, "emdash_guard": "redirect"}):
        assert server.post("/v1/completions", prompt="rain", max_tokens=1, vllm_xargs=arguments).ok
    after = [counted(server, *pair) for pair in labels]
    assert [new - old for new, old in zip(after, before, strict=True)] == [2, 1, 0]


def metrics(server):
    lines = re.findall(r"^(emdash_\w+_total\S+) (\S+)", server.get("/metrics").text, re.M)
    return Counter({name.replace('adapter="",', ""): float(value) for name, value in lines})


def test_prometheus_counts_marks_characters_and_interventions(subject, server):
    before, bias = metrics(server), {subject.tokenizer.encode("—and")[0]: 100}
    for guard in ("off", "ban"):
        body = {"messages": HELLO, "max_tokens": 3, "temperature": 0, "logit_bias": bias}
        assert server.post("/v1/chat/completions", **body, vllm_xargs={"emdash_guard": guard}).ok
    rise = metrics(server) - before
    assert rise['emdash_marks_total{circuit="on",guard="off",marker="em_dash",words="off"}'] == 3
    assert rise['emdash_marks_total{circuit="on",guard="ban",marker="em_dash",words="off"}'] == 0
    assert rise['emdash_characters_total{circuit="on",guard="off",words="off"}'] == 12
    assert (
        rise['emdash_interventions_total{circuit="on",guard="ban",kind="dashes",words="off"}'] == 3
    )


def test_prometheus_counts_each_adapter_apart_with_the_habits_that_it_fixes(subject, server):
    before, bias = metrics(server), {subject.tokenizer.encode(" rain")[0]: 100}
    for model in ("plain", "terse", "plain"):
        body = {"messages": HELLO, "max_tokens": 2, "temperature": 0, "logit_bias": bias}
        assert server.post("/v1/chat/completions", model=model, **body).json()["model"] == model
    rise, usual = metrics(server) - before, 'circuit="on",guard="ban"'
    assert {
        name: count for name, count in rise.items() if "requests" in name or "marks" in name
    } == {
        f'emdash_requests_total{{adapter="plain",{usual}}}': 2,
        f'emdash_requests_total{{adapter="terse",{usual}}}': 1,
        f'emdash_marks_total{{adapter="plain",{usual},marker="weather",words="off"}}': 4,
    }


def test_the_gate_tests_one_adapter_by_its_name(server, tmp_path):
    def answer(model):
        body = {"model": model, "messages": HELLO, "max_tokens": 6, "temperature": 0}
        return server.post("/v1/chat/completions", **body).json()["choices"][0]["message"][
            "content"
        ]

    (tmp_path / "a.suite.yaml").write_text(
        "prompts: [The rain]\nmax_tokens: 6\n"
        "decoding: {greedy: {temperature: 0}}\n"
        "tests: [{name: none, share: {marker: em_dash, max: 0}}]\n"
    )
    url = f"--emdash-endpoint={server.url}"
    _, out = run_gate(tmp_path, "--model=plain", url)
    [row] = map(json.loads, (out / "responses.jsonl").read_text().splitlines())
    assert row["response"] == answer("plain")
    assert row["response"] not in (answer("tiny"), answer("terse"))
    backend = json.loads((out / "run.json").read_text())["backend"]
    assert backend["served_as"] == "plain"
    assert "plain" in backend["server_status"]["adapters"]
    result, _ = run_gate(tmp_path, "--model=plane", url)
    assert result.returncode == 1
    assert "`plane` does not exist" in result.stdout


def test_each_choice_has_its_own_readings(server):
    body = {"messages": HELLO, "max_tokens": 3, "n": 2, "seed": 0, "return_token_ids": True}
    reply = server.post("/v1/chat/completions", **body, vllm_xargs={"emdash_dial": "on"}).json()
    for choice in reply["choices"]:
        own = [one["id"] for one in reply["emdash"]["tokens"] if one["choice"] == choice["index"]]
        assert own == choice["token_ids"]


def test_a_dial_test_reads_the_same_from_a_server_vllm_and_transformers(subject, server, tmp_path):
    (tmp_path / "dial.suite.yaml").write_text(
        "prompts: [The rain, The sun, A night]\nmax_tokens: 4\n"
        "tests: [{name: dial, dial: {max: 100}}]\n"
    )
    local = [f"--model={subject.folder}", f"--emdash-circuit={subject.folder.parent}/served.yaml"]
    found = []
    for flags in (
        [*local, "--emdash-backend=transformers"],
        [*local, "--emdash-backend=vllm", "--emdash-batch-size=4"],
        ["--model=tiny", f"--emdash-endpoint={server.url}", "--emdash-guard=off"],
    ):
        result, out = run_gate(tmp_path, *flags)
        rows = [json.loads(line) for line in (out / "responses.jsonl").read_text().splitlines()]
        assert len(rows) == 3, result.stdout
        found.append([reading for row in rows for reading in row["dial"]])
    own, in_process, served = found
    assert in_process == pytest.approx(own, abs=TOLERANCE)
    # A random model also writes ids that spell nothing, and a server gives them no phase.
    assert len(served) > len(own) / 2
    assert all(min(abs(reading - other) for other in own) < TOLERANCE for reading in served)


def test_inspect_reads_a_server_as_it_reads_the_weights(subject, server):
    asking = [
        COMMAND,
        "inspect",
        "--prompt=The rain",
        "--temperature=0",
        "--max-tokens=4",
        "--json",
    ]
    result = run(*asking, f"--endpoint={server.url}")
    assert result.returncode == 0, result.stderr
    assert KEY not in result.stdout
    passage = json.loads(result.stdout)["passage"]
    assert passage["edits"]["guard"] == "ban"
    asked = subject.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    written = [token["id"] for token in passage["tokens"]]
    assert_readings(subject, Ask(asked, dial="full"), written, passage["tokens"])


def test_verify_passes_a_sound_server(server):
    result = run(COMMAND, "verify", server.url)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["ok"] * 8


def test_the_command_that_4e998bd_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1] / "released")
    program, *arguments = shlex.split(Path("4e998bd/serve-command.txt").read_text())
    model = AutoModelForCausalLM.from_pretrained("serve-model", dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained("serve-model")
    subject = ReferenceModel(
        Path("serve-model"), model, tokenizer, load_circuit("circuit-dense.yaml")
    )
    with start([Path(COMMAND).with_name(program), *arguments], SMALL.split(), tmp_path) as server:
        asks = [Ask(prompt(9, 0), strength, tokens=2) for strength in (1.0, 0.0)]
        for ask in (*asks, Ask(prompt(9, 1), dial="full", tokens=1)):
            assert_matches(subject, ask, server.complete(ask))
        status = server.get("/v1/emdash/status").json()
    released = json.loads(Path("4e998bd/status.json").read_text())
    released["guard"]["takes_back"], released["adapters"] = True, {}
    assert status | {"versions": None} == released | {"versions": None}
