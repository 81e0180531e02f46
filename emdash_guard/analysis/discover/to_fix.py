"""Choosing the habits that `fix` removes when the user names none."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from emdash_guard.analysis.discover.diagnosis import Diagnosis, diagnose
from emdash_guard.analysis.discover.habits import Habit
from emdash_guard.analysis.discover.sampling import LiveModel, Questions, answers_of
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.errors import BackendError
from emdash_guard.measuring.options import BRIEF
from emdash_guard.model import progress
from emdash_guard.model.request import Request

MOST_HABITS = 20
_SHORTER = ((1, 192), (1, 96), (2, 96), (2, 48))
"""Cheaper ways to ask: every prompt or every second one, and the most tokens in an answer."""


@dataclass(frozen=True)
class HabitsToFix:
    found: Diagnosis
    shortened: Questions | None
    """What the model was asked, if that was less than `discover` asks."""

    @property
    def chosen(self) -> list[Habit]:
        return list(filter(is_wording_or_dash, self.found.habits))[:MOST_HABITS]

    @property
    def left_alone(self) -> list[Habit]:
        return [habit for habit in self.found.habits if not is_wording_or_dash(habit)]

    @property
    def weaker(self) -> list[Habit]:
        return list(filter(is_wording_or_dash, self.found.habits))[MOST_HABITS:]


def is_wording_or_dash(habit: Habit) -> bool:
    """Many users want the formatting, and colons and the like are needed in ordinary prose."""
    return habit.marker.guarded or habit.kind not in ("formatting", "punctuation")


def habits_to_fix(
    model: LiveModel, generator: ResponseGenerator, questions: Questions, tokens: float = math.inf
) -> HabitsToFix:
    """Diagnose the model as `discover` does, or more briefly if it may not write so many tokens.

    The choice does not depend on a clock, so a run that resumes finds the same habits.
    """
    for asked in _ever_shorter(questions):
        requests = model.requests(asked)
        is_cached = not generator.unknown(requests)
        if is_cached or most_tokens(asked, reasons=model.reasons) <= tokens:
            break
    cached = ", which are in the cache" * is_cached
    progress.announce(f"Looking for habits in the answers to {len(requests)} prompts{cached}")
    responses = generator.respond(
        requests, lambda done, total: progress.update(f"Answered {done} of {total} prompts")
    )
    found = diagnose(answers_of(requests, responses))
    if not found.is_mostly_sound:
        fault = next((f" In the first, {r.fault}." for r in responses if r.fault), "")
        raise BackendError(
            f"The model may be broken: {found.broken.total()} of its {found.responses} answers "
            f"are blank, failed, garbled or a loop.{fault} To fix it all the same, name its habits "
            "with --marker or --words."
        )
    return HabitsToFix(found, None if asked is questions else asked)


def most_tokens(questions: Questions, *, reasons: bool) -> int:
    reasoning = questions.reasoning_tokens or Request.reasoning_tokens
    is_reasoning = reasons and questions.reasoning_effort != "none"
    return len(questions.prompts) * (questions.max_tokens + reasoning * is_reasoning)


def _ever_shorter(questions: Questions) -> Sequence[Questions]:
    reasoning = min(questions.reasoning_tokens or math.inf, BRIEF.reasoning_tokens)
    return [
        questions,
        *(
            replace(
                questions,
                prompts=questions.prompts[::step],
                max_tokens=min(tokens, questions.max_tokens),
                reasoning_tokens=int(reasoning),
            )
            for step, tokens in _SHORTER
        ),
    ]
