"""Measuring a habit by replaying the model's answers: where a mark could come, and how likely."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import softplus

from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.measuring.replay import Excerpt, Replay, replays
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript
from emdash_guard.model.decoding import distribution
from emdash_guard.model.request import DEFAULT_SAMPLING

THRESHOLD = 0.003
"""A position counts if a mark has this probability there. The rest hold little of a habit."""


@dataclass
class HabitBatch:
    """A replay, with a value for each of its chosen positions."""

    replay: Replay
    marker: Tensor
    """The index of the marker that is likeliest there."""
    counted: Tensor
    """Whether a mark was written there, or had a probability above the threshold."""
    written_is_mark: Tensor
    """Whether a mark of several tokens began there. The written token then stands for the mark."""
    sampled: Tensor
    """The mark's probability when the answer was sampled, which may have been under an edit."""
    unsteered: Tensor = field(default_factory=lambda: torch.empty(0))
    """The log-odds of a mark at each counted position, from the first pass."""


class HabitReplay:
    """Replays a set of answers again and again, to measure their habits under different edits.

    Make the first pass over the batches while the model is unedited. Layers below `top` run only
    then. Each replay also reaches the answer's first contrast, which calibrating `dial` needs.
    """

    def __init__(
        self, studied: StudiedModel, transcripts: Sequence[Transcript], top: int, dial: MarkChoice
    ) -> None:
        self._studied, self.transcripts = studied, transcripts
        self.excerpts = [_up_to_last_chance(transcript, dial) for transcript in transcripts]
        self._unread = replays(studied, self.excerpts, top)
        self._batches: list[HabitBatch] = []
        totals = [sum(t.marks[m.name].expected for t in transcripts) for m in studied.markers]
        self._totals = torch.tensor(totals).clamp(min=1)

    def __iter__(self) -> Iterator[HabitBatch]:
        """Make each batch when it is reached: it takes far more memory before its first pass."""
        yield from list(self._batches)
        for replay in self._unread:
            self._batches.append(self._batch(replay))
            yield self._batches[-1]

    def log_odds(self, batch: HabitBatch) -> Tensor:
        """The log-odds of a mark at each counted position, at the sampling temperature.

        top_p is left out, because it has no gradient.
        """
        logits, is_mark = self._logits(batch)
        logits = logits / DEFAULT_SAMPLING.temperature
        lowest = torch.finfo(logits.dtype).min / 4
        mark, rest = (logits.masked_fill(x, lowest).logsumexp(-1) for x in (~is_mark, is_mark))
        odds = (mark - rest).cpu()
        if not len(batch.unsteered):
            batch.unsteered = odds.detach()
        return odds

    def weights(self, batch: HabitBatch) -> Tensor:
        """The factor that turns each counted position's probability into a share of its habit.

        A mark of several tokens is seen only where it was written. So one that had a chance of 1
        in 10 is weighted by 10, to stand for the places where it was as likely and not written.
        """
        chance = batch.unsteered.sigmoid().maximum(batch.sampled[batch.counted])
        seen = torch.where(batch.written_is_mark[batch.counted], chance, 1)
        return 1 / (seen.clamp(min=THRESHOLD) * self._totals[batch.marker[batch.counted]])

    def size(self, batch: HabitBatch) -> Tensor:
        """The size of the habits, with -log(1 - p) for p: that has a gradient even near p = 1."""
        odds = self.log_odds(batch)
        return (softplus(odds) * self.weights(batch)).sum()

    @torch.no_grad()
    def left(self) -> dict[str, float]:
        """The share of each habit that is left under the edit that is now applied."""
        now, before = torch.zeros(2, len(self._studied.markers))
        for batch in self:
            logits, is_mark = self._logits(batch)
            chances = (distribution(logits, DEFAULT_SAMPLING) * is_mark).sum(-1).clamp(max=1).cpu()
            if not len(batch.unsteered):
                batch.unsteered = chances.logit()
            markers = batch.marker[batch.counted]
            now.index_add_(0, markers, self.weights(batch) * chances)
            before.index_add_(0, markers, self.weights(batch) * batch.unsteered.sigmoid())
        shares = zip(self._studied.markers, now.tolist(), before.tolist(), strict=True)
        return {marker.name: after / whole for marker, after, whole in shares if whole}

    def _logits(self, batch: HabitBatch) -> tuple[Tensor, Tensor]:
        """The logits at the counted positions, and which tokens are marks at each."""
        logits = batch.replay.logits(batch.replay.among(batch.counted))
        is_mark = torch.zeros_like(logits, dtype=torch.bool)
        is_mark[:, self._studied.all_mark_tokens] = True
        is_mark[
            batch.written_is_mark[batch.counted], batch.replay.written[batch.written_is_mark]
        ] = True
        return logits, is_mark

    def _batch(self, replay: Replay) -> HabitBatch:
        chances, own = [], []
        for index, excerpt in zip(replay.members, replay.excerpts, strict=True):
            marks = self.transcripts[index].marks.values()
            written = {at for each in marks for at in each.written}
            chances += [[each.chances[at] for each in marks] for at in excerpt.positions]
            own += [at in written for at in excerpt.positions]
        likeliest, marker = torch.tensor(chances).max(-1)
        whole = torch.tensor(self._studied.all_mark_tokens, dtype=torch.long)
        written_is_mark = torch.tensor(own) & ~torch.isin(replay.written, whole)
        counted = written_is_mark | (likeliest >= THRESHOLD)
        return HabitBatch(replay, marker, counted, written_is_mark, likeliest)


def _up_to_last_chance(transcript: Transcript, dial: MarkChoice) -> Excerpt:
    """An answer up to its last possible mark, or its first contrast if that is later.

    The rest would cost as much to replay, and teach little.
    """
    marks = transcript.marks.values()
    likely = [at for each in marks for at, p in each.chances.items() if p >= 5 * THRESHOLD]
    written = [at for each in marks for at in each.written]
    last = max([-1, *likely, *written, *dial.for_contrast(transcript).positions[:1]])
    return Excerpt(transcript.tokens, [at for at in transcript.answer_positions if at <= last])
