"""Running `emdash-guard serve` on a free port of this machine, and leaving nothing behind."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

KEY = "a-test-key"
PATIENCE = 900
COMMAND = str(Path(sys.executable).with_name("emdash-guard"))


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
