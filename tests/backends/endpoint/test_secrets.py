"""Keys and passwords reach the server, and nothing else."""

import base64
import html
import json
import logging
import traceback
from urllib.parse import quote, quote_plus

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.endpoint.address import Redactor
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import BackendError, InputError
from tests.support.asking import ask, responses
from tests.support.loopback import LoopbackServer, Raw, completion, refusal

KEY = "sk-Zq7/hunter2+<Lm9&'x\\\"y> Wd4="
ESCAPES = [
    str,
    repr,
    quote,
    quote_plus,
    html.escape,
    lambda text: json.dumps(text).replace("/", "\\/"),
    lambda text: "".join(f"\\u{ord(c):04X}" for c in text),
    lambda text: "".join(f"&#{ord(c)};" for c in text),
    lambda text: text.replace("/", "&sol;").replace("+", "&#x2B;"),
]


@pytest.mark.parametrize("escape", ESCAPES)
def test_a_key_is_hidden_however_it_is_escaped(escape):
    hidden = Redactor([KEY]).data(f"Got {escape(KEY)}.")
    assert hidden.replace("'", "").replace('"', "") == "Got [redacted]."


@pytest.mark.parametrize("escape", ESCAPES[:6])
def test_and_when_it_is_escaped_twice(escape):
    assert "hunter2" not in Redactor([KEY]).data(escape(escape(KEY)))


def test_and_when_it_is_cut_short_or_in_base64():
    redactor = Redactor([KEY])
    assert "hunter2" not in redactor.data(KEY[:-3])
    for before in ("", "Bearer ", "key: "):
        assert "[redacted]" in redactor.data(base64.b64encode((before + KEY).encode()).decode())


@pytest.mark.parametrize("key", ["ollama", "EMPTY", "-", "x"])
def test_a_placeholder_key_leaves_the_answer_alone(key):
    answer = "The ollama box - it is empty."
    assert Redactor([key]).data(answer) == answer
    assert Redactor([key]).data(f"Sent Bearer {key}.") == "Sent [redacted]."
    assert Redactor([key]).message(f"Bad key: {key}") == "Bad key: [redacted]"


@pytest.mark.parametrize("login", ["", "me:hunter2@"])
@pytest.mark.parametrize(
    "leak",
    [
        lambda body, key: Raw(401, json.dumps(key).replace("/", "\\/").encode(), {"X": key}, key),
        lambda body, key: Raw(502, f"<p>{html.escape(key)}</p>".encode()),
        lambda body, key: refusal(400, f"{'.' * 360} {key!r}"),
        lambda body, key: Raw(200, b"", {f"bad header {key}": ""}),
        lambda body, key: completion(body, f"Hi {key}", reasoning=quote(key)),
        lambda body, key: completion(body, None, refusal=key),
        lambda body, key: completion(body, "Hi", key),
        lambda body, key: completion(body | {"model": key}, "Hi"),
        lambda body, key: completion(body | {"model": f"{key}/m"}, "Hi"),
    ],
)
def test_secrets_reach_the_server_and_nothing_else(login, leak, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    caplog.set_level(logging.DEBUG)
    server = LoopbackServer(
        lambda body: leak(body, server.authorizations[0]),
        status={"format": 1, "workers": {KEY: KEY}},
    )
    with server:
        backend = open_backend(
            BackendSettings("m", endpoint=server.url.replace("//", f"//{login}"))
        )
        try:
            outcome = responses(backend, [ask()])
        except BackendError as error:
            outcome = traceback.format_exception(error)
    assert server.authorizations[0] == ("Basic bWU6aHVudGVyMg==" if login else f"Bearer {KEY}")
    shown = f"{outcome} {backend.describe()} {caplog.text}".casefold()
    assert "redacted" in shown
    assert not any(part in shown for part in ("hunter2", "zq7", "bwu6ahvudgvymg"))


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:8000/v1",
        "http://me:hunter2@127.0.0.1:port/v1",
        "http://127.0.0.1/v1?key=hunter2",
        "http://127.0.0.1/v1/chat/completions",
    ],
)
def test_a_mistyped_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError, match="/v1") as caught:
        open_backend(BackendSettings("m", endpoint=url))
    assert "hunter2" not in str(caught.value)
