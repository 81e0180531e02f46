"""Entropy after each mark, in the terminal."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table

from emdash_guard.report.cells import cell, line, table
from emdash_guard.research.entropy import STEPS, Entropy, Gap, Level
from emdash_guard.stats.verdicts import ERROR_RATE


def entropy_report(found: Entropy) -> Iterator[RenderableType]:
    yield line(
        f"Entropy in bits after each mark on {found.model}, along the greedy continuation of "
        f"{found.contexts} contexts. Intervals are 95%."
    )
    yield from ("", _by_token("after", found.levels, ".2f"))
    yield from ("", _by_token(f"{found.marks[0]} less", found.gaps, "+.2f"))
    yield line(
        f"* p < {ERROR_RATE} in a paired Wilcoxon test, corrected for all {len(found.gaps)}."
    )
    if (fewest := min(each.contexts for each in found.levels)) < found.contexts:
        yield line(f"Some texts ended early: a figure rests on as few as {fewest}.", "yellow")


def _by_token(heading: str, figures: Sequence[Level], spec: str) -> Table:
    rows = table(heading, *(f"token {step + 1}" for step in range(STEPS)))
    for mark in dict.fromkeys(each.mark for each in figures):
        cells = []
        for each in (each for each in figures if each.mark == mark):
            clear = isinstance(each, Gap) and each.corrected_p < ERROR_RATE
            cells.append(cell(each.bits, spec, "*\n" if clear else "\n"))
        rows.add_row(line(mark), *cells)
    return rows
