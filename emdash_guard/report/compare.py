"""The report of `emdash-guard compare`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from emdash_guard.analysis.compare.counts import describe
from emdash_guard.analysis.compare.result import (
    Change,
    MarkerTrend,
    Series,
    Side,
    StageComparison,
    StageContrast,
)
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
    counted,
    effect,
    estimate_cell,
    few_markers,
    first_few,
    has_row,
    left_out,
    p_value,
    spread,
    without_infinities,
)

# A series of checkpoints: each marker's rate at each step, and where it began to change.

NOT_MEASURED = "Could not be compared on these answers"

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS, _MOST_ROWS = 12, 8


def nothing_shown(stages: Sequence[str], changes: Sequence[Change]) -> Text:
    """A comparison that could not have shown a change must not read as a clean one."""
    verdicts = {change.verdict for change in changes} - {"not_seen"}
    if not changes or (verdicts and verdicts <= {"too_few_prompts", "no_evidence"}):
        return Text(f"Too little evidence to compare {stages[0]} with {stages[-1]}.", "unsure")
    return Text(f"No change was shown from {stages[0]} to {stages[-1]}.", "muted")


def change_shown(change: Change, per: str, ending: str) -> Text:
    rose = change.verdict == "up"
    before, after = (estimate_cell(rate).text for rate in (change.rate_a, change.rate_b))
    sentence = f"{change.marker} {'rose' if rose else 'fell'} from {before} to {after}"
    return Text(f"{sentence} per 1,000 {per}{ending}", "bad" if rose else "good")


def series_headline(series: Sequence[Series]) -> Text:
    moved = [(one, trend) for one in series for trend in _by_size(one) if trend.overall.real]
    if not moved:
        changes = [trend.overall for one in series for trend in one.courses]
        return nothing_shown(series[0].stages, changes)
    one, trend = moved[0]
    return change_shown(trend.overall, one.per, f". The change is clear from {trend.since} on.")


def series_sections(series: Sequence[Series]) -> Iterator[Section]:
    """The series with the most prompts is shown in full. The others are summed up in one line."""
    main, *others = series
    span = f"{main.stages[0]} to {main.stages[-1]}"
    intro = (
        f"{counted(len(main.stages), 'step')} on {counted(main.prompts, 'prompt')}. "
        f"Marks per 1,000 {main.per}, with 95% intervals."
    )
    yield Section(f"{span} ({main.title})", [*_blocks(main), *_other_settings(others)], intro)
    for one in others:
        yield Section(f"{span} ({one.title})", list(_blocks(one)), is_detail=True)


def _by_size(series: Series) -> list[MarkerTrend]:
    """The markers that were seen. Those that changed come first, the largest change at the top."""

    def rank(trend: MarkerTrend) -> tuple[bool, bool, float]:
        rates = [rate.value for rate in trend.rates if rate] or [0]
        return not trend.overall.real, not trend.jumps, min(rates) - max(rates)

    return sorted((c for c in series.courses if any(r and r.value for r in c.rates)), key=rank)


def _blocks(series: Series) -> Iterator[Block]:
    seen = _by_size(series)
    rows = [c for c in seen if has_row(c.overall.marker, bool(c.overall.real or c.jumps))]
    rows = rows[: max(_MOST_ROWS, sum(bool(c.overall.real or c.jumps) for c in rows))]
    if rows:
        yield Table(
            ["marker", "steps", "change", "first", "last"], list(map(_series_row, rows)), words=3
        )
    unmeasured = [c for c in series.courses if c.overall.verdict == "no_evidence" and c not in rows]
    if rest := [c.overall.marker for c in seen if c not in rows and c not in unmeasured]:
        yield Text(f"No change shown: {first_few(rest)}.", "muted")
    if unmeasured:
        yield Text(f"{NOT_MEASURED}: {first_few([c.overall.marker for c in unmeasured])}.", "muted")
    yield from (Text(note, "unsure") for note in series.notes)
    for trend in rows:
        marker = trend.overall.marker
        line = Line(marker, [(x, rate) for x, rate in enumerate(trend.rates) if rate])
        yield LinePlot(f"{marker} per 1,000 {series.per}", "", [line], x_names=series.stages)


def _other_settings(others: Sequence[Series]) -> Iterator[Text]:
    changed = {
        f"{trend.overall.marker} {trend.overall.verdict}": None
        for one in others
        for trend in one.courses
        if trend.overall.real
    }
    if others:
        found = first_few(list(changed)) or "no change shown"
        yield Text(f"Under {counted(len(others), 'other setting')}: {found}.", "muted")


def _series_row(trend: MarkerTrend) -> list[Cell]:
    change = trend.overall
    if change.real:
        verdict = Text(
            f"{change.verdict.upper()} from {trend.since}",
            "bad" if change.verdict == "up" else "good",
        )
    else:
        jumps = ", ".join(f"{way} at {stage}" for stage, way in trend.jumps.items())
        nothing = "no data" if change.verdict == "no_evidence" else "none shown"
        verdict = Text(jumps, "unsure") if jumps else Text(nothing, "muted")
    ends = estimate_cell(change.rate_a), estimate_cell(change.rate_b)
    return [change.marker, _sparkline(trend), verdict, *ends]


def _sparkline(trend: MarkerTrend) -> str:
    """Bars start at zero, so that a steady rate looks steady. A bar for several steps shows their
    highest rate."""
    values = [rate.value if rate else -1 for rate in trend.rates]
    count = min(len(values), _MOST_BARS)
    spans = (
        values[n * len(values) // count : (n + 1) * len(values) // count] for n in range(count)
    )
    heights = (max(span) / max(values) for span in spans)
    return "".join(_BARS[round(h * (len(_BARS) - 1))] if h >= 0 else "?" for h in heights)


# The whole page, and the table for each pair of stages.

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
    "weights": "Caused by the weights",
    "format": "Caused by the prompt format, with no effect of the weights shown",
    "both": "Caused by both the weights and the prompt format",
    "unresolved": "Caused by the weights or the prompt format, but it is not clear which",
    "confounded": "Changed, but the sides differ in more than their weights",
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
    """For a series, the terminal shows each step's table only with `every_step`."""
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
        f"Counting: {comparison.counting}. A and B are the means of the answers' rates, with "
        f"{1 - comparison.alpha:.0%} intervals that do not use the pairing of prompts. The verdict "
        "depends only on prompt p, which counts each prompt once and is corrected for the number "
        "of markers and tables. ~ means that no change was shown, though there may be one. MW p "
        "and effect are from a Mann-Whitney test, which treats all answers as independent."
    )


def _contrast(contrast: StageContrast) -> Iterator[Block]:
    yield from map(Text, _what_was_compared(contrast))
    if seen := _in_table(contrast):
        headings = ["marker", "A", "B", "B/A", "MW p", "effect", "prompt p", "verdict"]
        yield Table(headings, list(map(_row, seen)))
        yield DotPlot(f"Marks per 1,000 {contrast.per}", [d for c in seen for d in _dots(c)])
    yield from map(Text, by_word(contrast))
    yield from (Text(line, "muted") for line in _not_in_table(contrast))
    yield from map(Text, causes(contrast))
    yield from (Text(note, "unsure") for note in contrast.notes)


def heading(contrast: StageContrast) -> str:
    return f"{contrast.a.name} -> {contrast.b.name} ({contrast.language}{_ROLES[contrast.role]})"


def _what_was_compared(contrast: StageContrast) -> Iterator[str]:
    yield f"A: {_side(contrast.a)}"
    yield f"B: {_side(contrast.b)}"
    paired = f"paired by {contrast.pair_field or 'prompt'}"
    yield (
        f"Rates are per 1,000 {contrast.per}. Tested on {counted(contrast.prompts, 'prompt')}, "
        f"{'not paired' if contrast.pairing == 'none' else paired}."
    )


def _in_table(contrast: StageContrast) -> list[Change]:
    return [c for c in contrast.changes if (c.count_a or c.count_b) and has_row(c.marker, c.real)]


def by_word(contrast: StageContrast) -> Iterator[str]:
    for change in _in_table(contrast):
        if words := [f"{w} {c.rate_a:.2f} -> {c.rate_b:.2f}" for w, c in change.by_word.items()]:
            yield f"{change.marker}: {first_few(words)}"


def _not_in_table(contrast: StageContrast) -> Iterator[str]:
    rows = _in_table(contrast)
    if rest := [
        f"{c.marker} {c.rate_a.value:.2f} -> {c.rate_b.value:.2f}"
        for c in contrast.changes
        if c.rate_a and c.rate_b and c.verdict not in ("not_seen", "no_evidence") and c not in rows
    ]:
        yield f"No change shown: {', '.join(rest)}."
    others = [c for c in contrast.changes if c not in rows and contrast.prompts]
    if unseen := [c.marker for c in others if c.verdict == "not_seen"]:
        yield f"Not seen on either side: {few_markers(unseen)}."
    # These are named in full, so that none of them is taken for a habit that is absent.
    if unmeasured := [c.marker for c in others if c.verdict == "no_evidence"]:
        yield f"{NOT_MEASURED}: {', '.join(unmeasured)}."


def causes(contrast: StageContrast) -> Iterator[str]:
    for cause, phrase in _CAUSES.items():
        if moved := [f"{c.marker} {c.verdict}" for c in contrast.changes if c.cause == cause]:
            alone = contrast.role == "format_control"
            yield f"{'Caused by the prompt format' if alone else phrase}: {', '.join(moved)}."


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
    """Sequences of contrasts that go through three or more stages, in one language and setting."""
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
    shown = {change.marker for step in steps for change in _in_table(step)}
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
