"""What `emdash-guard audit` prints."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from emdash_guard.analysis.audit import Audit, AuditGroup, MarkerFinding
from emdash_guard.report.blocks import (
    Block,
    Cell,
    Page,
    Section,
    Table,
    Text,
    counted,
    effect,
    estimate_cell,
    few_markers,
    has_row,
    left_out,
    p_value,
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


def audit_page(audit: Audit) -> Page:
    paired = audit.kind == "preference"
    sections = [Section(g.name, list(_group(g, paired)), _summary(audit, g)) for g in audit.groups]
    sides = (
        f"the {side} answers from {field}" if paired else f"from {field}"
        for side, field in audit.read_from.items()
        if field
    )
    read = Text(f"Read {', and '.join(sides) or 'nothing'}.")
    note = f"Counting: {audit.counting}. Each rate is the mean of the answers' rates."
    if paired:
        note += (
            " The verdict names the side that uses the marker more, and ~ means that no difference "
            "was shown. p is from Wilcoxon's signed-rank test, and effect is its rank-biserial "
            "correlation. The verdict uses Holm p, which is corrected for the number of tests."
        )
    return Page("Audit", [*sections, Section("", [read, Text(note, "muted")])])


def _group(group: AuditGroup, paired: bool) -> Iterator[Block]:
    seen = [f for f in group.findings if any(usage.count for usage in f.sides.values())]
    rows = [f for f in seen if has_row(f.marker, _has_verdict(f))]
    if rows or (seen and not paired):
        yield _paired_table(rows) if paired else _rate_table(seen)
    if paired and (rest := [_both_rates(f) for f in seen if f not in rows]):
        yield Text(f"No difference was shown (chosen, rejected): {'; '.join(rest)}.", "muted")
    if group.counted and (unseen := [f.marker for f in group.findings if f not in seen]):
        yield Text(f"Not seen: {few_markers(unseen)}.", "muted")
    yield from (Text(warning, "unsure") for warning in _warnings(group))
    yield from _contributors(rows)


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
    return f"{summary}. Mean length in {audit.per}: {sizes}. Rates are per 1,000 {audit.per}."


def _warnings(group: AuditGroup) -> Iterator[str]:
    if not group.counted:
        yield "No evidence: no record has text on every side, so nothing was measured."
    if group.identical:
        yield f"In {counted(group.identical, 'pair')}, the two final turns are the same."
    if group.garbled:
        yield f"Dashes may be missed in {counted(group.garbled, 'answer')} with garbled text."
    if any(f.test and f.test.verdict == "ranks_only" for f in group.findings):
        yield (
            '"ranks only" means that the rank test found a difference, but the mean rates do not '
            "confirm it. That can happen just because one side's answers are longer."
        )


def _paired_table(findings: list[MarkerFinding]) -> Table:
    rows: list[list[Cell]] = [
        [
            finding.marker,
            *(f"{usage.rate:.2f}" for usage in finding.sides.values()),
            estimate_cell(test.difference, "+"),
            p_value(test.wilcoxon_p),
            effect(test.rank_biserial),
            p_value(test.corrected_p),
            Text(_VERDICTS[test.verdict], "strong" if _has_verdict(finding) else "plain"),
        ]
        for finding in findings
        if (test := finding.test)
    ]
    headings = ["marker", "chosen", "rejected", "difference", "p", "effect", "Holm p", "verdict"]
    return Table(headings, rows)


def _rate_table(findings: list[MarkerFinding]) -> Table:
    rows = []
    for finding in findings:
        usage = finding.sides["response"]
        rates = f"{usage.rate:.2f}", f"{usage.pooled_rate:.2f}"
        rows.append([finding.marker, f"{usage.count:,}", *rates, f"{usage.share:.1%}"])
    return Table(["marker", "count", "rate", "pooled rate", "share of examples"], rows)


def _contributors(findings: list[MarkerFinding]) -> Iterator[Text]:
    """The top records of the em dash and of markers with a verdict. Equal lists are merged."""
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
        yield Text(f"Contributing most to {', '.join(markers)}", "strong")
        yield from (Text(f"  {line}") for entry in lines for line in entry.split("\n"))
