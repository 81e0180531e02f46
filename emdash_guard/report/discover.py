"""What `emdash-guard discover` prints and writes."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from emdash_guard.analysis.discover.corpus import AnswerSet
from emdash_guard.analysis.discover.diagnosis import Diagnosis
from emdash_guard.analysis.discover.habits import Comparison, Discovery, Habit, HabitRate
from emdash_guard.analysis.discover.known import MIN_RATIO_TO_BASE_MODELS
from emdash_guard.analysis.discover.sampling import Questions, Sanity
from emdash_guard.analysis.discover.suite import suite_yaml
from emdash_guard.config.markers import markers_yaml
from emdash_guard.report.blocks import Block, Command, Page, Section, Text, counted, first_few

JSON_FORMAT = 1
MOST_SHOWN = 20
"""The habits after these are only named, and get no test in a suite."""

_SIDES = ("responses", "reference")
_PARTS_SHOWN, _ORDINARY_SHOWN = 3, 6
_NAMES = {"reference": "the reference", "base_models": "base models", "english": "ordinary English"}
_SOURCES: dict[Comparison, str] = {
    "base_models": '"Base models" are essays by Llama 3, Llama 3.1 and Gemma 3 before any chat '
    "training, from a published study. Your kind of text may rightly differ from an essay.",
    "english": '"Ordinary English" is the wordfreq package\'s mix of many kinds of text, so words '
    "that are normal for your kind of text may be listed.",
}
_BROKEN = {"empty": "blank, failed or only reasoning", "garbled": "garbled", "loop": "a loop"}


@dataclass(frozen=True)
class Report:
    """A diagnosis, with where its answers came from."""

    found: Diagnosis
    sources: Sequence[str]
    """The model or the file, and then the reference if there is one."""
    fields: Sequence[str]
    """The field that each was read from, or a blank."""
    sanity: Sanity | None = None
    """Known only if a model was asked."""
    remarks: Sequence[str] = ()

    @property
    def doubt(self) -> str | None:
        """Why the model may be broken, in which case a lack of habits means nothing."""
        found, sanity = self.found, self.sanity
        if not found.is_mostly_sound:
            cause = f"{found.broken.total():,} of the {found.responses:,} responses are unusable"
        elif sanity and not sanity.passed:
            cause = f"it answered only {sanity.right} of {sanity.asked} easy questions correctly"
        else:
            return None
        return f"The model may be broken: {cause}. Read some answers before you rely on this."

    @property
    def enough_evidence(self) -> bool:
        return self.found.enough_evidence and not self.doubt

    @property
    def conclusion(self) -> str:
        if self.doubt and not self.found.habits:
            return "These answers cannot show whether the model has habits."
        return conclusion(self.found)

    @property
    def notes(self) -> list[str]:
        return [*_notes(self.found, is_model=self.sanity is not None), *self.remarks]


def habit_title(habit: Habit) -> str:
    if not habit.is_new:
        return habit.marker.name
    return f'"{habit.text}"' if habit.kind in ("word", "phrase") else f'{habit.kind} "{habit.text}"'


def habit_rates(habit: Habit) -> str:
    """The share of answers that have it and the comparison, as a clause."""
    ours, theirs = habit.responses, habit.reference
    share = f"in {_share(ours)} of answers"
    if habit.compared_with == "nothing":
        return f"{share}, with no figure to compare it with"
    if habit.compared_with == "shipped_limit":
        return f"{share} against the shipped suites' limit of {_share(theirs)} for a stock ending"
    source = _NAMES[habit.compared_with]
    against = "against" + " at most" * (habit.compared_with == "english" and " " in habit.text)
    if habit.is_at_an_end:
        return f"{share} {against} {_share(theirs)} in {source}"
    if habit.compared_with == "reference":
        share += f" against {_share(theirs)} in the reference"
        return f"{share}, {_rate(ours)} per 1,000 words against {_rate(theirs)}"
    return f"{share}, {_rate(ours)} per 1,000 words {against} {_rate(theirs)} in {source}"


def diagnosis_page(report: Report, *next_steps: Command) -> Page:
    found = report.found
    sides = zip(_SIDES, report.sources, report.fields, found.corpus.sides, strict=False)
    read = [
        Text(f"{label.capitalize()}: {source}{f', read from {field}' * bool(field)}: {_size(side)}")
        for label, source, field, side in sides
    ]
    read += [Text(report.doubt, "bad")] if report.doubt else []
    habits = [
        line
        for rank, habit in enumerate(found.habits[:MOST_SHOWN], 1)
        for line in _habit_lines(rank, habit)
    ]
    rest = []
    if weaker := found.habits[MOST_SHOWN:]:
        named = first_few(list(map(habit_title, weaker)))
        rest.append(Text(f"Weaker habits, which --json and --out give in full: {named}."))
    if found.ordinary:
        rest.append(Text("These are common too, but were not shown to be overused:"))
        shown = found.ordinary[:_ORDINARY_SHOWN]
        rest += [Text(f"    {habit_title(habit)}:", detail=habit_rates(habit)) for habit in shown]
        if others := found.ordinary[_ORDINARY_SHOWN:]:
            rest.append(Text(f"    So are {first_few(list(map(habit_title, others)))}."))
    notes = [Text(report.conclusion), *(Text(note, "unsure") for note in report.notes)]
    # A long list would push the first warning off the screen.
    notes += [Text(report.doubt, "bad")] if report.doubt and found.habits else []
    sections: list[Sequence[Block]] = [read, habits, rest, notes, next_steps]
    return Page("Habits", [Section("", blocks) for blocks in sections])


def _habit_lines(rank: int, habit: Habit) -> Iterator[Text]:
    title, meaning = habit_title(habit), habit.marker.description
    yield Text(f"{rank:3} {title}" + f": {meaning}" * (meaning not in ("", f"a {title}")), "strong")
    yield Text(f"    {habit_rates(habit)}")
    if parts := _parts(habit):
        yield Text(f"    It includes {parts}.")
    yield Text(f"    Example: {habit.example}", "muted")


def _parts(habit: Habit) -> str:
    figure, usual = habit.figures
    if figure <= MIN_RATIO_TO_BASE_MODELS * usual and (
        new := [part for part in habit.includes if part.is_new]
    ):
        return f"{habit_title(new[0])}, which stands out: {habit_rates(new[0])}"
    # A mark that was also found as new punctuation would only repeat the marker's own name.
    parts = [p for p in habit.includes if not p.is_new or any(map(str.isalnum, p.text))]
    names = dict.fromkeys(f'"{part.text}"' if part.is_new else part.marker.name for part in parts)
    return ", ".join(list(names)[:_PARTS_SHOWN])


def conclusion(found: Discovery) -> str:
    count, groups = len(found.habits), found.corpus.groups
    if not (count or found.enough_evidence):
        return (
            f"Too little evidence to look for habits. Found {counted(groups, 'prompt')} to "
            f"compare, and about {found.needed:,} are needed. More answers to the same prompts "
            "do not help."
        )
    habits = counted(count, "habit") if count else "no habit"
    return (
        f"Found {habits} in the answers to {groups:,} prompts, after checking "
        f"{len(found.corpus.markers)} known markers and {found.tried:,} words, phrases and marks."
    )


def _notes(found: Diagnosis, *, is_model: bool) -> Iterator[str]:
    corpus = found.corpus
    if not corpus.has_reference:
        used = {habit.compared_with for habit in (*found.habits, *found.ordinary)}
        yield from (source for name, source in _SOURCES.items() if name in used)
        yield (
            "For a closer comparison, give --against a file of answers that you like, to the same "
            "prompts."
        )
    elif corpus.paired < corpus.groups:
        yield (
            f"Only {corpus.paired:,} prompts are on both sides. Different prompts lead to "
            "different topics, so some findings may be topics and not habits."
        )
    if (found.habits or found.enough_evidence) and found.needed * 10 > corpus.groups:
        yield f"New wording that appears for fewer than {found.needed:,} prompts may be missed."
    if not corpus.prompt_tokens:
        yield "No prompts were found, so a word that they asked for may be listed as a habit."
    if found.broken:
        yield f"Responses that were left out: {broken_responses(found)}."
    for label, side in zip(_SIDES, corpus.sides, strict=False):
        cut = "cut short, and so do not count for habits of endings"
        cut += " (--max-tokens allows longer ones)" * (is_model and label == "responses")
        for count, what in (
            (side.unanswered, "left out because they have no prose"),
            (
                side.foreign.total(),
                f"left out because they are in {side.foreign_languages}, which needs --against",
            ),
            (side.unmatched, "left out because the other side lacks their prompts"),
            (side.truncated, cut),
            (side.long_texts, "so long that they were cut into passages, which count as answers"),
        ):
            if count:
                yield f"Texts in the {label} that were {what}: {count:,}."


def broken_responses(found: Diagnosis) -> str:
    return "; ".join(
        f"{count:,} {'was' if count == 1 else 'were'} {_BROKEN[rule]}"
        for rule, count in found.broken.most_common()
    )


def diagnosis_json(report: Report, next_step: Command) -> dict[str, Any]:
    found = report.found
    sides = [
        {"answers": len(side.answers), "words": side.words, "read_from": field or None}
        for side, field in zip(found.corpus.sides, report.fields, strict=True)
    ]
    return {
        "format": JSON_FORMAT,
        "habits": list(map(_habit_json, found.habits)),
        "ordinary": list(map(_habit_json, found.ordinary)),
        "enough_evidence": report.enough_evidence,
        "prompts": found.corpus.groups,
        "paired": found.corpus.paired,
        "tried": found.tried,
        "responses": sides[0],
        "reference": sides[1] if found.corpus.has_reference else None,
        "sanity": report.sanity and asdict(report.sanity),
        "notes": [*filter(None, [report.doubt]), report.conclusion, *report.notes],
        "next": next_step.line,
    }


def _habit_json(habit: Habit) -> dict[str, Any]:
    has_figures = habit.compared_with != "nothing"
    theirs = asdict(habit.reference).items()
    return {
        "text": habit.text,
        "kind": habit.kind,
        **asdict(habit.responses),
        **{f"reference_{key}": value if has_figures else None for key, value in theirs},
        "compared_with": habit.compared_with,
        "prompts": habit.prompts,
        "p": habit.p,
        "example": habit.example,
        "marker": habit.marker.name,
        "covered_by": habit.covered_by,
        "includes": list(dict.fromkeys(part.text for part in habit.includes)),
    }


def markers_file(report: Report) -> str:
    """The markers of the new wording. The others are defined already, and so are only named."""
    habits = report.found.habits
    header = _header(report)
    if known := [habit.marker.name for habit in habits if not habit.is_new]:
        header += f"\nThese habits have markers already: {', '.join(known)}."
    comments = {habit.marker.name: _comment(habit) for habit in habits}
    return markers_yaml([habit.marker for habit in habits], header, comments)


def suite_file(report: Report, questions: Questions | None) -> str:
    use = (
        "Each prompt is answered once. To settle a close result, add `max_samples: 8` to the\n"
        "decoding."
        if questions
        else "It has no prompts, so it judges every reply in the file that --model names."
    )
    header = (
        f"{_header(report)}\n\nEach limit is a third of the way from the figure that the habit was "
        "compared with to the model's\nown. Change the limits as you see fit, and delete the "
        f"tests of any habits that you want to keep.\n\n{use}"
    )
    tested = [(habit, _comment(habit)) for habit in report.found.habits[:MOST_SHOWN]]
    return suite_yaml(tested, questions, header)


def _header(report: Report) -> str:
    sources = " against ".join(report.sources)
    return f"What `emdash-guard discover` found in {sources}.\n{report.doubt or report.conclusion}"


def _comment(habit: Habit) -> str:
    return f"It was {habit_rates(habit)}.\nExample: {habit.example}"


def _size(side: AnswerSet) -> str:
    return f"{len(side.answers):,} answers, {side.words:,} words"


def _rate(use: HabitRate) -> str:
    if use.rate >= 0.01 or not use.rate:
        return f"{use.rate:.2f}"
    return f"{use.rate:.5f}".rstrip("0").rstrip(".")


def _share(use: HabitRate) -> str:
    if not use.share or use.share >= 0.01:
        return f"{use.share:.0%}"
    return f"{max(use.share, 0.0001):.2%}"
