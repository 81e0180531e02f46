"""Sets up a run that has a model."""

import pytest

from emdash_guard.errors import EmdashError
from emdash_guard.gate.baseline import read_baseline
from emdash_guard.gate.run_folder import Run
from emdash_guard.report.blocks import printable
from pytest_emdash import options
from pytest_emdash.gate import GATE, Gate, uses_model
from pytest_emdash.recorder import Recorder


def start(config: pytest.Config) -> None:
    plugins, baseline = config.pluginmanager, _baseline(config)
    if not hasattr(config, "workerinput"):
        plugins.register(Recorder(config, baseline), "emdash-recorder")
    if plugins.has_plugin("xdist"):
        plugins.register(_OneWorker(), "emdash-one-worker")
    config.stash[GATE] = Gate(config, baseline)
    plugins.register(config.stash[GATE], "emdash-gate")


def _baseline(config: pytest.Config) -> Run | None:
    if options.value(config, "baseline") == "":
        raise pytest.UsageError("--emdash-baseline is empty. Give a run folder or its run.json.")
    path = options.path(config, "baseline")
    try:
        return read_baseline(path) if path else None
    except EmdashError as error:
        raise pytest.UsageError(printable(f"--emdash-baseline: {error}")) from None


class _OneWorker:
    """Under xdist, sends every test that needs the model to one worker.

    The model then loads once and no response is generated twice. Little speed is lost, since a
    backend batches or runs concurrently by itself. Other tests spread as usual.
    """

    def pytest_configure(self, config: pytest.Config) -> None:
        if hasattr(config, "workerinput"):
            config.option.loadgroup = True
        elif config.getoption("dist") in ("load", "worksteal"):
            config.option.dist = "loadgroup"
        elif config.getoption("dist") not in ("no", "loadgroup") and config.getoption("tx"):
            raise pytest.UsageError(
                f"--dist={config.getoption('dist')} would load the model in every worker. "
                "Use --dist=loadgroup."
            )

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if uses_model(item):
            item.add_marker(pytest.mark.xdist_group("emdash"))
