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
    Table,
    Text,
    Tone,
    spread,
)
from emdash_guard.report.run import verdicts, wording
from emdash_guard.stats.intervals import Estimate

# Figures that two studies report for known models. None was measured with this tool.

CAVEAT = (
    "Published figures come from two outside studies, one of the em dash's neurons and one of "
    "stylometry before and after instruction tuning. They used other prompts, and were not "
    "measured with this tool: compare loosely."
)

PROMPT_SETS = ("general", "dash-prone", "conversational")
EM_DASHES = {
    "gpt-oss-20b": ((1.45, 0.31), (2.52, 0.237), (2.36, 0.472)),
    "Qwen3-8B": ((0.71, 0.137), (1.78, 0.153), (2.99, 0.467)),
    "Phi-4": ((0.13, 0.043), (0.17, 0.02), (0.53, 0.144)),
    "R1-0528-Qwen3-8B": ((0.10, 0.034), (0.08, 0.027), (0.09, 0.067)),
    "Qwen3-8B-Base": ((0.06, 0.013), (0.24, 0.027), (0.12, 0.022)),
    "Llama-3.1-8B-Instruct": ((0.0, 0.0), (0.0, 0.0), (0.0, 0.0)),
}
"""For each prompt set: the rate per 1,000 characters, and the share of responses with one."""

ESSAY_MODELS = ("Llama 3 8B", "Qwen3-8B", "Gemma 3 27B")
ESSAYS = {
    "dash": (0.0, 4.3, 6.4),
    "colon": (1.2, 0.5, 5.8),
    "semicolon": (0.3, 0.2, 2.0),
    "bullet": (0.0, 3.9, 0.0),
    "heading": (0.0, 0.0, 4.9),
    "bold": (0.0, 5.6, 1.3),
}
"""Per 1,000 words of the instruction-tuned models' English essays, counted literally."""

CLIFF = {"punchy": 6.26, "plain": 0.0}
"""Qwen3-8B's em dashes per 1,000 characters on matched briefs."""

LADDER = (
    "Published, for Qwen3-8B: a prohibition removes 80% of em dashes, asking for plain prose "
    "removes all, merely mentioning the mark triples them, and neutral suffixes change nothing."
)
PRIMING = (
    "Published, for five models: naming the em dash without showing it raises the rate most, "
    "and naming the semicolon mostly lowers it."
)


# This run's figures beside those published for known models.


def published_section(results: list[Result]) -> Section:
    """Only tests that ask their prompts plainly measure what the studies did."""
    plain = [
        result
        for result in results
        if result.assertion in ("rate", "share") and result.conditions.get("format") == "chat"
        if result.checks and result.has_marks
    ]
    blocks = [*_em_dashes(plain), *_essays(plain)]
    return Section("Beside published figures", blocks, CAVEAT)


def _em_dashes(results: list[Result]) -> Iterator[Block]:
    own = [r for r in results if (r.marker, r.per) == ("em_dash", "chars")]
    rows: list[Dot | str] = []
    for index, prompt_set in enumerate(PROMPT_SETS):
        # Users' own prompts stand beside the general ones.
        here = [r for r in own if _known_set(r) == prompt_set]
        if here:
            rows += [f"{prompt_set.capitalize()} prompts", *_own_dots(here)]
            for model, figures in EM_DASHES.items():
                rate, share = figures[index]
                text = f"{rate:.2f}, in {share:.1%} of answers"
                rows.append(Dot(f"{model}, published", Estimate.exact(rate), text, "published"))
    if rows:
        yield DotPlot("Em dashes per 1,000 characters", rows)


def _known_set(result: Result) -> str:
    known = PROMPT_SETS
    return result.prompt_set if result.prompt_set in known else known[0]


def _own_dots(results: list[Result]) -> list[Dot]:
    """A rate test and a share test of the same answers make one row."""
    dots: dict[tuple[str | None, str], Dot] = {}
    for result in results:
        if rate := result.groups[0].rate:
            dot = Dot(f"This run: {verdicts.name(result)}", rate, spread(rate))
            dots.setdefault((result.conditions.get("prompts"), result.decoding), dot)
    return list(dots.values())


def _essays(results: list[Result]) -> Iterator[Block]:
    rows: list[list[str | Text]] = []
    for result in results:
        # The study counts em and en dashes together.
        marker = "dash" if result.marker == "any_dash" else result.marker
        rate = result.groups[0].rate
        if rate and result.per == "words" and marker in ESSAYS:
            theirs = [Text(f"{figure:.1f}", "published") for figure in ESSAYS[marker]]
            rows.append([verdicts.name(result), marker, spread(rate), *theirs])
    if rows:
        headings = [
            "test",
            "marker",
            "this run",
            *(f"{m}, published" for m in ESSAY_MODELS),
        ]
        yield Table(headings, rows, words=2, title="Marks per 1,000 words, against English essays")


# A run's rates against their bounds and baseline, and by category.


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
            rows += [Dot(n, Estimate.exact(r), f"{r:.2f}", "published") for n, r in CLIFF.items()]
        yield DotPlot(f"Cliff tests: {marker} per 1,000 {per}", rows)


def _cliff_rows(result: Result) -> Iterator[Dot | str]:
    ratios = [c for c in result.checks if c.scale != "rate"]
    found = "".join(f"; {c.measure} {wording.estimate(c)}, {wording.bound(c)}" for c in ratios)
    yield f"{verdicts.name(result)}: {verdicts.outcome(result)}{found}"
    for group in result.groups:
        if group.rate:
            tone = verdicts.tone(result) if group.figures else "muted"
            yield Dot(group.name, group.rate, spread(group.rate), tone)


# What instructions did: the ladder, and the square of mere mentions.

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
        blocks.append(Text(LADDER, "published"))
    intro = "The same prompts under each instruction, from the fewest marks up. 95% intervals."
    return Section("Instruction ladder", blocks, intro)


def priming_section(results: list[Result]) -> Section:
    squares = [square for alike in _on_the_same_prompts(results) for square in _squares(alike)]
    blocks: list[Block] = list(map(_grid, squares))
    if blocks:
        blocks.append(Text(PRIMING, "published"))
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
