"""The report of `emdash-guard compare`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from emdash_guard.analysis.compare.result import Change, Side, StageComparison, StageContrast
from emdash_guard.analysis.compare.settings import describe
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
    Tone,
    spread,
)
from emdash_guard.report.cells import (
    counted,
    effect,
    estimate_cell,
    first_few,
    has_row,
    left_out,
    p_value,
    without_infinities,
)
from emdash_guard.report.series import (
    NOT_MEASURED,
    change_shown,
    nothing_shown,
    series_headline,
    series_sections,
)

JSON_FORMAT = 1
_ROLES = {
    "step": "",
    "raw_control": ", raw-completion control",
    "format_control": ", same weights in two formats",
}
VERDICTS = {
    "up": "UP",
    "down": "DOWN",
    "unclear": "~",
    "not_seen": "none",
    "too_few_prompts": "too few",
    "no_evidence": "no data",
}
_CAUSES = {
    "weights": "From the weights",
    "format": "From the prompt format, and not shown to come from the weights",
    "both": "From both the weights and the prompt format",
    "unresolved": "Weights or format, the controls cannot say which",
    "confounded": "Changed, but the cause is confounded",
}


def comparison_json(comparison: StageComparison) -> Any:
    """`comparisons` is flat, with a row for each marker of each contrast."""
    data = asdict(comparison)
    rows = [
        {
            "a": contrast["a"]["name"],
            "b": contrast["b"]["name"],
            "contrast": index,
            **{key: contrast[key] for key in ("language", "role", "per")},
            **change,
        }
        for index, contrast in enumerate(data["contrasts"])
        for change in contrast.pop("changes")
    ]
    return without_infinities({"format": JSON_FORMAT, **data, "comparisons": rows})


def comparison_page(comparison: StageComparison, *, every_step: bool = False) -> Page:
    """A series stands in for its steps' tables, unless `every_step`."""
    series, stages = comparison.series, comparison.stages
    is_brief = bool(series) and not every_step
    sections = list(series_sections(series)) if series else []
    sections += [
        Section(heading(contrast), list(_contrast(contrast)), is_detail=is_brief)
        for contrast in comparison.contrasts
    ]
    if not series:
        sections += [
            Section(f"By stage ({t})", list(_stages(steps))) for t, steps in paths(comparison)
        ]
    sections.append(Section("", [Text(note, "unsure") for note in comparison.notes]))
    sections.append(
        Section("How to read this", [Text(legend(comparison), "muted")], is_detail=is_brief)
    )
    title = f"{stages[0]} → … → {stages[-1]}" if series else " → ".join(stages)
    return Page(title, sections, series_headline(series) if series else _headline(comparison))


def _headline(comparison: StageComparison) -> Text:
    """The largest change, in a sentence."""
    moved = [
        (change.rate_b.value - change.rate_a.value, change, step)
        for step in comparison.contrasts
        for change in step.changes
        if step.role == "step" and change.real and change.rate_a and change.rate_b
    ]
    if not moved:
        steps = [step for step in comparison.contrasts if step.role == "step"]
        return nothing_shown(comparison.stages, [each for step in steps for each in step.changes])
    _, change, step = max(moved, key=lambda found: abs(found[0]))
    others = list({other.marker: None for _, other, _ in moved if other.marker != change.marker})
    also = f" Also changed: {first_few(others)}." if others else ""
    return change_shown(change, step.per, f" between {step.a.name} and {step.b.name}.{also}")


def legend(comparison: StageComparison) -> str:
    return (
        f"Counting: {comparison.counting}. Rates are the mean of the answers' own, with "
        f"{1 - comparison.alpha:.0%} intervals that ignore pairing. MW p and effect are "
        "Mann-Whitney's, which takes answers as independent. The verdict rests on the prompt p "
        "alone: clustered by prompt, and corrected for every marker and table. ~ means that no "
        "change was shown, not that there is none."
    )


def _contrast(contrast: StageContrast) -> Iterator[Block]:
    yield from map(Text, basis(contrast))
    if seen := tabled(contrast):
        headings = ["marker", "A", "B", "B/A", "MW p", "effect", "prompt p", "verdict"]
        yield Table(headings, list(map(_row, seen)))
        yield DotPlot(f"Marks per 1,000 {contrast.per}", [d for c in seen for d in _dots(c)])
    yield from map(Text, by_word(contrast))
    yield from (Text(line, "muted") for line in untabled(contrast))
    yield from map(Text, causes(contrast))
    yield from (Text(note, "unsure") for note in contrast.notes)


def heading(contrast: StageContrast) -> str:
    return f"{contrast.a.name} -> {contrast.b.name} ({contrast.language}{_ROLES[contrast.role]})"


def basis(contrast: StageContrast) -> Iterator[str]:
    yield f"A: {_side(contrast.a)}"
    yield f"B: {_side(contrast.b)}"
    paired = f"paired by {contrast.pair_field or 'prompt'}"
    yield (
        f"Per 1,000 {contrast.per}. Tested on {counted(contrast.prompts, 'prompt')}, "
        f"{'not paired' if contrast.pairing == 'none' else paired}."
    )


def tabled(contrast: StageContrast) -> list[Change]:
    return [c for c in contrast.changes if (c.count_a or c.count_b) and has_row(c.marker, c.real)]


def by_word(contrast: StageContrast) -> Iterator[str]:
    for change in tabled(contrast):
        if words := [f"{w} {c.rate_a:.2f} -> {c.rate_b:.2f}" for w, c in change.by_word.items()]:
            yield f"{change.marker}: {first_few(words)}"


def untabled(contrast: StageContrast) -> Iterator[str]:
    rows = tabled(contrast)
    if rest := [
        f"{c.marker} {c.rate_a.value:.2f} -> {c.rate_b.value:.2f}"
        for c in contrast.changes
        if c.rate_a and c.rate_b and c.verdict not in ("not_seen", "no_evidence") and c not in rows
    ]:
        yield f"No change shown: {', '.join(rest)}."
    for verdict, label in (("not_seen", "Not seen on either side"), ("no_evidence", NOT_MEASURED)):
        markers = [c.marker for c in contrast.changes if c.verdict == verdict and c not in rows]
        if markers and contrast.prompts:
            yield f"{label}: {', '.join(markers)}."


def causes(contrast: StageContrast) -> Iterator[str]:
    for cause, phrase in _CAUSES.items():
        if moved := [f"{c.marker} {c.verdict}" for c in contrast.changes if c.cause == cause]:
            alone = contrast.role == "format_control"
            yield f"{'From the prompt format' if alone else phrase}: {', '.join(moved)}."


def _side(side: Side) -> str:
    missing = left_out(empty=side.empty, reasoning_only=side.reasoning_only, no_prose=side.no_prose)
    answers = f"{counted(side.answered, 'answer')} to {counted(side.prompts, 'prompt')}{missing}"
    read_from = side.read_from and f"read from {side.read_from}"
    return "; ".join(filter(None, [answers, describe(side.setting), read_from]))


def _tone(change: Change) -> Tone:
    return "bad" if change.verdict == "up" else "good" if change.verdict == "down" else "plain"


def _row(change: Change) -> list[Cell]:
    return [
        change.marker,
        *map(estimate_cell, (change.rate_a, change.rate_b, change.ratio)),
        p_value(change.mannwhitney_p),
        effect(change.rank_biserial),
        p_value(change.corrected_p),
        Text(VERDICTS[change.verdict], _tone(change)),
    ]


def _dots(change: Change) -> Iterator[Dot]:
    if change.rate_a:
        yield Dot(f"{change.marker} A", change.rate_a, spread(change.rate_a), "muted")
    if change.rate_b:
        yield Dot(f"{change.marker} B", change.rate_b, spread(change.rate_b), _tone(change))


def paths(comparison: StageComparison) -> Iterator[tuple[str, list[StageContrast]]]:
    """Runs of contrasts that go through three or more stages, in one language and setting."""
    by_title = defaultdict(list)
    for contrast in comparison.contrasts:
        if contrast.role != "format_control":
            title = ", ".join(filter(None, [contrast.language, describe(contrast.b.setting)]))
            by_title[title].append(contrast)
    for title, steps in by_title.items():
        if len(steps) > 1 and [step.b.name for step in steps] == comparison.stages[1:]:
            yield title, steps


def courses(steps: list[StageContrast]) -> Iterator[tuple[Change, ...]]:
    """The changes, step by step, of each marker that has a row in some step."""
    shown = {change.marker for step in steps for change in tabled(step)}
    by_marker = zip(*(step.changes for step in steps), strict=True)
    return (changes for changes in by_marker if changes[0].marker in shown)


def _stages(steps: list[StageContrast]) -> Iterator[Block]:
    sides = [steps[0].a, *(step.b for step in steps)]
    mixed = len({side.setting.get("format") for side in sides}) > 1
    names = [
        side.name + " (raw)" * (mixed and side.setting.get("format") == "raw") for side in sides
    ]
    rows, plots = [], []
    for changes in courses(steps):
        marker, rates = changes[0].marker, [changes[0].rate_a, *(c.rate_b for c in changes)]
        first, *rest = (estimate_cell(rate).text for rate in rates)
        cells = (f"{r} {VERDICTS[c.verdict]}" for r, c in zip(rest, changes, strict=True))
        rows.append([marker, first, *cells])
        line = Line(marker, [(x, rate) for x, rate in enumerate(rates) if rate])
        title = f"{marker} per 1,000 {steps[0].per}"
        plots.append(LinePlot(title, "", [line], x_names=names))
    if rows:
        yield Table(["marker", *names], rows, words=len(names) + 1)
    yield from plots
