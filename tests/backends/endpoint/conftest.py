import pytest

from emdash_guard.backends.endpoint import backend, connection


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_WAIT", 0.001)
    monkeypatch.setattr(connection, "THROTTLE_PATIENCE", 0.2)
    monkeypatch.setattr(backend, "INTERRUPTION_WAITS", (0, 0))
