"""How a run's model was steered or edited, and its before-and-after summary against a baseline."""

import json
import shlex
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from emdash_guard.backends.vllm.steering import CIRCUIT_KEY, GUARD_KEY
from emdash_guard.config.markers import read_markers
from emdash_guard.gate.changes import Change, Changes
from emdash_guard.gate.result import Example, Result
from emdash_guard.gate.run_folder import BaselineUsed, Run
from emdash_guard.markers.built_in import with_built_in
from emdash_guard.markers.document import Document
from emdash_guard.records.json_formats import read_json_lines
from emdash_guard.records.responses import RESPONSES_FILE, run_markers
from emdash_guard.report.blocks import (
    Block,
    Command,
    Passage,
    Point,
    Points,
    SideBySide,
    Text,
    counted,
)
from emdash_guard.report.differences import side_by_side
from emdash_guard.report.run import verdicts, wording
from emdash_guard.report.run.findings import findings_section, worst_example
from emdash_guard.report.summary import (
    Summary,
    at_most,
    from_to,
    habit_names,
    has_fallen,
    label_of,
    largest_loss,
    level,
    listed,
    percent,
    unit_of,
)

_Side = Run | BaselineUsed
_LOCAL = ("transformers", "vllm")
_PAIRS, _PROMPTS_SEARCHED = 3, 500
_MANY_CUT = 0.25


# Naming the edit.


def model_and_steering(side: _Side, *, as_title: bool = False) -> str:
    is_adapter = side.backend.get("adapter") and not as_title
    model = f"the adapter {side.model}" if is_adapter else side.model
    return f"{model}, with {listed(steering)}" if (steering := _steering(side)) else model


def steering_notes(run: Run) -> list[Text]:
    """For a run that has no summary, which would name its steering."""
    if not (steering := _steering(run)):
        return []
    hint = " To see what that changed, give an unsteered run as --emdash-baseline."
    return [Text(f"This run was steered with {listed(steering)}.{hint * (not run.baseline)}")]


def is_edited(run: Run) -> bool:
    """Whether the model is steered, or is known to differ from its baseline's."""
    if (before := run.baseline) is None:
        return False
    return bool(_steering(run) or _steering(before)) or _has_other_weights(run, before)


def _has_other_weights(run: Run, before: BaselineUsed) -> bool:
    differ = (before.backend.get(k) != run.backend.get(k) for k in ("fingerprint", "endpoint"))
    return before.model != run.model or any(differ)


def _typed(side: _Side, option: str) -> list[str]:
    flag = f"--emdash-{option}="
    return [word.removeprefix(flag) for word in side.model_options if word.startswith(flag)]


def _steering(side: _Side) -> list[str]:
    """A server applies its own steering to a request that asks for none."""
    backend = side.backend
    asked, status = backend.get("steering_asked") or {}, backend.get("server_status") or {}
    parts = []
    strength = asked.get(CIRCUIT_KEY, 1) if status.get("circuit") else 0
    if file := _circuit_file(side):
        parts.append(f"the circuit {file}")
    elif backend.get("circuit"):
        parts.append("a circuit whose file name was not recorded")
    elif strength:
        parts.append("the server's circuit" + f" at strength {strength:g}" * (strength != 1))
    guard = asked.get(GUARD_KEY) or backend.get("guard") or _field(status, "guard", "default")
    if guard not in (None, "off"):
        parts.append(f"the guard on dashes ({guard})")
    words = [f'"{each}"' for each in _typed(side, "words")]
    words += _typed(side, "marker") or _typed(side, "markers")
    if not words and asked.get(GUARD_KEY) != "off":
        words = _field(status, "words", "markers") or []
    if words or backend.get("words"):
        parts.append(f"the guard on {listed(words) or 'a list of words'}")
    return parts


def _field(status: dict[str, Any], section: str, key: str) -> Any:
    part = status.get(section)
    return part.get(key) if isinstance(part, dict) else None


def _circuit_file(side: _Side) -> str | None:
    """For a server, --emdash-circuit may give on, off or a strength instead."""
    files = (
        word
        for word in _typed(side, "circuit")
        if word.casefold() not in ("on", "off") and word.strip("-.0123456789")
    )
    return next(files, None)


# The summary.


def run_summary(run: Run) -> Summary | None:
    """None unless an edited model was compared with its baseline."""
    before = run.baseline
    compared = [r for r in run.results.values() if r.baseline and r.baseline.rises]
    if not (before and before.changes and compared and run.finished and is_edited(run)):
        return None
    changes = before.changes
    habits = sorted(changes.habits, key=lambda habit: -habit.marks[1] / habit.answers[1])
    worst = worst_example(run)
    shown = [block.first.prompt for block in worst if isinstance(block, SideBySide)]
    pairs = [
        side_by_side(_passage("before", old), _passage("after", new))
        for old, new in changes.examples
        if new.prompt not in shown
    ]
    chosen = "These were not chosen for how well the edit did."
    if worst:
        chosen = "The first is the worst answer of a failed test."
    elif not pairs:
        chosen = "There are none to show. They need the whole folders of both runs."
    return Summary(
        verdict=verdicts.headline(run),
        before=f"{model_and_steering(before)} (the run of {before.started:%Y-%m-%d})",
        after=model_and_steering(run),
        changes=habits,
        price=_price(run, habits),
        warnings=[],
        terms=[],
        reasons=[findings_section(run, with_example=False)],
        cost=[
            Points([*_right_answers(compared), *_risen(compared, habits), *_writing(changes)]),
            *(Text(sentence) for sentence in before.new_habits),
            *_divergence(run, before),
        ],
        left=[
            *_not_compared(len(run.results) + len(run.errors) - len(compared)),
            *_left(run, habits),
        ],
        plotted=sorted(habits, key=lambda habit: -sum(habit.marks)),
        examples=[*worst, *pairs],
        examples_note=chosen,
    )


def _has_risen(result: Result) -> bool:
    return bool(result.baseline and any(rise.real for rise in result.baseline.rises))


def _counts_marks(result: Result) -> bool:
    return result.assertion not in ("answers", "dial", "separation")


def _price(run: Run, habits: Sequence[Change]) -> str:
    results = run.results.values()
    risen = [result for result in results if _has_risen(result)]
    names = [habit_names(result.marker)[1] for result in risen if _counts_marks(result)]
    harms = {
        "looks broken": any(result.looks_broken for result in results),
        "gets fewer answers right": any(result.assertion == "answers" for result in risen),
        f"writes more {listed(list(dict.fromkeys(names)))}": bool(names),
    }
    if not any(harms.values()):
        return ""
    joint = "but" if any(map(has_fallen, habits)) else "and"
    return f"{joint} the model {listed([what for what, is_so in harms.items() if is_so])}"


def _right_answers(compared: Sequence[Result]) -> list[Point]:
    points = []
    for result in (result for result in compared if result.assertion == "answers"):
        assert result.baseline
        for rise in result.baseline.rises:
            text = f"{percent(1 - rise.before)} before and {percent(1 - rise.after)} after"
            if flips := rise.flips:
                text += f", with {wording.flipped(flips)}. The true loss could be up to "
                text += f"{largest_loss(flips.loss)} questions"
            label = f"Right answers, {verdicts.name(result)}" + " (failed)" * (not result.passed)
            points.append(Point(label, f"{text}.", "plain" if result.passed else "bad"))
    untested = "not compared. Add a test of them to both runs, such as suites/sanity.suite.yaml."
    return at_most(points) or [Point("Right answers", untested, "unsure")]


def _risen(compared: Sequence[Result], habits: Sequence[Change]) -> list[Point]:
    of_habits = list(filter(_counts_marks, compared))
    points = {}
    for habit in habits:
        if habit.fall and habit.fall.high < 0:
            text = f"up {from_to(habit)}, which fails no test against the baseline."
            points[habit.marker] = Point(label_of(habit), text, "unsure")
    for result in filter(_has_risen, of_habits):
        assert result.baseline
        rise = next(rise for rise in result.baseline.rises if rise.real)
        before, after = (wording.brief_figure(x, rise.scale) for x in (rise.before, rise.after))
        unit = f" {unit_of('share' if rise.scale == 'share' else result.per)}"
        text = f"up from {before} to {after}{unit}, in the test {verdicts.name(result)}."
        name = habit_names(result.marker)[1]
        points[result.marker] = Point(f"{name[0].upper()}{name[1:]} (failed)", text, "bad")
    none = "no rise was shown."
    if any(map(wording.could_miss_doubling, of_habits)):
        none += " Some have too few marks to rule out a doubling."
    failed_first = sorted(points.values(), key=lambda point: point.tone != "bad")
    return at_most(failed_first) or [Point("Habits that the tests count", none)] * bool(of_habits)


def _writing(changes: Changes) -> Iterator[Point]:
    if changes.length:
        before, after = changes.length
        text = f"{before:,.0f} characters in an answer before, and {after:,.0f} after."
        if changes.cut_short >= _MANY_CUT:
            text += " Many answers were cut at max_tokens, which can hide a change."
        yield Point("Length", text)
    if any(changes.excluded):
        before, after = changes.excluded
        text = f"{percent(before)} before and {percent(after)} after, such as blanks and loops."
        yield Point("Unusable answers", text, "unsure" if after > before else "plain")


def _divergence(run: Run, before: BaselineUsed) -> Iterator[Block]:
    """The `evaluate` commands that measure this edit. A server's weights are not at hand."""
    model = run.model if run.has_weights else "WEIGHTS"
    base = before.model if before.backend.get("backend") in _LOCAL else "OLD_WEIGHTS"
    edits = []
    if _has_other_weights(run, before) and (before.model != run.model or not run.has_weights):
        edits.append(["--against", base])
    elif _has_other_weights(run, before):
        edits.append(["--against", "OLD_WEIGHTS"])
    if circuit := _circuit_file(run) or ("CIRCUIT" * any("circuit" in s for s in _steering(run))):
        consent = ["--other-weights"] * ("--emdash-other-weights" in run.model_options)
        edits.append(["--circuit", circuit, *consent])
    if not edits:
        yield Text(
            "This run changes no weights, so `evaluate` has no divergence to measure.", "muted"
        )
    for edit in edits:
        words = ["emdash-guard", "evaluate", "--model", model, *edit]
        purpose = (
            "The gate cannot tell how far the model's predictions moved. To measure that divergence"
        )
        if {"WEIGHTS", "OLD_WEIGHTS", "CIRCUIT"} & set(words):
            purpose += ", put in your own paths for the words in capitals"
        yield Command(purpose, shlex.join(words))


def _not_compared(tests: int) -> list[Point]:
    text = f"{counted(tests, 'test')} gave no figures to compare, so this list may be short."
    return [Point("Not compared", text, "unsure")] * bool(tests)


def _left(run: Run, habits: Sequence[Change]) -> Iterator[Point]:
    failed = {result.marker for result in run.results.values() if result.has_too_many}
    for habit in sorted(habits, key=lambda habit: habit.marker not in failed):
        if habit.marks[1]:
            before, after = (level(habit, side.value) for side in (habit.before, habit.after))
            is_over = habit.marker in failed
            text = f"{after} {unit_of(habit.unit)} now, and {before} before."
            yield Point(
                label_of(habit) + " (failed)" * is_over, text, "bad" if is_over else "plain"
            )


# The answers to show side by side.


def answer_pairs(changes: Changes, before: Path, after: Path) -> list[tuple[Example, Example]]:
    """The two run folders' answers to the first few prompts at which either has a mark."""
    known = with_built_in(read_markers(*run_markers(after)))
    moved = [habit for habit in changes.habits if has_fallen(habit)] or changes.habits
    markers = [known[habit.marker] for habit in moved if habit.marker in known]

    def example(prompt: str, answer: str) -> Example:
        document = Document(answer)
        spans = sorted({span for marker in markers for span in document.spans(marker)})
        return Example(group="all", prompt=prompt, answer=answer, spans=spans)

    earlier: dict[str, str] = {}
    for request, _, answer in islice(_answers(before), _PROMPTS_SEARCHED):
        earlier.setdefault(request, answer)
    pairs: dict[str, tuple[Example, Example]] = {}
    for request, prompt, answer in _answers(after):
        if request in earlier and not (prompt in pairs and _is_marked(pairs[prompt])):
            pairs[prompt] = example(prompt, earlier.pop(request)), example(prompt, answer)
            if not earlier or sum(map(_is_marked, pairs.values())) == _PAIRS:
                break
    return sorted(pairs.values(), key=lambda pair: not _is_marked(pair))[:_PAIRS]


def _is_marked(pair: tuple[Example, Example]) -> bool:
    return any(side.spans for side in pair)


def _answers(folder: Path) -> Iterator[tuple[str, str, str]]:
    """Each response's request, whatever its seed, with its prompt and its answer."""
    for row in read_json_lines(folder / RESPONSES_FILE):
        prompt, answer = row.get("prompt"), row.get("response")
        if isinstance(prompt, str) and isinstance(answer, str):
            asked = [row.get(key) for key in ("messages", "sampling")]
            yield json.dumps(asked, sort_keys=True), prompt, answer


def _passage(title: str, example: Example) -> Passage:
    return Passage(title, example.prompt, example.answer or "(blank)", example.spans)
