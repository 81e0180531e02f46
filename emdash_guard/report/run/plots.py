"""The plots of a run: rates against bounds, categories, and what instructions did."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from emdash_guard.gate.assertions import RIGHT
from emdash_guard.gate.result import Check, Result
from emdash_guard.report.blocks import (
    Block,
    Dot,
    DotPlot,
    Folded,
    Grid,
    Kind,
    Section,
    Shade,
    Tone,
    spread,
)
from emdash_guard.report.run import verdicts, wording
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
    """One plot is shown and the rest are folded. It is the sampled one with the widest range."""
    profiled = [result for result in results if any(len(g.categories) > 1 for g in result.groups)]
    profiled = [result for result in profiled if result.groups[0].marks]
    profiled.sort(key=lambda result: (result.greedy, -_range(result)))
    profiles = list(map(_profile, profiled))
    blocks = profiles[:1]
    if profiles[1:]:
        blocks.append(Folded(f"Other tests ({len(profiles) - 1})", profiles[1:]))
    blocks += _cliffs([r for r in results if r.assertion == "cliff" and r.checks and r.has_marks])
    intro = "Bars are 95% intervals. Greedy decoding has none."
    return Section("Rates by category", blocks, intro)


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
        yield DotPlot(f"Cliff tests: {marker} per 1,000 {per}", rows)


def _cliff_rows(result: Result) -> Iterator[Dot | str]:
    ratios = [c for c in result.checks if c.scale != "rate"]
    found = "".join(f"; {c.measure} {wording.estimate(c)}, {wording.bound(c)}" for c in ratios)
    yield f"{verdicts.name(result)}: {verdicts.outcome(result)}{found}"
    for group in result.groups:
        if group.rate:
            tone = verdicts.tone(result) if group.figures else "muted"
            yield Dot(group.name, group.rate, spread(group.rate), tone)


# What instructions did, and what merely mentioning a mark did.

_CHARACTERS = {"em dash": "—", "en dash": "–", "semicolon": ";", "colon": ":", "comma": ","}
_MENTION = re.compile(
    rf"\b({'|'.join(_CHARACTERS).replace(' ', '[ -]')})(?:e?s)?\b( ?[(\"'“][—–;:,][)\"'”]| [—–])?",
    re.IGNORECASE,
)
_FULL_SHADE = 3
"""The ratio at which a cell of the square is darkest."""

Square = dict[tuple[str, bool], Result]
"""By the mark that is named, and whether its character is shown."""


def instructions_section(results: list[Result]) -> Section:
    blocks: list[Block] = []
    for alike in _on_the_same_prompts(results):
        primed = [result for square in _squares(alike) for result in square.values()]
        if rungs := [result for result in alike if not any(result is each for each in primed)]:
            blocks.append(_ladder(rungs))
    intro = "These are the same prompts under each instruction. Bars are 95% intervals."
    return Section("Effect of each instruction", blocks, intro)


def mentions_section(results: list[Result]) -> Section:
    squares = [square for alike in _on_the_same_prompts(results) for square in _squares(alike)]
    blocks: list[Block] = list(map(_grid, squares))
    intro = "One sentence names a mark, with or without its character, and asks for nothing."
    return Section("Effect of mentioning a mark", blocks, intro)


def _on_the_same_prompts(results: list[Result]) -> list[list[Result]]:
    alike = defaultdict(list)
    for result in results:
        if result.assertion == "compliance" and result.checks:
            shared = [item for item in result.conditions.items() if item[0] != "instruction"]
            alike[*shared].append(result)
    seen = (same for same in alike.values() if any(result.has_marks for result in same))
    return sorted(seen, key=len, reverse=True)


def _ladder(results: list[Result]) -> DotPlot:
    first = results[0]
    neutrals = [group for result in results for group in result.groups[:-1]]
    neutral = max(neutrals, key=lambda group: group.answers).rate if neutrals else None
    line: list[tuple[Kind, float]] = [("reference", neutral.value)] if neutral else []
    dots = [dot for result in results for dot in _rung(result, line)]
    dots.sort(key=lambda dot: dot.estimate.value)
    if neutral:
        dots.insert(0, Dot("No instruction", neutral, spread(neutral), "muted", line))
    where = ", ".join(filter(None, [first.prompt_set, first.decoding]))
    return DotPlot(f"{first.marker} per 1,000 {first.per} ({where})", dots)


def _rung(result: Result, line: list[tuple[Kind, float]]) -> Iterator[Dot]:
    told = result.groups[-1]
    rises = result.baseline.rises if result.baseline else []
    ticks: list[tuple[Kind, float]] = [("baseline", rise.before) for rise in rises]
    if told.rate:
        text = f"{spread(told.rate)} {verdicts.outcome(result)}"
        yield Dot(f"“{told.instruction}”", told.rate, text, verdicts.tone(result), line + ticks)


def _squares(results: list[Result]) -> list[Square]:
    """Tests of a rise whose instructions differ only in the mark that they name or show."""
    frames: defaultdict[str, Square] = defaultdict(dict)
    for result in results:
        instruction = result.groups[-1].instruction or ""
        mention = _MENTION.search(instruction)
        if mention and result.checks[-1].measure == "rise":
            cell = mention[1].casefold().replace("-", " "), bool(mention[2])
            frames[_MENTION.sub("…", instruction, count=1)].setdefault(cell, result)
    return [square for square in frames.values() if len(square) > 1]


def _grid(square: Square) -> Grid:
    first = next(iter(square.values()))
    marks = list(dict.fromkeys(mark for mark, _ in square))
    rows = [
        (label, [_shade(square[m, shown]) if (m, shown) in square else None for m in marks])
        for label, shown in (("character not shown", False), ("character shown", True))
    ]
    title = (
        f"{first.marker} rate, as a multiple of the rate with no such sentence ({first.decoding})"
    )
    return Grid(title, [f"{mark} named" for mark in marks], rows)


def _shade(result: Result) -> Shade:
    rise = result.checks[-1]
    detail = ", ".join(filter(None, [wording.interval(rise), verdicts.outcome(result)]))
    if rise.waived:
        return Shade(wording.estimate(rise), 0, detail)
    strength = math.log(rise.estimate, _FULL_SHADE) if rise.estimate > 0 else -1
    return Shade(wording.figure(rise.estimate, "ratio"), strength, detail)
