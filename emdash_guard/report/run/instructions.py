"""What instructions did: the ladder, and the square of mere mentions."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from emdash_guard.gate.result import Result
from emdash_guard.report.blocks import (
    Block,
    Dot,
    DotPlot,
    Grid,
    Kind,
    Section,
    Shade,
    Text,
    spread,
)
from emdash_guard.report.run import published, verdicts, wording

_CHARACTERS = {"em dash": "—", "en dash": "–", "semicolon": ";", "colon": ":", "comma": ","}
_MENTION = re.compile(
    rf"\b({'|'.join(_CHARACTERS).replace(' ', '[ -]')})(?:e?s)?\b( ?[(\"'“][—–;:,][)\"'”]| [—–])?",
    re.IGNORECASE,
)
_FULL_SHADE = 3
"""The ratio at which a cell of the square is darkest."""

Square = dict[tuple[str, bool], Result]
"""By the mark that is named, and whether its character is shown."""


def ladder_section(results: list[Result]) -> Section:
    blocks: list[Block] = []
    for alike in _on_the_same_prompts(results):
        primed = [result for square in _squares(alike) for result in square.values()]
        if rungs := [result for result in alike if not any(result is each for each in primed)]:
            blocks.append(_ladder(rungs))
    if blocks:
        blocks.append(Text(published.LADDER, "published"))
    intro = "The same prompts under each instruction, from the fewest marks up. 95% intervals."
    return Section("Instruction ladder", blocks, intro)


def priming_section(results: list[Result]) -> Section:
    squares = [square for alike in _on_the_same_prompts(results) for square in _squares(alike)]
    blocks: list[Block] = list(map(_grid, squares))
    if blocks:
        blocks.append(Text(published.PRIMING, "published"))
    intro = "One sentence names a mark, with or without its character, and asks for nothing."
    return Section("Priming square", blocks, intro)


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
