"""`--emdash-baseline`: the stored run, and how many tests are held against it."""

from pathlib import Path

import pytest

from emdash_guard.errors import EmdashError
from emdash_guard.gate.baseline import Baseline, read_baseline
from emdash_guard.gate.record import Run
from emdash_guard.report.safe_text import printable
from pytest_emdash import options


def baseline_path(config: pytest.Config) -> Path | None:
    given = options.value(config, "baseline")
    if given == "":
        raise pytest.UsageError("--emdash-baseline is empty. Give a run folder or its run.json.")
    return None if given is None else config.invocation_params.dir / Path(given).expanduser()


def stored_run(config: pytest.Config) -> Run | None:
    """Read once, at the start, so that the new run may be written over it."""
    path = baseline_path(config)
    try:
        return read_baseline(path) if path else None
    except EmdashError as error:
        raise pytest.UsageError(printable(f"--emdash-baseline: {error}")) from None


def baseline_for(session: pytest.Session, run: Run) -> Baseline:
    """`session.items` holds all the selected tests, in an xdist worker too."""
    cases = sum(hasattr(item, "case") for item in session.items)
    # A Python test may run any number of checks, but only those in the baseline are compared.
    files = {item.path.name for item in session.items if not hasattr(item, "case")}
    checks = sum(result.suite in files for result in run.results.values())
    return Baseline(run, max(cases + checks, 1))
