"""A failed test, explained. Plain text, since it also goes into JUnit XML and CI logs."""

from emdash_guard.gate.result import Example, Result
from emdash_guard.report import wording
from emdash_guard.report.safe_text import printable

_CONTEXT = 70
_MARKS_SHOWN = 4
_PROMPT_SHOWN = 160


def reasons(result: Result) -> list[str]:
    """The verdict in sentences, with what broke first."""
    broken_first = sorted(result.checks, key=lambda check: (check.holds, check.settled))
    own = [wording.check_sentence(result, check) for check in broken_first]
    own = result.notes + own if result.no_evidence else own + result.notes
    against = wording.baseline_sentences(result)
    return against + own if result.baseline and not result.baseline.holds else own + against


def explain(result: Result) -> str:
    lines = [*reasons(result), ""]
    for group in result.groups:
        told = f" ({group.instruction!r})" if group.instruction else ""
        lines.append(f"{group.name}{told}: {wording.group_sentence(result, group)}")
        lines += [f"  {line}" for line in wording.breakdowns(group)]
    # The answer that stands for an unmarked group explains nothing, unless a reading is judged.
    by_reading = result.assertion == "dial" or any("expected" in c.measure for c in result.checks)
    worst = [example for example in result.worst if example.spans or by_reading]
    if worst:
        lines += ["", "Worst responses, with marks in >>> <<<:"]
    for example in worst:
        lines.append(f"  prompt: {shorten(example.prompt)}")
        lines.append(f"    ({len(example.spans)}) {highlighted(example)}")
    return "\n".join(map(printable, lines))


def shorten(prompt: str) -> str:
    line = " ".join(prompt.split())
    return line[:_PROMPT_SHOWN] + "..." * (len(line) > _PROMPT_SHOWN)


def highlighted(example: Example) -> str:
    """The first few marks, each with the text around it, on one line."""
    text, spans = example.answer, example.spans[:_MARKS_SHOWN]
    pieces, position = [], 0
    for start, end in spans:
        before = text[position:start]
        if len(before) > 2 * _CONTEXT:
            before = f"{before[:_CONTEXT] if position else ''} ... {before[-_CONTEXT:]}"
        pieces += [before, f">>>{text[start:end]}<<<"]
        position = end
    unshown = example.spans[_MARKS_SHOWN:]
    stop = min([position + _CONTEXT, *(start for start, _ in unshown)])
    pieces.append(text[position:stop] + " ..." * (stop < len(text)))
    return " ".join("".join(pieces).split())
