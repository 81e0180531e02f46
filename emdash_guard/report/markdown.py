"""Rendering a page in Markdown, for a pull request or a CI job summary."""

import html
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from emdash_guard.files import require_own, write_report
from emdash_guard.report.blocks import (
    Bars,
    Block,
    Cell,
    Command,
    Folded,
    Highlight,
    Page,
    Passage,
    Point,
    Points,
    SideBySide,
    Table,
    Text,
    printable,
)

_TITLE = "## emdash-guard: "
SIGNATURE = rf"\A{_TITLE}"
_ROOM = 65_000
"""GitHub takes 65,536 characters. The rest is for `_SHORTENED` and the file's checksum."""
_SHORTENED = "*Some parts were left out to fit a pull request. The HTML report has them all.*"
_FOLD = "<details>"
# Markup, and what GitHub would turn into a link, an emoji or a list.
_SPECIAL = re.compile(
    r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=[/a-z+-])|(?<=www)\.|^[-+]|(?<=\d)[.)](?= )",
    re.IGNORECASE,
)
# GitHub finds mentions and issue numbers after it has rendered the text, so a backslash does not
# stop them. A space of no width does.
_NOTIFIES = re.compile(r"@|(?:#|\bGH-)(?=\d)", re.IGNORECASE)
# A dash in bold looks like any other dash, so a mark gets the background of code as well.
_HIGHLIGHTS: dict[Highlight, str] = {
    "": "{}",
    "mark": "<code><b>{}</b></code>",
    "change": "<ins>{}</ins>",
}


def render_markdown(page: Page) -> str:
    parts = [_TITLE + escaped(page.title)]
    parts += [f"**{escaped(page.headline.text)}**"] if page.headline else []
    parts += _blocks(page.lead)
    for section in page.sections:
        if section.is_folded and section.blocks:
            parts += _blocks([Folded(section.title, [Text(section.intro), *section.blocks])])
        elif (body := list(_blocks(section.blocks))) and not section.is_detail:
            heading = section.title and f"### {escaped(section.title)}"
            parts += [heading, escaped(section.intro), *body]
    parts.append(escaped("; ".join(f"{name}: {value}" for name, value in page.facts.items())))
    return "\n\n".join(_fitted(list(filter(None, parts)))) + "\n"


def write_markdown(path: Path, page: Page) -> None:
    require_own(path, SIGNATURE)
    write_report(path, render_markdown(page))


def _fitted(parts: list[str]) -> list[str]:
    """The parts that there is room for. Earlier ones come first, and folded ones last."""
    room, kept = _ROOM, set()
    for at in sorted(range(len(parts)), key=lambda at: parts[at].startswith(_FOLD)):
        if (size := len(parts[at].encode()) + 2) <= room:
            room -= size
            kept.add(at)
    return [parts[at] for at in sorted(kept)] + [_SHORTENED] * (len(kept) < len(parts))


def escaped(text: str) -> str:
    """One line that renders as the text itself."""
    return _as_html(_SPECIAL.sub(r"\\\g<0>", _one_line(text)))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _as_html(text: str) -> str:
    return _NOTIFIES.sub(r"\g<0>&#8203;", html.escape(text, quote=False))


def _blocks(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        match block:
            case Text(tone="muted"):
                yield f"<sub>{_cell(block)}</sub>"
            case Text(tone="unsure"):
                yield f"> {_cell(block)}"
            case Text():
                yield _cell(block)
            case Points():
                yield "\n".join(map(_point, block.items))
            case Command():
                line = " ".join(printable(block.line).split("\n"))
                yield f"{escaped(block.purpose)}:\n\n    {line}"
            case Table():
                yield _table(block)
            case Bars():
                yield _table(block.as_table())
            case Passage():
                yield f"> {_prompt(block)}\n>\n> *{escaped(block.title)}:* {_excerpt(block)}"
            case SideBySide():
                yield _side_by_side(block)
            case Folded() if body := "\n\n".join(filter(None, _blocks(block.blocks))):
                title = _as_html(_one_line(block.title))
                yield f"{_FOLD}<summary>{title}</summary>\n\n{body}\n\n</details>"


def _point(point: Point) -> str:
    return "- " + f"**{escaped(point.label)}:** " * bool(point.label) + escaped(point.text)


def _side_by_side(pair: SideBySide) -> str:
    sides = pair.first, pair.second
    rows = [escaped(side.title) for side in sides], ["---"] * 2, map(_excerpt, sides)
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    note = _blocks([Text(pair.note, "muted")] * bool(pair.note))
    return "\n\n".join([_prompt(pair.first), table, *note])


def _prompt(passage: Passage) -> str:
    return f"*Prompt:* {escaped(passage.brief_prompt)}"


def _excerpt(passage: Passage) -> str:
    # Plain pieces that touch are escaped as one, since markup could begin in one and go on.
    pieces = groupby((piece for piece in passage.excerpt() if piece[0]), key=lambda piece: piece[1])
    return "".join(_highlighted("".join(text for text, _ in run), kind) for kind, run in pieces)


def _highlighted(text: str, kind: Highlight) -> str:
    before, after = (" " * end.isspace() for end in (text[:1], text[-1:]))
    return before + _HIGHLIGHTS[kind].format(escaped(text)) + after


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
