"""What a run overuses against its baseline, and none of its tests counts."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from emdash_guard.analysis.discover.habits import discover
from emdash_guard.errors import InputError
from emdash_guard.files.markers import read_markers
from emdash_guard.files.responses import read_responses, run_markers
from emdash_guard.gate.record import Run
from emdash_guard.markers.built_in import with_built_in
from emdash_guard.report.discover import conclusion, habit_rates, habit_title
from emdash_guard.report.run.files import as_typed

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
