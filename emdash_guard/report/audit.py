"""What `emdash-guard audit` prints."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.padding import Padding
from rich.table import Table

from emdash_guard.analysis.audit.result import Audit, AuditGroup, MarkerFinding
from emdash_guard.report.compare_cells import (
    TerminalPage,
    counted,
    effect,
    has_row,
    left_out,
    marker_table,
    p_value,
    plain,
    without_infinities,
)

JSON_FORMAT = 1
_VERDICTS = {"chosen": "CHOSEN", "rejected": "REJECTED", "ranks_only": "ranks only", "unclear": "~"}


def audit_json(audit: Audit) -> Any:
    data = asdict(audit)
    for group in data["groups"]:
        group["markers"] = {
            found["marker"]: {**found["sides"], **(found["test"] or {}), "top": found["top"]}
            for found in group.pop("findings")
        }
    return without_infinities({"format": JSON_FORMAT, **data})


def print_audit(audit: Audit) -> None:
    page, paired = TerminalPage(), audit.kind == "preference"
    for group in audit.groups:
        page.say(group.name, "bold")
        page.say(_summary(audit, group))
        seen = [f for f in group.findings if any(usage.count for usage in f.sides.values())]
        rows = [f for f in seen if has_row(f.marker, _has_verdict(f))]
        if rows or (seen and not paired):
            page.say()
            page.console.print(_paired_table(page, rows) if paired else _rate_table(page, seen))
            page.say()
        if paired and (rest := [_both_rates(f) for f in seen if f not in rows]):
            page.say(f"No difference shown (chosen, rejected): {'; '.join(rest)}.", "dim")
        if group.counted and (unseen := [f.marker for f in group.findings if f not in seen]):
            page.say(f"Not seen: {', '.join(unseen)}.", "dim")
        for warning in _warnings(group):
            page.say(warning, "yellow")
        _print_contributors(page, rows)
        page.say()
    sides = (
        f"{side} from {field}" if paired else f"from {field}"
        for side, field in audit.read_from.items()
        if field
    )
    page.say(f"Read {', and '.join(sides) or 'nothing'}.")
    note = f"Counting: {audit.counting}. Rates are the mean of the answers' own."
    if paired:
        note += (
            " The verdict names the side that has more, by Wilcoxon's signed-rank test with "
            "Holm's correction. ~ means no difference shown."
        )
    page.say(note, "dim")


def _has_verdict(finding: MarkerFinding) -> bool:
    return finding.test is not None and finding.test.verdict in finding.sides


def _both_rates(finding: MarkerFinding) -> str:
    return f"{finding.marker} " + ", ".join(f"{u.rate:.2f}" for u in finding.sides.values())


def _summary(audit: Audit, group: AuditGroup) -> str:
    noun = "pair" if audit.kind == "preference" else "SFT example"
    summary = counted(group.counted, noun) + left_out(empty=group.empty, no_prose=group.no_prose)
    if not group.counted:
        return f"{summary}."
    sizes = ", ".join(f"{side} {size:,.0f}" for side, size in group.mean_size.items())
    return f"{summary}. Mean {audit.per}: {sizes}. Rates per 1,000 {audit.per}."


def _warnings(group: AuditGroup) -> Iterator[str]:
    if not group.counted:
        yield "No evidence: no record has text on every side, so nothing was measured."
    if group.identical:
        yield f"In {counted(group.identical, 'pair')}, the two final turns are the same."
    if group.garbled:
        yield f"Garbled, so that dashes may be missed: {counted(group.garbled, 'answer')}."
    if any(f.test and f.test.verdict == "ranks_only" for f in group.findings):
        yield (
            "ranks only: the ranks differ, but the mean rate is not shown to. Answers of "
            "unequal length are enough to cause that."
        )


def _paired_table(page: TerminalPage, findings: list[MarkerFinding]) -> Table:
    table = marker_table(page, ["chosen", "rejected", "difference", "p", "effect", "Holm p"])
    for finding in findings:
        if test := finding.test:
            table.add_row(
                plain(finding.marker),
                *(f"{usage.rate:.2f}" for usage in finding.sides.values()),
                page.estimate(test.difference, "+"),
                p_value(test.wilcoxon_p),
                effect(test.rank_biserial),
                p_value(test.corrected_p),
                plain(_VERDICTS[test.verdict], "bold" if _has_verdict(finding) else ""),
            )
    return table


def _rate_table(page: TerminalPage, findings: list[MarkerFinding]) -> Table:
    table = marker_table(page, ["count", "rate", "pooled rate", "share of examples"], last=None)
    for finding in findings:
        usage = finding.sides["response"]
        rates = f"{usage.rate:.2f}", f"{usage.pooled_rate:.2f}"
        table.add_row(plain(finding.marker), f"{usage.count:,}", *rates, f"{usage.share:.1%}")
    return table


def _print_contributors(page: TerminalPage, findings: list[MarkerFinding]) -> None:
    """Of the em dash, and of markers with a verdict. Markers that list the same share a list."""
    lists: dict[tuple[str, ...], list[str]] = {}
    for finding in findings:
        decided = finding.test is None or _has_verdict(finding)
        if finding.top and (decided or finding.marker == "em_dash"):
            lines = tuple(
                f"{top.where}  {', '.join(f'{side} {n}' for side, n in top.counts.items())}\n"
                f"  {' '.join(top.excerpt.split())}"
                for top in finding.top
            )
            lists.setdefault(lines, []).append(finding.marker)
    for lines, markers in lists.items():
        page.say()
        page.say(f"Contributing most to {', '.join(markers)}", "bold")
        page.console.print(Padding(plain("\n".join(lines)), (0, 0, 0, 2), expand=False))
