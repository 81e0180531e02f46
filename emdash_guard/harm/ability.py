"""Whether an edit cost the model right answers: the questions, their grading and the verdict."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from emdash_guard.config.yaml_file import load_yaml
from emdash_guard.errors import InputError
from emdash_guard.gate.answers import chance_of_guessing, is_right
from emdash_guard.harm.outcome import Ability, BeforeAfter, Status
from emdash_guard.measuring.corpus import in_turn
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.records.prompts import Expected, Message, Prompt, parse_expected, read_prompts
from emdash_guard.shipped import FIXTURES
from emdash_guard.stats.flips import Flips
from emdash_guard.stats.intervals import proportion
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.steering import UNSTEERED, Steering

if TYPE_CHECKING:
    from emdash_guard.measuring.studied_model import StudiedModel


# The questions.

QUICK_SET = "the quick set"
_QUICK_TOKENS, _OWN_TOKENS = 40, 256


@dataclass(frozen=True)
class QuestionSet:
    name: str
    questions: list[Prompt]
    max_tokens: int


def quick_set(limit: int | None = None) -> QuestionSet:
    """The shipped questions. The categories take turns, so any prefix has them all evenly."""
    kinds = defaultdict(list)
    for kind in load_yaml(FIXTURES / "ability" / "questions.yaml").validate(list[dict[str, Any]]):
        kinds[kind["category"]].append(_questions_of(kind))
    return QuestionSet(QUICK_SET, in_turn(map(in_turn, kinds.values()))[:limit], _QUICK_TOKENS)


def _questions_of(kind: dict[str, Any]) -> list[Prompt]:
    """Each question follows the kind's worked examples, which keep a model's answers short."""
    examples: list[Message] = []
    for subject, reply in kind["examples"].items():
        examples += Message("user", kind["ask"].format(subject)), Message("assistant", reply)
    questions = []
    for subject, typed in kind["questions"].items():
        expected = parse_expected(typed)
        if kind.get("exact"):
            expected = Expected(patterns=tuple(map(_exactly, expected.options)))
        turns = (*examples, Message("user", kind["ask"].format(subject)))
        questions.append(Prompt(messages=turns, category=kind["category"], expected=expected))
    return questions


def _exactly(text: str) -> str:
    """A pattern for this text anywhere in a reply. Only the spacing around symbols may differ."""
    parts = re.findall(r"\w+|\S", text)
    return r"\s*".join(
        rf"\b{part}\b" if re.match(r"\w", part) else re.escape(part) for part in parts
    )


def read_questions(path: Path) -> QuestionSet:
    """The user's own questions: any file of prompts in which each has an expected answer."""
    distinct: dict[tuple[Message, ...], Prompt] = {}
    for number, question in enumerate(read_prompts(path), 1):
        if question.expected is None:
            raise InputError(
                f"{path}: question {number} ({question.text[:60]!r}) has no expected answer. Give "
                "every question one, under a key or in a column called 'expected'."
            )
        if question.expected.problem:
            raise InputError(question.expected.problem)
        # A repeated question gets the same greedy answer, so it is no further evidence.
        distinct.setdefault(question.turns, question)
    if not distinct:
        raise InputError(f"{path} holds no questions.")
    return QuestionSet(path.name, list(distinct.values()), _OWN_TOKENS)


# The answers.


@dataclass(frozen=True)
class Graded:
    """One model's answer to one question."""

    prompt: str
    answer: str
    right: bool
    category: str | None = None
    chance: float = 0.0
    """How often a blind choice is right. It is 0 unless the question offers choices."""
    expected: str = ""
    """The right choice, if there are choices."""
    truncated: bool = False
    """The answer was cut off at the token limit."""


def answer(
    studied: "StudiedModel",
    questions: QuestionSet,
    generation: GenerationSettings,
    steering: Steering = UNSTEERED,
) -> list[Graded]:
    """The model's greedy answer to each question."""
    from emdash_guard.measuring.transcripts import generate_greedily

    generation = generation.but(max_tokens=questions.max_tokens)
    asked = questions.questions
    replies = generate_greedily(studied, asked, generation, steering)
    return [grade(q, r.answer, r.truncated) for q, r in zip(asked, replies, strict=True)]


def grade(question: Prompt, reply: str, truncated: bool = False) -> Graded:
    expected, text = question.expected, question.text
    assert expected
    chance = chance_of_guessing(expected, text)
    choice = expected.options[0].casefold() if chance else ""
    right = is_right(expected, reply, text)
    return Graded(text, reply, right, question.category, chance, choice, truncated)


# The verdict.

_FALSE_ALARM = 0.01
"""The whole set has this chance of a false alarm, and its categories share as much again."""
_ABOVE_CHANCE = 0.05
"""How far a score must clearly be above guessing. Even open questions are sometimes hit by luck."""
_MOST_QUESTIONS = 100_000
_EXAMPLES = 3
_Pair = tuple[Graded, Graded]


def compare(name: str, before: Sequence[Graded], after: Sequence[Graded]) -> list[Ability]:
    """The whole set, and then each of its categories. A category that fails makes the set fail."""
    if [each.prompt for each in before] != [each.prompt for each in after]:
        raise InputError(f"The two models were not asked the same questions of {name}.")
    pairs = list(zip(before, after, strict=True))
    categories = defaultdict(list)
    for pair in pairs:
        if pair[0].category:
            categories[pair[0].category].append(pair)
    parts = [
        _ability(category, name, members, _FALSE_ALARM / len(categories))
        for category, members in categories.items()
        if len(members) < len(pairs)
    ]
    whole = _ability(name, None, pairs, _FALSE_ALARM)
    if whole.status != "fail" and (failed := [part for part in parts if part.status == "fail"]):
        worst = max(failed, key=lambda part: part.loss.value)
        whole = whole.model_copy(update={"status": "fail", "reason": worst.reason})
    return [whole, *parts]


def _ability(name: str, part_of: str | None, pairs: Sequence[_Pair], alpha: float) -> Ability:
    flips = Flips.of([old.right for old, _ in pairs], [new.right for _, new in pairs])
    lost = [(old, new) for old, new in pairs if old.right and not new.right]
    cut_before = sum(old.truncated for old, new in pairs if new.right and not old.right)
    cut_after = sum(new.truncated for _, new in lost)
    rule = _Rule(_guessing([old for old, _ in pairs]), alpha, cut_before - cut_after)
    where = f"{name} in {part_of}" if part_of else name
    return Ability(
        name=name,
        part_of=part_of,
        status=rule.status(flips),
        reason=rule.reason(flips, where),
        questions=len(pairs),
        before=round(flips.before),
        after=round(flips.after),
        lost=len(lost),
        gained=round(flips.gained),
        loss=flips.loss(),
        examples=[
            BeforeAfter(prompt=old.prompt, before=old.answer, after=new.answer)
            for old, new in lost[:_EXAMPLES]
        ],
    )


def _guessing(answers: Sequence[Graded]) -> float:
    """The score of choosing blindly, or of always making the same choice if that does better."""
    same_choice = Counter(each.expected for each in answers if each.chance and each.expected)
    return max([sum(each.chance for each in answers), *same_choice.values()]) / len(answers)


@dataclass(frozen=True)
class _Rule:
    """Decides a status from the flips, and explains it."""

    chance: float
    alpha: float
    gained_by_brevity: int
    """The gained answers that had been cut off, minus the lost answers that are now cut off."""

    def status(self, flips: Flips) -> Status:
        if flips.p <= self.alpha and not flips.is_trivial(self.chance):
            return "fail"
        # An edit that only shortens answers lets more of them fit, which could hide a real loss.
        earned = replace(flips, gained=max(flips.gained - max(self.gained_by_brevity, 0), 0))
        return "pass" if self._rules_out_harm(earned) else "not shown"

    def _rules_out_harm(self, flips: Flips) -> bool:
        score = proportion(flips.before, flips.questions, ERROR_RATE)
        is_above_floor = score.low > self.chance + _ABOVE_CHANCE
        return is_above_floor and flips.loss().high <= flips.margin(self.chance)

    def reason(self, flips: Flips, where: str) -> str:
        status, loss = self.status(flips), flips.loss()
        score = f"{flips.before:,.0f} of {flips.questions:,.0f}"
        change = f"went from {score} to {flips.after:,.0f}"
        if flips.after == flips.before:
            change = f"stayed at {score}"
        counts = f"{flips.lost:,.0f} lost and {flips.gained:,.0f} gained"
        counts = counts if flips.lost or flips.gained else "none lost or gained"
        figures = f"On {where}, right answers {change}, with {counts}."
        if status == "fail":
            cut = -self.gained_by_brevity > (flips.lost - flips.gained) / 2
            why = ", mostly in answers that now run past the token limit" * cut
            return f"{figures} That is a loss of {_points(loss.value)}{why}, and is not chance."
        if status == "pass":
            bound = f"Any loss is at most {_bound(loss.high)}"
            return f"{figures} {bound if loss.high > 0 else 'That is a gain'}, with 95% confidence."
        return f"{figures} {self._why_not_shown(flips)}"

    def _why_not_shown(self, flips: Flips) -> str:
        if flips.before / flips.questions <= self.chance + _ABOVE_CHANCE:
            floor = f"the {self.chance:.0%} that guessing gets" if self.chance else "zero"
            return f"The score before was too near {floor} to show harm, so use easier questions."
        if self._rules_out_harm(flips):
            return (
                f"But {self.gained_by_brevity:,} of the gains may only be answers that now fit in "
                "the token limit, and they could hide a loss."
            )
        high, margin = flips.loss().high, flips.margin(self.chance)
        doubt = f"The loss could be as much as {_bound(high)}, where {_points(margin)} would pass"
        if high <= margin:
            doubt = "The score before is not clearly above what luck could give"
        needed = self._questions_needed(flips)
        if needed is None:
            return f"{doubt}, and more questions of this kind are unlikely to settle it."
        return f"{doubt}, and about {needed:,} questions in all would settle it."

    def _questions_needed(self, flips: Flips) -> int | None:
        """How many would give a pass or a fail, if they flipped as often as these did."""
        needed = int(flips.questions)
        while needed < _MOST_QUESTIONS:
            step = max(10, 10 ** (int(math.log10(needed)) - 1))
            needed += step - needed % step
            factor = needed / flips.questions
            scaled = replace(self, gained_by_brevity=round(self.gained_by_brevity * factor))
            if scaled.status(flips.times(factor)) != "not shown":
                return needed
        return None


def _bound(share: float) -> str:
    """Rounded up, so that it does not flatter."""
    return _points(math.ceil(1000 * share) / 1000)


def _points(share: float) -> str:
    return f"{100 * share:.1f} points"
