"""One loaded model's part in a probe: writing contexts, reading them, and its own rate."""

from collections.abc import Sequence

import torch

from emdash_guard.errors import InputError
from emdash_guard.gate.contexts import FEWEST_PROMPTS, Context, Contexts, fewer_prompts
from emdash_guard.gate.separation import Floats
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.mining.contrast import decisions, fewer_decisions, positions_in
from emdash_guard.mining.replay import Excerpt, replays
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript
from emdash_guard.model.loading import require_room, vocabulary_digest
from emdash_guard.research.probing.result import Written
from emdash_guard.stats import intervals
from emdash_guard.stats.tally import Tally
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.hooks import Reader, dial_reading

FEWEST_DECISIONS = 20


def contexts_of(subject: Subject, name: str, transcripts: Sequence[Transcript]) -> Contexts:
    marks, contrasts = decisions(transcripts)
    found = tuple(
        Context(
            prompt=transcript.prompt,
            answer=transcript.answer,
            marks=tuple(mark.positions),
            contrasts=tuple(contrast.positions),
            tokens=tuple(transcript.tokens[: max([*mark.positions, *contrast.positions]) + 1]),
        )
        for transcript, mark, contrast in zip(transcripts, marks, contrasts, strict=True)
        if mark.positions or contrast.positions
    )
    if (
        fewer_decisions(marks, contrasts) < FEWEST_DECISIONS
        or fewer_prompts(found) < FEWEST_PROMPTS
    ):
        raise InputError(
            f"Too few contexts. In {len(transcripts):,} responses {name} made "
            f"{positions_in(marks)} clear {subject.marker} decisions and {positions_in(contrasts)} "
            f"clear {subject.contrast} ones; each kind needs {FEWEST_DECISIONS}, from "
            f"{FEWEST_PROMPTS} prompts or more. Name the model with the habit first, give "
            "--prompts that bring it out, or raise --samples."
        )
    return Contexts(
        model=name,
        marker=subject.marker,
        contrast=subject.contrast,
        shape=subject.layout.shape,
        vocabulary=vocabulary_digest(subject.loaded.tokenizer),
        contexts=found,
    )


@torch.no_grad()
def read_dial(
    subject: Subject, circuit: Circuit, excerpts: Sequence[Excerpt]
) -> tuple[Floats, Floats]:
    """The dial and the mark's probability at every position, in the order of the excerpts."""
    for excerpt in excerpts:
        require_room(subject.loaded, excerpt.tokens)
    found: dict[int, torch.Tensor] = {}
    with Reader(subject.layout, circuit.addresses) as reader:
        for replay in replays(subject, excerpts):
            p_mark = subject.log_odds(replay.logits()).sigmoid().cpu()
            dial = dial_reading(circuit, reader.activations()).cpu()[replay.where]
            both = torch.stack([dial, p_mark], 1).split(replay.where.sum(1).tolist())
            found |= dict(zip(replay.members, both, strict=True))
    dials, probabilities = torch.cat([found[index] for index in sorted(found)]).double().numpy().T
    return dials, probabilities


def excerpts_of(contexts: Contexts) -> list[Excerpt]:
    return [Excerpt(context.tokens, context.positions) for context in contexts.contexts]


def tally_by_prompt(marker: Marker, transcripts: Sequence[Transcript]) -> Tally:
    """A claim about the model at large, so a prompt's samples count as one answer."""
    totals: dict[str, tuple[int, int]] = {}
    for transcript in transcripts:
        document = Document(transcript.answer)
        marks, size = totals.get(transcript.prompt, (0, 0))
        totals[transcript.prompt] = marks + document.count(marker), size + document.size("chars")
    counts, sizes = zip(*totals.values(), strict=True)
    return Tally.of(counts, sizes, range(len(totals)))


def written(marker: Marker, transcripts: Sequence[Transcript]) -> Written:
    tally = tally_by_prompt(marker, transcripts)
    unanswered = sum(not transcript.answer.strip() for transcript in transcripts)
    return Written(
        answers=len(transcripts) - unanswered,
        unanswered=unanswered,
        marks=round(tally.marks),
        rate=intervals.rate(tally, ERROR_RATE) if tally.size else None,
    )
