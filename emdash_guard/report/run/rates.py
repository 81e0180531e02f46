"""A run's rates against their bounds and baseline, and by category."""

from collections import defaultdict
from collections.abc import Iterator

from emdash_guard.gate.assertions import RIGHT
from emdash_guard.gate.result import Check, Result
from emdash_guard.report.blocks import (
    Block,
    Dot,
    DotPlot,
    Folded,
    Kind,
    Section,
    Tone,
    spread,
)
from emdash_guard.report.run import published, verdicts, wording
from emdash_guard.stats.intervals import Estimate


def rates_section(results: list[Result]) -> Section:
    plots: defaultdict[tuple[str, str], list[Dot]] = defaultdict(list)
    for result in results:
        # These are shares too, but not of answers with a mark.
        for check in (c for c in result.checks if c.measure not in ("order", "reduction", RIGHT)):
            title = {
                "rate": f"Marks per 1,000 {result.per}",
                "share": "Share of answers with a mark",
                "reading": "Readings",
            }.get(check.scale)
            if title:
                plots[title, check.scale].append(_dot(result, check))
    blocks = [
        DotPlot(title, seen, scale == "share")
        for (title, scale), rows in plots.items()
        if (seen := [dot for dot in rows if dot.estimate.value])
    ]
    intro = (
        "Bars are the intervals that the verdicts rest on. Greedy decoding is judged as measured."
    )
    return Section("Rates against bounds", blocks, intro)


def _dot(result: Result, check: Check) -> Dot:
    ticks: list[tuple[Kind, float]] = [
        ("bound", end) for end in (check.min, check.max) if end is not None
    ]
    rises = result.baseline.rises if result.baseline else []
    same = [r for r in rises if wording.rise_measure(r) == check.measure.removeprefix("expected ")]
    ticks += [("baseline", rise.before) for rise in same]
    broken = not check.holds or any(rise.real for rise in same)
    tone: Tone = "bad" if broken else "good" if check.settled else "unsure"
    interval = "" if check.low == check.high else f" ({wording.interval(check)})"
    label = verdicts.name(result)
    if len(result.checks) > 1:
        label = f"{label}: {check.measure}"
    estimate = Estimate(check.estimate, check.low, check.high)
    return Dot(label, estimate, wording.estimate(check) + interval, tone, ticks)


def categories_section(results: list[Result]) -> Section:
    """The profile with the widest range stands open, sampled if there is one."""
    profiled = [result for result in results if any(len(g.categories) > 1 for g in result.groups)]
    profiled = [result for result in profiled if result.groups[0].marks]
    profiled.sort(key=lambda result: (result.greedy, -_range(result)))
    profiles = list(map(_profile, profiled))
    blocks = profiles[:1]
    if profiles[1:]:
        blocks.append(Folded(f"Other profiles ({len(profiles) - 1})", profiles[1:]))
    blocks += _cliffs([r for r in results if r.assertion == "cliff" and r.checks and r.has_marks])
    intro = "Bars are 95% intervals. Greedy decoding has none."
    return Section("Categories and the cliff", blocks, intro)


def _range(result: Result) -> float:
    rates = [rate for rate, *_ in result.groups[0].categories.values()]
    return max(rates) - min(rates)


def _profile(result: Result) -> Block:
    title = f"{verdicts.name(result)}: {result.marker} per 1,000 {result.per}, by category"
    rates = {name: Estimate(*rate) for name, rate in result.groups[0].categories.items()}
    dots = [Dot(name, rate, spread(rate)) for name, rate in rates.items()]
    dots.sort(key=lambda dot: -dot.estimate.value)
    return DotPlot(title, dots)


def _cliffs(results: list[Result]) -> Iterator[Block]:
    for marker, per in dict.fromkeys((result.marker, result.per) for result in results):
        alike = [result for result in results if (result.marker, result.per) == (marker, per)]
        rows = [row for result in alike for row in _cliff_rows(result)]
        if (marker, per) == ("em_dash", "chars"):
            rows.append("Qwen3-8B, published")
            rows += [
                Dot(n, Estimate.exact(r), f"{r:.2f}", "published")
                for n, r in published.CLIFF.items()
            ]
        yield DotPlot(f"Cliff tests: {marker} per 1,000 {per}", rows)


def _cliff_rows(result: Result) -> Iterator[Dot | str]:
    ratios = [c for c in result.checks if c.scale != "rate"]
    found = "".join(f"; {c.measure} {wording.estimate(c)}, {wording.bound(c)}" for c in ratios)
    yield f"{verdicts.name(result)}: {verdicts.outcome(result)}{found}"
    for group in result.groups:
        if group.rate:
            tone = verdicts.tone(result) if group.figures else "muted"
            yield Dot(group.name, group.rate, spread(group.rate), tone)
