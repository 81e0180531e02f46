"""A run's verdicts, as the HTML and Markdown reports both give them."""

from collections.abc import Iterator

from emdash_guard.gate.record import Run
from emdash_guard.gate.result import Check, Result, Rise
from emdash_guard.report import wording
from emdash_guard.report.html.blocks import Table, Text, Tone

_HEADINGS = ("", "test", "measure", "estimate", "interval", "bound", "n")
_SETTINGS = ("backend", "endpoint", "device", "dtype", "circuit", "guard")
Row = list[str | Text]


def name(result: Result) -> str:
    return f"{result.test}[{result.decoding}]"


def tone(result: Result) -> Tone:
    return "bad" if not result.passed else "good" if result.settled else "unsure"


def outcome(result: Result) -> str:
    """For a plot, where a failure within the bounds would otherwise puzzle."""
    against = result.baseline
    if against is None or against.holds or not all(check.holds for check in result.checks):
        return wording.verdict(result)
    return "not comparable" if against.obstacle else "ROSE"


def headline(run: Run) -> Text:
    results = run.results.values()
    counts = {
        "failed": sum(not result.passed for result in results),
        "gave no verdict": len(run.errors),
        "passed": sum(result.passed and result.settled for result in results),
        "passed unsettled": sum(result.passed and not result.settled for result in results),
    }
    parts = [f"{count} {what}" for what, count in counts.items() if count] or ["no style verdicts"]
    if not (run.passed or counts["failed"] or run.errors):
        parts.append("but another test failed or the run was cut short")
    text = f"{'PASS' if run.passed else 'FAIL'}{' (quick run)' * run.quick}: {', '.join(parts)}"
    doubtful = run.quick or counts["passed unsettled"] or not results
    return Text(text, "bad" if not run.passed else "unsure" if doubtful else "good")


def facts(run: Run) -> dict[str, str]:
    known = {"Started": f"{run.started:%Y-%m-%d %H:%M %Z}"}
    known |= {key.capitalize(): str(run.backend[key]) for key in _SETTINGS if run.backend.get(key)}
    if run.baseline:
        known["Baseline"] = f"{run.baseline.model}, {run.baseline.started:%Y-%m-%d}"
    return known


def table(results: list[Result]) -> Table:
    rows: list[Row] = []
    for suite in dict.fromkeys(result.suite for result in results):
        rows.append([suite])
        rows += [row for result in results if result.suite == suite for row in _rows(result)]
    return Table(_HEADINGS, rows, words=3)


def errors(run: Run) -> Table:
    return Table(("test", "why there is no verdict"), list(run.errors.items()), words=2)


def _rows(result: Result) -> Iterator[Row]:
    measures: list[Row] = [_check(result, check) for check in result.checks]
    measures = measures or [[Text("no evidence", "bad"), "", "", ""]]
    if result.baseline:
        measures += map(_rise, result.baseline.rises)
        if result.baseline.obstacle:
            measures.append([Text("not comparable with the baseline", "bad"), "", "", ""])
    answers = f"{result.answers:,}"
    yield [Text(wording.verdict(result), tone(result)), name(result), *measures[0], answers]
    yield from (["", "", *cells, ""] for cells in measures[1:])


def _check(result: Result, check: Check) -> Row:
    estimate = Text(wording.estimate(check), "plain" if check.holds else "bad")
    return [
        wording.short_measure(result, check),
        estimate,
        wording.interval(check),
        wording.bound(check),
    ]


def _rise(rise: Rise) -> Row:
    was, now, seen, bound = wording.rise_cells(rise)
    shade: Tone = "bad" if rise.real else "muted"
    return [Text(was, "muted"), Text(now, shade), Text(seen, shade), Text(bound, "muted")]
