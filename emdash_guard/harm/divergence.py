"""Measuring an edit's damage to ordinary text: the rise in perplexity, and the KL divergence."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from emdash_guard.harm.outcome import Damage, KindDamage, LostToken
from emdash_guard.measuring.corpus import TextSample
from emdash_guard.measuring.replay import Excerpt, Replay, replays
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model import progress
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.means import pooled_mean
from emdash_guard.steering.edit import Edit

PASSAGE_TOKENS = 256
_TOKENS_LISTED = 5
_FAINT = 1 / 8
"""The strength at which to measure the KL that comes from rounding alone, as in bfloat16.

An edit this faint has only a 64th of its own KL, but it still changes how the numbers are rounded.
"""


class DamageMeter:
    """Remembers the unedited model's predictions of some text, to compare edits with them.

    The edits may change only layer `top` and those above it.
    """

    def __init__(self, studied: StudiedModel, top: int = 0) -> None:
        self._studied, self._top = studied, top
        self._read: list[tuple[Replay, Tensor, list[str]]] = []

    def __len__(self) -> int:
        return sum(len(kinds) for *_, kinds in self._read)

    def batches(
        self, passages: Sequence[TextSample], most: int = PASSAGE_TOKENS
    ) -> Iterator[tuple[Replay, list[str]]]:
        """Replays of each passage's first `most` tokens, with the kind of text in each row."""
        loaded = self._studied.loaded
        most = min(most, loaded.context or most)
        encoded = (loaded.tokenizer.encode(each.text, verbose=False)[:most] for each in passages)
        excerpts = [Excerpt(tokens, range(len(tokens) - 1)) for tokens in encoded]
        for replay in replays(self._studied, excerpts, self._top):
            yield replay, [passages[index].kind for index in replay.members]

    def remember(self, replay: Replay, hidden: Tensor, kinds: list[str]) -> None:
        """Keep a batch that the caller has already run through the unedited model."""
        self._read.append((replay, hidden, kinds))

    @torch.no_grad()
    def add(self, passages: Sequence[TextSample]) -> None:
        """Run these passages through the model, which must be unedited at the time."""
        for replay, kinds in self.batches(passages):
            progress.update(f"Reading passage {len(self) + 1}")
            self.remember(replay, replay.hidden(), kinds)

    def damage(self, edit: Edit) -> Damage:
        losses, divergences, sizes, lost = self._totals(edit, 1.0)
        is_low_precision = self._studied.loaded.model.dtype.itemsize < 4
        floors = self._totals(edit, _FAINT)[1] if is_low_precision else np.zeros_like(sizes)
        kinds = np.array([kind for *_, named in self._read for kind in named])

        def figures(kept: np.ndarray) -> tuple[Estimate, Estimate]:
            added = pooled_mean(losses[kept], sizes[kept])
            kl = pooled_mean((divergences - floors)[kept], sizes[kept])
            rise = np.expm1([added.value, added.low, added.high]).tolist()
            return Estimate(*rise), replace(kl, value=max(kl.value, 0.0), low=max(kl.low, 0.0))

        by_kind = {str(kind): figures(kinds == kind) for kind in sorted(set(kinds))}
        perplexity, kl = figures(sizes > 0)
        return Damage(
            perplexity=perplexity,
            kl=kl,
            kinds=[KindDamage(kind=k, perplexity=p, kl=d) for k, (p, d) in by_kind.items()],
            lost=lost,
            rounding_floor=floors.sum() / sizes.sum() if is_low_precision else None,
            tokens=sizes.sum(),
        )

    @torch.no_grad()
    def _totals(
        self, edit: Edit, strength: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[LostToken]]:
        """Each passage's added loss, KL and length, and the tokens whose loss rose most."""
        totals, lost, seen = [], defaultdict[int, float](float), Counter[int]()
        with edit.applied(self._studied.layout, strength):
            for replay, hidden, _ in self._read:
                added, kl = (values.cpu().double() for values in self._compare(replay, hidden))
                totals.append(torch.stack([replay.rows.bincount(x) for x in (added, kl, None)]))
                for token, loss in zip(replay.written.tolist(), added.tolist(), strict=True):
                    lost[token] += loss
                    seen[token] += 1
        spell = self._studied.vocabulary.label
        worst = [
            LostToken(token=spell(token), times=seen[token], nats=loss)
            for token, loss in sorted(lost.items(), key=lambda item: -item[1])[:_TOKENS_LISTED]
            if loss > 0
        ]
        losses, divergences, sizes = torch.cat(totals, 1).numpy()
        return losses, divergences, sizes, worst

    def _compare(self, replay: Replay, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The added loss and the KL at each position of one batch."""
        now, before = replay.forward(also=hidden)[0].log_softmax(-1).chunk(2)
        fall, chances = before - now, before.exp()
        added = fall[range(len(fall)), replay.written]
        # An edit is meant to change whether a mark comes next, so that part is left out of the
        # KL. By the chain rule, what remains is the KL among all the other tokens.
        marks = self._studied.all_mark_tokens
        chances[:, marks], now[:, marks] = 0, -torch.inf
        rest = chances.sum(-1)
        moved = rest * (rest.clamp(min=1e-30).log() - now.logsumexp(-1))
        return added, fall.mul_(chances).sum(-1) - moved
