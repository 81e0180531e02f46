"""The entry point. Every pytest run imports this, so it imports only pytest until it is needed."""

from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_emdash import options

if TYPE_CHECKING:
    from pytest_emdash.fixture import Emdash


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(args: list[str], parser: pytest.Parser) -> Generator[None]:
    # After the yield, plugins and conftests have had their chance to claim --model.
    yield
    options.take_model_alias(args, parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    if options.value(config, "plan") and hasattr(config.option, "numprocesses"):
        config.option.numprocesses = 0  # only the process that collects knows the tests
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    if options.value(config, "plan"):
        from pytest_emdash.planner import Planner

        config.pluginmanager.register(Planner(config), "emdash-planner")
    elif options.model(config):
        from pytest_emdash.recorder import start

        start(config)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    # Only a run that has a model looks for misnamed suites.
    if file_path.name.endswith(".suite.yaml") or options.model(parent.config):
        from pytest_emdash.collection import collector_for

        return collector_for(file_path, parent)
    return None


@pytest.fixture
def emdash(request: pytest.FixtureRequest) -> "Emdash":
    """The model under test, with the gate's cache and measures."""
    from pytest_emdash.fixture import Emdash

    return Emdash(request.node)
