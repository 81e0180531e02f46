"""An OpenAI-compatible server on 127.0.0.1 that answers, or misbehaves, as a test tells it to.

    with LoopbackServer(lambda body: "Rain—then sun.") as server:
        ...  # server.url, server.bodies

The function gets each request's JSON and returns the answer's text, a whole `completion(...)`,
a `Raw` reply, `HANG` or `RESET`.
"""

import json
import socket
import struct
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import open_backend

HANG = object()
RESET = object()


@dataclass
class Raw:
    status: int = 200
    content: bytes | dict | list | Iterable[bytes] = b""
    """Chunks from an iterator are sent with no length, for as long as the client reads."""
    headers: dict = field(default_factory=dict)
    phrase: str | None = None


def refusal(status, message, headers=None, **error):
    return Raw(status, {"error": {"message": message, **error}}, headers or {})


def completion(body, text, finish_reason="stop", tokens=None, **message):
    """The reply to `body`. `message` adds fields such as `reasoning`."""
    chat = {"message": {"role": "assistant", "content": text, **message}}
    choice = chat if "messages" in body else {"text": text}
    tokens = tokens or len(str(text or "").split())
    return {
        "model": body["model"],
        "choices": [{"index": 0, "finish_reason": finish_reason, **choice}],
        "usage": {"prompt_tokens": 5, "completion_tokens": tokens, "total_tokens": 5 + tokens},
    }


def prompt_of(body):
    return body["messages"][-1]["content"] if "messages" in body else body["prompt"]


def cut_to_budget(body, text):
    """The reply of a server to which each word is a token."""
    words, budget = text.split(" "), body["max_tokens"]
    return completion(body, " ".join(words[:budget]), "length" if len(words) > budget else "stop")


def is_greeting(body):
    return prompt_of(body) == "Say hello."


def dead_url():
    """The address of a server of ours that has just stopped."""
    with LoopbackServer() as server:
        return server.url


def in_turn(*replies):
    """Gives these replies one after another, and then the last for ever."""
    waiting = list(replies)
    return lambda body: waiting.pop(0) if len(waiting) > 1 else waiting[0]


class LoopbackServer(ThreadingHTTPServer):
    """`models` is what /v1/models lists, and `status` what any other GET gives."""

    request_queue_size = 256

    def __init__(self, reply=prompt_of, models=None, status=None, circuit=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply = reply
        self.models = models
        self.status = status
        self.circuit = circuit
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies = []
        self.authorizations = []
        self.stopped = threading.Event()

    def backend(self, model="m", **settings):
        return open_backend(BackendSettings(model, endpoint=self.url, **settings))

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.stopped.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        if self.server.circuit and self.path.endswith("/circuit"):
            self._send(Raw(200, self.server.circuit))
        elif self.server.status and not self.path.endswith("/models"):
            self._send(Raw(200, self.server.status))
        elif self.server.models is None:
            self._send(refusal(404, "no such route"))
        else:
            self._send(Raw(200, {"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.authorizations.append(self.headers["Authorization"])
        reply = self.server.reply(body)
        if reply is HANG:
            self.server.stopped.wait()
            self.close_connection = True
        elif reply is RESET:
            linger = struct.pack("ii", 1, 0)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self.connection.close()
            self.close_connection = True
        elif isinstance(reply, Raw):
            self._send(reply)
        else:
            self._send(Raw(200, completion(body, reply) if isinstance(reply, str) else reply))

    def _send(self, raw):
        content = raw.content
        if isinstance(content, dict | list):
            content = json.dumps(content, ensure_ascii=False).encode()
        whole = isinstance(content, bytes)
        self.send_response(raw.status, raw.phrase)
        headers = {"Content-Type": "application/json"}
        headers |= {"Content-Length": len(content)} if whole else {"Connection": "close"}
        for name, value in (headers | raw.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.writelines([content] if whole else content)

    def log_message(self, *arguments):
        pass
