"""Gathers findings from test reports, writes the run folder and prints the table.

It runs on the controller, so a worker that dies takes no finished result with it.
"""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console

from emdash_guard.errors import EmdashError
from emdash_guard.files.destination import write_file
from emdash_guard.gate.record import RUN_FILE, BaselineUsed, Run, run_file, write_run
from emdash_guard.gate.result import Result
from emdash_guard.report.run_files import write_reports
from emdash_guard.report.safe_text import printable
from emdash_guard.report.summary import summary
from pytest_emdash import options
from pytest_emdash.baseline import baseline_path
from pytest_emdash.gate import DISPATCH

_LOG_WIDTH = 140
_REPLACED = "previous-run.json"


class Recorder:
    def __init__(self, config: pytest.Config, baseline: Run | None) -> None:
        self._config = config
        self._baseline = baseline
        self._started = datetime.now(UTC)
        default = f"emdash-runs/{self._started:%Y%m%d-%H%M%S}-{os.getpid()}"
        self._folder = Path(options.value(config, "out") or default)
        self._results: dict[str, Result] = {}
        self._errors: dict[str, str] = {}
        self._rows: dict[str, dict[str, Any]] = {}
        self._latest: dict[str, Any] = {}
        self._run: Run | None = None
        self._notes = list(filter(None, [options.model_path_warning(config)]))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, DISPATCH):
            return
        self._latest = json.loads(vars(report).pop(DISPATCH))
        for number, result in enumerate(self._latest["results"], start=1):
            # A Python test may run several checks.
            key = report.nodeid if number == 1 else f"{report.nodeid}#{number}"
            self._results[key] = Result.model_validate_json(result)
        if self._latest["error"]:
            self._errors[report.nodeid] = self._latest["error"]
        for row in self._latest["rows"]:
            self._rows.setdefault(row["id"], row | {"tests": []})["tests"].append(report.nodeid)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._latest:
            if self._baseline and not self._results and not session.exitstatus:
                self._notes.append("No test was compared with the baseline: none ran a check.")
                session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            self._write(session)
        elif session.exitstatus == pytest.ExitCode.OK and self._was_asked_to_gate():
            self._notes.append("No test used the model. Suite files end in .suite.yaml.")
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not (self._run or self._notes):
            return
        terminalreporter.section(f"emdash-guard: {printable(options.model(self._config) or '')}")
        if self._run:
            writer = self._config.get_terminal_writer()
            width = writer.fullwidth if terminalreporter.isatty() else _LOG_WIDTH
            console = Console(width=width, force_terminal=writer.hasmarkup)
            with console.capture() as captured:
                console.print(summary(self._run))
            for line in captured.get().splitlines():
                terminalreporter.write_line(line.rstrip())
        for note in self._notes:
            terminalreporter.write_line(printable(note))

    def _was_asked_to_gate(self) -> bool:
        """A model from the config file or the environment is only a default."""
        listing = (
            "collectonly",
            "showfixtures",
            "show_fixtures_per_test",
            "setuponly",
            "cacheshow",
        )
        only_lists = any(self._config.getoption(name, None) for name in listing)
        return bool(self._config.getoption("emdash_model")) and not only_lists

    def _write(self, session: pytest.Session) -> None:
        self._run = Run(
            started=self._started,
            model=options.model(self._config) or "",
            backend=self._latest["backend"],
            quick=bool(options.value(self._config, "quick")),
            passed=session.exitstatus == pytest.ExitCode.OK,
            generated=self._latest["generated"],
            reused=self._latest["reused"],
            results=self._results,
            errors=self._errors,
            baseline=self._baseline_used(),
        )
        if not (self._rows or options.value(self._config, "out")):
            return
        folder = self._config.invocation_params.dir / self._folder
        try:
            self._keep_baseline(folder)
            write_run(folder, self._run, self._rows.values())
            write_reports(folder / RUN_FILE, self._run)
        except EmdashError as error:
            self._notes.append(f"error: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        else:
            self._notes.append(f"Run saved in {self._folder}, with report.html")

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
        )

    def _keep_baseline(self, folder: Path) -> None:
        path = baseline_path(self._config)
        if self._baseline and path and run_file(path).resolve() == (folder / RUN_FILE).resolve():
            write_file(folder / _REPLACED, self._baseline.model_dump_json(indent=1))
            self._notes.append(f"This run replaces its baseline, which is kept as {_REPLACED}.")
