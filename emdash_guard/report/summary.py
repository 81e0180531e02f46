"""The table that ends a run."""

from collections import Counter
from collections.abc import Iterator

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from emdash_guard.gate.record import Run
from emdash_guard.gate.result import Check, Result, Rise
from emdash_guard.report import wording
from emdash_guard.report.safe_text import printable


def summary(run: Run) -> RenderableType:
    lines = [_text(line) for line in ["", *footnotes(run)]]
    return Group(_table(run), *lines) if run.results else Group(*lines)


def _table(run: Run) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("", no_wrap=True)
    table.add_column("test", overflow="fold")
    table.add_column("measure", overflow="fold")
    for heading in ("estimate", "interval", "bound", "n"):
        table.add_column(heading, justify="right", no_wrap=True)
    suite = None
    for result in run.results.values():
        if result.suite != suite:
            suite = result.suite
            table.add_row("", _text(suite.removesuffix(".suite.yaml"), "bold underline"))
        colour = "red" if not result.passed else "green" if result.settled else "yellow"
        first = [_text(wording.verdict(result), colour), _text(f"{result.test}[{result.decoding}]")]
        answers = f"{result.answers:,}"
        if not result.checks:
            table.add_row(*first, "no evidence", "", "", "", answers)
        for check in result.checks:
            table.add_row(*first, *_cells(result, check), answers)
            first, answers = [Text(), Text()], ""
        if result.baseline and result.baseline.obstacle:
            table.add_row(*first, _text("baseline: not comparable", "bold red"))
        for rise in result.baseline.rises if result.baseline else []:
            table.add_row(*first, *_rise_cells(rise))
    return table


def _cells(result: Result, check: Check) -> list[Text]:
    return [
        _text(wording.short_measure(result, check)),
        _text(wording.estimate(check), "" if check.holds else "bold red"),
        _text(wording.interval(check)),
        _text(wording.bound(check)),
    ]


def _rise_cells(rise: Rise) -> list[Text]:
    was, now, seen, bound = wording.rise_cells(rise)
    style = "bold red" if rise.real else ""
    return [_text(was), _text(now, style), _text(seen, style), _text(bound)]


def footnotes(run: Run) -> Iterator[str]:
    results = list(run.results.values())
    if results:
        yield "Rates are per 1,000 characters unless marked. n counts answers."
    if any(check.waived for result in results for check in result.checks):
        yield "too rare: the rates do not clear the test's floor, so the ratio does not apply."
    if unsettled := [result for result in results if not result.settled]:
        needed = max(result.samples_needed or 0 for result in unsettled)
        remedy = f"up to {needed:,} samples a prompt" if needed else "more prompts"
        yield f"?: unsettled ({len(unsettled)} of {len(results)}). Settling takes {remedy}."
    if left_out := sum(any(group.unanswered for group in result.groups) for result in results):
        yield f"In {left_out} of {len(results)} tests, responses with no answer were left out."
    for message, count in Counter(run.errors.values()).items():
        yield f"No verdict in {count} test{'s' * (count > 1)}: {message}"
    yield from _baseline_notes(run)
    if run.quick:
        yield "This was a quick run: a smoke test on a few prompts, not a release verdict."
    yield f"{run.generated:,} responses generated, {run.reused:,} reused."


def _baseline_notes(run: Run) -> Iterator[str]:
    if run.baseline is None:
        return
    outcomes = [result.baseline for result in run.results.values() if result.baseline]
    rises = [rise for outcome in outcomes for rise in outcome.rises]
    yield (
        f"Baseline: {run.baseline.model} of {run.baseline.started:%Y-%m-%d}, from "
        f"{run.baseline.path}. Real rises: {sum(r.real for r in rises)} of {len(rises)} compared."
    )
    if not all(rise.real for rise in rises):
        yield "sees: the smallest rise that the comparison would catch at least 9 times in 10."
    if any(not rise.real and 0 < 2 * rise.before < rise.visible for rise in rises):
        yield (
            "Some tests could miss a doubling. More prompts, or a baseline made with "
            "--emdash-all-samples, see smaller rises."
        )
    obstacles = Counter(outcome.obstacle for outcome in outcomes if outcome.obstacle)
    for obstacle, count in obstacles.items():
        yield f"Not comparable with the baseline in {count} test{'s' * (count > 1)}: {obstacle}."
    if obstacles:
        yield "Run the baseline's model on these suites again, to make a new baseline."
    if run.baseline.unused:
        yield f"This run left out {run.baseline.unused} of the baseline's tests."


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)
