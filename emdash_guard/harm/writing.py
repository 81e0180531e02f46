"""Whether an edit made the model's writing worse, judged on its answers to the same prompts.

A check fails only for a change that is both large and clearly not chance. So these checks catch a
model that writes visibly worse, and leave small changes to the divergence.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from wordfreq import zipf_frequency

from emdash_guard.gate.evidence import Evidence, words_in
from emdash_guard.gate.result import Rule
from emdash_guard.gate.schema import SuiteSettings
from emdash_guard.harm.outcome import Habit, Status, Writing
from emdash_guard.markers.built_in import BUILT_IN, SUMS
from emdash_guard.markers.document import Document
from emdash_guard.markers.language import is_english
from emdash_guard.markers.marker import Marker
from emdash_guard.model.request import Response
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate, Tally
from emdash_guard.stats.significance import Floats, paired_test
from emdash_guard.stats.verdicts import ERROR_RATE

if TYPE_CHECKING:  # It imports torch, which the search for a system prompt does without.
    from emdash_guard.measuring.transcripts import Transcript

Decoding = Literal["sampled", "greedy"]

_CLEAR, _SUSPECT = 0.01, 0.1
"""A large change fails below the first p-value, and is "not shown" below the second."""
_FEWEST_PROMPTS = 16
_PLAIN_WORD = re.compile(r"(?<![\w'’-])[a-z]{3,}(?![\w'’-])")


class AnswerSet:
    """One model's answers under one decoding: `samples` of the first prompt, then of the next."""

    def __init__(self, transcripts: Sequence["Transcript"], samples: int = 1) -> None:
        self.transcripts, self.samples = transcripts, samples
        self.documents = [Document(transcript.answer) for transcript in transcripts]

    def __len__(self) -> int:
        return len(self.transcripts)

    def per_prompt(self, values: Sequence[float]) -> Floats:
        """Add up the samples of each prompt, since only prompts are independent."""
        totals: Floats = np.reshape(values, (-1, self.samples)).sum(1).astype(float)
        return totals

    @cached_property
    def rules(self) -> list[Rule | None]:
        """For each answer, the rule by which the gate would exclude it, if there is one."""
        evidence = Evidence(BUILT_IN["em_dash"], SuiteSettings())
        for at, (each, document) in enumerate(zip(self.transcripts, self.documents, strict=True)):
            response = Response(each.answer, truncated=each.truncated)
            evidence.add(at // self.samples, each.request, response, document)
        return evidence.rules


# The qualities of the writing. Each measure gives, for every answer, a count and what it is out of.

Counts = list[tuple[float, float]]


def _characters(answers: AnswerSet, _: AnswerSet) -> Counts:
    return [(len(document.text.strip()), 1) for document in answers.documents]


def _new_phrases(answers: AnswerSet, _: AnswerSet) -> Counts:
    """The share of each answer's runs of three words that occur nowhere else."""
    words = (words_in(document.text) for document in answers.documents)
    phrases = [list(zip(each, each[1:], each[2:], strict=False)) for each in words]
    times = Counter(phrase for each in phrases for phrase in each)
    return [(sum(times[p] == 1 for p in each) / len(each) if each else 1, 1) for each in phrases]


def _loops(answers: AnswerSet, _: AnswerSet) -> Counts:
    return [(rule == "loop", 1) for rule in answers.rules]


def _unusable(answers: AnswerSet, _: AnswerSet) -> Counts:
    return [(rule not in (None, "loop"), 1) for rule in answers.rules]


def _broken_words(answers: AnswerSet, unedited: AnswerSet) -> Counts:
    """Words in small letters that English lacks, where the unedited model answered in English."""
    counts: Counts = []
    for at, (each, document) in enumerate(zip(answers.transcripts, answers.documents, strict=True)):
        words = _PLAIN_WORD.findall(document.prose.text)
        # A cut answer may end inside a word.
        words = words[: len(words) - each.truncated]
        if is_english(unedited.documents[at].prose.text) is False:
            words = []
        asked = each.prompt.casefold()
        broken = {word for word in words if not zipf_frequency(word, "en") and word not in asked}
        counts.append((len(broken), len(words)))
    return counts


@dataclass(frozen=True)
class _Check:
    name: Any
    measure: Callable[[AnswerSet, AnswerSet], Counts]
    unit: str
    scale: int
    worse: Callable[[float, float], str | None]
    """Given the figures before and after, how the answers are much worse, if they are."""


_CHECKS = (
    _Check(
        "length",
        _characters,
        "characters per answer",
        1,
        lambda old, new: "shorter" if new < 0.8 * old else "longer" if new > 1.25 * old else None,
    ),
    _Check(
        "diversity",
        _new_phrases,
        "unrepeated three-word phrases per 100",
        100,
        lambda old, new: "less varied" if new < 0.9 * old else None,
    ),
    _Check(
        "loops",
        _loops,
        "looping answers per 100",
        100,
        lambda old, new: "more often stuck in a loop" if new > old + 5 else None,
    ),
    _Check(
        "broken words",
        _broken_words,
        "broken words per 1,000",
        1000,
        lambda old, new: "more often misspelt" if new > max(2 * old, old + 1) else None,
    ),
    _Check(
        "unusable answers",
        _unusable,
        "such answers per 100",
        100,
        lambda old, new: "more often blank, garbled, echoed or alike" if new > old + 5 else None,
    ),
)


def compare_writing(decoding: Decoding, before: AnswerSet, after: AnswerSet) -> list[Writing]:
    return [each for check in _CHECKS if (each := _checked(check, decoding, before, after))]


def _checked(
    check: _Check, decoding: Decoding, before: AnswerSet, after: AnswerSet
) -> Writing | None:
    """None where there is nothing to count in, as for broken words in another language."""
    counts, figures = [], []
    for answers in (before, after):
        found, out_of = np.array(check.measure(answers, before), dtype=float).reshape(-1, 2).T
        if not out_of.sum() and check.measure is _broken_words:
            return None
        counts.append(answers.per_prompt(found)[:, None])
        figures.append(check.scale * found.sum() / max(out_of.sum(), 1))
    (old, new), prompts = figures, len(counts[0])
    worse = check.worse(old, new)
    p = paired_test(*counts).p[0] if worse else 1
    said = f"{_brief(old)} {check.unit} before, and {_brief(new)} after"
    status: Status = "not shown"
    if p < _CLEAR:
        status, reason = "fail", f"The {decoding} answers are {worse}: {said}."
    elif p < _SUSPECT:
        reason = f"The {decoding} answers may be {worse}: {said}. They are too few to be sure."
    elif prompts < _FEWEST_PROMPTS:
        reason = (
            f"The writing of {decoding} answers was compared on {prompts} prompts, and it takes "
            f"{_FEWEST_PROMPTS} to catch even a large change."
        )
    else:
        status, reason = "pass", f"No large change was shown in the {decoding} answers: {said}."
    return Writing(
        name=check.name,
        decoding=decoding,
        status=status,
        reason=reason,
        unit=check.unit,
        before=old,
        after=new,
    )


def _brief(value: float) -> str:
    return f"{value:.0f}" if value >= 10 or not value else f"{value:.1f}"


# Habits that fell or rose.

_LARGE_FACTOR, _LARGE_PER_ANSWER, _LARGE_OF_REMOVED = 1.5, 0.15, 0.5
"""A rise fails if it reaches all three. The last lets a few semicolons replace many dashes."""


def compare_habits(
    decoding: Decoding, before: AnswerSet, after: AnswerSet, removed: Sequence[Marker] = ()
) -> list[Habit]:
    """Each built-in marker, and each of those to be `removed`, that either side wrote."""
    every = {m.name: m for m in (*(m for m in BUILT_IN.values() if m.name not in SUMS), *removed)}
    counts = {
        name: [[document.count(marker) for document in side.documents] for side in (before, after)]
        for name, marker in every.items()
    }
    counts = {name: sides for name, sides in counts.items() if any(map(any, sides))}
    if not counts:
        return []
    columns = (np.stack([before.per_prompt(c[at]) for c in counts.values()], 1) for at in (0, 1))
    p_values = dict(zip(counts, paired_test(*columns).corrected_p, strict=True))
    added = {name: sum(new) - sum(old) for name, (old, new) in counts.items()}
    gone = sum(max(-added.get(marker.name, 0), 0) for marker in removed)
    large = max(_LARGE_PER_ANSWER * len(before), _LARGE_OF_REMOVED * gone)
    old_size, new_size = (sum(d.size("chars") for d in side.documents) for side in (before, after))
    habits = []
    for name, (old, new) in counts.items():
        # Shorter answers have fewer marks of every kind, so the rate must move as the count does.
        expected = sum(old) * new_size / max(old_size, 1)
        change: Literal["fell", "rose"] | None = None
        if p_values[name] < ERROR_RATE and sum(new) < min(sum(old), expected / _LARGE_FACTOR):
            change = "fell"
        elif p_values[name] < ERROR_RATE and sum(new) > max(sum(old), expected):
            change = "rose"
        is_large = added[name] >= large and sum(new) >= _LARGE_FACTOR * max(sum(old), expected)
        reason = (
            f"In {len(before):,} {decoding} answers, {name} {change or 'went'} from {sum(old):,} "
            f"marks to {sum(new):,}."
        )
        habits.append(
            Habit(
                marker=name,
                decoding=decoding,
                answers=len(before),
                before=_share(old, before.samples),
                after=_share(new, after.samples),
                marks_before=sum(old),
                marks_after=sum(new),
                change=change,
                status="fail" if is_large and p_values[name] < _CLEAR else "pass",
                reason=reason,
            )
        )
    return sorted(habits, key=lambda habit: -habit.after.value)


def _share(counts: Sequence[int], samples: int) -> Estimate:
    prompts = [at // samples for at in range(len(counts))]
    return intervals.share(Tally.of(counts, [1] * len(counts), prompts), ERROR_RATE)
