"""Choosing vLLM for the gate, and holding a server to its status."""

import pytest
from pytest_emdash import session

from emdash_guard.backends import select
from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.endpoint.steering import confirm_steering, served_steering
from emdash_guard.backends.vllm import launch
from emdash_guard.errors import BackendError, InputError, SteeringError
from emdash_guard.model import progress
from emdash_guard.model.placement import Placement
from emdash_guard.steering.circuit import Circuit, save_circuit
from emdash_guard.steering.steering import Steering
from tests.support.asking import ask, responses
from tests.support.gate_runs import prompts, suite
from tests.support.loopback import LoopbackServer

CIRCUIT = Circuit(model="m", neurons=[{"layer": 0, "index": 1}])


@pytest.mark.parametrize(
    ("device", "installed", "settings", "chosen"),
    [
        ("cuda", "0.36.0", {}, "vllm"),
        ("cuda", "0.36.0", {"steering": Steering(guard="ban"), "dtype": "bfloat16"}, "vllm"),
        ("cuda", "0.36.0", {"needs_readings": True}, "transformers"),
        ("cuda", "0.36.0", {"device": "cuda:1"}, "transformers"),
        ("cuda", "0.35.0", {}, "transformers"),
        ("cpu", "0.36.0", {}, "transformers"),
        ("cpu", "0.36.0", {"backend": "vLLM"}, "vllm"),
    ],
)
def test_the_fastest_backend_that_can_run_the_tests(
    device, installed, settings, chosen, monkeypatch
):
    monkeypatch.setattr(select, "place", lambda: Placement(device, "bfloat16"))
    monkeypatch.setattr(launch, "version", lambda _: installed)
    assert select.open_backend(BackendSettings("gpt-oss-20b", **settings)).name == chosen


@pytest.mark.parametrize(
    ("installed", "backend", "said"),
    [("0.37.1", None, 1), ("0.37.1", "transformers", 0), (None, None, 0)],
)
def test_a_gpu_run_says_why_it_passed_over_vllm(installed, backend, said, monkeypatch):
    monkeypatch.setattr(select, "place", lambda: Placement("cuda", "bfloat16"))
    for module in (select, launch):
        monkeypatch.setattr(module, "vllm_version", lambda: installed)
    with progress.listen((lines := []).append):
        chosen = select.open_backend(BackendSettings("gpt-oss-20b", backend=backend))
    assert chosen.describe().get("notes", []) == lines
    assert ["because vLLM 0.37.1 is installed" in line for line in lines] == [True] * said


def test_asking_for_a_vllm_that_cannot_run_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(launch, "version", lambda _: "0.35.0")
    with pytest.raises(BackendError, match=r"emdash-guard\[vllm\]"):
        select.open_backend(BackendSettings("gpt-oss-20b", backend="vllm"))


@pytest.mark.parametrize(("selected", "needed"), [("counted", False), ("read", True), ("py", True)])
def test_only_selected_tests_can_need_readings(pytester, monkeypatch, selected, needed):
    def refuse(settings):
        raise BackendError(f"needed: {settings.needs_readings}")

    monkeypatch.setattr(session, "open_backend", refuse)
    tests = """tests:
      - {name: counted, rate: {marker: em_dash, max: 1}}
      - {name: read, rate: {marker: em_dash, max: 1, expected: true}}"""
    suite(pytester.path, prompts(2), tests)
    pytester.makepyfile(test_it="def test_py(emdash): emdash.generate('Hi')")
    keyword = {"py": "test_py"}.get(selected, selected)
    result = pytester.runpytest("--model=m", "-k", keyword)
    result.stdout.fnmatch_lines([f"No verdict: needed: {needed}"])


def status(circuit=CIRCUIT, always_on=False, **fields):
    served = circuit and {"digest": circuit.digest(), "always_on": always_on}
    return {"format": 1, "circuit": served, "guard": {"modes": ["ban"]}, "workers": [], **fields}


@pytest.mark.parametrize(
    ("asked", "served", "message"),
    [
        ({"circuit": "on"}, status(None), "runs no circuit"),
        ({"circuit": "c.yaml"}, status(None), "runs no circuit"),
        (
            {"circuit": "c.yaml"},
            status(Circuit(model="m", neurons=[{"layer": 0, "index": 2}])),
            "another",
        ),
        ({"circuit": "off"}, status(always_on=True), "always on"),
        ({"guard": "redirect"}, status(), "no guard 'redirect'"),
        ({"guard": "ban"}, status(format=2), "format 2"),
    ],
)
def test_steering_that_the_status_does_not_confirm(asked, served, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_circuit(CIRCUIT, "c.yaml")
    with pytest.raises(SteeringError, match=message):
        confirm_steering(Steering.parse(**asked), served, "url")


@pytest.mark.parametrize("asked", [{"circuit": "on"}, {"circuit": "off"}, {"guard": "ban"}])
def test_a_server_that_ignores_steering_is_never_asked(asked):
    with LoopbackServer(lambda _: "No dash here.") as server:
        backend = select.open_backend(
            BackendSettings("m", endpoint=server.url, steering=Steering.parse(**asked))
        )
        with pytest.raises(SteeringError, match="no status"):
            responses(backend, [ask()])
    assert server.bodies == []


def test_a_replaced_adapter_is_another_model_only_under_its_own_name():
    before, after = (status(adapters={"a": {"digest": digest}}) for digest in "12")
    assert served_steering(before, "a") != served_steering(after, "a")
    assert served_steering(before, "base") == served_steering(status(), "base")


def test_each_steering_has_its_own_cache_and_a_strength_is_checked():
    def cache_scope(**asked):
        return select.open_backend(
            BackendSettings("m", endpoint="http://127.0.0.1:1/v1", steering=Steering.parse(**asked))
        ).cache_scope()

    scopes = [
        cache_scope(),
        cache_scope(circuit="on"),
        cache_scope(circuit="off"),
        cache_scope(circuit=".5"),
        cache_scope(guard="ban"),
        cache_scope(guard="off"),
    ]
    assert len(set(scopes)) == len(scopes)
    with pytest.raises(InputError, match="from 0 to 1"):
        cache_scope(circuit="2")


def test_responses_made_under_other_guard_rules_are_not_reused(monkeypatch):
    def cache_scopes():
        asked = (Steering.parse(guard=guard) for guard in (None, "ban"))
        settings = (
            BackendSettings("m", endpoint="http://127.0.0.1:1/v1", steering=s) for s in asked
        )
        return [select.open_backend(one).cache_scope() for one in settings]

    plain, guarded = cache_scopes()
    monkeypatch.setattr("emdash_guard.backends.endpoint.backend.RULES", 0)
    assert [scope in (plain, guarded) for scope in cache_scopes()] == [True, False]
