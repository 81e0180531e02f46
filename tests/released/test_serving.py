"""Inspections, probe contexts, server statuses and `vllm serve` commands of earlier releases.

The first release wrote the files in this folder, and commit 4e998bd wrote those in `4e998bd/`. All
are for `serve-model`, a tiny random Qwen3. `make test-vllm` starts the later command, and compares
the server's status with the stored one.
"""

import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from emdash_guard.backends.endpoint.steering import confirm_steering, plugin_status, require_dial
from emdash_guard.backends.vllm.steering import from_config
from emdash_guard.cli.app import app
from emdash_guard.dial.inspection import FORMAT, InspectedPassage, InspectOptions, as_json
from emdash_guard.dial.opening import load_inspector, open_path
from emdash_guard.errors import RequestError, SteeringError
from emdash_guard.gate.separation import load_contexts
from emdash_guard.steering.steering import Steering
from tests.released.test_gate import within

INSPECTIONS = ["inspection.json", "4e998bd/inspection.json"]


@pytest.fixture(autouse=True)
def _beside_the_files(monkeypatch):
    monkeypatch.chdir(Path(__file__).parent)


def stored(name):
    return json.loads(Path(name).read_text("utf-8"))


@pytest.mark.parametrize("name", [*INSPECTIONS, "4e998bd/inspection-words.json"])
def test_an_inspection_opens_whole_and_is_saved_in_the_newest_format(name):
    then, now = stored(name), json.loads(as_json(open_path(Path(name))))
    assert now["format"] == FORMAT
    for inspection in (then, now):
        del inspection["format"], inspection["setup"]["circuit"]["format"]
    assert then["passage"]["tokens"]
    assert within(then, now)


def test_an_inspection_still_knows_the_words_of_its_marker():
    opened = open_path(Path("4e998bd/inspection-words.json"))
    assert opened.setup.followed.phrasing.words == ("the rain", "sun")
    assert [token.wrote for token in opened.passage.tokens].count("mark") == 1


@pytest.mark.parametrize("name", INSPECTIONS)
def test_an_inspection_regenerates_under_its_saved_edits(name):
    saved, inspector = open_path(Path(name)), load_inspector(InspectOptions("serve-model"))
    assert inspector.setup.fingerprint == saved.setup.fingerprint
    assert inspector.setup.shape == saved.setup.shape
    assert saved.edits.edit.clamps
    assert saved.edits.edit.scales
    again = InspectedPassage(request=saved.passage.request, edits=saved.edits)
    inspector.generate(saved.setup, again, saved.passage.ids[:1], again.tokens.extend)
    assert again.ids == saved.passage.ids
    for now, then in zip(again.tokens, saved.passage.tokens, strict=True):
        assert (now.dial, now.probability) == pytest.approx((then.dial, then.probability), abs=1e-4)


@pytest.mark.parametrize("name", ["contexts.json", "4e998bd/contexts.json"])
def test_probe_contexts_open_whole(name):
    assert within(stored(name), load_contexts(Path(name)).model_dump(mode="json"))


def flags(command):
    words = shlex.split(command)
    assert words[:3] == ["vllm", "serve", "serve-model"]
    return dict(zip(words[3::2], words[4::2], strict=True))


def steering_of(flags):
    return from_config(json.loads(flags.pop("--additional-config")))


def test_a_command_that_4e998bd_printed_means_what_one_printed_now_does():
    arguments = "serve serve-model --circuit circuit-dense.yaml --guard ban --words delve,tapestry"
    printed = CliRunner().invoke(app, [*arguments.split(), "--print"], catch_exceptions=False)
    now, then = flags(printed.stdout), flags(Path("4e998bd/serve-command.txt").read_text())
    new, old = steering_of(now), steering_of(then)
    assert now == then
    assert old.circuit.neurons == new.circuit.neurons
    assert old.circuit.fingerprint == new.circuit.fingerprint
    assert (old.guard, old.dial, old.words_digest) == ("ban", "full", new.words_digest)


def test_a_status_of_the_first_release_confirms_its_circuit_and_guard_and_no_more():
    status = plugin_status(stored("status.json"))
    confirm_steering(Steering.parse("circuit-dense.yaml", "ban"), status, "url")
    with pytest.raises(SteeringError, match="another circuit"):
        confirm_steering(Steering.parse("circuit-demo.yaml"), status, "url")
    with_words = steering_of(flags(Path("4e998bd/serve-command.txt").read_text()))
    with pytest.raises(SteeringError, match="words"):
        confirm_steering(with_words, status, "url")
    with pytest.raises(RequestError, match="has no dial"):
        require_dial(status, "url")


def test_a_status_of_4e998bd_confirms_its_words_and_dial_too():
    status = plugin_status(stored("4e998bd/status.json"))
    served = steering_of(flags(Path("4e998bd/serve-command.txt").read_text()))
    assert served.words
    confirm_steering(served, status, "url")
    require_dial(status, "url")
    with pytest.raises(SteeringError, match="another circuit"):
        confirm_steering(Steering.parse("circuit-demo.yaml"), status, "url")
