"""Gathers findings from test reports, saves the run and prints its summary.

It runs on xdist's controller, so a worker that dies takes no finished result with it.
"""

import os
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from rich.console import Console

from emdash_guard.backends.base import Backend
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import EmdashError
from emdash_guard.gate.baseline import read_baseline
from emdash_guard.gate.run_folder import KEPT_BASELINE_FILE, RUNS_FOLDER, Findings, Run, RunLog
from emdash_guard.model.checkpoint import recording
from emdash_guard.report.blocks import Page, printable
from emdash_guard.report.run.folder import RunFolder
from emdash_guard.report.run.page import run_page
from emdash_guard.report.terminal import print_page
from pytest_emdash import options
from pytest_emdash.session import (
    COLLECTED,
    FINDINGS,
    RAN,
    SESSION,
    OneWorker,
    Session,
    model_settings,
    run_settings,
)

_LOG_WIDTH = 140
_LISTING = ("collectonly", "showfixtures", "show_fixtures_per_test", "setuponly", "cacheshow")


def start(config: pytest.Config) -> None:
    """Register what a run with a model needs."""
    plugins, baseline = config.pluginmanager, _baseline(config)
    if not hasattr(config, "workerinput"):
        plugins.register(Recorder(config, baseline), "emdash-recorder")
    if plugins.has_plugin("xdist"):
        plugins.register(OneWorker(), "emdash-one-worker")
    config.stash[SESSION] = Session(config, baseline)
    plugins.register(config.stash[SESSION], "emdash-gate")


def _baseline(config: pytest.Config) -> Run | None:
    if options.value(config, "baseline") == "":
        raise pytest.UsageError("--emdash-baseline is empty. Give a run folder or its run.json.")
    path = options.path(config, "baseline")
    try:
        return read_baseline(path) if path else None
    except EmdashError as error:
        raise pytest.UsageError(printable(f"--emdash-baseline: {error}")) from None


def show(page: Page, reporter: pytest.TerminalReporter) -> None:
    writer = reporter.config.get_terminal_writer()
    width = writer.fullwidth if reporter.isatty() else _LOG_WIDTH
    console = Console(width=width, force_terminal=writer.hasmarkup)
    with console.capture() as captured:
        print_page(page, console)
    for line in captured.get().splitlines():
        reporter.write_line(line.rstrip())


class Recorder:
    def __init__(self, config: pytest.Config, baseline: Run | None) -> None:
        self._config = config
        self._baseline = baseline
        settings, stored = run_settings(config), options.path(config, "baseline")
        self._log = RunLog(options.model(config) or "", settings.quick, settings.all_samples)
        self._out = options.value(config, "out")
        self._name = self._out or RUNS_FOLDER / f"{self._log.started:%Y%m%d-%H%M%S}-{os.getpid()}"
        path = config.invocation_params.dir / Path(self._name).expanduser()
        self._folder = RunFolder(path, baseline, stored)
        if baseline:
            typed, is_replaced = options.value(config, "baseline"), self._folder.replaces_baseline
            self._log.compare_with(baseline, typed, is_replaced=is_replaced)
        self._lock = ExitStack()
        self._ran: set[str] = set()
        self._collected = 0
        self._run: Run | None = None
        self._notes = list(filter(None, [options.model_path_warning(config)]))
        self._reruns_failures = False
        self._is_saved = False
        self._only_lists = any(config.getoption(name, None) for name in _LISTING)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._config.getoption("lf", False):
            self._reruns_failures = bool(self._config.cache.get("cache/lastfailed", {}))
        if not self._out or self._only_lists:
            return
        try:
            unfinished = self._record(passed=False, finished=False)
            self._lock.enter_context(self._folder.claimed(unfinished, self._recorded_file()))
        except EmdashError as error:
            raise pytest.UsageError(printable(f"--emdash-out: {error}")) from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if getattr(report, RAN, False):
            self._ran.add(report.nodeid)
        if hasattr(report, FINDINGS):
            self._log.add(report.nodeid, Findings.from_json(vars(report).pop(FINDINGS)))
            self._collected = getattr(report, COLLECTED)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._log.has_findings:
            if self._baseline and not self._log.results and not session.exitstatus:
                self._notes.append("No test was compared with the baseline: none ran a check.")
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            self._save(session)
        elif session.exitstatus == pytest.ExitCode.OK and not self._only_lists:
            self._notes.append("No test used the model. Suite files end in .suite.yaml.")
            # A model in the config file is there for every run, and so is only a default.
            if self._config.getoption("emdash_model") or os.environ.get("EMDASH_MODEL"):
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not (self._run or self._notes):
            return
        terminalreporter.section(f"emdash-guard: {printable(options.model(self._config) or '')}")
        if self._run:
            folder = Path(self._name) if self._is_saved else None
            verbose = self._config.getoption("verbose") > 0
            show(run_page(self._run, folder, every_row=verbose), terminalreporter)
        for note in self._notes:
            terminalreporter.write_line(printable(note))

    def pytest_unconfigure(self) -> None:
        self._lock.close()

    def _save(self, session: pytest.Session) -> None:
        # pytest exits with 0 on a failure that was marked as expected, so both must agree.
        passed = self._log.passed and session.exitstatus == pytest.ExitCode.OK
        self._run = self._record(passed=passed, partial=self._partial())
        if not (self._log.has_rows or self._out):
            return
        try:
            self._folder.save(self._run, self._log, self._recorded_backend())
        except EmdashError as error:
            self._notes.append(f"error: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            self._run = self._run.unsaved()
            return
        self._is_saved = True
        self._notes.append(f"Run saved in {self._name}, with report.html")
        if self._folder.replaces_baseline:
            advances = passed and not self._run.partial
            fate = "is replaced, and kept" if advances else "stays the baseline,"
            self._notes.append(f"The run that was there {fate} as {KEPT_BASELINE_FILE}.")

    def _record(self, *, passed: bool, finished: bool = True, partial: str | None = None) -> Run:
        config = self._config
        chosen = {"-k": config.getoption("keyword"), "-m": config.getoption("markexpr")}
        paths = config.args if config.args_source.name == "ARGS" else ["."]
        filters = (word for flag, text in chosen.items() if text for word in (flag, text))
        return self._log.record(
            passed=passed,
            finished=finished,
            partial=partial,
            arguments=[*paths, *filters],
            model_options=self._log.options_for_the_model(options.values(config)),
        )

    def _partial(self) -> str | None:
        ran, tests = len(self._ran), self._collected
        # --lf does not even collect the files in which nothing failed.
        if self._reruns_failures:
            return "--lf ran only the tests that failed last time, perhaps on another model"
        return f"{ran} of the {tests} tests that were collected ran" if ran < tests else None

    def _recorded_file(self) -> Path | None:
        """A model that cannot be found is reported by each test, and not here."""
        with suppress(EmdashError):
            if not options.value(self._config, "endpoint"):
                return recording(options.model(self._config) or "")
        return None

    def _recorded_backend(self) -> Backend | None:
        """Under xdist a worker read the file of replies, so the controller reads it again."""
        if runner := self._config.stash[SESSION].runner:
            return runner.backend
        return open_backend(model_settings(self._config)) if self._log.judged else None
