"""`--emdash-plan`: says what the selected tests would cost, in place of running them."""

from collections.abc import Iterable, Sequence

import pytest

from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import EmdashError
from emdash_guard.gate.cases import Case
from emdash_guard.gate.planning import RunPlan, plan_run
from emdash_guard.model.checkpoint import without_downloads
from emdash_guard.model.request import Request
from emdash_guard.report.blocks import Page, counted, printable
from emdash_guard.report.plan import plan_page
from pytest_emdash import options
from pytest_emdash.recorder import show
from pytest_emdash.session import case_of, model_settings, run_settings, uses_model


class Planner:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._notes: list[str] = []
        self._page: Page | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed:
            return None  # pytest reports the suites that did not load
        settings, tests = run_settings(self._config), list(filter(uses_model, session.items))
        cases = [settings.applied_to(case) for case in map(case_of, tests) if case]
        if others := len(tests) - len(cases):
            self._notes.append(f"Not counted: {counted(others, 'Python test')} of the model.")
        try:
            plan = self._plan(cases, tests)
        except EmdashError as error:
            raise pytest.UsageError(printable(str(error))) from None
        self._page = plan_page(plan, options.value(self._config, "max_requests"), self._notes)
        return True

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._page:
            terminalreporter.section("emdash-guard: the plan")
            show(self._page, terminalreporter)

    def _plan(self, cases: Sequence[Case], tests: list[pytest.Item]) -> RunPlan:
        if not options.model(self._config):
            self._notes.append(
                "No model was named, so this is the plan for a local one with nothing cached."
            )
            return plan_run(cases, list)
        backend = open_backend(model_settings(self._config, tests))
        if backend.name == "recorded":
            self._notes.append("These responses are recorded, so none is asked for.")
            return plan_run(cases, _none)
        generator = ResponseGenerator(backend, options.path(self._config, "cache"))
        try:
            with without_downloads():
                backend.cache_scope()
        except EmdashError as error:
            self._notes.append(f"Nothing counts as cached, as the weights are not here: {error}")
            return plan_run(cases, list, backend)
        try:
            return plan_run(cases, generator.unknown, backend)
        finally:
            generator.close()


def _none(_: Iterable[Request]) -> list[Request]:
    return []
