"""A run in Markdown, for a CI job summary."""

import html
import re
from collections.abc import Iterator

from emdash_guard.gate.record import Run
from emdash_guard.gate.result import Result
from emdash_guard.report import verdicts
from emdash_guard.report.blocks import Table, Text
from emdash_guard.report.failure import highlighted, reasons, shorten
from emdash_guard.report.safe_text import printable
from emdash_guard.report.summary import footnotes

TITLE = "## emdash-guard: "
# Markup, and what GitHub would turn into a link, an emoji or a list.
_SPECIAL = re.compile(
    r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=[/a-z+-])|(?<=www)\.|^[-+]", re.IGNORECASE
)


def run_markdown(run: Run) -> str:
    failed = [result for result in run.results.values() if not result.passed]
    passed = [result for result in run.results.values() if result.passed]
    parts = [
        f"{TITLE}{escaped(run.model)}",
        f"**{escaped(verdicts.headline(run).text)}**",
        escaped("; ".join(f"{name}: {value}" for name, value in verdicts.facts(run).items())),
    ]
    if run.errors:
        parts.append(_table(verdicts.errors(run)))
    if failed:
        parts.append(_table(verdicts.table(failed)))
        parts.append(_folded("Why they failed", "\n".join(map(_explained, failed))))
    if passed:
        table = _table(verdicts.table(passed))
        parts.append(_folded(f"{len(passed)} passed", table) if failed else table)
    parts.append("\n".join(f"- {escaped(note)}" for note in footnotes(run)))
    return "\n\n".join(parts)


def escaped(text: str) -> str:
    """One line that renders as the text itself."""
    line = printable(" ".join(text.split()))
    return html.escape(_SPECIAL.sub(r"\\\g<0>", line), quote=False)


def _table(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells + [''] * (len(table.headings) - len(cells)))} |"

    aligns = ["---" if n < table.words else "--:" for n in range(len(table.headings))]
    rows = [
        ["", f"*{_cell(row[0])}*"] if len(row) == 1 else list(map(_cell, row)) for row in table.rows
    ]
    return "\n".join(map(line, [list(table.headings), aligns, *rows]))


def _cell(cell: str | Text) -> str:
    if isinstance(cell, str):
        return escaped(cell)
    return f"**{escaped(cell.text)}**" if cell.tone == "bad" else escaped(cell.text)


def _explained(result: Result) -> str:
    lines = [f"  - {escaped(line)}" for line in (*reasons(result), *_worst(result))]
    return "\n".join([f"- **{escaped(verdicts.name(result))}**", *lines])


def _worst(result: Result) -> Iterator[str]:
    for example in result.worst[:1]:
        if example.spans:
            yield f"Prompt: {shorten(example.prompt)}"
            yield f"Worst answer, with marks in >>> <<<: {highlighted(example)}"


def _folded(title: str, body: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"
