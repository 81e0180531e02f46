"""Final token preference optimisation (FTPO), written from its description in arXiv 2510.15061.

Each row is a position at which the model began a mark. Its loss raises a few other likely tokens
above that one, and holds the rest of that position's logits where they were. Here it runs on the
same snapshots of the top layers as `fix` does, so that the two are compared on their losses.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from emdash_guard.measuring.replay import Excerpt
from emdash_guard.measuring.snapshots import Snapshots, TopLayers
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript
from emdash_guard.model.mlps import linear_sizes
from emdash_guard.steering.lora import Lora

LAYERS, RANK, CHOSEN, BATCH, MOST_STEPS = 5, 256, 6, 32, 160
MARGIN, FREE_MOVE, OTHERS_WEIGHT = 2.0, 0.5, 0.4
MOST_OF_ONE_TOKEN = 24


@dataclass(frozen=True)
class Setting:
    rate: float
    tether: float
    """The weight that holds the rejected and the chosen tokens near their old logits."""


class Ftpo:
    def __init__(self, studied: StudiedModel, answers: Sequence[Transcript]) -> None:
        self._model, layout = studied.loaded.model, studied.layout
        top = layout.shape.layers - LAYERS
        self._layers = TopLayers(studied, top)
        self._names = ["lm_head"] + [
            f"model.layers.{layer}.mlp.{name}"
            for layer in range(top, layout.shape.layers)
            for name in ("up_proj", "down_proj")
        ]
        seen, excerpts = Counter[int](), []
        for answer in answers:
            kept = []
            for at in sorted({at for marks in answer.marks.values() for at in marks.written}):
                seen[answer.tokens[at + 1]] += 1
                kept += [at] * (seen[answer.tokens[at + 1]] <= MOST_OF_ONE_TOKEN)
            excerpts += [Excerpt(answer.tokens, kept)] * bool(kept)
        self.rows = Snapshots.joined(self._layers.read(excerpts))
        barred = {*seen, *studied.all_mark_tokens}
        likeliest = self.rows.likeliest.tolist()
        # Where nearly every likely token begins some mark, the row takes the others all the same.
        ranked = [
            sorted((t for t in row if t != written), key=barred.__contains__)
            for row, written in zip(likeliest, self.rows.written.tolist(), strict=True)
        ]
        self._chosen = torch.tensor([row[:CHOSEN] for row in ranked])
        self._every = torch.arange(len(self._model.lm_head.weight))
        with torch.no_grad():
            self._before = self._layers.forward(self.rows, self._every)[0]

    def train(self, setting: Setting, stops: Sequence[float]) -> Iterator[tuple[float, Lora]]:
        """Yield the adapter each time that the share of chosen tokens that win passes a stop."""
        torch.manual_seed(0)
        rng, factors, waiting = random.Random(0), {}, list(stops)
        for name in self._names:
            inputs, outputs = linear_sizes(self._model.get_submodule(name))
            pair = torch.randn(RANK, inputs) / inputs**0.5, torch.zeros(outputs, RANK)
            factors[name] = pair[0].requires_grad_(), pair[1].requires_grad_()
        optimiser = torch.optim.Adam([f for pair in factors.values() for f in pair], setting.rate)
        won = 0.0
        for step in range(1, MOST_STEPS + 1):
            rows = torch.tensor(rng.sample(range(len(self.rows)), min(BATCH, len(self.rows))))
            with Lora(factors).applied(self._model), torch.enable_grad():
                logits, _ = self._layers.forward(self.rows[rows], self._every)
                loss, wins = self._loss(logits, rows, setting)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            won = 0.75 * won + 0.25 * wins
            if won >= waiting[0] or step == MOST_STEPS:
                copies = {
                    n: (a.detach().clone(), b.detach().clone()) for n, (a, b) in factors.items()
                }
                yield won, Lora(copies)
                if not (waiting := [stop for stop in waiting if stop > won]):
                    return

    def _loss(self, logits: Tensor, rows: Tensor, setting: Setting) -> tuple[Tensor, float]:
        rejected, chosen = self.rows.written[rows][:, None], self._chosen[rows]
        short = MARGIN - (logits.gather(1, chosen) - logits.gather(1, rejected))
        preference = (softplus(short) * (short / MARGIN).clamp(0, 1).detach()).mean()
        moved, named = logits - self._before[rows], torch.cat([chosen, rejected], 1)
        held = (moved.gather(1, named).abs() - FREE_MOVE).clamp(min=0).square().mean()
        others = moved.scatter(1, named, 0).square().mean()
        wins = float((short < MARGIN).float().mean())
        return preference + setting.tether * held + OTHERS_WEIGHT * others, wins
