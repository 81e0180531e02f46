"""Suite files as pytest collectors, and their cases as items."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from emdash_guard.errors import EmdashError
from emdash_guard.gate.cases import Case, is_meant_as_suite, load_suite
from emdash_guard.report.blocks import printable
from pytest_emdash import options
from pytest_emdash.session import (
    BROKEN_SUITES,
    SUITE_SIZES,
    model_is_recorded,
    no_model_message,
    session_of,
)


def collector_for(path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return SuiteFile.from_parent(parent, path=path) if is_meant_as_suite(path) else None


class SuiteFile(pytest.File):
    def collect(self) -> Iterator["SuiteItem"]:
        try:
            cases = load_suite(self.path, is_recorded=model_is_recorded(self.config))
        except EmdashError as error:
            self.config.stash.setdefault(BROKEN_SUITES, []).append(self.path.name)
            raise self.CollectError(printable(str(error))) from error
        self.config.stash.setdefault(SUITE_SIZES, {})[self.path] = len(cases)
        plugins = self.config.pluginmanager
        if not options.model(self.config) and not plugins.has_plugin("emdash-no-model"):
            plugins.register(_NoModel(), "emdash-no-model")
        for case in cases:
            # Spelled out, or pytest 9.2 takes the brackets for part of the name and --lf misses it.
            nodeid = f"{self.nodeid}::{case.name}"
            yield SuiteItem.from_parent(self, name=case.name, nodeid=nodeid, case=case)


class SuiteItem(pytest.Item):
    def __init__(self, *, case: Case, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.case = case

    def runtest(self) -> None:
        session_of(self).check(self, self.case)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.name} in {self.path.name}"


class _NoModel:
    """Says it once, rather than failing every selected test."""

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config = session.config
        # An xdist worker cannot raise a usage error; its tests fail one by one instead.
        runs_nothing = config.getoption("collectonly") or options.value(config, "plan")
        if runs_nothing or session.testsfailed or hasattr(config, "workerinput"):
            return
        if any(isinstance(item, SuiteItem) for item in session.items):
            raise pytest.UsageError(no_model_message(config))
