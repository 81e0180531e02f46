"""The page of `emdash-guard probe`: what each model holds inside, beside what it writes."""

from emdash_guard.report.blocks import Block, Dot, DotPlot, Page, Section, Table, Text, spread
from emdash_guard.report.instruments.probe import summary
from emdash_guard.research.probing.result import Probe


def probe_page(probe: Probe) -> Page:
    models = probe.models
    inside = [Dot(each.model, each.separation, spread(each.separation)) for each in models]
    rates = [Dot(each.model, rate, spread(rate)) for each in models if (rate := each.written.rate)]
    plots: list[Block] = [DotPlot("Separation", inside)]
    if rates:
        plots.append(DotPlot(f"{probe.marker} per 1,000 characters of its own responses", rates))
    plots += [Text(note, "unsure") for note in probe.notes]
    sections = [
        Section("Inside and outside", plots, summary(probe)),
        Section("Readings", [_readings(probe)]),
    ]
    return Page(f"A probe with the contexts of {probe.reference}", sections)


def _readings(probe: Probe) -> Table:
    dials = [f"dial at {name}" for name in (probe.marker, probe.contrast)]
    rows = [
        [
            each.model,
            f"{each.dial_at_mark:.2f}",
            f"{each.dial_at_contrast:.2f}",
            spread(each.change, "+.2f") if each.change else "",
            f"{each.probability:.1%}",
        ]
        for each in probe.models
    ]
    return Table(["model", *dials, "separation, less the first's", "P(mark) there"], rows)
