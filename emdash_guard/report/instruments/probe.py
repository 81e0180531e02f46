"""A probe in the terminal: what each model holds inside, beside what it writes."""

from collections.abc import Iterator

from rich.console import RenderableType

from emdash_guard.report.cells import cell, line, notes, table
from emdash_guard.research.probing.result import Probe


def summary(probe: Probe) -> str:
    return (
        f"{probe.mark_contexts:,} {probe.marker} and {probe.contrast_contexts:,} {probe.contrast} "
        f"contexts of {probe.reference}, from {probe.prompts:,} prompts. Intervals are 95%, "
        "clustered by prompt."
    )


def probe_report(probe: Probe) -> Iterator[RenderableType]:
    rows = table(
        "model",
        "separation",
        "change from\nthe first",
        "P(mark)\nthere",
        "per 1,000\nchars",
        "marks",
    )
    for each in probe.models:
        rows.add_row(
            line(each.model),
            cell(each.separation, ".2f"),
            cell(each.change, "+.2f"),
            f"{each.probability:.1%}",
            cell(each.written.rate, ".2f"),
            f"{each.written.marks:,}",
        )
    yield from (line(summary(probe)), "", rows)
    yield from notes(probe.notes)
