"""The answers that an edit is fitted on: sampled from the model, or made from minimal pairs."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from emdash_guard.errors import InputError
from emdash_guard.measuring.contrast import FEWEST_MARKS, MarkChoice
from emdash_guard.measuring.corpus import Pair, Splits
from emdash_guard.measuring.options import (
    SAMPLING,
    SEARCHING,
    Clock,
    GenerationSettings,
    suits_pairs,
)
from emdash_guard.measuring.replay import Excerpt
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Marks, Transcript, in_batches, request_for, respond
from emdash_guard.model.progress import announce
from emdash_guard.model.request import Request
from emdash_guard.records.prompts import Message, Prompt

_ENOUGH_MARKS, _ENOUGH_IN_TIME = 100, 300
"""More marks give a better fit, so a run that was given time for them takes more."""
_BATCHES_TO_FINISH = 4.5
"""The least time that fitting and checking a circuit take, in batches of sampling."""


@dataclass(frozen=True)
class Answers:
    train: list[Transcript]
    validation: list[Transcript]


def marks_written(studied: StudiedModel, transcripts: Sequence[Transcript]) -> dict[str, int]:
    """How many marks of each marker these answers hold."""
    names = (marker.name for marker in studied.markers)
    return {name: sum(len(t.marks[name].written) for t in transcripts) for name in names}


def sample_answers(
    studied: StudiedModel,
    prompts: Splits[Prompt],
    generation: GenerationSettings,
    most_samples: int,
    clock: Clock,
) -> Answers:
    """Sample in rounds, until the training answers hold enough marks of every marker.

    Under a time limit, it stops when its share of the time is used, unless it has too few marks.
    """
    answers, enough = Answers([], []), _ENOUGH_IN_TIME if clock.is_limited else _ENOUGH_MARKS
    clock.begin(SAMPLING)
    clock.begin(SEARCHING)
    was_short = False
    for sample in range(most_samples):
        mixed = _round(studied, prompts, generation, sample, answers)
        for batch in in_batches(studied, mixed) if clock.is_limited else [mixed]:
            begun = time.monotonic()
            written = respond(studied, [request for _, request in batch])
            for (split, _), transcript in zip(batch, written, strict=True):
                split.append(transcript)
            took, is_short = time.monotonic() - begun, bool(_shortage(studied, answers))
            if was_short and not is_short and clock.needs_fresh_start(_BATCHES_TO_FINISH * took):
                raise InputError(
                    "Finding enough marks took most of --minutes, and left too little time to fit "
                    "and check a circuit. The answers are cached, so run the same command again."
                )
            if clock.has_passed(SEARCHING if is_short else SAMPLING, took):
                return answers
            was_short = is_short
        # A marker that is this rare will not have enough marks in the end, so it is not waited for.
        rare = (
            FEWEST_MARKS * (sample + 1) / 2 / most_samples * (sample > 0 and not clock.is_limited)
        )
        counts = marks_written(studied, answers.train).items()
        fewest, rarest = min(((n, name) for name, n in counts if n >= rare), default=(enough, ""))
        if fewest >= enough:
            break
        announce(
            f"Sampling round {sample + 1} of up to {most_samples}: found {fewest} marks of "
            f"{rarest}, and looking for {enough}"
        )
    return answers


def _round(
    studied: StudiedModel,
    prompts: Splits[Prompt],
    generation: GenerationSettings,
    sample: int,
    answers: Answers,
) -> list[tuple[list[Transcript], Request]]:
    """Every training prompt and half as many validation prompts, each with the list for its answer.

    The two splits are interleaved, so that both have answers if the time runs out.
    """
    mixed, half = [], math.ceil(len(prompts.train) / 2)
    for at, prompt in enumerate(prompts.train):
        mixed.append((answers.train, request_for(studied, prompt, generation, sample)))
        if at % 2 == 0:
            lap, index = divmod(sample * half + at // 2, len(prompts.validation))
            request = request_for(studied, prompts.validation[index], generation, lap)
            mixed.append((answers.validation, request))
    return mixed


def _shortage(studied: StudiedModel, answers: Answers) -> str | None:
    """A sentence about the commonest marker, if even that was written too seldom to fit an edit."""
    in_validation = marks_written(studied, answers.validation)
    counts = marks_written(studied, answers.train)
    if any(count >= FEWEST_MARKS and in_validation[name] for name, count in counts.items()):
        return None
    count, name = max((count, name) for name, count in counts.items())
    if count < FEWEST_MARKS:
        return (
            f"Found {count} marks of {name} in the {len(answers.train):,} training answers, "
            f"and at least {FEWEST_MARKS} are needed."
        )
    return (
        f"Found no mark of {name} in the {len(answers.validation):,} validation answers, "
        "and at least one is needed."
    )


def require_marks(studied: StudiedModel, answers: Answers, clock: Clock) -> None:
    """Raise, with advice, if every marker was written too seldom to fit an edit."""
    if shortage := _shortage(studied, answers):
        remedies = [
            "give --prompts that bring the habit out",
            "raise --minutes" if clock.cut_short else "raise --samples or --max-tokens",
            *["mine with --from pairs"] * suits_pairs(studied.markers),
        ]
        raise InputError(
            f"Too few marks to mine on. {shortage} You can {', '.join(remedies[:-1])}, or "
            f"{remedies[-1]}."
        )


def answers_from_pairs(choice: MarkChoice, pairs: Splits[Pair]) -> Answers:
    """Each pair's sentence with the mark, as if the model had written it."""

    def written(mark: Excerpt) -> Transcript:
        at, request = mark.positions[0] - 1, Request((Message("user", ""),))
        marks = {choice.marker.name: Marks({at: 1}, [at], 1)}
        return Transcript(request, "", mark.tokens, marks, [at])

    splits = (choice.in_pairs(split).marks for split in (pairs.train, pairs.validation))
    return Answers(*([written(mark) for mark in marks] for marks in splits))
