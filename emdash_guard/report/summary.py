"""The before-and-after summary of an edit, for a reader who is no specialist.

`evaluate`, `mine`, `fix` and a gate run with a baseline all open with it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from emdash_guard.gate.changes import Change
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.report.blocks import (
    Bars,
    Block,
    Dot,
    Folded,
    Page,
    Point,
    Points,
    Section,
    Text,
    Tone,
    counted,
)
from emdash_guard.stats.intervals import Estimate

_FEWEST_MARKS = 10
"""With fewer marks than this to begin with, a percentage would claim too much."""
_IN_THE_GIST = _WORDS_SHOWN = 3
_LISTED = 5
_NAMES = {
    "em_dash": ("an em dash", "em dashes"),
    "en_dash": ("an en dash", "en dashes"),
    "dash": ("an em or en dash", "em or en dashes"),
    "any_dash": ("a dash of some kind", "dashes"),
    "stock_words": ("a stock word", "stock words"),
    "stock_phrases": ("a stock phrase", "stock phrases"),
    "not_x_but_y": ('"not X, but Y"', 'uses of "not X, but Y"'),
    "triad": ("a list of three", "lists of three"),
    "opener": ("a stock opening", "stock openings"),
    "stock_names": ("a stock character name", "stock character names"),
    "serves_as": ('"serves as" in place of "is"', 'uses of "serves as" in place of "is"'),
    "reveal": ('a reveal such as "The result? Silence"', 'reveals such as "The result? Silence"'),
    "staccato": ("a run of very short sentences", "runs of very short sentences"),
    "preamble": ('a preamble such as "Here is"', 'preambles such as "Here is"'),
    "apology": ("an apology", "apologies"),
    "ai_disclaimer": ("an AI disclaimer", "AI disclaimers"),
    "upbeat_conclusion": ("an upbeat conclusion", "upbeat conclusions"),
    "bold_label": ("a list item with a bold label", "list items with a bold label"),
    "emoji": ("an emoji", "emoji"),
    "bold": ("bold text", "stretches of bold text"),
    "numbered": ("a numbered list", "numbered items"),
}
_EDITS = {
    " circuit": "A circuit turns a few of the model's neurons down or up.",
    "the adapter": "An adapter is a small trained addition to a model's weights.",
    "the guard": "The guard blocks the words or marks as the model writes.",
}
_RANGES = "A range shows where the true figure lies, with 95% confidence."
_HIGHLIGHTS = "The habits are highlighted, and other changed words are underlined."


@dataclass(frozen=True)
class Summary:
    verdict: Text
    before: str
    after: str
    """What was compared, by names that the reader knows."""
    changes: Sequence[Change]
    """The habits that the edit may have been meant to remove."""
    price: str
    """The end of the first sentence, such as "but raises another habit". It may be empty."""
    warnings: Sequence[Text]
    terms: Sequence[str]
    """Sentences that explain the words in `price`."""
    reasons: Sequence[Section]
    """Why the verdict is not a pass."""
    cost: Sequence[Block]
    left: Sequence[Point]
    plotted: Sequence[Change]
    examples: Sequence[Block]
    examples_note: str
    """How the examples were chosen, or why there are none."""
    unfixed: Mapping[str, str] | None = None
    """For an edit that was just made, why each habit that it fell short on is left, by marker.

    The user named those habits, so the page then gives the figures of every one.
    """

    def page(self, title: str, rest: Iterable[Section], facts: dict[str, str]) -> Page:
        """`rest` are the sections that follow the summary."""
        gist = ", ".join(filter(None, [_gain(self.changes), self.price]))
        sides = Points([Point("Before", self.before), Point("After", self.after)])
        shorten = at_most if self.unfixed is None else list
        left = shorten(self.left) or [
            Point("", "No habit that was counted is left in these answers.")
        ]
        sections = [
            *self.reasons,
            Section("What improved", list(_improved(self.changes, shorten))),
            Section("Where it fell short", list(self._fell_short())),
            Section("What it cost", self.cost),
            Section("What is left", [Points(left), *_plots(self.plotted)]),
            Section("Answers side by side", list(self._examples())),
            *rest,
        ]
        terms = [
            text for edit, text in _EDITS.items() if edit in self.after and edit not in self.before
        ]
        lead: list[Block] = [Text(f"{gist}.", "strong"), *self.warnings, sides]
        if explained := " ".join([*terms, *self.terms]):
            lead.append(Text(explained, "muted"))
        return Page(title, sections, self.verdict, facts, lead)

    def _fell_short(self) -> Iterator[Block]:
        labels = {change.marker: label_of(change) for change in self.changes}
        by_reason: dict[str, list[str]] = {}
        for marker, why in (self.unfixed or {}).items():
            by_reason.setdefault(why, []).append(labels.get(marker, marker))
        if by_reason:
            yield Points(
                [Point("; ".join(names), why, "unsure") for why, names in by_reason.items()]
            )

    def _examples(self) -> Iterator[Block]:
        if self.examples or self.examples_note:
            yield Text(f"{self.examples_note} {_HIGHLIGHTS * bool(self.examples)}".strip(), "muted")
        yield from self.examples[:1]
        if more := self.examples[1:]:
            yield Folded(f"{len(more)} more", more, is_open=True)


# The words for habits and their figures.


def habit_names(marker: str, words: Sequence[str] = ()) -> tuple[str, str]:
    """What to call one mark and several. A user's list of words is shown by its first `words`."""
    if marker in BUILT_IN:
        noun = marker.replace("_", " ")
        return _NAMES.get(marker, (f"a {noun}", f"{noun}s"))
    shown = [f'"{word}"' for word in words[:_WORDS_SHOWN]] + ["..."] * (len(words) > _WORDS_SHOWN)
    name = f"{marker} ({', '.join(shown)})" if shown else marker
    return name, f"uses of {name}"


def name_of(change: Change) -> str:
    # It often stands beside the em dash, where "dashes" alone would read as the same thing.
    return habit_names(change.marker, change.words)[1] + " of any kind" * (
        change.marker == "any_dash"
    )


def label_of(change: Change) -> str:
    name = name_of(change)
    return name[0].upper() + name[1:]


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def at_most(points: Sequence[Point]) -> list[Point]:
    """A short list. The points that do not fit are named in one last line."""
    if len(points) <= _LISTED + 1:
        return list(points)
    rest = ", ".join(point.label.lower() for point in points[_LISTED:])
    return [*points[:_LISTED], Point("Also", f"{rest}.")]


def percent(share: float) -> str:
    """A share that is not quite none or all is never rounded to either."""
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{share:.1%}" if 0 < share < 0.02 or 0.99 < share < 1 else f"{share:.0%}"


def level(change: Change, value: float) -> str:
    if change.unit == "share":
        return percent(value)
    return f"{value:.2g}" if value < 10 else f"{value:.0f}"


def unit_of(unit: str) -> str:
    return "of answers" if unit == "share" else f"per 1,000 {unit.replace('chars', 'characters')}"


def from_to(change: Change) -> str:
    before, after = (level(change, side.value) for side in (change.before, change.after))
    return f"from {before} to {after} {unit_of(change.unit)}"


def has_fallen(change: Change) -> bool:
    return bool(change.fall and change.fall.low > 0.01 and change.marks[0] >= _FEWEST_MARKS)


def largest_loss(loss: Estimate) -> str:
    """The bound on a fall in the share of right answers, rounded up."""
    return f"{math.ceil(1000 * max(loss.high, 0) - 1e-9) / 10:g} in 100"


def _rounded_down(share: float) -> str:
    return f"{math.floor(100 * share + 1e-9)}%"


def _counts(change: Change) -> str:
    (before, after), (then, now) = change.marks, change.answers
    of = "of" if change.unit == "share" else "in"
    if then != now:
        return f"{before:,} {of} {counted(then, 'answer')} before, and {after:,} {of} {now:,} after"
    return f"{before:,} before and {after:,} after, {of} {counted(then, 'answer')}"


def _fallen(changes: Sequence[Change]) -> list[Change]:
    """The commonest first. The largest fall first would flatter."""
    return sorted(filter(has_fallen, changes), key=lambda c: -c.marks[0] / c.answers[0])


def _gain(changes: Sequence[Change]) -> str:
    removed, cut = [], []
    for change in (fallen := _fallen(changes))[:_IN_THE_GIST]:
        assert change.fall
        # To have seen none does not show that none is left.
        share = _rounded_down(change.fall.value if change.marks[1] else change.fall.low)
        amount = share if change.marks[1] else f"at least {share}"
        if change.unit == "share":
            cut.append(f"the {_answers_with(change)} by {amount}")
        else:
            removed.append(f"{amount} of the {name_of(change)}")
    parts = [f"{verb} {listed(of)}" for verb, of in (("removes", removed), ("cuts", cut)) if of]
    if more := len(fallen[_IN_THE_GIST:]):
        parts.append(f"reduces {counted(more, 'other habit')}")
    return f"It {', and '.join(parts)}" if parts else "It is not shown to remove any habit"


def _answers_with(change: Change) -> str:
    return f"answers with {habit_names(change.marker, change.words)[0]}"


def _counted_as(change: Change) -> str:
    return "A" + _answers_with(change)[1:] if change.unit == "share" else label_of(change)


def _improved(
    changes: Sequence[Change], shorten: Callable[[Sequence[Point]], list[Point]]
) -> Iterator[Block]:
    points = []
    for change in (fallen := _fallen(changes)):
        assert change.fall
        value, low, high = map(
            _rounded_down, (change.fall.value, change.fall.low, change.fall.high)
        )
        fall = f"{value} (range {low} to {high})" if change.marks[1] else f"at least {low}"
        points.append(Point(_counted_as(change), f"down {fall}. {_counts(change)}.", "good"))
    for change in changes:
        if change not in fallen and change.after.value < 0.75 * change.before.value:
            (before, after), is_even = change.marks, len(set(change.answers)) == 1
            counts = f"{before:,} before and {after:,} after" if is_even else _counts(change)
            points.append(Point(_counted_as(change), f"{counts}: too few to be sure.", "unsure"))
    yield Points(shorten(points) or [Point("", "No habit clearly fell.")])
    if fallen:
        by_rate = any(change.unit != "share" for change in fallen)
        yield Text("A fall is measured on equal amounts of text. " * by_rate + _RANGES, "muted")


def _plots(changes: Sequence[Change]) -> Iterator[Block]:
    shown = changes[:_LISTED]
    for unit in dict.fromkeys(change.unit for change in shown):
        alike = [change for change in shown if change.unit == unit]
        title = "Answers with the habit" if unit == "share" else f"Uses {unit_of(unit)}"
        yield Bars(title, [(label_of(each), _bars(each)) for each in alike], unit == "share")


def _bars(change: Change) -> list[Dot]:
    tone: Tone = "good" if has_fallen(change) else "plain"
    return [
        Dot("before", change.before, level(change, change.before.value), "muted"),
        Dot("after", change.after, level(change, change.after.value), tone),
    ]
