"""A series of checkpoints: each marker over the steps, and where it began to change."""

from collections.abc import Iterator, Sequence

from emdash_guard.analysis.compare.result import Change, Course, Series
from emdash_guard.report.blocks import Block, Cell, Line, LinePlot, Section, Table, Text
from emdash_guard.report.cells import counted, estimate_cell, first_few, has_row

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
    moved = [(one, course) for one in series for course in _by_size(one) if course.overall.real]
    if not moved:
        changes = [course.overall for one in series for course in one.courses]
        return nothing_shown(series[0].stages, changes)
    one, course = moved[0]
    return change_shown(course.overall, one.per, f", and clearly so from {course.since} on.")


def series_sections(series: Sequence[Series]) -> Iterator[Section]:
    """The one with the most prompts in full, and the others in a line each."""
    main, *others = series
    span = f"{main.stages[0]} to {main.stages[-1]}"
    intro = (
        f"{counted(len(main.stages), 'step')} on {counted(main.prompts, 'prompt')}. "
        f"Marks per 1,000 {main.per}, with 95% intervals."
    )
    yield Section(f"{span} ({main.title})", [*_blocks(main), *_elsewhere(others)], intro)
    for one in others:
        yield Section(f"{span} ({one.title})", list(_blocks(one)), is_detail=True)


def _by_size(series: Series) -> list[Course]:
    """What changed comes first, the largest change at the top."""

    def rank(course: Course) -> tuple[bool, bool, float]:
        rates = [rate.value for rate in course.rates if rate] or [0]
        return not course.overall.real, not course.jumps, min(rates) - max(rates)

    return sorted((c for c in series.courses if any(r and r.value for r in c.rates)), key=rank)


def _blocks(series: Series) -> Iterator[Block]:
    seen = _by_size(series)
    rows = [c for c in seen if has_row(c.overall.marker, bool(c.overall.real or c.jumps))]
    rows = rows[: max(_MOST_ROWS, sum(bool(c.overall.real or c.jumps) for c in rows))]
    if rows:
        yield Table(["marker", "steps", "change", "first", "last"], list(map(_row, rows)), words=3)
    blind = [c for c in series.courses if c.overall.verdict == "no_evidence" and c not in rows]
    if rest := [c.overall.marker for c in seen if c not in rows and c not in blind]:
        yield Text(f"No change shown: {first_few(rest)}.", "muted")
    if blind:
        yield Text(f"{NOT_MEASURED}: {first_few([c.overall.marker for c in blind])}.", "muted")
    yield from (Text(note, "unsure") for note in series.notes)
    for course in rows:
        marker = course.overall.marker
        line = Line(marker, [(x, rate) for x, rate in enumerate(course.rates) if rate])
        yield LinePlot(f"{marker} per 1,000 {series.per}", "", [line], x_names=series.stages)


def _elsewhere(others: Sequence[Series]) -> Iterator[Text]:
    changed = {
        f"{course.overall.marker} {course.overall.verdict}": None
        for one in others
        for course in one.courses
        if course.overall.real
    }
    if others:
        found = first_few(list(changed)) or "no change shown"
        yield Text(f"Under {counted(len(others), 'other setting')}: {found}.", "muted")


def _row(course: Course) -> list[Cell]:
    change = course.overall
    if change.real:
        verdict = Text(
            f"{change.verdict.upper()} from {course.since}",
            "bad" if change.verdict == "up" else "good",
        )
    else:
        jumps = ", ".join(f"{way} at {stage}" for stage, way in course.jumps.items())
        nothing = "no data" if change.verdict == "no_evidence" else "none shown"
        verdict = Text(jumps, "unsure") if jumps else Text(nothing, "muted")
    ends = estimate_cell(change.rate_a), estimate_cell(change.rate_b)
    return [change.marker, _sparkline(course), verdict, *ends]


def _sparkline(course: Course) -> str:
    """From zero, so that a steady rate looks steady. Of many steps, each bar is the highest."""
    values = [rate.value if rate else -1 for rate in course.rates]
    count = min(len(values), _MOST_BARS)
    spans = (
        values[n * len(values) // count : (n + 1) * len(values) // count] for n in range(count)
    )
    heights = (max(span) / max(values) for span in spans)
    return "".join(_BARS[round(h * (len(_BARS) - 1))] if h >= 0 else "?" for h in heights)
