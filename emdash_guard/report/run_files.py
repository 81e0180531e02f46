"""The two reports of a run, written beside its `run.json`."""

from pathlib import Path

from emdash_guard.files.destination import write_file
from emdash_guard.gate.record import RUN_FILE, Run
from emdash_guard.report.html.page import write_page
from emdash_guard.report.html.run import run_page
from emdash_guard.report.markdown import run_markdown


def write_reports(stored_at: Path, run: Run) -> tuple[Path, Path]:
    """Several runs may share a folder under other names, so their reports take those names."""
    stem = "report" if stored_at.name == RUN_FILE else f"{stored_at.stem}.report"
    page, summary = stored_at.with_name(f"{stem}.html"), stored_at.with_name(f"{stem}.md")
    write_page(page, run_page(run))
    write_file(summary, run_markdown(run))
    return page, summary
