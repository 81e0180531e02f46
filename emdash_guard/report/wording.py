"""How figures and verdicts are worded, in every report."""

import math

from emdash_guard.runs.result import Check, GroupSummary, Result, Scale


def figure(value: float, scale: Scale) -> str:
    if math.isinf(value):
        return "inf" if value > 0 else "-inf"
    if scale == "share":
        return f"{value:.1%}"
    small = 0 < abs(value) < 0.1
    digits = f"{value:.2g}" if small else f"{value:.2f}"
    return f"{digits}x" if scale == "ratio" else digits


def estimate(check: Check) -> str:
    if check.waived:
        return "too rare"
    if check.estimate == check.low == 0 and check.max is not None and check.scale != "reading":
        return "none seen"
    return figure(check.estimate, check.scale)


def interval(check: Check) -> str:
    if check.waived:
        return ""
    low, high = figure(check.low, check.scale), figure(check.high, check.scale)
    if check.low == check.high:
        return "exact"
    if math.isinf(check.high):
        return f"> {low}"
    return f"< {high}" if check.low in (0, -math.inf) else f"{low} to {high}"


def bound(check: Check) -> str:
    scale, suffix = {"share": (100, "%"), "ratio": (1, "x")}.get(check.scale, (1, ""))
    ends = (("min", check.min), ("max", check.max))
    return ", ".join(f"{key} {end * scale:g}{suffix}" for key, end in ends if end is not None)


def measure(result: Result, check: Check) -> str:
    unit = f" per 1,000 {result.per}" if check.scale == "rate" else ""
    return f"{result.marker} {check.measure}{unit}"


def verdict(result: Result) -> str:
    return ("pass" if result.passed else "FAIL") + ("" if result.settled else "?")


def check_sentence(result: Result, check: Check) -> str:
    if check.waived:
        return f"{measure(result, check)} {check.note}"
    spread = "as measured" if check.low == check.high else f"interval {interval(check)}"
    standing = "within" if check.holds else "breaks"
    doubt = "" if check.settled else ", unsettled"
    return (
        f"{measure(result, check)} is {estimate(check)} ({spread}): "
        f"{standing} the bound, {bound(check)}{doubt}"
    )


def group_sentence(result: Result, group: GroupSummary) -> str:
    parts = [
        f"{group.marks:,} {result.marker} in {group.size:,} {result.per}",
        f"{group.answers:,} answers to {group.prompts:,} prompts",
    ]
    if group.expected is not None and group.size:
        rate = figure(1000 * group.expected / group.size, "rate")
        parts.append(f"expected from the logits: {rate} per 1,000")
    if group.truncated:
        parts.append(f"{group.truncated:,} cut at max_tokens")
    if group.unanswered:
        parts.append(f"{group.unanswered:,} left out for holding no answer")
    return "; ".join(parts)


def substitutes(group: GroupSummary) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in group.substitutes.items())
