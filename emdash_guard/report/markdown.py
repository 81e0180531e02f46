"""Rendering a page in Markdown, for a CI job summary. Plots are left to the HTML."""

import html
import re
from collections.abc import Iterator, Sequence

from emdash_guard.report.blocks import (
    Block,
    Cell,
    Command,
    Folded,
    Page,
    Passage,
    SideBySide,
    Table,
    Text,
    printable,
)

TITLE = "## emdash-guard: "
# Markup, and what GitHub would turn into a link, an emoji or a list.
_SPECIAL = re.compile(
    r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=[/a-z+-])|(?<=www)\.|^[-+]|(?<=\d)[.)](?= )",
    re.IGNORECASE,
)


def render_markdown(page: Page) -> str:
    parts = [TITLE + escaped(page.title)]
    parts += [f"**{escaped(page.headline.text)}**"] if page.headline else []
    for section in page.sections:
        if (body := list(_blocks(section.blocks))) and not section.is_detail:
            parts += [
                section.title and f"### {escaped(section.title)}",
                escaped(section.intro),
                *body,
            ]
    parts.append(escaped("; ".join(f"{name}: {value}" for name, value in page.facts.items())))
    return "\n\n".join(filter(None, parts)) + "\n"


def escaped(text: str) -> str:
    """One line that renders as the text itself."""
    line = printable(" ".join(text.split()))
    return html.escape(_SPECIAL.sub(r"\\\g<0>", line), quote=False)


def _blocks(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Text():
                yield _cell(block)
            case Command():
                line = " ".join(printable(block.line).split("\n"))
                yield f"{escaped(block.purpose)}:\n\n    {line}"
            case Table():
                yield _table(block)
            case Passage():
                yield _passages([block])
            case SideBySide():
                yield _passages([block.first, block.second])
            case Folded() if body := "\n\n".join(_blocks(block.blocks)):
                title = html.escape(printable(block.title))
                yield f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _passages(passages: list[Passage]) -> str:
    lines = [f"*Prompt:* {escaped(passages[0].brief_prompt)}"]
    for passage in passages:
        pieces = (_with_its_spaces(text, marked) for text, marked in passage.excerpt())
        lines.append(f"*{escaped(passage.title)}:* {''.join(pieces)}")
    return "\n>\n".join(f"> {line}" for line in lines)


def _with_its_spaces(text: str, marked: bool) -> str:
    before, after = (" " * end.isspace() for end in (text[:1], text[-1:]))
    return before + (f"<b>{escaped(text)}</b>" if marked else escaped(text)) + after


def _table(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells + [''] * (len(table.headings) - len(cells)))} |"

    aligns = ["---" if n < table.words else "--:" for n in range(len(table.headings))]
    rows = [
        ["", f"*{_cell(row[0])}*"] if len(row) == 1 else list(map(_cell, row)) for row in table.rows
    ]
    return "\n".join(map(line, [list(map(escaped, table.headings)), aligns, *rows]))


def _cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return escaped(cell)
    text = f"**{escaped(cell.text)}**" if cell.tone in ("bad", "strong") else escaped(cell.text)
    return f"{text} {escaped(cell.detail)}".rstrip()
