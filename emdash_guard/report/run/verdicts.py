"""A run's headline, its table of verdicts, and the notes to read with them."""

from collections import Counter
from collections.abc import Collection, Iterator

from emdash_guard.gate.result import Check, Result
from emdash_guard.gate.run_folder import Run
from emdash_guard.report.blocks import Table, Text, Tone, counted
from emdash_guard.report.run import wording

_HEADINGS = ("", "test", "measure", "estimate", "interval", "bound", "n")
_SETTINGS = ("backend", "endpoint", "device", "dtype")
Row = list[str | Text]


def name(result: Result) -> str:
    return f"{result.test}[{result.decoding}]"


def tone(result: Result) -> Tone:
    return "bad" if not result.passed else "good" if result.settled else "unsure"


def outcome(result: Result) -> str:
    """The verdict for a plot, which says why a test that is within its bounds failed."""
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
    known |= {key.capitalize(): str(run.backend[key]) for key in _SETTINGS if run.backend.get(key)}
    if digest := run.backend.get("circuit"):
        known["Circuit's digest"] = str(digest)[:12]
    if run.baseline:
        known["Baseline"] = f"{run.baseline.model}, {run.baseline.started:%Y-%m-%d}"
    return known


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
            summary = Text(wording.rise_summary(result, rise), "bad" if rise.real else "muted")
            measures.append([summary, "", "", ""])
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


# What must be read with a run's verdicts.

_MOST_NAMED = 4
_CAVEATS = {
    "reasoning off": "the model was asked for the least reasoning that it allows, and may write "
    "otherwise with more.",
    "answers cut short": "they reached max_tokens, so a habit of endings would not show in them.",
    "text not counted": "code and links are left out of both the marks and the size.",
    "responses excluded": "they are not the model's own prose, so they do not count for a pass.",
}


def footnotes(run: Run, *, with_new_habits: bool = True) -> Iterator[str]:
    results = list(run.results.values())
    if results:
        yield "Rates are per 1,000 characters unless a unit is shown. n counts answers."
    if any(check.waived for result in results for check in result.checks):
        yield "too rare: both rates are under the test's floor, so their ratio is not judged."
    if unsettled := [result for result in results if not result.settled]:
        needed = max(result.samples_needed or 0 for result in unsettled)
        remedy = f"up to {needed:,} samples a prompt" if needed else "more prompts or more text"
        yield (
            f"A ? marks an unsettled verdict, whose interval spans its bound: {len(unsettled)} "
            f"of {len(results)} here. Settling them would take {remedy}."
        )
    yield from _caveat_notes(results)
    yield from _baseline_notes(run)
    if run.quick:
        yield "This was a quick run: a smoke test on a few prompts, not a release verdict."
    if run.partial:
        yield f"This was a partial run, not a release verdict: {run.partial}."
    yield from _source_notes(run)
    yield from run.baseline.new_habits if run.baseline and with_new_habits else ()
    if weak := [result for result in results if result.weak_baseline]:
        yield (
            f"As a baseline, this run has too few marks to catch a doubling in {_named(weak)}. "
            "To mend that, add prompts or raise max_samples."
        )
    if run.finished and "replies" not in run.backend:
        yield f"{run.generated:,} responses generated, {run.reused:,} reused.{_spending(run)}"


def _named(results: list[Result]) -> str:
    names = [name(result) for result in results[:_MOST_NAMED]]
    more = f" and {len(results) - len(names)} more" * (len(results) > len(names))
    return f"{counted(len(results), 'test')}: {', '.join(names)}{more}"


def _spending(run: Run) -> str:
    if not (run.spent and run.spent.requests):
        return ""
    read = f" and {run.spent.prompt_tokens:,} read" if run.spent.prompt_tokens else ""
    requests = counted(run.spent.requests, "request")
    return f" Spent: {requests}, {run.spent.tokens:,} tokens written{read}."


def _caveat_notes(results: list[Result]) -> Iterator[str]:
    present = {name for result in results for name in wording.caveats(result)}
    yield from (f"{name}: {meaning}" for name, meaning in _CAVEATS.items() if name in present)
    if causes := [result.no_evidence for result in results if result.no_evidence]:
        yield f"No evidence in {len(causes)} of {len(results)} tests. In the first, {causes[0]}."


def _source_notes(run: Run) -> Iterator[str]:
    yield from dict.fromkeys(filter(None, (r.prompts_from for r in run.results.values())))
    if read_from := run.backend.get("read_from"):
        yield f"Responses were read from {read_from}."
    if (replies := run.backend.get("replies")) is not None:
        yield f"The file holds {replies:,} {'reply' if replies == 1 else 'replies'}."
    for reason, count in (run.backend.get("skipped") or {}).items():
        yield f"Left out {counted(count, 'row')} with no reply to judge: {reason}."
    yield from run.backend.get("notes") or ()
    if run.reused and run.backend.get("backend") == "endpoint":
        yield "The reused responses are stale if the server's model has changed since they came."


def _baseline_notes(run: Run) -> Iterator[str]:
    if run.baseline is None:
        return
    outcomes = [result.baseline for result in run.results.values() if result.baseline]
    rises = [rise for outcome in outcomes for rise in outcome.rises]
    yield (
        f"Baseline: {run.baseline.model} of {run.baseline.started:%Y-%m-%d}, from "
        f"{run.baseline.path}. {sum(r.real for r in rises)} of {len(rises)} figures rose."
    )
    blunt = list(filter(wording.could_miss_doubling, run.results.values()))
    if sampled := [result for result in blunt if not result.greedy]:
        yield (
            f"This comparison could miss a doubling of the habit in {_named(sampled)}. The two "
            "runs have too few marks. Add prompts or raise max_samples, then make a new baseline."
        )
    if greedy := [result for result in blunt if result.greedy]:
        yield (
            f"One greedy answer a prompt could miss a doubling in {_named(greedy)}. A sampled test "
            "sees more."
        )
    obstacles = Counter(outcome.obstacle for outcome in outcomes if outcome.obstacle)
    for obstacle, count in obstacles.items():
        yield f"Not comparable with the baseline in {counted(count, 'test')}: {obstacle}."
    if run.baseline.unused:
        yield f"This run left out {run.baseline.unused} of the baseline's tests."
