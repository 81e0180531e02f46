"""The answers that an edit is fitted on: sampled from the model, or made from minimal pairs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from emdash_guard.errors import InputError
from emdash_guard.measuring.contrast import FEWEST_MARKS, MarkChoice
from emdash_guard.measuring.corpus import Pair, Splits
from emdash_guard.measuring.options import SAMPLING, Clock, GenerationSettings, suits_pairs
from emdash_guard.measuring.replay import Excerpt
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Marks, Transcript, in_batches, request_for, respond
from emdash_guard.model.progress import announce
from emdash_guard.model.request import Request
from emdash_guard.records.prompts import Message, Prompt

_ENOUGH_MARKS = 100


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

    Each round answers every training prompt once, and half as many validation prompts.
    """
    train, validation = prompts.train, prompts.validation
    answers, half = Answers([], []), math.ceil(len(train) / 2)
    for sample in range(most_samples):
        turns = (divmod(sample * half + at, len(validation)) for at in range(half))
        to_validate = [request_for(studied, validation[at], generation, lap) for lap, at in turns]
        to_train = [request_for(studied, prompt, generation, sample) for prompt in train]
        # The two splits are interleaved, so that both have answers if the time runs out.
        mixed = [(answers.train, request, at) for at, request in enumerate(to_train)]
        mixed += [(answers.validation, request, 2 * at) for at, request in enumerate(to_validate)]
        mixed.sort(key=lambda entry: entry[2])
        for batch in clock.within(SAMPLING, in_batches(studied, mixed, clock)):
            written = respond(studied, [request for _, request, _ in batch])
            for (split, *_), transcript in zip(batch, written, strict=True):
                split.append(transcript)
        counts = marks_written(studied, answers.train)
        fewest, rarest = min((count, name) for name, count in counts.items())
        hopeless = sample > 0 and fewest * most_samples < FEWEST_MARKS * (sample + 1) / 2
        if fewest >= _ENOUGH_MARKS or hopeless or clock.has_passed(SAMPLING):
            break
        announce(
            f"Sampling round {sample + 1} of up to {most_samples}: found {fewest} marks of "
            f"{rarest}, and looking for {_ENOUGH_MARKS}"
        )
    return answers


def require_marks(studied: StudiedModel, answers: Answers, clock: Clock) -> None:
    """Raise, with advice, if any marker was written too seldom to fit an edit."""
    in_validation = marks_written(studied, answers.validation)
    for name, count in marks_written(studied, answers.train).items():
        if count < FEWEST_MARKS:
            found = f"{count} marks of {name} in the {len(answers.train):,} training answers"
            needed = f"at least {FEWEST_MARKS} are needed"
        elif not in_validation[name]:
            found = f"no mark of {name} in the {len(answers.validation):,} validation answers"
            needed = "at least one is needed"
        else:
            continue
        remedies = [
            "give --prompts that bring the habit out",
            "raise --minutes" if clock.cut_short else "raise --samples or --max-tokens",
            *["mine with --from pairs"] * suits_pairs(studied.markers),
        ]
        raise InputError(
            f"Too few marks to mine on. Found {found}, and {needed}. You can "
            f"{', '.join(remedies[:-1])}, or {remedies[-1]}."
        )


def answers_from_pairs(choice: MarkChoice, pairs: Splits[Pair]) -> Answers:
    """Each pair's sentence with the mark, as if the model had written it."""

    def written(mark: Excerpt) -> Transcript:
        at, request = mark.positions[0] - 1, Request((Message("user", ""),))
        marks = {choice.marker.name: Marks({at: 1}, [at], 1)}
        return Transcript(request, "", mark.tokens, marks, [at])

    splits = (choice.in_pairs(split).marks for split in (pairs.train, pairs.validation))
    return Answers(*([written(mark) for mark in marks] for marks in splits))
