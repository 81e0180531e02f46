"""The report of `emdash-guard probe`: what each model holds inside, beside what it writes."""

from emdash_guard.report.blocks import Block, Cell, Dot, DotPlot, Page, Section, Table, Text, spread
from emdash_guard.report.cells import cell
from emdash_guard.research.probing.result import Probe


def probe_page(probe: Probe) -> Page:
    models = probe.models
    inside = [Dot(each.model, each.separation, spread(each.separation)) for each in models]
    rates = [Dot(each.model, rate, spread(rate)) for each in models if (rate := each.written.rate)]
    plots: list[Block] = [_readings(probe), DotPlot("Separation", inside)]
    if rates:
        plots.append(DotPlot(f"{probe.marker} per 1,000 characters of its own responses", rates))
    plots += [Text(note, "unsure") for note in probe.notes]
    intro = (
        f"{probe.mark_contexts:,} {probe.marker} and {probe.contrast_contexts:,} {probe.contrast} "
        f"contexts of {probe.reference}, from {probe.prompts:,} prompts. Intervals are 95%, "
        "clustered by prompt."
    )
    dials = [[m.model, f"{m.dial_at_mark:.2f}", f"{m.dial_at_contrast:.2f}"] for m in models]
    headings = ["model", *(f"dial at {name}" for name in (probe.marker, probe.contrast))]
    sections = [
        Section("Inside and outside", plots, intro),
        Section("Readings", [Table(headings, dials)], is_detail=True),
    ]
    return Page(f"A probe with the contexts of {probe.reference}", sections)


def _readings(probe: Probe) -> Table:
    headings = ["model", "separation", "change from the first", "P(mark) there"]
    rows: list[list[Cell]] = [
        [
            each.model,
            cell(each.separation, ".2f"),
            cell(each.change, "+.2f"),
            f"{each.probability:.1%}",
            cell(each.written.rate, ".2f"),
            f"{each.written.marks:,}",
        ]
        for each in probe.models
    ]
    return Table([*headings, "per 1,000 chars", "marks"], rows)
