"""Where the model chooses between a mark and its contrast: in its answers, or in minimal pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from emdash_guard.errors import InputError
from emdash_guard.measuring.corpus import Pair, Parts
from emdash_guard.measuring.options import SAMPLING, Clock, GenerationSettings
from emdash_guard.measuring.replay import Excerpt
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Marks, Transcript, in_batches, request_for, respond
from emdash_guard.model.progress import announce
from emdash_guard.model.request import Request
from emdash_guard.records.prompts import Message, Prompt

FEWEST_MARKS = 8
_AMPLE_MARKS = 100

Decisions = tuple[list[Excerpt], list[Excerpt]]
"""For the mark, and for its contrast."""


@dataclass(frozen=True)
class Answers:
    mining: list[Transcript]
    choosing: list[Transcript]


def positions_in(excerpts: Sequence[Excerpt]) -> int:
    return sum(len(excerpt.positions) for excerpt in excerpts)


def least_decisive(transcripts: Sequence[Transcript]) -> float:
    """A mild habit has few sure marks, and then the likeliest that were written stand for them."""
    chances = sorted(t.p_mark[at] for t in transcripts for at in t.wrote_mark)
    return min([1, *(t.least_decisive for t in transcripts[:1]), *chances[-FEWEST_MARKS:][:1]])


def decisions(transcripts: Sequence[Transcript]) -> Decisions:
    least = least_decisive(transcripts)
    marks = [replace(t, least_decisive=least).for_mark() for t in transcripts]
    return marks, [t.for_contrast() for t in transcripts]


def fewer_decisions(marks: Sequence[Excerpt], contrasts: Sequence[Excerpt]) -> int:
    return min(positions_in(marks), positions_in(contrasts))


def marks_written(studied: StudiedModel, transcripts: Sequence[Transcript]) -> dict[str, int]:
    names = (marker.name for marker in studied.markers)
    return {name: sum(len(t.marks[name].written) for t in transcripts) for name in names}


def gather(
    studied: StudiedModel,
    prompts: Parts[Prompt],
    generation: GenerationSettings,
    most_samples: int,
    clock: Clock,
) -> Answers:
    """Two answers to mine on for each to choose with, until there are ample marks of each kind."""
    mining, choosing = prompts.mining, prompts.choosing
    answers, half = Answers([], []), -(-len(mining) // 2)
    for sample in range(most_samples):
        # Each sample of the prompts for mining comes with the next half of those for choosing.
        turns = (divmod(sample * half + at, len(choosing)) for at in range(half))
        others = [request_for(studied, choosing[at], generation, lap) for lap, at in turns]
        own = [request_for(studied, prompt, generation, sample) for prompt in mining]
        mixed = [(answers.mining, r, at) for at, r in enumerate(own)]
        mixed += [(answers.choosing, r, 2 * at) for at, r in enumerate(others)]
        mixed.sort(key=lambda entry: entry[2])
        for batch in clock.within(SAMPLING, in_batches(studied, mixed, clock)):
            written = respond(studied, [request for _, request, _ in batch])
            for (part, *_), transcript in zip(batch, written, strict=True):
                part.append(transcript)
        fewest = min(marks_written(studied, answers.mining).values())
        hopeless = sample > 0 and fewest * most_samples < FEWEST_MARKS * (sample + 1) / 2
        if fewest >= _AMPLE_MARKS or hopeless or clock.has_passed(SAMPLING):
            break
        announce(f"Round {sample + 1} of up to {most_samples}: {fewest} of {_AMPLE_MARKS} marks")
    return answers


def require_marks(studied: StudiedModel, answers: Answers, clock: Clock) -> None:
    choosing = marks_written(studied, answers.choosing)
    for name, count in marks_written(studied, answers.mining).items():
        if count < FEWEST_MARKS or not choosing[name]:
            remedies = [
                "give --prompts that bring the habit out",
                "raise --minutes" if clock.cut_short else "raise --samples or --max-tokens",
                *["mine with --from pairs"] * bool(studied.markers[0].spellings),
            ]
            raise InputError(
                f"Too few marks to mine on. The model wrote {name} {count} times in "
                f"{len(answers.mining):,} responses, where it takes {FEWEST_MARKS}, and "
                f"{choosing[name]} times in the {len(answers.choosing):,} for choosing. You can "
                f"{', '.join(remedies[:-1])}, or {remedies[-1]}."
            )


def breaks(studied: StudiedModel, pairs: Sequence[Pair]) -> Decisions:
    """The two sentences are the same up to the break, so the gap is read on the mark itself."""
    marks, contrasts = [], []
    for pair in pairs:
        mark, contrast = map(studied.loaded.tokenizer.encode, (pair.mark, pair.contrast))
        at = next((i for i, (a, b) in enumerate(zip(mark, contrast, strict=False)) if a != b), 0)
        if at and mark[at] in studied.mark_tokens and contrast[at] in studied.contrast_tokens:
            marks.append(Excerpt(mark, [at]))
            contrasts.append(Excerpt(contrast, [at]))
    if len(marks) < FEWEST_MARKS:
        raise InputError(
            f"Too few pairs to mine on: a third are used, and of those {len(marks)} first differ "
            f"by {studied.marker} against {studied.contrast}. It takes {FEWEST_MARKS}."
        )
    return marks, contrasts


def as_answers(studied: StudiedModel, pairs: Parts[Pair]) -> Answers:
    """Each sentence with the mark, as if the model had written it."""

    def written(mark: Excerpt) -> Transcript:
        at, request = mark.positions[0] - 1, Request((Message("user", ""),))
        return Transcript(request, "", mark.tokens, {studied.marker: Marks({at: 1}, [at], 1)}, [])

    parts = (breaks(studied, part)[0] for part in (pairs.mining, pairs.choosing))
    return Answers(*([written(mark) for mark in marks] for marks in parts))
