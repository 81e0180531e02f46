"""The page of a gate run: verdicts first, then what they rest on."""

from collections.abc import Iterator

from emdash_guard.gate.record import Run
from emdash_guard.gate.result import Result
from emdash_guard.report import verdicts, wording
from emdash_guard.report.blocks import Block, Folded, Page, Passage, Section, Table, Text
from emdash_guard.report.failure import reasons
from emdash_guard.report.html.run_instructions import ladder_section, priming_section
from emdash_guard.report.html.run_published import published_section
from emdash_guard.report.html.run_rates import categories_section, rates_section
from emdash_guard.report.summary import footnotes

_PASSAGES_OPEN = 8


def run_page(run: Run) -> Page:
    results = list(run.results.values())
    sections = [
        Section("Verdicts", list(_verdicts(run, results))),
        rates_section(results),
        published_section(results),
        categories_section(results),
        ladder_section(results),
        priming_section(results),
        Section(
            "Responses",
            list(_responses(results)),
            "The most heavily marked answers of each test. The rest are in responses.jsonl.",
        ),
    ]
    return Page(f"Style gate: {run.model}", sections, verdicts.headline(run), verdicts.facts(run))


def _verdicts(run: Run, results: list[Result]) -> Iterator[Block]:
    failed = [result for result in results if not result.passed]
    passed = [result for result in results if result.passed]
    if run.errors:
        yield verdicts.errors(run)
    if results:
        yield verdicts.table(failed or passed)
    if failed and passed:
        yield Folded(f"{len(passed)} passed", [verdicts.table(passed)])
    if results:
        yield Folded("Each verdict in words, with its evidence", [_evidence(failed + passed)])
    yield from (Text(note, "muted") for note in footnotes(run))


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
        title = f"{verdicts.name(result)}: {len(example.spans) or 'no'} {result.marker}"
        passages.setdefault(
            (example.prompt, example.answer),
            Passage(title, example.prompt, example.answer, example.spans, verdicts.tone(result)),
        )
    listed = list(passages.values())
    yield from listed[:_PASSAGES_OPEN]
    if rest := listed[_PASSAGES_OPEN:]:
        yield Folded(f"{len(rest)} more", rest)
