"""What must be read with a run's verdicts."""

from collections import Counter
from collections.abc import Iterator

from emdash_guard.gate.record import Run
from emdash_guard.gate.result import Result
from emdash_guard.report.cells import counted
from emdash_guard.report.run import verdicts, wording

_MOST_NAMED = 4
_CAVEATS = {
    "reasoning off": "the model was asked for the least reasoning that it allows, and may write "
    "otherwise with more.",
    "answers cut short": "they reached max_tokens, so a habit of endings would not show in them.",
    "text not counted": "code and links are left out of both the marks and the size.",
    "responses set aside": "they are not the model's own prose, so they help no test to pass.",
}


def footnotes(run: Run) -> Iterator[str]:
    results = list(run.results.values())
    if results:
        yield "Rates are per 1,000 characters unless marked. n counts answers."
    if any(check.waived for result in results for check in result.checks):
        yield "too rare: the rates do not clear the test's floor, so the ratio does not apply."
    if unsettled := [result for result in results if not result.settled]:
        needed = max(result.samples_needed or 0 for result in unsettled)
        remedy = f"up to {needed:,} samples a prompt" if needed else "more prompts or more text"
        yield f"?: unsettled ({len(unsettled)} of {len(results)}). Settling takes {remedy}."
    yield from _caveat_notes(results)
    yield from _baseline_notes(run)
    if run.quick:
        yield "This was a quick run: a smoke test on a few prompts, not a release verdict."
    if run.partial:
        yield f"This was a partial run, not a release verdict: {run.partial}."
    yield from _source_notes(run)
    yield from run.baseline.new_habits if run.baseline else ()
    if weak := [result for result in results if result.weak_baseline]:
        yield (
            f"As a baseline, this run has too few marks to catch a doubling in {_named(weak)}. "
            "To make it sharper, add prompts or raise max_samples."
        )
    if run.finished and "replies" not in run.backend:
        yield f"{run.generated:,} responses generated, {run.reused:,} reused.{_spending(run)}"


def _named(results: list[Result]) -> str:
    names = [verdicts.name(result) for result in results[:_MOST_NAMED]]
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
        f"{run.baseline.path}. Real rises: {sum(r.real for r in rises)} of {len(rises)} compared."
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
