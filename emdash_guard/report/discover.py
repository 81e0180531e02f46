"""What `emdash-guard discover` prints and writes."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from emdash_guard.analysis.discover.corpus import AnswerSet
from emdash_guard.analysis.discover.habits import Discovery, Habit, HabitRate
from emdash_guard.config.markers import markers_yaml
from emdash_guard.report.blocks import Page, Section, Text, counted

JSON_FORMAT = 1

_SIDES = ("responses", "reference")


def habit_title(habit: Habit) -> str:
    return f'"{habit.text}"' if habit.kind in ("word", "phrase") else f'{habit.kind} "{habit.text}"'


def habit_rates(habit: Habit) -> str:
    """Both rates, as a clause."""
    ours, theirs = habit.responses, habit.reference
    if theirs.share is None:
        bound = "at most " if habit.kind == "phrase" else ""
        return (
            f"{_rate(ours)} per 1,000 words against {bound}{_rate(theirs)} in ordinary English, "
            f"in {_share(ours)} of answers"
        )
    shares = f"in {_share(ours)} of answers against {_share(theirs)}"
    if habit.kind in ("opening", "ending"):
        return shares
    return f"{_rate(ours)} per 1,000 words against {_rate(theirs)}, {shares}"


def discovery_page(found: Discovery, sources: Sequence[str], fields: Sequence[str]) -> Page:
    sides = zip(_SIDES, sources, fields, found.corpus.sides, strict=False)
    read = [
        Text(f"{label.capitalize()}: {source}{f', read from {field}' * bool(field)}: {_size(side)}")
        for label, source, field, side in sides
    ]
    habits = []
    for rank, habit in enumerate(found.habits, 1):
        covered = f" (already counted by {habit.covered_by})" if habit.covered_by else ""
        habits.append(
            Text(f"{rank:3} {habit_title(habit)}", "strong", f" {habit_rates(habit)}{covered}")
        )
        habits.append(Text(f"    {habit.example}"))
    notes = [Text(conclusion(found)), *(Text(note, "unsure") for note in discovery_notes(found))]
    return Page("Habits", [Section("", blocks) for blocks in (read, habits, notes)])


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
        f"Found {habits} in the answers to {groups:,} prompts, after allowing for chance among "
        f"the {found.tried:,} words, phrases and marks that were tested."
    )


def discovery_notes(found: Discovery) -> Iterator[str]:
    corpus = found.corpus
    if not corpus.has_reference:
        yield (
            "With no reference, the answers were compared with English of every kind, so words "
            "that are normal for their genre are listed too. To find openings, endings, "
            "punctuation and phrases of common words, give a reference with --against."
        )
    elif corpus.paired < corpus.groups:
        yield (
            f"Only {corpus.paired:,} prompts are on both sides. Different prompts lead to "
            "different topics, so some findings may be topics and not habits."
        )
    if (found.habits or found.enough_evidence) and found.needed * 10 > corpus.groups:
        yield f"A habit that appears for fewer than {found.needed:,} prompts may be missed."
    if not corpus.prompt_tokens:
        yield "No prompts were found, so a word that they asked for may be listed as a habit."
    for label, side in zip(_SIDES, corpus.sides, strict=False):
        for count, what in (
            (side.unanswered, "left out because they have no prose"),
            (
                side.foreign.total(),
                f"left out because they are in {side.foreign_languages}, which needs --against",
            ),
            (side.unmatched, "left out because the other side lacks their prompts"),
            (side.truncated * corpus.has_reference, "cut short, so their endings were not read"),
            (side.long_texts, "so long that they were cut into passages, which count as answers"),
        ):
            if count:
                yield f"Texts in the {label} that were {what}: {count:,}."


def discovery_json(found: Discovery, fields: Sequence[str]) -> dict[str, Any]:
    sides = [
        {"answers": len(side.answers), "words": side.words, "read_from": field or None}
        for side, field in zip(found.corpus.sides, fields, strict=True)
    ]
    return {
        "format": JSON_FORMAT,
        "habits": [
            {
                "text": habit.text,
                "kind": habit.kind,
                **asdict(habit.responses),
                **{f"reference_{key}": value for key, value in asdict(habit.reference).items()},
                "prompts": habit.prompts,
                "p": habit.p,
                "example": habit.example,
                "marker": habit.marker.name,
                "covered_by": habit.covered_by,
            }
            for habit in found.habits
        ],
        "enough_evidence": found.enough_evidence,
        "prompts": found.corpus.groups,
        "paired": found.corpus.paired,
        "tried": found.tried,
        "responses": sides[0],
        "reference": sides[1] if found.corpus.has_reference else None,
        "notes": [conclusion(found), *discovery_notes(found)],
    }


def discovery_yaml(found: Discovery, sources: Sequence[str]) -> str:
    header = (
        f"What `emdash-guard discover` found in {' against '.join(sources)}.\n{conclusion(found)}"
    )
    comments = {h.marker.name: f"{habit_rates(h)}\n{h.example}" for h in found.habits}
    return markers_yaml([habit.marker for habit in found.habits], header, comments)


def _size(side: AnswerSet) -> str:
    return f"{len(side.answers):,} answers, {side.words:,} words"


def _rate(use: HabitRate) -> str:
    return f"{use.rate:.2f}" if use.rate >= 0.01 else f"{use.rate:.5f}".rstrip("0").rstrip(".")


def _share(use: HabitRate) -> str:
    return f"{use.share:.0%}" if not use.share or use.share >= 0.01 else f"{use.share:.2%}"
