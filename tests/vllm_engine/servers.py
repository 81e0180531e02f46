"""Running `emdash-guard serve` on a free port of this machine, and leaving nothing behind."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import requests

KEY = "a-test-key"
PATIENCE = 900
COMMAND = str(Path(sys.executable).with_name("emdash-guard"))


class Completion(NamedTuple):
    written: list[int]
    steps: list[dict[int, float]]
    """Each step's top tokens, with their logprobs."""
    readings: list[dict]
    usage: dict


class Server:
    def __init__(self, port):
        self.root = f"http://127.0.0.1:{port}"
        self.url = f"{self.root}/v1"
        self.http = requests.Session()
        self.http.trust_env = False
        # An idle connection may be closed just as it is reused.
        self.http.headers.update({"Authorization": f"Bearer {KEY}", "Connection": "close"})

    def get(self, path, **options):
        return self.http.get(self.root + path, timeout=PATIENCE, **options)

    def post(self, path, **body):
        return self.http.post(self.root + path, json=body, timeout=PATIENCE)

    def complete(self, ask, stream=False):
        reply = self.post(
            "/v1/completions",
            model=ask.adapter,
            prompt=ask.prompt,
            temperature=0,
            max_tokens=ask.tokens,
            logprobs=8,
            ignore_eos=True,
            return_tokens_as_token_ids=True,
            vllm_xargs=ask.arguments,
            **({"stream": True, "stream_options": {"include_usage": True}} if stream else {}),
        )
        assert reply.ok, reply.text
        events = re.findall(rb"^data: (\{.*)", reply.content, re.M) if stream else [reply.content]
        chunks = [json.loads(event) for event in events]
        parts = [choice["logprobs"] for chunk in chunks for choice in chunk["choices"]]
        written = [int(token.split(":")[1]) for part in parts for token in part["tokens"]]
        steps = [
            {int(token.split(":")[1]): logprob for token, logprob in step.items()}
            for part in parts
            for step in part["top_logprobs"]
        ]
        readings = [one for chunk in chunks for one in chunk.get("emdash", {}).get("tokens", [])]
        return Completion(written, steps, readings, chunks[-1]["usage"])


def serve(arguments, vllm_arguments, folder):
    return start([COMMAND, "serve", *map(str, arguments), "--"], vllm_arguments, folder)


@contextmanager
def start(command, vllm_arguments, folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    own = ["--host", "127.0.0.1", "--port", str(port), "--api-key", KEY, *vllm_arguments]
    log = folder / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, *own],
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        server = Server(port)
        _wait_until_healthy(server, process, log)
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_healthy(server, process, log):
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.ConnectionError):
            if server.get("/health").ok:
                return
        time.sleep(0.5)
    raise AssertionError(f"The server did not start:\n{log.read_text()[-8000:]}")


def run(*command, folder=None):
    environment = os.environ | {"OPENAI_API_KEY": KEY}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=2 * PATIENCE
    )


def run_gate(folder, *flags):
    """Run the suites in `folder` as a user would. Gives the result and the run's folder."""
    out = Path(tempfile.mkdtemp(dir=folder)) / "run"
    own = [f"--emdash-out={out}", f"--emdash-cache={folder / 'cache'}", "--emdash-timeout=900"]
    return run(sys.executable, "-m", "pytest", *own, *flags, folder=folder), out
