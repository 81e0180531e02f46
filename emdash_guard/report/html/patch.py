"""The page of `emdash-guard patch`."""

from collections.abc import Iterator

from emdash_guard.report.blocks import (
    Block,
    Dot,
    DotPlot,
    Line,
    LinePlot,
    Page,
    Section,
    Table,
    Text,
    spread,
)
from emdash_guard.report.instruments.patch import FEEDERS_SHOWN, feeders_caption, shifts, summary
from emdash_guard.research.patching.result import Patching


def patch_page(found: Patching) -> Page:
    rows = [
        [name, f"{shift.plain:.2f}", f"{shift.instructed:.2f}", spread(shift.change, "+.2f")]
        for name, shift in shifts(found)
    ]
    whole: list[Block] = [Table([found.marker, "without", "with", "change"], rows)]
    whole += [Text(note, "unsure") for note in found.notes]
    strongest = found.upstream[:FEEDERS_SHOWN]
    dots = [Dot(each.component, each.drop, spread(each.drop, "+.3f")) for each in strongest]
    feeders = [DotPlot("Drop in the dial", dots)] if dots else []
    sections = [
        Section("The instruction's effect", whole, summary(found)),
        Section("Layer by layer", list(_layers(found))),
        Section("What feeds the circuit", feeders, feeders_caption(found)),
    ]
    return Page(f"Patching {found.model}", sections)


def _layers(found: Patching) -> Iterator[LinePlot]:
    axis = "layer after which the instructed run is copied in"
    changes = [(each.layer, each.change) for each in found.layers]
    yield LinePlot("Change in the mark's log-odds", axis, [Line("change", changes)])
    if shares := [(each.layer, each.share) for each in found.layers if each.share]:
        yield LinePlot("Share of the whole effect", axis, [Line("share", shares)], percent=True)
