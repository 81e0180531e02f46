"""A run's verdicts, as the terminal, the HTML and the Markdown all give them."""

from collections.abc import Collection, Iterator

from emdash_guard.gate.record import Run
from emdash_guard.gate.result import Check, Result
from emdash_guard.report.blocks import Table, Text, Tone
from emdash_guard.report.run import wording

_HEADINGS = ("", "test", "measure", "estimate", "interval", "bound", "n")
_SETTINGS = ("backend", "endpoint", "device", "dtype", "circuit", "guard", "words")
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
    if not run.finished:
        return Text("NO VERDICT: this run is under way, or was stopped before it ended", "bad")
    if not run.saved:
        return Text("NO VERDICT: no test failed, but the run could not be saved", "bad")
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
    caveats = ["quick run"] * run.quick + ["partial run"] * bool(run.partial)
    caveats += dict.fromkeys(name for result in results for name in wording.caveats(result))
    # One greedy answer a prompt can seldom show a doubling, so that is left to the notes.
    if any(wording.could_miss_doubling(result) for result in results if not result.greedy):
        caveats.append("a doubling could be missed")
    # Runs stored as passed may hold a failure that pytest expected.
    passed = run.passed and not (counts["failed"] or run.errors)
    text = f"{'PASS' if passed else 'FAIL'}{_bracketed(caveats)}: {', '.join(parts)}"
    if any(result.looks_broken for result in results):
        text = f"FAIL: {wording.BROKEN}. {', '.join(parts)}"
    doubtful = run.quick or run.partial or counts["passed unsettled"] or not results
    return Text(text, "bad" if not passed else "unsure" if doubtful else "good")


def _bracketed(caveats: Collection[str]) -> str:
    return f" ({', '.join(caveats)})" if caveats else ""


def facts(run: Run) -> dict[str, str]:
    known = {"Started": f"{run.started:%Y-%m-%d %H:%M %Z}"}
    known |= {
        key.capitalize(): _short(key, run.backend[key]) for key in _SETTINGS if run.backend.get(key)
    }
    if run.baseline:
        known["Baseline"] = f"{run.baseline.model}, {run.baseline.started:%Y-%m-%d}"
    return known


def _short(key: str, value: object) -> str:
    return str(value)[:12] if key in ("circuit", "words") else str(value)


def table(results: list[Result]) -> Table:
    rows: list[Row] = []
    for suite in dict.fromkeys(result.suite for result in results):
        rows.append([suite.removesuffix(".suite.yaml")])
        rows += [row for result in results if result.suite == suite for row in _rows(result)]
    return Table(_HEADINGS, rows, words=3)


def errors(run: Run) -> Table:
    return Table(("test", "why there is no verdict"), list(run.errors.items()), words=2)


def _rows(result: Result) -> Iterator[Row]:
    measures: list[Row] = [_check(result, check) for check in result.checks]
    if not result.has_evidence:
        measures.insert(0, [Text("no evidence", "bad"), "", "", ""])
    if result.baseline:
        for rise in result.baseline.rises:
            measures.append(
                [
                    Text(wording.rise_summary(result, rise), "bad" if rise.real else "muted"),
                    "",
                    "",
                    "",
                ]
            )
        if result.baseline.obstacle:
            measures.append([Text("not comparable with the baseline", "bad"), "", "", ""])
    answers, test = (
        f"{result.answers:,}",
        name(result) + _bracketed(wording.caveats(result).values()),
    )
    yield [Text(wording.verdict(result), tone(result)), test, *measures[0], answers]
    yield from (["", "", *cells, ""] for cells in measures[1:])


def _check(result: Result, check: Check) -> Row:
    estimate = Text(wording.estimate(check), "plain" if check.holds else "bad")
    return [
        wording.short_measure(result, check),
        estimate,
        wording.interval(check),
        wording.bound(check),
    ]
