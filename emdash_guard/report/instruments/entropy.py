"""The report of `emdash-guard entropy`."""

from collections.abc import Sequence
from dataclasses import replace

from emdash_guard.report.blocks import Block, Cell, Page, Section, Table, Text
from emdash_guard.report.cells import cell
from emdash_guard.research.entropy import STEPS, Entropy, Gap, Level
from emdash_guard.stats.verdicts import ERROR_RATE


def entropy_page(found: Entropy) -> Page:
    intro = (
        f"Entropy in bits after each mark on {found.model}, along the greedy continuation of "
        f"{found.contexts} contexts. Intervals are 95%."
    )
    blocks: list[Block] = [
        _by_token("after", found.levels, ".2f"),
        _by_token(f"{found.marks[0]} less", found.gaps, "+.2f"),
        Text(f"* p < {ERROR_RATE} in a paired Wilcoxon test, corrected for all {len(found.gaps)}."),
    ]
    if (fewest := min(each.contexts for each in found.levels)) < found.contexts:
        blocks.append(
            Text(f"Some texts ended early: a figure rests on as few as {fewest}.", "unsure")
        )
    return Page(found.model, [Section("", blocks, intro)])


def _by_token(heading: str, figures: Sequence[Level], spec: str) -> Table:
    rows: dict[str, list[Cell]] = {}
    for each in figures:
        figure = cell(each.bits, spec)
        is_clear = isinstance(each, Gap) and each.corrected_p < ERROR_RATE
        rows.setdefault(each.mark, [each.mark]).append(
            replace(figure, text=figure.text + "*" * is_clear)
        )
    return Table([heading, *(f"token {step + 1}" for step in range(STEPS))], list(rows.values()))
