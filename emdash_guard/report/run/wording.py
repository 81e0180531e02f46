"""How a test's figures, verdict and failure are worded, in every report."""

import math

from emdash_guard.gate.result import Check, Example, Flipped, GroupSummary, Result, Rise, Scale
from emdash_guard.report.blocks import Passage, counted, printable
from emdash_guard.stats.verdicts import Bound

_UNITS = {"share": (100, "%"), "ratio": (1, "x")}
BROKEN = "The model looks broken"
_MUCH = 0.1
_WORDS_SHOWN = 12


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
    return telling_figure(check)


def brief_figure(value: float, scale: Scale) -> str:
    """For a sentence."""
    return f"{value:.0%}" if scale == "share" and 0.02 < abs(value) < 0.99 else figure(value, scale)


def telling_figure(check: Check, *, brief: bool = False) -> str:
    """With as many digits as it takes to show on which side of its bound a failure lies."""
    first = (brief_figure if brief else figure)(check.estimate, check.scale)
    if check.holds or not math.isfinite(check.estimate):
        return first
    factor, suffix = _UNITS.get(check.scale, (1, ""))
    longer = (f"{check.estimate * factor:.{digits}f}{suffix}" for digits in range(1, 12))
    bound = Bound(check.min, check.max)
    breaking = (t for t in (first, *longer) if not bound.allows(float(t.rstrip("%x")) / factor))
    return next(breaking, first)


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
    ends = (("min", check.min), ("max", check.max))
    return ", ".join(
        f"{key} {bound_figure(end, check.scale)}" for key, end in ends if end is not None
    )


def bound_figure(value: float, scale: Scale) -> str:
    factor, suffix = _UNITS.get(scale, (1, ""))
    return f"{value * factor:.10g}{suffix}"


def measure(result: Result, check: Check) -> str:
    unit = f" per 1,000 {result.per}" if check.scale == "rate" else ""
    return f"{result.marker} {check.measure}{unit}".lstrip()


def short_measure(result: Result, check: Check) -> str:
    """For a table, where a rate is per 1,000 characters unless marked."""
    unit = f"/{result.per}" if check.scale == "rate" and result.per != "chars" else ""
    return f"{result.marker} {check.measure}{unit}".lstrip()


def verdict(result: Result) -> str:
    beyond_doubt = result.settled or (result.baseline and not result.baseline.holds)
    return ("pass" if result.passed else "FAIL") + ("" if beyond_doubt else "?")


def caveats(result: Result) -> dict[str, str]:
    """The caveats to read with a verdict. Each name has a phrase with this test's figure."""
    groups, found = result.groups, {}
    if result.reasoning_off:
        found["reasoning off"] = "reasoning off"
    if cut := sum(group.truncated for group in groups):
        found["answers cut short"] = f"{cut:,} cut short"
    if (left_out := max((group.left_out for group in groups), default=0)) >= _MUCH:
        found["text not counted"] = f"{left_out:.0%} of the text not counted"
    if unanswered := sum(group.unanswered for group in groups):
        rules = dict.fromkeys(aside.rule for group in groups for aside in group.set_aside)
        found["responses excluded"] = (
            f"{unanswered:,} excluded{': ' * bool(rules)}{'/'.join(rules)}"
        )
    return found


def check_sentence(result: Result, check: Check) -> str:
    if check.waived:
        return f"{measure(result, check)} {check.note}"
    spread = "as measured" if check.low == check.high else f"interval {interval(check)}"
    standing = "within" if check.holds else "breaks"
    doubt = "" if check.settled else ", unsettled"
    subject = "the share of " * (result.assertion == "answers") + measure(result, check)
    return f"{subject} is {estimate(check)} ({spread}): {standing} the bound, {bound(check)}{doubt}"


def rise_measure(rise: Rise) -> str:
    what = "peak dial" if rise.scale == "reading" else rise.scale
    return what if rise.group == "all" else f"{rise.group} {what}"


def level(rise: Rise, value: float) -> str:
    """A figure, with how many times the baseline's it is."""
    times = f" ({figure(value / rise.before, 'ratio')})" if rise.before else ""
    return figure(value, rise.scale) + times


def visible(rise: Rise) -> str:
    return "no rise" if math.isinf(rise.visible) else level(rise, rise.visible)


def could_miss_doubling(result: Result) -> bool:
    against = result.baseline
    is_of_habit = result.assertion not in ("answers", "separation")
    return is_of_habit and against is not None and against.could_miss_doubling


def _what_rose(result: Result, rise: Rise) -> str:
    return "the share of wrong answers" if result.assertion == "answers" else rise_measure(rise)


def rise_summary(result: Result, rise: Rise) -> str:
    """For a table, under the test's own figures."""
    if rise.flips:
        return _flips_summary(rise, rise.flips)
    before, after = figure(rise.before, rise.scale), figure(rise.after, rise.scale)
    what = _what_rose(result, rise)
    if rise.real:
        return f"{what} ROSE since the baseline, from {before} to {after}"
    if before == after:
        change = f"{what} is {after}, as in the baseline"
    elif rise.after < rise.before:
        change = f"{what} is down from {before} to {after}"
    else:
        change = f"{what} is up from {before} to {after}, which chance or the tolerance covers"
    is_in_doubt = rise.could_miss_doubling and rise.after > rise.before / 2
    return f"{change}. There are too few marks to rule out a doubling" if is_in_doubt else change


def flipped(flips: Flipped) -> str:
    if not (flips.lost or flips.gained):
        return "no question lost or gained"
    lost, gained = counted(flips.lost, "question"), f"{flips.gained:,}"
    if flips.several_samples:
        return f"{lost} right less often and {gained} more often"
    return f"{lost} lost and {gained} gained"


def _flips_summary(rise: Rise, flips: Flipped) -> str:
    before, after = figure(1 - rise.before, "share"), figure(1 - rise.after, "share")
    change = f"{'FELL since the baseline,' if rise.real else 'went'} from {before} to {after}"
    change = f"stayed at {after}" if before == after and not rise.real else change
    bound = f"; any loss is at most {math.ceil(1000 * max(flips.loss.high, 0)) / 10} points"
    return f"right answers {change}, with {flipped(flips)}{bound * (not rise.real)}"


def _flips_sentence(rise: Rise, flips: Flipped) -> str:
    change, p = _flips_summary(rise, flips), f"p = {max(rise.p, 1e-12):.2g}"
    if rise.real:
        return f"{change}: a real loss ({p}, against {rise.alpha:.2g} after correction)"
    if rise.p <= rise.alpha:
        return f"{change}, and the loss is too small to fail the test"
    return f"{change}, and none was shown{' beyond the tolerance' * bool(rise.tolerance)}"


def baseline_sentences(result: Result) -> list[str]:
    if result.baseline is None:
        return []
    if result.baseline.obstacle:
        return [f"Not comparable with the baseline: {result.baseline.obstacle}."]
    return [_rise_sentence(result, rise) for rise in result.baseline.rises]


def _rise_sentence(result: Result, rise: Rise) -> str:
    if rise.flips:
        return _flips_sentence(rise, rise.flips)
    unit = f" per 1,000 {result.per}" if rise.scale == "rate" else ""
    change = (
        f"{result.marker} {_what_rose(result, rise)}{unit} went from the baseline's "
        f"{figure(rise.before, rise.scale)} to {level(rise, rise.after)}"
    ).lstrip()
    tolerance = f"beyond the tolerance of {rise.tolerance * 100:g}%"
    if rise.real:
        p = f"p = {max(rise.p, 1e-300):.2g}, against {rise.alpha:.2g} after correction"
        return f"{change}: a real rise {tolerance} ({p})"
    if rise.rules_out_doubling:
        return f"{change}: no rise was shown {tolerance}, and it has not doubled"
    if math.isinf(rise.visible):
        return f"{change}: there are too few answers to show any rise, so add prompts or samples"
    return (
        f"{change}: no rise was shown {tolerance}, but one to under {visible(rise)} could be missed"
    )


def group_sentence(result: Result, group: GroupSummary) -> str:
    parts = [
        f"{group.marks:,} {result.marker} in {group.size:,} {result.per}"
        if group.right is None
        else f"{group.right:,} right",
        f"{group.answers:,} answers to {group.prompts:,} prompts",
    ]
    if group.expected is not None and group.size:
        rate = figure(1000 * group.expected / group.size, "rate")
        parts.append(f"expected from the logits: {rate} per 1,000")
    if group.truncated:
        parts.append(f"{group.truncated:,} cut at max_tokens")
    if group.left_out >= _MUCH:
        parts.append(f"{group.left_out:.0%} of the text not counted, as code or links")
    parts += [
        f"{aside.count:,} excluded as {aside.rule}" + f" ({aside.example!r})" * bool(aside.example)
        for aside in group.set_aside
    ]
    if group.unanswered and not group.set_aside:
        parts.append(f"{group.unanswered:,} excluded for holding no answer")
    return "; ".join(parts)


def breakdowns(group: GroupSummary) -> list[str]:
    """Which words of a list the marks were, and the marks that may stand in for them."""
    words = dict(list(group.words.items())[:_WORDS_SHOWN])
    if rest := sum(group.words.values()) - sum(words.values()):
        words["others"] = rest
    return [
        f"{title}: {', '.join(f'{name} {count:,}' for name, count in counts.items())}"
        for title, counts in (("by word", words), ("substitutes", group.substitutes))
        if counts and group.answers
    ]


# A failed test, explained. Plain text, since it also goes into JUnit XML and CI logs.


def reasons(result: Result) -> list[str]:
    """The verdict in sentences, with what broke first."""
    broken_first = sorted(result.checks, key=lambda check: (check.holds, check.settled))
    own = [check_sentence(result, check) for check in broken_first]
    own = result.notes + own if result.no_evidence else own + result.notes
    against = baseline_sentences(result)
    if result.looks_broken:
        return [f"{BROKEN}: it gets too few easy questions right.", *own, *against]
    return against + own if result.baseline and not result.baseline.holds else own + against


def explain(result: Result) -> str:
    lines = [*reasons(result), ""]
    for group in result.groups:
        told = f" ({group.instruction!r})" if group.instruction else ""
        lines.append(f"{group.name}{told}: {group_sentence(result, group)}")
        lines += [f"  {line}" for line in breakdowns(group)]
    # An example with no mark explains nothing, unless the test judges a reading.
    by_reading = result.assertion == "dial" or any("expected" in c.measure for c in result.checks)
    worst = [example for example in result.worst if example.spans or by_reading]
    if wrong := [example for example in result.worst if example.expected]:
        lines += ["", "Some wrong answers:"]
        lines += [line for example in wrong for line in _lines(example)]
    if worst:
        lines += ["", "Worst responses, with marks in >>> <<<:"]
    lines += [line for example in worst for line in _lines(example)]
    return "\n".join(map(printable, lines))


def _lines(example: Example) -> list[str]:
    passage = Passage("", example.prompt, example.answer, example.spans)
    text = "".join(f">>>{text}<<<" if marked else text for text, marked in passage.excerpt())
    if example.expected:
        expected = f"    expected: {example.expected}"
        return [f"  prompt: {passage.brief_prompt}", expected, f"    reply: {text or '(blank)'}"]
    return [f"  prompt: {passage.brief_prompt}", f"    ({len(example.spans)}) {text}"]
