"""What `emdash-guard fix` prints and writes, apart from an adapter's before-and-after page."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from emdash_guard.analysis.discover.sampling import Questions
from emdash_guard.analysis.discover.suite import suite_text
from emdash_guard.analysis.discover.to_fix import HabitsToFix
from emdash_guard.fitting.system_prompt import Confirmation, PromptSearch
from emdash_guard.gate.changes import Change
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.records.prompts import Prompt
from emdash_guard.report import evaluation
from emdash_guard.report.blocks import (
    Block,
    Cell,
    Page,
    Point,
    Points,
    Section,
    Table,
    Text,
    counted,
    first_few,
)
from emdash_guard.report.discover import conclusion, habit_title
from emdash_guard.report.summary import Summary, from_to, has_fallen, listed, percent

# The habits that `fix` chose by itself.


def choice_notes(habits: HabitsToFix) -> Iterator[str]:
    if chosen := [habit_title(habit) for habit in habits.chosen]:
        yield f"No habit was named, so it took the overused wording and dashes: {listed(chosen)}."
    else:
        yield "The model was not shown to overuse any wording or dash, so nothing was written."
        yield conclusion(habits.found)
        if (side := habits.found.corpus.sides[0]).foreign:
            yield f"The answers in {side.foreign_languages} were left out, as it needs English."
    if alone := [habit.marker.name for habit in habits.left_alone if not habit.is_new]:
        yield (
            f"It left formatting and other punctuation alone, though the model overuses "
            f"{listed(alone)}. To remove those, name the habits with --marker."
        )
    if weaker := [habit_title(habit) for habit in habits.weaker]:
        yield f"It also left these weaker habits: {first_few(weaker)}."
    if asked := habits.shortened:
        yield (
            f"To save time, it read only {len(asked.prompts)} answers of up to {asked.max_tokens} "
            "tokens. If you run `discover` first, it reads those longer answers instead."
        )


# The suite that holds the gains.

_ENOUGH_ANSWERS, _MOST_SAMPLES = 200, 4
"""The suite samples each prompt again only while it has fewer answers, so that it stays quick."""
_WAY_BACK = 0.2
_ERRORS = 2.5
"""Chance moves a figure this many standard errors less than once in a hundred runs."""


def limit(change: Change, samples: int) -> tuple[float, bool]:
    """The highest rate to allow, and whether the unfixed model is well above it.

    It is a fifth of the way back to the old rate, or more if the fixed model could exceed that by
    chance. The square root of a count has the same error whatever its size, so that scale is used.
    """
    before, after = change.before, change.after
    one_mark = (before.value + after.value) / sum(change.marks)
    spreads = [(math.sqrt(side.value) - math.sqrt(side.low)) / 2 for side in (before, after)]
    # Both the measured figure and that of a later run are uncertain.
    margin = _ERRORS * max(*spreads, math.sqrt(one_mark) / 2) * math.sqrt(1 + 1 / samples)
    by_chance = (math.sqrt(after.value + one_mark) + margin) ** 2
    most = max(by_chance, after.value + _WAY_BACK * (before.value - after.value))
    step = 10.0 ** (math.floor(math.log10(most)) - 1)
    most = float(f"{math.ceil(most / step) * step:.2g}")
    return most, math.sqrt(most) < math.sqrt(before.value) - spreads[0]


def suite_file(
    markers: Sequence[Marker],
    changes: Sequence[Change],
    prompts: Sequence[Prompt],
    generation: GenerationSettings,
    *,
    is_system_prompt: bool = False,
) -> tuple[str | None, list[Text]]:
    """A suite of the prompts on which `changes` were measured, and any warning about it."""
    is_raw = generation.format == "raw"
    samples = min(math.ceil(_ENOUGH_ANSWERS / len(prompts)), _MOST_SAMPLES)
    by_name, tests, tells_apart = {marker.name: marker for marker in markers}, [], False
    for change in (each for each in changes if any(each.marks)):
        most, is_clear = limit(change, samples)
        comment = f"The fix took it {from_to(change)}."
        comment += "\nThat is not a clear enough fall for this test to show." * (not is_clear)
        assertion = {"rate": {"marker": change.marker, "max": most}}
        tests.append((by_name[change.marker], assertion, comment))
        tells_apart |= is_clear
    if is_raw and not tests:
        return None, [Text("No suite was written, since no habit was seen to test.", "unsure")]

    questions = Questions([Prompt(prompt=p.text) for p in prompts] if is_raw else prompts)
    if not is_raw:
        effort, tokens = generation.reasoning_effort, generation.reasoning_tokens
        questions = replace(
            questions, system=generation.system, reasoning_effort=effort, reasoning_tokens=tokens
        )
    questions = replace(questions, max_tokens=generation.max_tokens, is_raw=is_raw)
    settings = questions.settings()
    settings["decoding"] = {"sampled": settings["decoding"]["sampled"] | {"max_samples": samples}}
    if generation.template_args and not is_raw:
        settings["template_args"] = dict(generation.template_args)
    # A system prompt that `fix` wrote was checked on these questions, and so stays in their test.
    sanity: dict[str, Any] = {"name": None, "decoding": {"greedy": {"temperature": 0}}}
    sanity |= (replace(questions, system=None) if is_system_prompt else questions).sanity_test()
    header = (
        "This suite holds the gains of `emdash-guard fix`. Its prompts played no part in making "
        "the fix.\n\nEach limit is a fifth of the way from the fixed model's rate back to the "
        "old one, or further where\nthe fixed model could exceed that by chance."
    )
    doubt = Text(
        "The unfixed model may pass the suite too, since no habit fell clearly enough on its "
        "prompts.",
        "unsure",
    )
    text = suite_text(tests, settings, None if is_raw else sanity, header)
    return text, [] if tells_apart else [doubt]


# The page of a system prompt.


def system_prompt_page(
    search: PromptSearch,
    model: str,
    markers: Sequence[Marker],
    notes: Sequence[Text],
    following: Sequence[Block],
) -> Page:
    title = f"Before and after: a system prompt for {model}"
    rest = [
        Section("How it was chosen", [*_tried(search), *notes]),
        Section("What to do next", following),
    ]
    failed = Text("NO FIX: no system prompt was shown to help without harm", "bad")
    if (found := search.confirmation) is None:
        return Page(title, rest, failed, lead=[Text(_why_none(search), "strong")])
    if search.system:
        lines = [Text(line, "muted") for line in search.system.splitlines() if line.strip()]
        rest.insert(0, Section("The system prompt", lines))
    passed = Text("CONFIRMED: it helped on new prompts, and no check found harm", "good")
    chance = (
        f"On {counted(found.together.answers[0], 'new prompt')}, the habits did not fall by more "
        "than chance could explain."
    )
    objections = [*found.harms, *[chance] * (not found.has_helped)]
    summary = Summary(
        verdict=passed if search.system else failed,
        before=model,
        after=f"{model} with the addition to its system prompt that did best ({found.kind})",
        changes=found.changes,
        price="",
        warnings=[Text(_together(found))] * (len(markers) > 1),
        terms=[],
        reasons=[Section("Why it was not kept", [Points([Point("", o) for o in objections])])]
        * bool(objections),
        cost=[Points(list(_cost(found)))],
        left=list(evaluation.aims_left(found.changes)),
        plotted=[],
        examples=[evaluation.example_sides(each, markers) for each in found.examples],
        examples_note="These were not chosen for how well the prompt did.",
        unfixed={c.marker: _why_left(c) for c in found.changes if not has_fallen(c)},
    )
    answers = counted(found.together.answers[0], "sampled answer")
    questions = sum(each.questions for each in found.ability if not each.part_of)
    return summary.page(title, rest, {"Measured on": f"{answers} and {questions} questions"})


def _why_none(search: PromptSearch) -> str:
    if not search.candidates:
        return (
            f"The model wrote none of these habits in {search.choosing_prompts} answers, so there "
            "was nothing to remove. If it has them elsewhere, give those --prompts."
        )
    if any(each.removed > 0 for each in search.candidates):
        return "The prompts that did most to lower the habits also harmed the answers."
    return "None of the prompts that were tried lowered the habits."


def _together(found: Confirmation) -> str:
    before, after = found.together.marks
    return f"Together, the habits went from {before:,} uses to {after:,}."


def _why_left(change: Change) -> str:
    if not change.marks[0]:
        return "the model wrote none on these prompts, even with nothing added."
    if change.after.value < change.before.value:
        return "the fall was too small, or the habit too rare, to be sure that the prompt helps."
    return "the prompt brought no fall."


def _cost(found: Confirmation) -> Iterator[Point]:
    yield Point("Length of each request", f"{counted(len(found.addition.split()), 'word')} more.")
    yield from (evaluation.ability_point(each) for each in found.ability if not each.part_of)
    yield from evaluation.writing_points(found.writing)
    yield from evaluation.risen_points(found.habits)


def _tried(search: PromptSearch) -> Iterator[Block]:
    if not search.candidates:
        return
    later = " The figures above are from other prompts." * bool(search.confirmation)
    yield Text(f"Each kind was tried on the same {search.choosing_prompts} prompts.{later}")
    rows: list[list[Cell]] = [
        [
            each.kind,
            *(f"{marks:,}" for marks in each.marks),
            f"{'down' if each.removed >= 0 else 'up'} {percent(abs(each.removed))}",
        ]
        for each in search.candidates
    ]
    yield Table(["added to the system prompt", "uses before", "uses after", "rate"], rows)
    if harmful := [each for each in search.candidates if each.harms]:
        yield Text("These were ruled out for harming the answers:")
        yield Points([Point(each.kind.capitalize(), " ".join(each.harms)) for each in harmful])
