"""A failed test, explained. Plain text, since it also goes into JUnit XML and CI logs."""

from emdash_guard.gate.result import Example, Result
from emdash_guard.report.blocks import Passage
from emdash_guard.report.run import wording
from emdash_guard.report.safe_text import printable


def reasons(result: Result) -> list[str]:
    """The verdict in sentences, with what broke first."""
    broken_first = sorted(result.checks, key=lambda check: (check.holds, check.settled))
    own = [wording.check_sentence(result, check) for check in broken_first]
    own = result.notes + own if result.no_evidence else own + result.notes
    against = wording.baseline_sentences(result)
    if result.looks_broken:
        return [f"{wording.BROKEN}: it gets too few easy questions right.", *own, *against]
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
