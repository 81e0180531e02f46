"""A model that says nothing writes no mark. This keeps that from passing for a good circuit."""

from collections.abc import Callable, Sequence

from emdash_guard.errors import SteeringError
from emdash_guard.mining.selection import Step
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript

MOST_ANSWERS_LOST = 0.02


def steps_that_keep_answers(
    subject: Subject,
    chosen: Sequence[int],
    steps: Sequence[Step],
    unsteered: Sequence[Transcript],
    sample: Callable[[], list[Transcript]],
    say: Callable[[str], None],
) -> list[Step]:
    """Drop steps from the end until the steered model answers the prompts that `sample` asks.

    Replayed text cannot show this, since it goes on where the model would have stopped.
    """
    for kept in range(len(steps), 0, -1):
        size = steps[kept - 1].neurons
        with subject.steered(subject.each(chosen[:size])):
            lost = _answered(unsteered) - _answered(sample())
        if lost <= MOST_ANSWERS_LOST * len(unsteered):
            return list(steps[:kept])
        say(f"{size} neurons empty {lost} of {len(unsteered)} answers: undone")
    raise SteeringError(
        f"The neurons that lower {subject.marker} also stop the model from answering. "
        "Try a lower --budget, or a --text that is closer to its answers."
    )


def _answered(transcripts: Sequence[Transcript]) -> int:
    return sum(bool(transcript.answer.strip()) for transcript in transcripts)
