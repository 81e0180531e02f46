"""Gathers findings from test reports, writes the run folder and prints the table.

It runs on the controller, so a worker that dies takes no finished result with it.
"""

import json
import os
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console

from emdash_guard.errors import EmdashError, InputError
from emdash_guard.gate.result import Result
from emdash_guard.gate.run_folder import (
    KEPT_BASELINE_FILE,
    BaselineUsed,
    Run,
    earlier_answers,
    run_file,
)
from emdash_guard.model.checkpoint import recording
from emdash_guard.records.responses import RUN_FILE
from emdash_guard.report.blocks import Page, printable
from emdash_guard.report.run.folder import (
    begin_run,
    check_folder,
    holding,
    responses_folder,
    withdraw_pass,
    write_run,
)
from emdash_guard.report.run.page import run_page
from emdash_guard.report.terminal import print_page
from pytest_emdash import options
from pytest_emdash.gate import DISPATCH, GATE, RAN, RUNS_FOLDER

_LOG_WIDTH = 140
_LISTING = ("collectonly", "showfixtures", "show_fixtures_per_test", "setuponly", "cacheshow")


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
        self._started = datetime.now(UTC)
        self._out = options.value(config, "out")
        self._name = self._out or RUNS_FOLDER / f"{self._started:%Y%m%d-%H%M%S}-{os.getpid()}"
        self._folder = config.invocation_params.dir / Path(self._name).expanduser()
        stored = options.path(config, "baseline")
        self._replaces_baseline = bool(
            stored and run_file(stored).resolve() == (self._folder / RUN_FILE).resolve()
        )
        self._results: dict[str, Result] = {}
        self._errors: dict[str, str] = {}
        self._rows: dict[str, dict[str, Any]] = {}
        self._judged: dict[str, str] = {}
        self._held = ExitStack()
        self._markers: str | None = None
        self._ran: set[str] = set()
        self._latest: dict[str, Any] = {}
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
            check_folder(self._folder, self._recording())
            self._held.enter_context(holding(self._folder))
            replaced = self._baseline if self._replaces_baseline else None
            begin_run(self._folder, self._record(finished=False), replaced)
        except EmdashError as error:
            raise pytest.UsageError(printable(f"--emdash-out: {error}")) from None

    def pytest_unconfigure(self) -> None:
        self._held.close()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if getattr(report, RAN, False):
            self._ran.add(report.nodeid)
        if not hasattr(report, DISPATCH):
            return
        self._latest = json.loads(vars(report).pop(DISPATCH))
        for number, result in enumerate(self._latest["results"], start=1):
            # A Python test may run several checks.
            key = report.nodeid if number == 1 else f"{report.nodeid}#{number}"
            self._results[key] = Result.model_validate_json(result)
        self._markers = self._latest["markers"] or self._markers
        if self._latest["error"]:
            self._errors[report.nodeid] = self._latest["error"]
        if self._latest["judged"]:
            self._judged[report.nodeid] = self._latest["judged"]
        for row in self._latest["rows"]:
            self._rows.setdefault(row["id"], row | {"tests": []})["tests"].append(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._latest:
            if self._baseline and not self._results and not session.exitstatus:
                self._notes.append("No test was compared with the baseline: none ran a check.")
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            self._finish(session)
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

    @property
    def _has_rows(self) -> bool:
        return bool(self._rows or self._judged)

    def _recording(self) -> Path | None:
        """A model that cannot be found is each test's error, not this check's."""
        with suppress(EmdashError):
            if not options.value(self._config, "endpoint"):
                return recording(options.model(self._config) or "")
        return None

    def _finish(self, session: pytest.Session) -> None:
        # pytest exits with 0 on a failure that was marked as expected.
        green = all(result.passed for result in self._results.values()) and not self._errors
        passed = green and session.exitstatus == pytest.ExitCode.OK
        self._run = self._record(passed=passed, partial=self._partial())
        if not (self._has_rows or self._out):
            return
        logged = self._config.stash[GATE].logged_rows(self._judged) if self._judged else ()
        rows = chain(self._rows.values(), logged) if self._has_rows else None
        try:
            write_run(self._folder, self._run, rows, self._markers)
            self._add_new_habits(self._run)
        except EmdashError as error:
            self._notes.append(f"error: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
            if passed:
                self._run = self._run.model_copy(update={"passed": False, "saved": False})
                withdraw_pass(self._folder, self._run)
            return
        self._is_saved = True
        self._notes.append(f"Run saved in {self._name}, with report.html")
        if self._replaces_baseline:
            advances = passed and not self._run.partial
            fate = "is replaced, and kept" if advances else "stays the baseline,"
            self._notes.append(f"The run that was there {fate} as {KEPT_BASELINE_FILE}.")

    def _add_new_habits(self, run: Run) -> None:
        """After the verdict is stored, since the search takes a while and decides nothing."""
        stored = options.path(self._config, "baseline")
        if not (self._baseline and run.baseline and stored and self._has_rows):
            return
        from emdash_guard.report.run.folder import new_habits

        kept = responses_folder(run_file(stored).parent, self._baseline)
        with suppress(InputError):  # the search for habits names what is wrong with them
            run.baseline.examples.update(earlier_answers(run, self._folder, kept) if kept else {})
        run.baseline.new_habits.extend(new_habits(run, self._folder, kept))
        write_run(self._folder, run)

    def _record(self, *, passed: bool = False, **outcome: Any) -> Run:
        backend = self._latest.get("backend", {})
        return Run(
            started=self._started,
            model=options.model(self._config) or "",
            backend=backend,
            quick=bool(options.value(self._config, "quick")),
            passed=passed,
            generated=self._latest.get("generated", 0),
            reused=self._latest.get("reused", 0),
            all_samples=bool(options.value(self._config, "all_samples")),
            spent=self._latest.get("spent"),
            arguments=self._selection(),
            model_options=options.for_the_model(self._config, backend.get("endpoint")),
            results=self._results,
            errors=self._errors,
            baseline=self._baseline_used(),
            **outcome,
        )

    def _selection(self) -> list[str]:
        chosen = {"-k": self._config.getoption("keyword"), "-m": self._config.getoption("markexpr")}
        paths = self._config.args if self._config.args_source.name == "ARGS" else ["."]
        return [*paths, *(word for flag, text in chosen.items() if text for word in (flag, text))]

    def _partial(self) -> str | None:
        ran, tests = len(self._ran), self._latest["tests"]
        # --lf does not even collect the files in which nothing failed.
        if self._reruns_failures:
            return "--lf ran only the tests that failed last time, perhaps on another model"
        return f"{ran} of the {tests} tests that were collected ran" if ran < tests else None

    def _baseline_used(self) -> BaselineUsed | None:
        if self._baseline is None:
            return None
        ran = {(r.suite, r.test, r.decoding) for r in self._results.values()}
        stored = {(r.suite, r.test, r.decoding) for r in self._baseline.results.values()}
        return BaselineUsed(
            path=options.value(self._config, "baseline"),
            model=self._baseline.model,
            started=self._baseline.started,
            unused=len(stored - ran),
            kept=self._replaces_baseline,
            all_samples=self._baseline.all_samples,
            model_options=self._baseline.model_options,
        )
