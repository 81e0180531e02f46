"""The report of `emdash-guard patch`."""

from collections.abc import Iterator

from emdash_guard.report.blocks import Block, Cell, Line, LinePlot, Page, Section, Table, Text
from emdash_guard.report.cells import cell
from emdash_guard.research.patching.result import Patching

FEEDERS_SHOWN = 10
_BAR = 20


def patch_page(found: Patching) -> Page:
    named = {"log-odds": found.log_odds, "probability": found.probability, "dial": found.dial}
    rows: list[list[Cell]] = [
        [name, f"{shift.plain:.2f}", f"{shift.instructed:.2f}", cell(shift.change, "+.2f")]
        for name, shift in named.items()
        if shift
    ]
    whole: list[Block] = [Table([found.marker, "without", "with", "change"], rows)]
    whole += [Text(note, "unsure") for note in found.notes]
    strongest: list[list[Cell]] = [
        [each.component, cell(each.drop, "+.3f")] for each in found.upstream[:FEEDERS_SHOWN]
    ]
    feeders = [Table(["component", "drop in the dial"], strongest)] * bool(strongest)
    caption = (
        f"The strongest of {len(found.upstream)} upstream components, each given its mean output "
        f"at {found.contrast} decisions. The intervals hold for all at once."
    )
    sections = [
        Section("The instruction's effect", whole, summary(found)),
        Section("Layer by layer", list(_layers(found))),
        Section("What feeds the circuit", feeders, caption),
    ]
    return Page(f"Patching {found.model}", sections)


def summary(found: Patching) -> str:
    parts = [
        f"{found.instruction!r} on {found.model}, in {found.contexts} answers that stop just "
        f"before their first sure {found.marker}. Intervals are 95%."
    ]
    if found.halfway is not None:
        parts.append(f"Half of its effect is in the stream by layer {found.halfway}.")
    if found.circuit_layers:
        first, last = found.circuit_layers[0], found.circuit_layers[-1]
        parts.append(f"The circuit lies from layer {first} to layer {last}.")
    return " ".join(parts)


def _layers(found: Patching) -> Iterator[Block]:
    axis = "layer after which the instructed run is copied in"
    changes = [(each.layer, each.change) for each in found.layers]
    yield LinePlot("Change in the mark's log-odds", axis, [Line("change", changes)])
    if shares := [(each.layer, each.share) for each in found.layers if each.share]:
        yield LinePlot("Share of the whole effect", axis, [Line("share", shares)], percent=True)
    columns = ["layer", "change in log-odds", *(["share of the effect", ""] if shares else [])]
    rows: list[list[Cell]] = []
    for each in found.layers:
        filled = round(_BAR * min(max(each.share.value, 0), 1)) if each.share else 0
        bar = "█" * filled + "·" * (_BAR - filled)
        rows.append([str(each.layer), cell(each.change, "+.2f"), cell(each.share, ".0%"), bar])
    yield Table(columns, [row[: len(columns)] for row in rows])
