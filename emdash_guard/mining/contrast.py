"""Where the model chooses between the two marks: in its own responses, or in minimal pairs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from emdash_guard.errors import InputError
from emdash_guard.files.prompts import Prompt
from emdash_guard.mining.corpus import Pair, Parts
from emdash_guard.mining.replay import Excerpt, replays
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import MEANT, NEVER_IN_PLAY, Transcript, generate

FEWEST_DECISIONS = 20
_AMPLE_DECISIONS = 100


@dataclass(frozen=True)
class Contrast:
    marks: list[Excerpt]
    contrasts: list[Excerpt]
    """The gap is the mean activation at `marks` less that at `contrasts`."""
    openings: list[Excerpt]
    """Where the mark could be written: what a circuit has to change."""
    habit: Callable[[], float]
    """How much of the mark the model now writes, on the part that is kept for choosing."""


def positions_in(excerpts: Sequence[Excerpt]) -> int:
    return sum(len(excerpt.positions) for excerpt in excerpts)


def decisions(transcripts: Sequence[Transcript]) -> tuple[list[Excerpt], list[Excerpt]]:
    return [t.for_mark() for t in transcripts], [t.for_contrast() for t in transcripts]


def enough_decisions(marks: Sequence[Excerpt], contrasts: Sequence[Excerpt]) -> bool:
    return min(positions_in(marks), positions_in(contrasts)) >= FEWEST_DECISIONS


def gather(
    subject: Subject, prompts: Sequence[Prompt], max_tokens: int, most_samples: int
) -> list[Transcript]:
    """Sample the prompts until there are ample decisions each way, or the samples are spent."""
    transcripts: list[Transcript] = []
    for sample in range(most_samples):
        transcripts += generate(subject, prompts, max_tokens, range(sample, sample + 1))
        fewer = min(map(positions_in, decisions(transcripts)))
        hopeless = sample > 0 and fewer * most_samples < FEWEST_DECISIONS * (sample + 1) / 2
        if fewer >= _AMPLE_DECISIONS or hopeless:
            break
    return transcripts


def from_transcripts(
    subject: Subject, transcripts: Sequence[Transcript], choosing: Sequence[Prompt], max_tokens: int
) -> Contrast:
    marks, contrasts = decisions(transcripts)
    if not enough_decisions(marks, contrasts):
        raise InputError(
            f"Too few decisions to mine on. In {len(transcripts):,} responses the model wrote "
            f"{subject.marker} {positions_in(marks)} times with a probability of at least {MEANT}, "
            f"and {subject.contrast} {positions_in(contrasts)} times with {subject.marker} at "
            f"{NEVER_IN_PLAY} or less; each needs {FEWEST_DECISIONS}. Give --prompts that bring "
            "the habit out, raise --samples or --max-tokens, or mine with --from pairs."
        )
    # A rare habit needs as many samples to measure as it needed to find.
    samples = range(max(1, min(4, _AMPLE_DECISIONS // positions_in(marks))))

    def habit() -> float:
        # As a rate, so that shorter answers do not pass for fewer marks.
        written = generate(subject, choosing, max_tokens, samples)
        tokens = sum(len(t.p_mark) for t in written)
        return sum(t.expected for t in written) / tokens if tokens else math.inf

    return Contrast(marks, contrasts, [t.whole_answer() for t in transcripts], habit)


def from_pairs(subject: Subject, pairs: Parts[Pair]) -> Contrast:
    """The two sentences are the same up to the break, so the gap is read on the mark itself."""
    marks, contrasts = _breaks(subject, pairs.mining)
    if len(marks) < FEWEST_DECISIONS:
        raise InputError(
            f"Too few pairs to mine on: a third are used, and of those {len(marks)} first differ "
            f"by {subject.marker} against {subject.contrast}. It takes {FEWEST_DECISIONS}."
        )
    choosing = _before(_breaks(subject, pairs.choosing)[0])

    @torch.no_grad()
    def habit() -> float:
        logits = (replay.logits(subject.loaded.model) for replay in replays(choosing))
        return sum(subject.log_odds(batch).sigmoid().sum().item() for batch in logits)

    return Contrast(marks, contrasts, _before(marks), habit)


def _breaks(subject: Subject, pairs: Sequence[Pair]) -> tuple[list[Excerpt], list[Excerpt]]:
    marks, contrasts = [], []
    for pair in pairs:
        mark, contrast = map(subject.loaded.tokenizer.encode, (pair.mark, pair.contrast))
        at = next((i for i, (a, b) in enumerate(zip(mark, contrast, strict=False)) if a != b), 0)
        if at and mark[at] in subject.mark_tokens and contrast[at] in subject.contrast_tokens:
            marks.append(Excerpt(mark, [at]))
            contrasts.append(Excerpt(contrast, [at]))
    return marks, contrasts


def _before(breaks: Sequence[Excerpt]) -> list[Excerpt]:
    return [Excerpt(excerpt.tokens, [excerpt.positions[0] - 1]) for excerpt in breaks]
