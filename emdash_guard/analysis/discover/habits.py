"""Turning tested candidates into habits: correcting their p-values, merging and describing them."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from emdash_guard.analysis.discover.candidates import (
    MIN_GROUPS,
    Candidate,
    Floats,
    Search,
    text_numbers,
)
from emdash_guard.analysis.discover.corpus import (
    PLACES,
    AnswerSet,
    Corpus,
    Ints,
    Phrase,
    Place,
    PromptAndAnswer,
    as_ids,
)
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker, custom_marker

# Correcting for the thousands of candidates that are tried.

ALPHA = 0.05
ENGLISH_WORDS = 320_000
"""With no reference, any word in the frequency list might have stood out, at any place."""

_DECISIVE = 1e-4


def expected_false_findings(candidates: Sequence[Candidate], has_reference: bool) -> Floats:
    """For each candidate, the expected number of findings as strong as it that are due to chance.

    With a reference, candidates are weighted (Genovese, Roeder and Wasserman, 2006). Those in too
    few groups ever to reach a p-value are left out of its correction (Tarone, 1990).
    """
    p: Floats = np.array([candidate.p for candidate in candidates])
    if not has_reference:
        return p * (ENGLISH_WORDS * len(PLACES) + len(p))
    weights = _weights(candidates)
    entry = np.array([candidate.least_p for candidate in candidates]) / weights
    order = np.argsort(entry)
    # Without the margin, rounding could leave a candidate with p equal to `least_p` out of its own
    # count.
    able = np.searchsorted(entry[order], p / weights * (1 + 1e-6), side="right")
    finds: Floats = p / weights * np.cumsum(weights[order])[np.maximum(able, 1) - 1]
    return finds


def cutoff(finds: Sequence[float]) -> float:
    """The limit on expected false findings, by Benjamini and Hochberg's (1995) rule."""
    return max((f for rank, f in enumerate(sorted(finds), 1) if f <= ALPHA * rank), default=-1.0)


def _weights(candidates: Sequence[Candidate]) -> Floats:
    """How much of the allowed error each candidate gets.

    Punctuation, openings, endings, words and phrases of each length get a fixed share each. Within
    a share, more goes to what is rare in ordinary English, and to what appears in few groups.
    Neither depends on which side uses the candidate.
    """
    families = defaultdict(list)
    for number, candidate in enumerate(candidates):
        kind = min(candidate.length, 4) if candidate.place == "anywhere" else candidate.place
        families[kind].append(number)
    weights = np.zeros(len(candidates))
    for kind, numbers in families.items():
        excess_over_english, voters, least_p = np.array(
            [
                (candidates[n].excess_over_english, candidates[n].voters, candidates[n].least_p)
                for n in numbers
            ]
        ).T
        rank = np.searchsorted(np.sort(-excess_over_english), -excess_over_english) / len(numbers)
        raw = 1 / ((rank + 0.1) * np.maximum(voters, 15) ** 2)
        share = 2 if kind in (1, 2, 3, 4) else 1
        weights[numbers] = share * raw / (raw[least_p <= _DECISIVE].sum() + 10 * raw.max())
    return weights


# Merging findings that are one habit, which shows in their overlapping in the sampled answers.

_MOST = 0.6
_APART = 3.0


@dataclass(frozen=True)
class Merged:
    named: Candidate
    """The finding that names the habit."""
    findings: list[Candidate]
    responses: list[int]
    """The sampled responses that have it."""


def merge(
    found: Sequence[Candidate], corpus: Corpus, searches: Mapping[Place, Search]
) -> list[Merged]:
    """Merge the findings that overlap into habits, and return the strongest first."""
    starts = _locate(found, corpus, searches)
    found = sorted(
        (c for c in found if c in starts), key=lambda c: (-c.strength, -c.length, c.text)
    )
    narrower = _narrower(found)
    answer_at = text_numbers([answer.tokens["anywhere"] for answer, _ in corpus.sides[0].sample])
    owner = np.full(len(answer_at), -1)
    habits: list[Merged] = []
    for candidate in found:
        named = max(
            (c for c in narrower[candidate] if _excess(c) >= _MOST * _excess(candidate)),
            key=lambda c: (c.length, c.place != "anywhere", c.strength),
            default=candidate,
        )
        covered = starts[named][:, None] + np.arange(len(named.tokens))
        overlaps = owner[covered].max(axis=1)
        if (overlaps >= 0).mean() >= 0.5:
            habit = habits[np.bincount(overlaps[overlaps >= 0]).argmax()]
            if not _is_separate_habit(named, habit.named):
                habit.findings.append(candidate)
                continue
        owner[covered] = len(habits)
        responses = np.unique(answer_at[starts[named]]).tolist()
        habits.append(Merged(named, [named, candidate], responses))
    return habits


def _excess(candidate: Candidate) -> float:
    return candidate.uses[0] * (1 - 1 / candidate.ratio)


def _is_separate_habit(candidate: Candidate, other: Candidate) -> bool:
    """A common word must not hide a rare phrase that holds it, if the phrase is a habit itself."""
    is_rare = candidate.uses[0] * _APART <= other.uses[0]
    is_new = candidate.length >= 4 and not candidate.uses[1]
    return is_rare and (is_new or candidate.ratio >= _APART * other.ratio)


def _narrower(found: Sequence[Candidate]) -> dict[Candidate, list[Candidate]]:
    """For each finding, those that add words to it or tie it to a place, and itself."""
    known: dict[tuple[Place, Phrase], Candidate] = {(c.place, c.tokens): c for c in found}
    narrower = defaultdict(list)
    for whole in found:
        size = len(whole.tokens)
        parts = (whole.tokens[a:b] for a in range(size) for b in range(a + 1, size + 1))
        for key in {(place, part) for part in parts for place in (whole.place, "anywhere")}:
            if key in known:
                narrower[known[key]].append(whole)
    return narrower


def _locate(
    found: Sequence[Candidate], corpus: Corpus, searches: Mapping[Place, Search]
) -> dict[Candidate, Ints]:
    """Where each finding starts, in the tokens of the sampled responses end to end."""
    sample = [answer for answer, _ in corpus.sides[0].sample]
    sizes = np.array([len(answer.tokens["anywhere"]) // 4 for answer in sample])
    located: dict[Candidate, Ints] = {}
    for place, search in searches.items():
        wanted = {c.number: c for c in found if c.place == place}
        encoded = [answer.tokens.get(place, b"") for answer in sample]
        lacking = sizes - [len(text) // 4 for text in encoded]
        shifts = (lacking.cumsum() - (0 if place == "ending" else lacking))[text_numbers(encoded)]
        for starts, numbers in search.index.find(as_ids(encoded)):
            kept = np.flatnonzero(np.isin(numbers, list(wanted)))
            kept = kept[np.argsort(numbers[kept], kind="stable")]
            distinct, firsts = np.unique(numbers[kept], return_index=True)
            runs = np.split(starts[kept] + shifts[starts[kept]], firsts[1:])
            located |= {wanted[n]: run for n, run in zip(distinct.tolist(), runs, strict=False)}
    return located


# `discover`, and the habits that it returns.

MIN_RATIO = 2
MIN_RATIO_TO_ENGLISH = 5
MIN_RATIO_OF_A_WORD_TO_ENGLISH = 20
"""Any kind of text has its own common words, as advice has "help" and "recommend"."""
MIN_SHARE = 0.05
"""With no reference, a habit must be this common, since the comparison is a rough one."""

_PROMPTS_WITH_NO_REFERENCE = 5, 15
"""The fewest prompts that new wording needs, and as many as are enough whatever their share."""
_MAX_P = 0.005
_ANSWERS_CHECKED = 12
_CONTEXT = 45

HabitKind = Literal["word", "phrase", "opening", "ending", "punctuation", "wording", "formatting"]
"""`wording` is a known marker's list of words or its construction, anywhere in an answer."""
Comparison = Literal["reference", "english", "base_models", "shipped_limit", "nothing"]


@dataclass(frozen=True)
class HabitRate:
    rate: float
    """Per 1,000 words."""
    count: int | None = None
    share: float | None = None
    """The share of answers that have it. Ordinary English has it only at an end, and no `count`."""


@dataclass(frozen=True, eq=False)
class Habit:
    text: str
    """The wording or the mark. For a known marker that has many, it is the marker's name."""
    kind: HabitKind
    responses: HabitRate
    reference: HabitRate
    compared_with: Comparison
    """What the figures of `reference` are of."""
    prompts: int
    """How many prompts have it in their answers, apart from prompts that contain it themselves."""
    p: float
    """The p-value before the correction for many tests."""
    example: str
    marker: Marker
    covered_by: str | None
    """The given marker that already counts most of its uses."""
    seen_in: Sequence[int] = field(repr=False)
    """The places in the corpus's sample of the responses that have it."""
    includes: tuple["Habit", ...] = ()
    """The findings that are this same habit under another name, or a part of it."""

    @property
    def is_new(self) -> bool:
        """Whether its marker was made for it, and is not a built-in one or the user's own."""
        return self.covered_by != self.marker.name

    @property
    def figures(self) -> tuple[float, float]:
        """Its figure and the one to compare with: shares at an end of the answer, or else rates."""
        if self.is_at_an_end:
            return self.responses.share or 0, self.reference.share or 0
        return self.responses.rate, self.reference.rate

    @property
    def is_at_an_end(self) -> bool:
        return self.kind in ("opening", "ending")


@dataclass(frozen=True)
class Discovery:
    habits: list[Habit]
    """Strongest first, and only those that survive the correction."""
    corpus: Corpus
    tried: int
    needed: int
    """About how many groups must show a habit that the reference lacks, for it to be found."""

    @property
    def enough_evidence(self) -> bool:
        """If this is false, even a habit of most answers could be missed."""
        return self.corpus.groups >= 1.25 * self.needed

    @property
    def uncovered(self) -> list[Habit]:
        return [habit for habit in self.habits if habit.covered_by is None]


def discover(
    responses: Iterable[PromptAndAnswer],
    reference: Iterable[PromptAndAnswer] | None = None,
    markers: Iterable[Marker] = (),
) -> Discovery:
    """What the responses overuse against the reference, or else against ordinary English."""
    return find_wording(Corpus(responses, reference), list(markers))


def find_wording(corpus: Corpus, markers: Sequence[Marker]) -> Discovery:
    if not corpus.groups:
        return Discovery([], corpus, 0, 2 * MIN_GROUPS)
    sample = as_ids(a.tokens["anywhere"] for side in corpus.sides for a, _ in side.sample)
    names = corpus.lexicon.names(sample)
    # Only answers to the same prompts can show that a noun is a habit, and not a subject.
    nouns = set() if 2 * corpus.paired > corpus.groups else corpus.lexicon.nouns(sample)
    searches = {place: Search(corpus, place, names, nouns) for place in PLACES}
    tried = [candidate for search in searches.values() for candidate in search.candidates()]
    describer = _Describer(corpus, searches, markers)
    habits = [describer.habit(merged) for merged in _significant(tried, corpus, searches)]
    return Discovery(habits, corpus, len(tried), _needed(corpus, searches["anywhere"], len(tried)))


def _significant(
    tried: Sequence[Candidate], corpus: Corpus, searches: dict[Place, Search]
) -> list[Merged]:
    anywhere = searches["anywhere"]
    uses_anywhere = dict(zip(anywhere.index.phrases, anywhere.votes.uses[0], strict=True))

    def is_frequent(found: Candidate) -> bool:
        if corpus.has_reference:
            return found.ratio >= MIN_RATIO and found.supporters >= MIN_GROUPS
        search, uses = searches[found.place], found.uses[0]
        least = MIN_RATIO_OF_A_WORD_TO_ENGLISH * found.english_frequency * search.words
        return bool(
            found.ratio >= MIN_RATIO_TO_ENGLISH
            and (found.length > 1 or uses >= least)
            and found.supporters >= np.clip(MIN_SHARE * corpus.groups, *_PROMPTS_WITH_NO_REFERENCE)
            # Wording that is mostly used elsewhere is no opening or ending.
            and 2 * uses >= uses_anywhere.get(found.tokens, 0)
        )

    finds = {
        candidate: float(expected)
        for candidate, expected in zip(
            tried, expected_false_findings(tried, corpus.has_reference), strict=True
        )
        if candidate.p <= _MAX_P and is_frequent(candidate)
    }
    most = cutoff(list(finds.values()))
    habits = merge([candidate for candidate in finds if finds[candidate] <= most], corpus, searches)
    # Correct again after merging. Otherwise the many parts of one real phrase would count as many
    # findings, and loosen the cutoff for a false one.
    best = [min(map(finds.__getitem__, habit.findings)) for habit in habits]
    most = cutoff(best)
    return [habit for habit, expected in zip(habits, best, strict=True) if expected <= most]


def _needed(corpus: Corpus, search: Search, tried: int) -> int:
    if not corpus.has_reference:
        return 2 * MIN_GROUPS
    chance = min(search.votes.chance, 1 - 1e-9)
    return max(math.ceil(math.log(ALPHA / max(tried, 100), chance)), MIN_GROUPS)


class _Describer:
    def __init__(
        self, corpus: Corpus, searches: dict[Place, Search], markers: Sequence[Marker]
    ) -> None:
        self._sides, self._searches, self._markers = corpus.sides, searches, markers
        self._words = {place: [_words(side, place) for side in self._sides] for place in searches}
        self._documents = [Document(text) for _, text in corpus.sides[0].sample]
        self._names = {marker.name for marker in markers}

    def habit(self, merged: Merged) -> Habit:
        found = merged.named
        kind: HabitKind = "punctuation" if not found.length else "word"
        kind = "phrase" if found.length > 1 else kind
        marker = self._marker(found)
        documents = [self._documents[number] for number in merged.responses[:_ANSWERS_CHECKED]]
        uses = [(document, span) for document in documents for span in document.spans(marker)[:1]]
        rates = [*self._rates(found), self._in_english(found)]
        return Habit(
            text=found.text,
            kind=kind if found.place == "anywhere" else found.place,
            responses=rates[0],
            reference=rates[1],
            compared_with="reference" if len(self._sides) == 2 else "english",
            prompts=found.supporters,
            p=found.p,
            example=excerpt(uses[0][0].text, *uses[0][1]) if uses else found.text,
            marker=marker,
            covered_by=self._covering(documents, marker),
            seen_in=merged.responses,
        )

    def _rates(self, found: Candidate) -> Iterator[HabitRate]:
        totals = self._searches[found.place].votes.totals
        for side, words in enumerate(self._words[found.place]):
            share = found.answers[side] / max(int(totals[side]), 1)
            yield HabitRate(1000 * found.uses[side] / max(words, 1), found.uses[side], share)

    def _in_english(self, found: Candidate) -> HabitRate:
        """At an end, the share is of passages of English as long as these openings or endings."""
        search, frequency = self._searches[found.place], found.english_frequency
        share = -math.expm1(-frequency * search.words / max(int(search.votes.totals[0]), 1))
        return HabitRate(1000 * frequency, share=None if found.place == "anywhere" else share)

    def _marker(self, found: Candidate) -> Marker:
        text = found.text
        label = text if found.length else f"{unicodedata.name(text[0], 'sign')} {len(text)}"
        prefix = "habit" if found.place == "anywhere" else found.place
        name = "_".join([prefix, *re.findall(r"\w+", label.lower().replace("'", ""))])
        name = name if found.length else name.removesuffix("_1")
        while name in self._names:
            name += "_"
        self._names.add(name)
        at = None if found.place == "anywhere" else found.place
        if found.length:
            return custom_marker(name, words=[text], at=at, check=False)
        sign = r"\S" if text == "-" else re.escape(text[0])
        pattern = f"(?<!{sign}){re.escape(text)}(?!{sign})"
        return custom_marker(name, pattern=pattern, at=at, check=False)

    def _covering(self, documents: Sequence[Document], habit: Marker) -> str | None:
        uses = [document.spans(habit)[:5] for document in documents]

        def covered(marker: Marker) -> int:
            return sum(
                any(begin < end and start < stop for begin, stop in marks)
                for document, spans in zip(documents, uses, strict=True)
                for marks in [document.spans(marker)]
                for start, end in spans
            )

        best = max(self._markers, key=covered, default=None)
        return best.name if best and covered(best) * 3 > sum(map(len, uses)) * 2 else None


def _words(side: AnswerSet, place: Place) -> int:
    return sum(answer.words for answer in side.answers if place in answer.tokens)


def excerpt(text: str, start: int, end: int) -> str:
    first, last = max(start - _CONTEXT, 0), end + _CONTEXT
    before, after = text[first:start], text[end:last]
    before = "..." + before.split(" ", 1)[-1] if first else before
    after = after.rsplit(" ", 1)[0] + "..." if last < len(text) else after
    return " ".join(f"{before}{text[start:end]}{after}".split())
