import sys

import pytest

from tests.support.gate_runs import CLEAN, DASHED, prompts, recording, suite

TESTS = """
decoding:
  greedy: {temperature: 0}
  sampled: {temperature: 0.7, samples: 2, max_samples: 4}
tests:
  - {name: few dashes, rate: {max: 0.5}}
  - {name: few colons, share: {marker: colon, max: 10%}}
"""


@pytest.fixture
def project(pytester, monkeypatch):
    """A user's repository with one suite, and two recorded models: clean and dashed."""
    for name in ("EMDASH_MODEL", "EMDASH_ENDPOINT", "PYTEST_ADDOPTS"):
        monkeypatch.delenv(name, raising=False)
    suite(pytester.path / "suites", prompts(60), TESTS)
    recording(pytester.path, dict.fromkeys(prompts(60), [CLEAN] * 4), "clean.jsonl")
    recording(pytester.path, dict.fromkeys(prompts(60), [DASHED] * 4), "dashed.jsonl")
    return pytester


@pytest.fixture
def pytester(monkeypatch, pytester):
    """Keeps imported modules after a run in this process: torch cannot be imported twice."""
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", _forget_only_tests)
    return pytester


def _forget_only_tests(snapshot):
    for name, module in list(sys.modules.items()):
        if "pytest-of-" in (getattr(module, "__dict__", {}).get("__file__") or ""):
            del sys.modules[name]
