"""Real servers, run on loopback until a `with` block ends."""

import os
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        return reserved.getsockname()[1]


@contextmanager
def running(command, health, log, env=None):
    """Starts `command`, and waits until the URL `health` answers."""
    with log.open("w") as output:
        server = subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | (env or {})
        )
    try:
        deadline = time.monotonic() + 240
        while not _answers(health):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield
    finally:
        server.terminate()
        server.wait(60)


def _answers(url):
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).close()
    except OSError:
        return False
    return True


@dataclass(frozen=True)
class Ollama:
    home: Path
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    @property
    def env(self):
        return {
            "HOME": str(self.home),
            "OLLAMA_MODELS": str(self.home / "models"),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": "1024",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }

    def run(self, *arguments, cwd=None):
        """What the `ollama` command prints."""
        command, env = ["ollama", *map(str, arguments)], os.environ | self.env
        done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, name, modelfile):
        """Imports a model by the text of its Modelfile, and returns the GGUF file made of it."""
        path = self.home / f"{name}.Modelfile"
        path.write_text(modelfile, encoding="utf-8")
        self.run("create", name, "--file", path)
        lines = self.run("show", name, "--modelfile").splitlines()
        return Path(next(line[5:] for line in lines if line.startswith("FROM ")))
