"""A response cache that commit 4e998bd wrote. `written.json` has what it answered at the time."""

import json
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from emdash_guard.backends import migration
from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.cache import ResponseCache
from emdash_guard.backends.endpoint.backend import EndpointBackend
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.backends.local import TransformersBackend
from emdash_guard.backends.select import open_backend
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.studied_model import load_studied_model
from emdash_guard.measuring.transcripts import respond
from emdash_guard.model.checkpoint import find_checkpoint
from emdash_guard.model.decoding import Decoder
from emdash_guard.model.request import Sampling
from emdash_guard.steering.steering import UNSTEERED, Steering
from tests.support.asking import ask
from tests.support.loopback import LoopbackServer

HERE = Path(__file__).parent
OLD = HERE / "4e998bd" / "cache"
WRITTEN = json.loads((OLD / "written.json").read_text("utf-8"))
SAMPLED = {"max_tokens": 8, "reasoning_tokens": 4, "sampling": Sampling(0.7, 0.9)}
# The first and the last named no effort, which then meant the least reasoning.
REQUESTS = [
    ask("A tide.", reasoning_effort="none", **SAMPLED),
    ask("A quay.", sample=1, **SAMPLED),
    ask("The fog", format="raw", max_tokens=8),
]
SCALED = Steering.parse(str(OLD / "scaled.yaml"))
LOCAL = BackendSettings(str(HERE / "serve-model"), device="cpu")
SERVED = BackendSettings("m", endpoint=WRITTEN["endpoint"], reuse_endpoint=True)
SETTINGS = {
    "local": LOCAL,
    "clamped": replace(LOCAL, steering=Steering.parse(str(HERE / "circuit-dense.yaml"))),
    "scaled": replace(LOCAL, steering=SCALED),
    "endpoint": SERVED,
    "aliased": replace(SERVED, served_as="other"),
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A copy of the cache, read by a later version of the package that may generate nothing."""
    for owner in (Decoder, EndpointBackend):
        monkeypatch.setattr(owner, "generate", lambda *_: pytest.fail("not found in the cache"))
    monkeypatch.setattr("emdash_guard.backends.local.__version__", "9.0")
    monkeypatch.setattr(TransformersBackend, "_versions", WRITTEN["versions"])
    return shutil.copytree(OLD, tmp_path / "cache")


def generator(settings, cache):
    return closing(ResponseGenerator(open_backend(settings), cache))


@pytest.mark.parametrize("name", SETTINGS)
def test_the_gates_responses_are_found(cache, name):
    with generator(SETTINGS[name], cache) as run:
        assert [response.answer for response in run.respond(REQUESTS)] == WRITTEN["answers"][name]
        # Both models can reason, so the least reasoning does not stand in for their own mode.
        other_mode = replace(REQUESTS[0], reasoning_effort="default")
        assert run.unknown([other_mode]) == [other_mode]


@pytest.mark.parametrize(("name", "steering"), [("mined", UNSTEERED), ("mined scaled", SCALED)])
def test_minings_responses_are_found_and_take_a_new_marker(cache, name, steering):
    markers = [BUILT_IN["em_dash"], BUILT_IN["colon"]]
    studied = load_studied_model(find_checkpoint(LOCAL.model), markers, device="cpu", cache=cache)
    for found, old in zip(respond(studied, REQUESTS, steering), WRITTEN[name], strict=True):
        assert found.tokens == old["tokens"]
        assert found.marks["em_dash"].expected == pytest.approx(old["expected"], rel=1e-3)
        assert all(found.marks["colon"].chances.values())
    with generator(replace(LOCAL, steering=steering), cache) as run:
        assert all(response.expected for response in run.respond(REQUESTS))


def test_a_fresh_run_on_a_server_replaces_its_old_responses_too(tmp_path):
    with (
        LoopbackServer() as server,
        closing(ResponseCache(shutil.copytree(OLD, tmp_path / "c"))) as db,
    ):
        settings = replace(SERVED, endpoint=server.url)
        # The responses are copied to where that release would have kept this server's.
        [old], [here] = (migration.endpoint_scopes(s.endpoint, s, {}) for s in (SERVED, settings))
        for key, response in db.get(old, db.keys(old)).items():
            db.put(here, key, response)
        with generator(settings, db.path.parent) as run:
            assert not run.unknown(REQUESTS)
        with generator(replace(settings, reuse_endpoint=False), db.path.parent) as run:
            run.respond(REQUESTS[:1])
        with generator(settings, db.path.parent) as run:
            assert run.unknown(REQUESTS) == REQUESTS[1:]


def test_the_packages_version_is_no_part_of_a_scope(monkeypatch):
    before = open_backend(LOCAL).cache_scope()
    monkeypatch.setattr("emdash_guard.backends.local.__version__", "9.0")
    later = open_backend(LOCAL)
    assert (later.cache_scope(), later.describe()["versions"]["emdash-guard"]) == (before, "9.0")
