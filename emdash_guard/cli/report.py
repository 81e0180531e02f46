"""`emdash-guard report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run folders, or their run.json files.")
    ],
) -> None:
    """Rebuild the report.html and report.md of stored runs."""
    from emdash_guard.gate.record import read_run, run_file
    from emdash_guard.report.run.files import write_reports
    from emdash_guard.report.safe_text import printable

    stored = {run_file(path): read_run(path) for path in runs}
    for file, run in stored.items():
        for written in write_reports(file, run):
            typer.echo(printable(f"Wrote {written}"))
