"""Writing a run's folder, without losing anything that was there."""

import json
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from emdash_guard.analysis.discover.habits import discover
from emdash_guard.config.markers import read_markers
from emdash_guard.errors import InputError
from emdash_guard.files import require_own, require_writable, write_file, write_lines, write_report
from emdash_guard.gate.run_folder import KEPT_BASELINE_FILE, Run, read_run
from emdash_guard.markers.built_in import with_built_in
from emdash_guard.records.responses import (
    MARKERS_FILE,
    RESPONSES_FILE,
    RUN_FILE,
    read_responses,
    responses_file,
    run_markers,
)
from emdash_guard.report import html as page
from emdash_guard.report.discover import conclusion, habit_rates, habit_title
from emdash_guard.report.markdown import TITLE, render_markdown
from emdash_guard.report.run.page import run_page

# Writing a run's folder, without losing anything that was there.

_EARLIER = "earlier"
_MARKERS_HEADER = "# The markers of this run."
_RUN = r'\A\{\s*"format": \d+,\s*"emdash_guard"'
_SIGNATURES = {
    "report.md": rf"\A{TITLE}",
    "report.html": page.SIGNATURE,
    RESPONSES_FILE: r'\A\{"id": "[0-9a-f]{16}", "prompt": ',
    MARKERS_FILE: rf"\A{_MARKERS_HEADER}",
    RUN_FILE: _RUN,
}


def check_folder(folder: Path, recorded: Path | None) -> None:
    """Refuse now a folder that a run could not be written in, or only at a loss."""
    require_writable(folder)
    if recorded and responses_file(recorded).resolve() == (folder / RESPONSES_FILE).resolve():
        raise InputError(f"this run reads {folder / RESPONSES_FILE}, and would replace it.")
    for name, signature in (_SIGNATURES | {KEPT_BASELINE_FILE: _RUN}).items():
        require_own(folder / name, signature)


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The system lets go of it if this process is killed."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"another run is writing in {folder}. Wait for it to end, or choose another folder."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}.") from error
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


def begin_run(folder: Path, unfinished: Run, baseline: Run | None) -> None:
    """Move the last run aside, so that one that is killed leaves no verdict but its own.

    `baseline` is given when the last run is this one's baseline.
    """
    if baseline:
        write_file(folder / KEPT_BASELINE_FILE, baseline.model_dump_json(indent=1))
    try:
        last: Run | None = read_run(folder)
    except InputError:
        last = None
    found = [folder / name for name in _SIGNATURES if (folder / name).exists()]
    if found and (last is None or last.results or folder / RESPONSES_FILE in found):
        aside = _aside(folder, last or unfinished)
        while aside.exists():
            aside = aside.with_name(f"{aside.name}+")
        try:
            aside.mkdir(parents=True)
            for path in found:
                path.rename(aside / path.name)
        except OSError as error:
            raise InputError(f"Cannot move the last run to {aside}: {error.strerror}.") from error
    write_run(folder, unfinished)


def write_run(
    folder: Path, run: Run, rows: Iterable[dict[str, Any]] | None = None, markers: str | None = None
) -> None:
    """`markers` is a markers file with the run's own."""
    if rows is not None:
        lines = (json.dumps(row, ensure_ascii=False) for row in rows)
        write_lines(folder / RESPONSES_FILE, lines)
    if markers:
        write_file(folder / MARKERS_FILE, f"{_MARKERS_HEADER}\n{markers}")
    write_file(folder / RUN_FILE, run.model_dump_json(indent=1))
    write_reports(folder / RUN_FILE, run)


def withdraw_pass(folder: Path, unsaved: Run) -> None:
    """Leave no file that says PASS for a run that could not be written whole."""
    for name in (RUN_FILE, "report.md", "report.html"):
        with suppress(OSError):
            (folder / name).unlink()
    with suppress(InputError):
        write_run(folder, unsaved)


def write_reports(stored_at: Path, run: Run) -> tuple[Path, Path]:
    """Several runs may share a folder under other names, so their reports take those names."""
    stem = "report" if stored_at.name == RUN_FILE else f"{stored_at.stem}.report"
    html, summary = stored_at.with_name(f"{stem}.html"), stored_at.with_name(f"{stem}.md")
    require_own(summary, _SIGNATURES["report.md"])
    folder = stored_at.parent if (stored_at.parent / RESPONSES_FILE).is_file() else None
    report = run_page(run, folder and as_typed(folder))
    page.write_page(html, report)
    write_report(summary, render_markdown(report))
    return html, summary


def as_typed(path: Path) -> Path:
    """From here, if it lies below."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def responses_folder(folder: Path, run: Run) -> Path | None:
    """Where the responses of a run that was written in this folder are, if they were kept."""
    for place in (folder, _aside(folder, run)):
        with suppress(InputError):
            if read_run(place).started == run.started and (place / RESPONSES_FILE).is_file():
                return place
    return None


def _aside(folder: Path, run: Run) -> Path:
    return folder / _EARLIER / f"{run.started:%Y%m%d-%H%M%S-%f}"


# What a run overuses against its baseline, and none of its tests counts.

_MOST_NAMED = 5


def new_habits(run: Run, folder: Path, baseline: Path | None) -> Iterator[str]:
    """Sentences. `baseline` is the folder with the baseline's responses, if they were kept."""
    if baseline is None:
        yield "New habits were not looked for: that needs the baseline's whole run folder."
        return
    tested = {result.marker for result in run.results.values()}
    try:
        markers = with_built_in(read_markers(*run_markers(folder))).values()
        ours, theirs = (
            ((row.prompt, row.answer, row.truncated) for row in read_responses(side))
            for side in (folder, baseline)
        )
        # Where two suites define one name differently, the later is stored as "NAME in SUITE".
        found = discover(ours, theirs, [m for m in markers if m.name.split(" in ")[0] in tested])
    except InputError as error:
        yield f"New habits were not looked for: {error}"
        return
    if not (habits := found.uncovered):
        looked = found.habits or found.enough_evidence
        yield "No new habit stands out that no test covers." if looked else conclusion(found)
        return
    for habit in habits[:_MOST_NAMED]:
        yield f"New habit that no test covers: {habit_title(habit)}, {habit_rates(habit)}."
    command = [
        "emdash-guard",
        "discover",
        str(as_typed(folder)),
        "--against",
        str(as_typed(baseline)),
    ]
    what = f"all {len(habits):,}" if len(habits) > _MOST_NAMED else "examples"
    yield f"For {what}, and markers to test: {shlex.join(command)} --out habits.yaml"
