"""Under xdist, sends every test that needs the model to one worker.

The model then loads once and no response is generated twice. Little speed is lost, since a
backend batches or runs concurrently by itself. Other tests spread as usual.
"""

import pytest

from pytest_emdash.collection import SuiteItem


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        config.option.loadgroup = True
    elif config.getoption("dist") in ("load", "worksteal"):
        config.option.dist = "loadgroup"
    elif config.getoption("dist") not in ("no", "loadgroup") and config.getoption("tx"):
        raise pytest.UsageError(
            f"--dist={config.getoption('dist')} would load the model in every worker. "
            "Use --dist=loadgroup."
        )


def pytest_itemcollected(item: pytest.Item) -> None:
    if isinstance(item, SuiteItem) or "emdash" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.xdist_group("emdash"))
