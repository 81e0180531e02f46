"""The page of a gate run: what failed or changed and what to do first, then the figures."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from emdash_guard.gate.result import Result
from emdash_guard.gate.run_folder import Run
from emdash_guard.report.blocks import Block, Folded, Page, Passage, Section, Table, Text
from emdash_guard.report.run import verdicts, wording
from emdash_guard.report.run.edit import model_and_steering, run_summary, steering_notes
from emdash_guard.report.run.findings import findings_section, next_section
from emdash_guard.report.run.plots import (
    categories_section,
    instructions_section,
    mentions_section,
    rates_section,
)
from emdash_guard.report.run.verdicts import footnotes
from emdash_guard.report.run.wording import reasons

_PASSAGES_OPEN = 4


def run_page(run: Run, folder: Path | None = None, *, every_row: bool = False) -> Page:
    """`folder` holds the run. Beside failures, the passes are folded unless `every_row`."""
    results = list(run.results.values())
    details = [
        Section(
            "Responses",
            list(_responses(results)),
            "The most heavily marked answers of each test. The rest are in responses.jsonl.",
        ),
        rates_section(results),
        categories_section(results),
        instructions_section(results),
        mentions_section(results),
        Section(
            "Evidence", [Folded("Each verdict in words", [_evidence(results)])] * bool(results)
        ),
    ]
    summary = run_summary(run)
    notes = [Text(note, "muted") for note in footnotes(run, with_new_habits=summary is None)]
    figures = [*_verdicts(run, results, every_row), *notes]
    sections = [
        next_section(run, folder),
        Section("Verdicts" if results else "Notes", figures, is_folded=summary is not None),
        *(replace(section, is_detail=True) for section in details),
    ]
    title, facts = model_and_steering(run, as_title=True), verdicts.facts(run)
    if summary:
        return summary.page(title, sections, facts)
    sections.insert(0, findings_section(run))
    return Page(title, sections, verdicts.headline(run), facts, steering_notes(run))


def _verdicts(run: Run, results: list[Result], every_row: bool) -> Iterator[Block]:
    failed = [result for result in results if not result.passed]
    passed = [result for result in results if result.passed]
    is_folded = bool(failed and passed) and not every_row
    if results:
        yield verdicts.table(failed if is_folded else results)
    if is_folded:
        yield Folded(f"{len(passed)} passed", [verdicts.table(passed)])
    if failed:
        yield Folded("Why they failed", [_evidence(failed)])
    if run.errors:
        yield Folded("The tests that gave no verdict", [verdicts.errors(run)])


def _evidence(results: list[Result]) -> Table:
    rows: list[list[str | Text]] = []
    for result in results:
        rows.append([f"{wording.verdict(result)} {verdicts.name(result)}"])
        rows += [["", line] for line in reasons(result)]
        for group in result.groups:
            parts = [wording.group_sentence(result, group), *wording.breakdowns(group)]
            rows.append([group.name, "; ".join(parts)])
    return Table(("group", ""), rows, words=2)


def _responses(results: list[Result]) -> Iterator[Block]:
    """Each test's worst answer comes before any test's second worst."""
    ranked = sorted(
        ((rank, result, e) for result in results for rank, e in enumerate(result.worst)),
        key=lambda each: (not each[2].spans, each[1].passed, each[0]),
    )
    passages: dict[tuple[str, str], Passage] = {}
    for _, result, example in ranked:
        found = f"{len(example.spans) or 'no'} {result.marker}"
        if result.assertion == "answers":
            found = f"wrong, as {example.expected} was expected" if example.expected else "right"
        title = f"{verdicts.name(result)}: {found}"
        passages.setdefault(
            (example.prompt, example.answer),
            Passage(title, example.prompt, example.answer, example.spans, verdicts.tone(result)),
        )
    listed = list(passages.values())
    yield from listed[:_PASSAGES_OPEN]
    if rest := listed[_PASSAGES_OPEN:]:
        yield Folded(f"{len(rest)} more", rest)
