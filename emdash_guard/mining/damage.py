"""What steering costs on a text: the rise in perplexity, and the KL divergence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from emdash_guard.mining.replay import Excerpt, Replay, replays
from emdash_guard.mining.subject import Subject
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.means import pooled_mean

PASSAGE_TOKENS = 256


@dataclass(frozen=True)
class Damage:
    perplexity: Estimate
    """The relative rise: 0.02 is 2%."""
    kl: Estimate
    """From the unsteered model's distribution over every token but the mark, in nats a token."""


def excerpts_of(
    subject: Subject, passages: Sequence[str], most: int = PASSAGE_TOKENS
) -> list[Excerpt]:
    most = min(most, subject.loaded.context or most)
    encoded = (subject.loaded.tokenizer.encode(text, verbose=False)[:most] for text in passages)
    return [Excerpt(tokens, range(len(tokens) - 1)) for tokens in encoded]


class DamageMeter:
    """Remembers how the model reads some text. Make it while the model is unsteered."""

    def __init__(self, subject: Subject, excerpts: Sequence[Excerpt]) -> None:
        self._subject, self._model, self._excerpts = subject, subject.loaded.model, excerpts
        with torch.no_grad():
            self._unsteered = [(r, r.forward(self._model)[1]) for r in replays(excerpts)]

    @torch.no_grad()
    def damage(self) -> Damage:
        """As the model now stands."""
        totals = []
        for replay, hidden in self._unsteered:
            compared = (values.cpu().double() for values in self._compare(replay, hidden))
            sums = [replay.rows.bincount(values) for values in (*compared, None)]
            totals.append(torch.stack(sums))
        losses, divergences, sizes = torch.cat(totals, 1).numpy()
        added = pooled_mean(losses, sizes)
        rise = Estimate(*(math.expm1(min(x, 700)) for x in (added.value, added.low, added.high)))
        kl = pooled_mean(divergences, sizes)
        return Damage(rise, replace(kl, low=max(kl.low, 0.0)))

    def _compare(self, replay: Replay, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The added loss and the KL at each position of one batch."""
        both = replay.forward(self._model, also=hidden)[0]
        members = (self._excerpts[index] for index in replay.members)
        written = [excerpt.tokens[at + 1] for excerpt in members for at in excerpt.positions]
        targets = torch.tensor(written * 2, device=both.device)
        loss_now, loss_before = cross_entropy(both, targets, reduction="none").chunk(2)
        now, before = self._subject.without_mark(both).log_softmax(-1).chunk(2)
        return loss_now - loss_before, (before.exp() * (before - now)).sum(-1)
