"""What `emdash-guard compare` prints."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.table import Table

from emdash_guard.analysis.compare.result import Change, Side, StageComparison, StageContrast
from emdash_guard.analysis.compare.settings import describe
from emdash_guard.report.compare_cells import (
    TerminalPage,
    counted,
    effect,
    first_few,
    has_row,
    left_out,
    marker_table,
    p_value,
    plain,
    without_infinities,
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


def print_comparison(comparison: StageComparison) -> None:
    page = TerminalPage()
    for contrast in comparison.contrasts:
        _print_contrast(page, contrast)
    for title, steps in paths(comparison):
        page.say(f"By stage ({title})", "bold")
        page.console.print(_path_table(page, steps))
        page.say()
    for note in comparison.notes:
        page.say(note, "yellow")
    page.say(legend(comparison), "dim")


def legend(comparison: StageComparison) -> str:
    return (
        f"Counting: {comparison.counting}. Rates are the mean of the answers' own, with "
        f"{1 - comparison.alpha:.0%} intervals that ignore pairing. MW p and effect are "
        "Mann-Whitney's, which takes answers as independent. The verdict rests on the prompt p "
        "alone: clustered by prompt, and corrected for every marker and table. ~ means that no "
        "change was shown, not that there is none."
    )


def _print_contrast(page: TerminalPage, contrast: StageContrast) -> None:
    page.say(heading(contrast), "bold")
    for line in basis(contrast):
        page.say(line)
    if rows := tabled(contrast):
        page.say()
        page.console.print(_table(page, rows))
        page.say()
    for lines, style in (
        (by_word(contrast), ""),
        (untabled(contrast), "dim"),
        (causes(contrast), ""),
        (contrast.notes, "yellow"),
    ):
        for line in lines:
            page.say(line, style)
    page.say()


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
        if c.rate_a and c.rate_b and (c.count_a or c.count_b) and c not in rows
    ]:
        yield f"No change shown: {', '.join(rest)}."
    markers = [c.marker for c in contrast.changes if not (c.count_a or c.count_b)]
    if markers and contrast.prompts:
        yield f"Not seen on either side: {', '.join(markers)}."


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


def _table(page: TerminalPage, changes: list[Change]) -> Table:
    table = marker_table(
        page, ["A", "B", "B/A", "MW p", "effect", "prompt p" if page.wide else "prompt\np"]
    )
    for change in changes:
        table.add_row(
            plain(change.marker),
            *map(page.estimate, (change.rate_a, change.rate_b, change.ratio)),
            p_value(change.mannwhitney_p),
            effect(change.rank_biserial),
            p_value(change.corrected_p),
            plain(VERDICTS[change.verdict], "bold" if change.real else ""),
        )
    return table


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


def _path_table(page: TerminalPage, steps: list[StageContrast]) -> Table:
    table = marker_table(page, [], last=None)
    sides = [steps[0].a, *(step.b for step in steps)]
    mixed = len({side.setting.get("format") for side in sides}) > 1
    for side in sides:
        is_raw = mixed and side.setting.get("format") == "raw"
        table.add_column(plain(f"{side.name} (raw)" if is_raw else side.name), overflow="fold")
    for changes in courses(steps):
        rates = [changes[0].rate_a, *(change.rate_b for change in changes)]
        first, *rest = ("n/a" if rate is None else f"{rate.value:.2f}" for rate in rates)
        cells = (f"{r} {VERDICTS[c.verdict]}" for r, c in zip(rest, changes, strict=True))
        table.add_row(plain(changes[0].marker), first, *cells)
    return table
