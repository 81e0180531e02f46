"""What the terminal tables of `evaluate` and the instruments share."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from emdash_guard.report.safe_text import printable
from emdash_guard.stats.intervals import Estimate


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def notes(texts: Iterable[str]) -> Iterator[Text]:
    return (line(text, "yellow") for text in texts)


def table(first: str, *rest: str) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    made.add_column(line(first), overflow="fold")
    for heading in rest:
        made.add_column(line(heading), justify="right", no_wrap=True)
    return made


def cell(estimate: Estimate | None, spec: str, gap: str = "\n") -> Text:
    if estimate is None:
        return Text()
    spread = f"{gap}{estimate.low:{spec}}..{estimate.high:{spec}}"
    return Text.assemble(f"{estimate.value:{spec}}", (spread, "dim"))
