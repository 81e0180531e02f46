"""Writing a run's folder, without losing anything that was there."""

import json
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from emdash_guard.backends.base import Backend
from emdash_guard.config.markers import read_markers
from emdash_guard.errors import EmdashError, InputError
from emdash_guard.files import require_own, require_writable, write_file, write_lines
from emdash_guard.gate.run_folder import (
    KEPT_BASELINE_FILE,
    Run,
    RunLog,
    earlier_answers,
    read_run,
    run_file,
)
from emdash_guard.markers.built_in import with_built_in
from emdash_guard.records.responses import (
    MARKERS_FILE,
    RESPONSES_FILE,
    RUN_FILE,
    read_responses,
    responses_file,
    run_markers,
)
from emdash_guard.report import html, markdown
from emdash_guard.report.run.edit import answer_pairs, is_edited
from emdash_guard.report.run.page import run_page

_MOST_NAMED = 5
_EARLIER = "earlier"
_MARKERS_HEADER = "# The markers of this run."
_RUN = r'\A\{\s*"format": \d+,\s*"emdash_guard"'
_SIGNATURES = {
    "report.md": markdown.SIGNATURE,
    "report.html": html.SIGNATURE,
    RESPONSES_FILE: r'\A\{"id": "[0-9a-f]{16}", "prompt": ',
    MARKERS_FILE: rf"\A{_MARKERS_HEADER}",
    RUN_FILE: _RUN,
}


class RunFolder:
    """Where a run is saved. `baseline_path` is where its baseline was read from."""

    def __init__(
        self, path: Path, baseline: Run | None = None, baseline_path: Path | None = None
    ) -> None:
        self.path = path
        self._baseline = baseline
        self._baseline_file = baseline_path and run_file(baseline_path)
        self.replaces_baseline = bool(
            self._baseline_file and self._baseline_file.resolve() == (path / RUN_FILE).resolve()
        )

    @contextmanager
    def claimed(self, unfinished: Run, recorded: Path | None) -> Iterator[None]:
        """Check the folder before any work, and keep other runs out of it until this one ends.

        `recorded` is the file of responses that the run reads, if it reads one.
        """
        folder = self.path
        require_writable(folder)
        if recorded and responses_file(recorded).resolve() == (folder / RESPONSES_FILE).resolve():
            raise InputError(f"this run reads {folder / RESPONSES_FILE}, and would replace it.")
        for name, signature in (_SIGNATURES | {KEPT_BASELINE_FILE: _RUN}).items():
            require_own(folder / name, signature)
        with _locked(folder):
            if self._baseline and self.replaces_baseline:
                write_file(folder / KEPT_BASELINE_FILE, self._baseline.model_dump_json(indent=1))
            self._move_last_run(unfinished)
            # A run that is killed then leaves "no verdict", and never an earlier run's verdict.
            write_run(folder, unfinished)
            yield

    def save(self, run: Run, log: RunLog, backend: Backend | None) -> None:
        """If this fails, no file is left that says the run passed."""
        try:
            write_run(self.path, run, log.rows(backend) if log.has_rows else None, log.markers)
            if log.has_rows:
                self._add_new_habits(run)
        except EmdashError:
            if run.passed:
                for name in (RUN_FILE, "report.md", "report.html"):
                    with suppress(OSError):
                        (self.path / name).unlink()
                with suppress(InputError):
                    write_run(self.path, run.unsaved())
            raise

    def _move_last_run(self, unfinished: Run) -> None:
        try:
            last: Run | None = read_run(self.path)
        except InputError:
            last = None
        found = [self.path / name for name in _SIGNATURES if (self.path / name).exists()]
        if found and (last is None or last.results or self.path / RESPONSES_FILE in found):
            earlier = _earlier_folder(self.path, last or unfinished)
            while earlier.exists():
                earlier = earlier.with_name(f"{earlier.name}+")
            try:
                earlier.mkdir(parents=True)
                for path in found:
                    path.rename(earlier / path.name)
            except OSError as error:
                message = f"Cannot move the last run to {earlier}: {error.strerror}."
                raise InputError(message) from error

    def _add_new_habits(self, run: Run) -> None:
        """This comes after the verdict is stored, since it takes a while and decides nothing."""
        if not (self._baseline and self._baseline_file and run.baseline):
            return
        kept = _responses_folder(self._baseline_file.parent, self._baseline)
        with suppress(InputError):  # The search for habits reports what is wrong with them.
            run.baseline.examples.update(earlier_answers(run, self.path, kept) if kept else {})
            if kept and (changes := run.baseline.changes) and is_edited(run):
                changes.examples.extend(answer_pairs(changes, kept, self.path))
        run.baseline.new_habits.extend(_new_habits(run, self.path, kept))
        write_run(self.path, run)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system releases the lock if this process is killed."""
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


def write_reports(stored_at: Path, run: Run) -> tuple[Path, Path]:
    """Several runs may share a folder under other names, so their reports take those names."""
    stem = "report" if stored_at.name == RUN_FILE else f"{stored_at.stem}.report"
    page, summary = stored_at.with_name(f"{stem}.html"), stored_at.with_name(f"{stem}.md")
    require_own(summary, _SIGNATURES["report.md"])
    folder = stored_at.parent if (stored_at.parent / RESPONSES_FILE).is_file() else None
    report = run_page(run, folder and as_typed(folder))
    html.write_page(page, report)
    markdown.write_markdown(summary, report)
    return page, summary


def as_typed(path: Path) -> Path:
    """The path from the working directory, if it lies inside that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _responses_folder(folder: Path, run: Run) -> Path | None:
    """Where the responses of a run that was written in this folder are, if they were kept."""
    for place in (folder, _earlier_folder(folder, run)):
        with suppress(InputError):
            if read_run(place).started == run.started and (place / RESPONSES_FILE).is_file():
                return place
    return None


def _earlier_folder(folder: Path, run: Run) -> Path:
    return folder / _EARLIER / f"{run.started:%Y%m%d-%H%M%S-%f}"


def _new_habits(run: Run, folder: Path, baseline: Path | None) -> Iterator[str]:
    """Sentences on what the run overuses against its baseline, and none of its tests counts.

    `baseline` is the folder with the baseline's responses, if they were kept.
    """
    # Only a run that has a baseline pays for importing these.
    from emdash_guard.analysis.discover.habits import discover
    from emdash_guard.report.discover import conclusion, habit_rates, habit_title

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
