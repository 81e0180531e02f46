"""Figures and counts as the reports' tables and sentences give them."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from emdash_guard.markers.built_in import BUILT_IN, RESERVED
from emdash_guard.report.blocks import Text, Tone

if TYPE_CHECKING:  # scipy takes half a second to import, and `score` has no use for it
    from emdash_guard.stats.intervals import Estimate

_FEW = 8


def estimate_cell(estimate: "Estimate | None", sign: str = "") -> Text:
    """A rate or a ratio, with its interval in few digits."""
    if estimate is None:
        return Text("n/a")
    interval = f"[{_brief(estimate.low)}, {_brief(estimate.high)}]"
    return Text(format(estimate.value, f"{sign}.2f"), detail=interval)


def cell(estimate: "Estimate | None", spec: str, tone: Tone = "plain") -> Text:
    if estimate is None:
        return Text("")
    return Text(f"{estimate.value:{spec}}", tone, f"{estimate.low:{spec}}..{estimate.high:{spec}}")


def has_row(marker: str, has_verdict: bool) -> bool:
    """The library's markers get a row only with a verdict, so that a table stays short."""
    return has_verdict or marker in RESERVED or marker not in BUILT_IN


def first_few(items: Sequence[str]) -> str:
    more = f", and {len(items) - _FEW:,} more" if len(items) > _FEW else ""
    return ", ".join(items[:_FEW]) + more


def p_value(p: float | None) -> str:
    if p is None:
        return "n/a"
    return "<1e-300" if p < 1e-300 else format(p, ".1e" if p < 0.01 else ".3f")


def effect(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("sh", "ss")) else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def left_out(**kinds: int) -> str:
    parts = [f"{number:,} {kind.replace('_', ' ')}" for kind, number in kinds.items() if number]
    return f" (left out: {', '.join(parts)})" if parts else ""


def _brief(value: float) -> str:
    if math.isinf(value):
        return f"{value:g}"
    if abs(value) < 0.005:
        return "0"
    if value > 999:
        return ">999"
    return format(value, ".0f" if abs(value) >= 10 else ".1f" if abs(value) >= 0.1 else ".2f")


def without_infinities(value: Any) -> Any:
    """JSON has no infinity, so an unbounded figure is null."""
    if isinstance(value, dict):
        return {key: without_infinities(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_infinities(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
