"""The page of `emdash-guard compare`."""

from collections.abc import Iterator

from emdash_guard.analysis.compare.result import Change, StageComparison, StageContrast
from emdash_guard.report import compare as terminal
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
    Tone,
    spread,
)
from emdash_guard.report.compare_cells import effect, p_value

_NAME = 20


def comparison_page(comparison: StageComparison) -> Page:
    notes = [Text(note, "unsure") for note in comparison.notes]
    sections = [
        *(Section(terminal.heading(c), list(_contrast(c))) for c in comparison.contrasts),
        *(
            Section(f"By stage ({title})", list(_stages(steps)))
            for title, steps in terminal.paths(comparison)
        ),
        Section("How to read this", [*notes, Text(terminal.legend(comparison), "muted")]),
    ]
    return Page(" → ".join(comparison.stages), sections, _headline(comparison))


def _headline(comparison: StageComparison) -> Text:
    steps = [contrast for contrast in comparison.contrasts if contrast.role == "step"]
    moved = {f"{c.marker} {c.verdict}": None for step in steps for c in step.changes if c.real}
    return Text(f"Changed: {', '.join(moved)}" if moved else "No change was shown", "muted")


def _contrast(contrast: StageContrast) -> Iterator[Block]:
    yield from (Text(line, "muted") for line in terminal.basis(contrast))
    if seen := terminal.tabled(contrast):
        headings = ["marker", "verdict", "A", "B", "B/A", "MW p", "effect", "prompt p"]
        yield Table(headings, list(map(_row, seen)), words=2)
        rows = [row for change in seen for row in _dots(change)]
        yield DotPlot(f"Marks per 1,000 {contrast.per}", rows)
    yield from map(Text, terminal.by_word(contrast))
    yield from (Text(line, "muted") for line in terminal.untabled(contrast))
    yield from map(Text, terminal.causes(contrast))
    yield from (Text(note, "unsure") for note in contrast.notes)


def _tone(change: Change) -> Tone:
    return "bad" if change.verdict == "up" else "good" if change.verdict == "down" else "plain"


def _row(change: Change) -> list[str | Text]:
    return [
        change.marker,
        Text(terminal.VERDICTS[change.verdict], _tone(change)),
        *(f"{e.value:.2f}" if e else "n/a" for e in (change.rate_a, change.rate_b)),
        spread(change.ratio) if change.ratio else "n/a",
        p_value(change.mannwhitney_p),
        effect(change.rank_biserial),
        p_value(change.corrected_p),
    ]


def _dots(change: Change) -> Iterator[Dot]:
    if change.rate_a:
        yield Dot(f"{change.marker} A", change.rate_a, spread(change.rate_a), "muted")
    if change.rate_b:
        yield Dot(f"{change.marker} B", change.rate_b, spread(change.rate_b), _tone(change))


def _stages(steps: list[StageContrast]) -> Iterator[Block]:
    stages = [steps[0].a.name, *(step.b.name for step in steps)]
    names = [name if len(name) <= _NAME else f"…{name[-_NAME:]}" for name in stages]
    for changes in terminal.courses(steps):
        marker, rates = changes[0].marker, [changes[0].rate_a, *(c.rate_b for c in changes)]
        line = Line(marker, [(x, rate) for x, rate in enumerate(rates) if rate])
        yield LinePlot(f"{marker} per 1,000 {steps[0].per}", "", [line], x_names=names)
