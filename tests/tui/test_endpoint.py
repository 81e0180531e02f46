"""The app against a server that fails. tests/vllm_engine has the real one."""

import json

import pytest

from emdash_guard.dial.inspection import InspectOptions
from tests.support.inspecting import piloted, running
from tests.support.loopback import RESET, LoopbackServer, Raw, dead_url


def serving(saved, reply):
    status = {"format": 1, "workers": [], "dial": True, "guard": {"default": "ban"}}
    return LoopbackServer(reply, ["served"], status, saved.setup.circuit.model_dump(mode="json"))


def stream(saved, ending):
    readings = [token.model_dump(exclude={"wrote"}) for token in saved.passage.tokens[:3]]
    event = json.dumps({"choices": [{}], "emdash": {"tokens": readings}}).encode()
    return Raw(200, iter([b"data: %s\n\n" % event, ending]), {"Content-Type": "text/event-stream"})


@piloted
async def test_the_circuit_the_guard_and_the_settings_are_switched_per_request(saved):
    with serving(saved, lambda _: stream(saved, b"data: [DONE]\n\n")) as server:
        async with running(InspectOptions("", endpoint=server.url), prompt="Hi") as ui:
            await ui.press("m", "g", "e")
            await ui.enter(0)
            await ui.press("r")
            assert len(ui.inspection.before.tokens) == len(ui.inspection.passage.tokens) == 3
            for key in "oip+":
                ui.app.clear_notifications()
                await ui.press(key)
                assert "needs a local model" in ui.messages
    asked = [(body["temperature"], *body["vllm_xargs"].values()) for body in server.bodies]
    assert asked == [(0.7, 1, "ban", "full"), (0, 0, "redirect", "full")]


@pytest.mark.parametrize("is_midway", [False, True])
@piloted
async def test_a_dropped_connection_is_a_message_and_loses_nothing(saved, is_midway):
    with serving(saved, lambda _: stream(saved, b"") if is_midway else RESET) as server:
        async with running(InspectOptions("", endpoint=server.url), prompt="Hi") as ui:
            assert "dropped the connection" in ui.messages
            assert len(ui.view.tokens) == 3 * is_midway


@piloted
async def test_a_dead_server_is_named(monkeypatch):
    monkeypatch.setattr("emdash_guard.backends.endpoint.connection.FIRST_WAIT", 0.001)
    async with running(InspectOptions("m", endpoint=dead_url())) as ui:
        assert "cannot be reached" in ui.messages
