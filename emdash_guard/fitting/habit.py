"""The habit in a replay of the model's answers: where marks are in play, and how likely each is."""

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

IN_PLAY = 0.003
"""The least probability at which a position counts. The rest hold next to none of a habit."""


@dataclass
class HabitBatch:
    """A replay, with a value for each of its chosen positions."""

    replay: Replay
    marker: Tensor
    """The number of the marker that is likeliest there."""
    in_play: Tensor
    own_token: Tensor
    """Where a mark was written that no token is by itself. There the written token is the mark."""
    unsteered: Tensor = field(default_factory=lambda: torch.empty(0))
    """The log-odds of a mark at each position in play, from the first pass."""


class HabitReplay:
    """Make the first pass over its batches while the model is unsteered."""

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
        """Each is made as it is reached, since it takes far more memory until its first pass."""
        yield from list(self._batches)
        for replay in self._unread:
            self._batches.append(self._batch(replay))
            yield self._batches[-1]

    def log_odds(self, batch: HabitBatch) -> Tensor:
        """Of a mark at each position in play, at the sampling temperature. top_p has no slope."""
        logits, is_mark = self._logits(batch)
        logits = logits / DEFAULT_SAMPLING.temperature
        lowest = torch.finfo(logits.dtype).min / 4
        mark, rest = (logits.masked_fill(x, lowest).logsumexp(-1) for x in (~is_mark, is_mark))
        odds = (mark - rest).cpu()
        if not len(batch.unsteered):
            batch.unsteered = odds.detach()
        return odds

    def weights(self, batch: HabitBatch) -> Tensor:
        """What turns a probability in play into a share of its marker's habit.

        A mark that is known only where it was written stands for all the times that it was not.
        """
        seen = torch.where(batch.own_token[batch.in_play], batch.unsteered.sigmoid(), 1)
        return 1 / (seen.clamp(min=IN_PLAY) * self._totals[batch.marker[batch.in_play]])

    def size(self, batch: HabitBatch) -> Tensor:
        """With -log(1 - p) for each p, since that still responds where the model is sure."""
        odds = self.log_odds(batch)
        return (softplus(odds) * self.weights(batch)).sum()

    @torch.no_grad()
    def left(self) -> dict[str, float]:
        """The share of each habit that sampling would now give, for the markers in play."""
        now, before = torch.zeros(2, len(self._studied.markers))
        for batch in self:
            logits, is_mark = self._logits(batch)
            chances = (distribution(logits, DEFAULT_SAMPLING) * is_mark).sum(-1).clamp(max=1).cpu()
            if not len(batch.unsteered):
                batch.unsteered = chances.logit()
            markers = batch.marker[batch.in_play]
            now.index_add_(0, markers, self.weights(batch) * chances)
            before.index_add_(0, markers, self.weights(batch) * batch.unsteered.sigmoid())
        shares = zip(self._studied.markers, now.tolist(), before.tolist(), strict=True)
        return {marker.name: after / whole for marker, after, whole in shares if whole}

    def _logits(self, batch: HabitBatch) -> tuple[Tensor, Tensor]:
        """At the positions in play, as the model now stands, and which of them are marks."""
        logits = batch.replay.logits(batch.replay.among(batch.in_play))
        is_mark = torch.zeros_like(logits, dtype=torch.bool)
        is_mark[:, self._studied.all_mark_tokens] = True
        is_mark[batch.own_token[batch.in_play], batch.replay.written[batch.own_token]] = True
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
        own_token = torch.tensor(own) & ~torch.isin(replay.written, whole)
        return HabitBatch(replay, marker, own_token | (likeliest >= IN_PLAY), own_token)


def _up_to_last_chance(transcript: Transcript, dial: MarkChoice) -> Excerpt:
    """The rest of an answer would cost as much to replay, and teach little.

    Its first contrast is kept, for the dial.
    """
    marks = transcript.marks.values()
    likely = [at for each in marks for at, p in each.chances.items() if p >= 5 * IN_PLAY]
    written = [at for each in marks for at in each.written]
    last = max([-1, *likely, *written, *dial.for_contrast(transcript).positions[:1]])
    return Excerpt(transcript.tokens, [at for at in transcript.answer_positions if at <= last])
