"""Rendering a page in a terminal. Most plots are left to the HTML, and folds stay shut."""

from collections.abc import Iterator
from itertools import pairwise

from rich import box
from rich import table as rich_table
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.text import Text as Styled

from emdash_guard.report.blocks import (
    Bars,
    Block,
    Cell,
    Command,
    Highlight,
    Page,
    Passage,
    Point,
    Points,
    SideBySide,
    Table,
    Text,
    Tone,
    printable,
)

_WIDE = 116
_STYLES: dict[Tone, str] = {
    "bad": "bold red",
    "good": "green",
    "unsure": "yellow",
    "muted": "dim",
    "strong": "bold",
}
_HIGHLIGHTS: dict[Highlight, str] = {"": "", "mark": "reverse", "change": "underline"}


def print_page(page: Page, console: Console | None = None) -> None:
    console = console or Console()
    parts: list[list[RenderableType]] = [[_styled(page.headline)]] if page.headline else [[]]
    parts[0] += [part for block in page.lead for part in _shown(block, console.width)]
    for section in page.sections:
        body = [part for block in section.blocks for part in _shown(block, console.width)]
        if body and not section.is_detail:
            top = (Text(section.title, "strong"), Text(section.intro))
            parts.append([*(_styled(line) for line in top if line.text), *body])
    lines = [each for section in parts for each in (*section, "")]
    # One blank line at most, and none at either end.
    lines = [part for before, part in pairwise(["", *lines]) if part != "" or before != ""]
    for part in lines[:-1]:
        # A line that is not broken can be searched for in a log, and a command can be copied.
        console.print(
            part, soft_wrap=isinstance(part, Styled) and (part.no_wrap or not console.is_terminal)
        )


def _shown(block: Block, width: int) -> Iterator[RenderableType]:
    match block:
        case Text():
            yield _styled(block)
        case Points():
            yield from map(_point, block.items)
        case Bars():
            yield from _shown(block.as_table(), width)
        case Command():
            yield _styled(Text(f"{block.purpose}:", "muted"))
            yield Styled(f"  {printable(block.line)}", "cyan", no_wrap=True)
        case Table():
            yield ""
            yield _table(block, width)
            yield ""
        case Passage():
            yield from _passages([block])
        case SideBySide():
            yield from _passages([block.first, block.second])


def _point(point: Point) -> Styled:
    if not point.label:
        return Styled.assemble("- ", _styled(Text(point.text, point.tone)))
    label = _styled(Text(f"{point.label}: ", point.tone), "bold")
    return Styled.assemble("- ", label, printable(point.text))


def _passages(passages: list[Passage]) -> Iterator[RenderableType]:
    rows = rich_table.Table.grid(padding=(0, 1))
    rows.add_column(style="dim", justify="right")
    rows.add_column(overflow="fold")
    if passages[0].prompt:
        rows.add_row("prompt:", _styled(passages[0].brief_prompt))
    for passage in passages:
        pieces = ((printable(text), _HIGHLIGHTS[kind]) for text, kind in passage.excerpt())
        rows.add_row(_styled(f"{passage.title}:"), Styled.assemble(*pieces))
    yield Padding(rows, (0, 0, 0, 2), expand=False)


def _table(content: Table, width: int) -> rich_table.Table:
    table = rich_table.Table(
        title=_styled(content.title) if content.title else None,
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for column, heading in enumerate(content.headings):
        table.add_column(
            _styled(heading), justify="left" if column < content.words else "right", overflow="fold"
        )
    for row in content.rows:
        if len(row) == 1 < len(content.headings):
            indent = [""] * (not content.headings[0])
            table.add_row(*indent, _styled(row[0], "bold underline"))
        else:
            table.add_row(*(_styled(cell, gap=content.gap(width >= _WIDE)) for cell in row))
    return table


def _styled(cell: Cell, style: str = "", gap: str = " ") -> Styled:
    if isinstance(cell, str):
        return Styled(printable(cell), style)
    styled = Styled.assemble((printable(cell.text), _STYLES.get(cell.tone, style)))
    return styled.append(gap + printable(cell.detail), "dim") if cell.detail else styled
