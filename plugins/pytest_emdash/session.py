"""Sets up a run that has a model."""

import pytest

from pytest_emdash import one_worker
from pytest_emdash.baseline import stored_run
from pytest_emdash.gate import GATE, Gate
from pytest_emdash.recorder import Recorder


def start(config: pytest.Config) -> None:
    plugins = config.pluginmanager
    baseline = stored_run(config)
    config.stash[GATE] = Gate(config, baseline)
    plugins.register(config.stash[GATE], "emdash-gate")
    if plugins.has_plugin("xdist"):
        plugins.register(one_worker, "emdash-one-worker")
    if not hasattr(config, "workerinput"):
        plugins.register(Recorder(config, baseline), "emdash-recorder")
