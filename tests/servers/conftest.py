"""`make test-servers` puts ollama and llama-server on PATH."""

import pytest

from tests.support.programs import Ollama, free_port, running


@pytest.fixture(scope="session")
def ollama(tmp_path_factory):
    """A running ollama, with a store of its own."""
    server = Ollama(tmp_path_factory.mktemp("ollama"), free_port())
    with running(["ollama", "serve"], f"{server.url}/models", server.home / "log", server.env):
        yield server
