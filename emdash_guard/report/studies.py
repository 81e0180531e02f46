"""The reports of `probe`, `patch` and `entropy`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from emdash_guard.report.blocks import (
    Block,
    Cell,
    Dot,
    DotPlot,
    Line,
    LinePlot,
    Page,
    Section,
    Table,
    Text,
    cell,
    spread,
)
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.studies.entropy import STEPS, Entropy, EntropyDifference, MeanEntropy
from emdash_guard.studies.patch import Patching
from emdash_guard.studies.probe import Probe


def entropy_page(found: Entropy) -> Page:
    intro = (
        f"Each mark was put after {found.contexts} clauses, and {found.model} continued greedily. "
        "The first table gives the entropy of each next token in bits, where more bits mean a "
        f"less certain model. The second gives the entropy after {found.marks[0]} minus that "
        "after each other mark. The ranges are 95% intervals."
    )
    blocks: list[Block] = [
        _by_token("after", found.levels, ".2f"),
        _by_token(f"{found.marks[0]} minus", found.gaps, "+.2f"),
        Text(
            f"* marks a significant difference: p < {ERROR_RATE} in a paired Wilcoxon test, "
            f"corrected for all {len(found.gaps)} comparisons."
        ),
    ]
    if (fewest := min(each.contexts for each in found.levels)) < found.contexts:
        note = f"Some texts ended early, so some figures are based on only {fewest} clauses."
        blocks.append(Text(note, "unsure"))
    return Page(found.model, [Section("", blocks, intro)])


def _by_token(heading: str, figures: Sequence[MeanEntropy], spec: str) -> Table:
    rows: dict[str, list[Cell]] = {}
    for each in figures:
        figure = cell(each.bits, spec)
        is_clear = isinstance(each, EntropyDifference) and each.corrected_p < ERROR_RATE
        rows.setdefault(each.mark, [each.mark]).append(
            replace(figure, text=figure.text + "*" * is_clear)
        )
    return Table([heading, *(f"token {step + 1}" for step in range(STEPS))], list(rows.values()))


COMPONENTS_SHOWN = 10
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
        [each.component, cell(each.drop, "+.3f")] for each in found.upstream[:COMPONENTS_SHOWN]
    ]
    upstream_table = [Table(["component", "drop in the dial"], strongest)] * bool(strongest)
    caption = (
        f"Each of {len(found.upstream)} components upstream of the circuit was given the mean "
        f"output that it has where the model writes the contrast ({found.contrast}). These moved "
        "the dial the most. The intervals hold for all components at once."
    )
    sections = [
        Section("The instruction's effect", whole, summary(found)),
        Section("Layer by layer", list(_layers(found))),
        Section("What drives the circuit", upstream_table, caption),
    ]
    return Page(f"Patching {found.model}", sections)


def summary(found: Patching) -> str:
    parts = [
        f"{found.contexts} answers of {found.model} were cut just before a likely mark "
        f"({found.marker}), and run without and with the instruction {found.instruction!r}. "
        "The ranges are 95% intervals."
    ]
    if found.halfway is not None:
        parts.append(
            f"The residual stream carries half of the effect from layer {found.halfway} on."
        )
    if found.circuit_layers:
        first, last = found.circuit_layers[0], found.circuit_layers[-1]
        parts.append(f"The circuit lies from layer {first} to layer {last}.")
    return " ".join(parts)


def _layers(found: Patching) -> Iterator[Block]:
    axis = "layer whose output is copied from the run with the instruction"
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


def probe_page(probe: Probe) -> Page:
    models = probe.models
    inside = [Dot(each.model, each.separation, spread(each.separation)) for each in models]
    rates = [Dot(each.model, rate, spread(rate)) for each in models if (rate := each.written.rate)]
    plots: list[Block] = [_readings(probe), DotPlot("Separation", inside)]
    if rates:
        plots.append(DotPlot(f"{probe.marker} per 1,000 characters of its own responses", rates))
    plots += [Text(note, "unsure") for note in probe.notes]
    intro = (
        f"Each model read the answers of {probe.reference} to {probe.prompts:,} prompts, with "
        f"{probe.mark_contexts:,} marks ({probe.marker}) and {probe.contrast_contexts:,} "
        f"contrasts ({probe.contrast}). Its separation is its mean dial reading before the marks "
        "minus that before the contrasts, and P(mark) is the probability that it gave to those "
        "marks. The last two columns count the marks in its own answers. The ranges are 95% "
        "intervals, clustered by prompt."
    )
    dials = [[m.model, f"{m.dial_at_mark:.2f}", f"{m.dial_at_contrast:.2f}"] for m in models]
    headings = ["model", *(f"dial at {name}" for name in (probe.marker, probe.contrast))]
    sections = [
        Section("The circuit in each model, and what each model writes", plots, intro),
        Section("Mean dial readings", [Table(headings, dials)], is_detail=True),
    ]
    return Page(f"A probe with the contexts of {probe.reference}", sections)


def _readings(probe: Probe) -> Table:
    headings = ["model", "separation", "change from the first", "P(mark)"]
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
