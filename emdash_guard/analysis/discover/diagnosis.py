"""One ranked list of a model's habits, from its answers: known markers and new wording together."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

from emdash_guard.analysis.discover.candidates import MIN_GROUPS
from emdash_guard.analysis.discover.corpus import Corpus, PromptAndAnswer
from emdash_guard.analysis.discover.habits import Discovery, Habit, find_wording
from emdash_guard.analysis.discover.known import known_habits
from emdash_guard.gate.evidence import Evidence
from emdash_guard.gate.result import Rule
from emdash_guard.gate.schema import SuiteSettings
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.prose import Span
from emdash_guard.model.request import GREETING, Request, Response

COMMON_SHARE = 0.1
MOST_BROKEN = 0.25
"""If more answers than this are blank or broken, the rest cannot show a model to be clean."""

_BATCH = 1_000


@dataclass(frozen=True)
class Diagnosis(Discovery):
    """`habits` has each habit once. Its `marker` counts it, and its `kind` says what it is."""

    ordinary: list[Habit]
    """The known markers that many answers have, but that were not shown to be overused."""
    broken: Counter[Rule]
    """The responses that were left out, by the gate's rule that excludes them."""
    responses: int
    """All that were given, whether or not they were left out."""

    @property
    def is_mostly_sound(self) -> bool:
        return self.broken.total() <= MOST_BROKEN * self.responses

    @property
    def enough_evidence(self) -> bool:
        return super().enough_evidence and self.is_mostly_sound


def diagnose(
    responses: Iterable[PromptAndAnswer],
    reference: Iterable[PromptAndAnswer] | None = None,
    markers: Iterable[Marker] = BUILT_IN.values(),
) -> Diagnosis:
    """What the responses overuse, most marked first. It asks no model and writes no file.

    Each response is its prompt, its answer without reasoning, and whether it was cut short.
    """
    rules = Counter[Rule | None]()
    sound_reference = None if reference is None else _sound(reference, Counter())
    corpus = Corpus(_sound(responses, rules), sound_reference, list(markers))
    wording = find_wording(corpus, corpus.markers)
    known = dict(known_habits(corpus))

    merger = _Merger(corpus)
    # Wording that a known marker counts is reported under that marker, even if the marker as a
    # whole is no commoner than usual.
    covering = {
        merger.whole_of(new, [habit for habit in known if habit.marker.name == new.covered_by])
        for new in wording.habits
    }
    overused = [habit for habit in known if known[habit] or habit in covering]
    habits = merger.merged([*wording.habits, *overused])
    common = [
        habit
        for habit in known
        if habit not in overused and habit.prompts >= MIN_GROUPS
        if (habit.responses.share or 0) >= COMMON_SHARE
    ]
    ordinary = merger.merged(common, apart_from=overused)
    return Diagnosis(
        sorted(habits, key=_excess_share, reverse=True),
        corpus,
        wording.tried,
        wording.needed,
        sorted(ordinary, key=lambda habit: habit.responses.share or 0, reverse=True),
        Counter({rule: count for rule, count in rules.items() if rule}),
        rules.total(),
    )


def _excess_share(habit: Habit) -> float:
    """The share of answers that have it, less the part that the comparison would account for."""
    figure, usual = habit.figures
    own = (habit.responses.share or 0) * (1 - usual / figure)
    return max([own, *map(_excess_share, habit.includes)])


def _sound(
    answers: Iterable[PromptAndAnswer], rules: Counter[Rule | None]
) -> Iterator[PromptAndAnswer]:
    """Leave out the answers that are blank, garbled or a loop, and count them in `rules`."""
    answers, request = iter(answers), Request((GREETING,))
    while batch := list(islice(answers, _BATCH)):
        # As in a log, answers that are alike stay in, since a stock reply is a habit.
        evidence = Evidence(BUILT_IN["em_dash"], SuiteSettings(), is_log=True)
        for _, text, truncated in batch:
            evidence.add(0, request, Response(text, truncated=truncated), Document(text, "literal"))
        rules.update(evidence.rules)
        yield from (answer for answer, rule in zip(batch, evidence.rules, strict=True) if not rule)


# Merging the findings that are one habit, which shows in their marking the same text.

_MOST = 0.6
_NEARLY_ALL = 0.8
_ANSWERS_CHECKED, _MISSES_ALLOWED = 30, 6
_MOST_WHOLES = 100
"""Only so many of the strongest new habits may absorb others, which keeps the pairs few."""
_SENTENCE_END = re.compile(r"[.!?。！？\n]")


def _count(habit: Habit) -> int:
    return habit.responses.count or 0


class _Merger:
    def __init__(self, corpus: Corpus) -> None:
        self._documents = [Document(text) for _, text in corpus.sides[0].sample]
        self._spans = cache(lambda number, habit: self._documents[number].spans(habit.marker))
        self._seen_in = cache(lambda habit: frozenset(habit.seen_in))

    def merged(self, found: Sequence[Habit], apart_from: Sequence[Habit] = ()) -> list[Habit]:
        """The habits, in their order. Any that is part of one in `apart_from` is left out."""
        groups = {habit: [habit] for habit in (*found, *apart_from)}
        # New wording gives way to a known marker, a short phrase to a long one, and a narrow
        # marker to a broad one.
        weakest_first = list(reversed(found))
        weakest_first.sort(key=lambda h: (0, len(h.text)) if h.is_new else (1, _count(h)))
        wholes = [h for at, h in enumerate(groups) if at < _MOST_WHOLES or not h.is_new]
        for habit in weakest_first:
            if whole := self.whole_of(habit, [h for h in wholes if h in groups and h is not habit]):
                groups[whole] += groups.pop(habit)
        return [_as_one(groups[habit], found) for habit in found if habit in groups]

    def whole_of(self, part: Habit, others: Sequence[Habit]) -> Habit | None:
        """The other habit to which most of its marks belong, if there is one."""
        marks = [
            (number, span)
            for number in part.seen_in[:_ANSWERS_CHECKED]
            for spans in [self._spans(number, part)]
            for span in dict.fromkeys(spans[:1] + spans[-1:])
        ]
        claims = {other: self._claimed(part, marks, other) for other in others}
        best = max(claims, key=lambda other: (len(claims[other]), not other.is_new), default=None)
        if best is None or not claims[best]:
            return None
        # Colons may be shared out between several habits, such as labels and preambles.
        claimed = set().union(*claims.values()) if part.marker.name == "colon" else claims[best]
        return best if len(claimed) >= _MOST * len(marks) else None

    def _claimed(self, part: Habit, marks: Sequence[tuple[int, Span]], whole: Habit) -> set[int]:
        """The positions in `marks` of those that belong to `whole`."""
        claimed: set[int] = set()
        for at, (number, span) in enumerate(marks):
            if at == _MISSES_ALLOWED and not claimed and part.marker.name != "colon":
                break  # There may be hundreds of new habits, and most pairs have nothing in common.
            text = self._documents[number].text
            others = self._spans(number, whole) if number in self._seen_in(whole) else ()
            if any(_belongs(part, span, whole, other, text) for other in others):
                claimed.add(at)
        return claimed


def _belongs(part: Habit, span: Span, whole: Habit, other: Span, text: str) -> bool:
    """Whether a mark of `part`, at `span`, is a piece of the mark of `whole` at `other`."""
    start, end = max(span[0], other[0]), min(span[1], other[1])
    overlap, size = end - start, span[1] - span[0]
    if overlap < 0 and _SENTENCE_END.search(text, end, start):
        return False
    if part.is_new:
        # Any words may stand in bold or in a list of three, and are then a habit of their own.
        if whole.kind == "formatting" and any(map(str.isalnum, part.text)):
            return False
        if 2 * overlap >= (other[1] - other[0] if whole.marker.name == "triad" else size):
            return True
        # A stock sentence may be found in pieces, and a known marker may mark only its start.
        is_as_rare = _count(whole) <= 3 * _count(part)
        is_formula = part.is_at_an_end and whole.marker.name in ("apology", "ai_disclaimer")
        is_stock = is_as_rare if whole.is_new or is_formula else whole.is_at_an_end
        are_words = "punctuation" not in (part.kind, whole.kind)
        return is_stock and are_words
    if part.marker.name == "colon":  # as in "**Cost**:" and "Here are some tips:"
        return whole.kind in ("formatting", "opening")
    if overlap <= 0:
        return False
    if part.kind == whole.kind != "wording":
        return not whole.is_new
    if part.kind in ("punctuation", "formatting") or whole.kind in ("punctuation", "formatting"):
        return False
    return 2 * overlap >= (size if whole.is_new else max(size, other[1] - other[0]))


def _as_one(group: Sequence[Habit], order: Sequence[Habit]) -> Habit:
    """A narrow marker names the habit if it has nearly all the marks: `em_dash`, not `any_dash`."""
    broad = group[0]
    alike = [
        habit
        for habit in order
        if habit in group and not habit.is_new and habit.kind == broad.kind and not broad.is_new
        if _count(habit) >= _NEARLY_ALL * _count(broad)
    ]
    named = min(alike, key=_count, default=broad)
    parts = [habit for habit in order if habit in group and habit is not named]
    parts = [habit for habit in parts if habit.text != named.text or not named.is_new]
    return replace(named, includes=tuple(habit for habit in parts if habit not in alike))
