"""Patching in the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Table

from emdash_guard.report.cells import cell, line, notes, table
from emdash_guard.research.patching.result import Patching, Shift

FEEDERS_SHOWN = 10
_BAR = 20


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


def shifts(found: Patching) -> list[tuple[str, Shift]]:
    named = {"log-odds": found.log_odds, "probability": found.probability, "dial": found.dial}
    return [(name, shift) for name, shift in named.items() if shift]


def feeders_caption(found: Patching) -> str:
    return (
        f"The strongest of {len(found.upstream)} upstream components, each given its mean output "
        f"at {found.contrast} decisions. The intervals hold for all at once."
    )


def patch_report(found: Patching) -> Iterator[RenderableType]:
    whole = table(found.marker, "without", "with", "change")
    for name, shift in shifts(found):
        means = (f"{shift.plain:.2f}", f"{shift.instructed:.2f}")
        whole.add_row(name, *means, cell(shift.change, "+.2f", "  "))
    yield from (line(summary(found)), "", whole, "", _layers(found))
    if found.upstream:
        feeders = table("component", "drop in the dial")
        for each in found.upstream[:FEEDERS_SHOWN]:
            feeders.add_row(each.component, cell(each.drop, "+.3f", "  "))
        yield from ("", line(feeders_caption(found)), feeders)
    yield from notes(found.notes)


def _layers(found: Patching) -> Table:
    rows = table("layer", "change in log-odds", "share of the effect", "")
    for each in found.layers:
        filled = round(_BAR * min(max(each.share.value, 0), 1)) if each.share else 0
        change, share = cell(each.change, "+.2f", "  "), cell(each.share, ".0%", "  ")
        rows.add_row(str(each.layer), change, share, "█" * filled + "·" * (_BAR - filled))
    return rows
