"""Training a low-rank adapter that lowers the hazards and changes little else.

At each position, the target is the unedited distribution with every token's probability multiplied
by 1 minus its hazard. The loss is the KL divergence from that target, plus two penalties on what is
left of the hazards. Their weight, the *pressure*, rises and falls so that the change to the
model's own answers stays within the budget.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.fitting.examples import Batch, Batches, Kind
from emdash_guard.measuring.snapshots import TopLayers
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model import progress
from emdash_guard.model.mlps import DenseMlp, linear_sizes
from emdash_guard.model.request import DEFAULT_SAMPLING
from emdash_guard.steering.lora import Lora

ROWS = 256
"""The positions in one step."""
K = dict(balance=.5, rate=2.5e-3, rate_a=1.5, avoid=0, sharp=1, sens=10.0, left=3.0, margin_w=0.03, margin=4.0, certain=0.3, quoted=2.5,
  first=6.0, second=8.0, made_up=0.6, use=0.7, most=3.0, text=1.5, temp=0.7, hp=4, wd=0.0)


@dataclass
class AdapterState:
    """All that training carries from one round to the next."""

    factors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    pressure: float = 1.0
    is_at_budget: bool = False


def adapted_layers(studied: StudiedModel, layers: TopLayers, top: int) -> list[nn.Module]:
    """Attention's output and the dense MLPs. Few runtimes can serve an adapter on experts."""
    dense = [m for m in studied.layout.mlps if isinstance(m, DenseMlp) and m.layer >= top]
    dense = [] if studied.layout.shape.experts else dense
    found = [*layers.attention_outputs, *(part for m in dense for part in (*m.ups, m.module))]
    if not found:
        raise SteeringError("The top layers of this model have no linear layer to adapt.")
    return found


class Trainer:
    def __init__(
        self, studied: StudiedModel, layers: TopLayers, modules: Sequence[nn.Module], rank: int
    ) -> None:
        self._studied, self._layers, self._rank = studied, layers, rank
        self._modules = {studied.layout.names[module]: module for module in modules}
        self._whole = torch.tensor(studied.all_mark_tokens, dtype=torch.long)

    def train(
        self, batches: Batches, state: AdapterState, schedule: Iterable[float], kl: float
    ) -> AdapterState:
        """Go on from `state`. `schedule` gives each step the share that is done. `kl` is the budget."""
        kinds, generator = batches.kinds, torch.Generator().manual_seed(len(batches.kinds))
        totals = torch.tensor([each.total for each in batches.labels])
        markers = torch.tensor([each.marker for each in batches.labels])
        sizes = torch.bincount(markers, totals * (kinds != Kind.MADE_UP)).clamp(min=1e-3)
        usual = torch.ones(len(kinds))
        usual[kinds == Kind.TEXT] = K["text"]
        usual[kinds == Kind.QUOTED_MARK] = 5
        usual[kinds == Kind.MADE_UP] = 0.2
        interest = torch.where(kinds == Kind.MADE_UP, K["made_up"], 1.0)
        interest *= (sizes.max() / sizes).pow(K["balance"]).clamp(max=3)[markers]
        left = totals / 4

        def chances() -> Tensor:
            return usual + interest * (K["first"] * totals.clamp(max=.5).sqrt() + K["second"] * 2 * left.sqrt())

        rates = self._rates(batches.of(torch.multinomial(usual, min(ROWS, len(usual)), generator=generator)))
        lora = Lora(self._copied(state.factors or self._new_factors()))
        groups = [
            {"params": [factor], "rate": rate}
            for name, pair in lora.factors.items()
            for factor, rate in zip(pair, rates[name], strict=True)
        ]
        optimiser = torch.optim.Adam(groups, betas=(0.8, 0.97), eps=1e-12)
        pressure, own = state.pressure, torch.zeros(2, 2)
        for step, done in enumerate(schedule):
            drawn = chances()
            positions = torch.multinomial(drawn, min(ROWS, len(drawn)), generator=generator)
            batch = batches.of(positions)
            with lora.applied(self._studied.loaded.model), torch.enable_grad():
                logits, _ = self._layers.forward(batch.snapshots, batch.columns)
            gradient, left[positions], divergence = self._gradient(batch, logits.detach(), pressure)
            logits.backward(gradient)
            for group in optimiser.param_groups:
                group["lr"] = group["rate"] * min((step + 1) / 4, 1, 1.6 * (1 - done))
            optimiser.step()
            optimiser.zero_grad()
            weights = torch.stack([kinds[positions] == Kind.ANSWER, kinds[positions] == Kind.TEXT]) / drawn[positions]
            own = 0.9 * own + torch.stack([weights @ divergence, weights.sum(1)])
            spent = own[0] / own[1].clamp(min=1e-9)
            if done > .15: pressure *= math.exp(0.04 * max(min(1 - float(spent[0]) / (K["use"] * kl), 1), -1))
            pressure = min(max(pressure, 0.02), K["most"])
            progress.update(f"Training the adapter: {done:.0%} done")
            if step % 50 == 49: print(f"[{step} p={pressure:.2f} own={spent[0]:.4f} text={spent[1]:.4f} left={left[kinds<2].sum()/totals[kinds<2].sum():.3f}]", end=" ")
        factors = {name: (a.detach(), b.detach()) for name, (a, b) in lora.factors.items()}
        return AdapterState(factors, pressure, pressure < K["most"])

    @torch.no_grad()
    def _gradient(
        self, batch: Batch, logits: Tensor, pressure: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The loss's gradient, and at each position the hazard that is left and the KL."""
        hazards, kinds, device = batch.hazards, batch.kinds, logits.device
        written = batch.snapshots.written.contiguous()
        is_whole = torch.isin(batch.columns, self._whole).to(device)
        # Text and reasoning need not keep a mark's probability, except where they have that mark.
        is_free = (kinds == Kind.TEXT) | ((kinds == Kind.ANSWER) & ~batch.is_labelled)
        is_free &= ~torch.isin(written, self._whole).to(device)
        before, after = (
            x.masked_fill(is_free[:, None] & is_whole, -1e4).log_softmax(-1)
            for x in (batch.unedited, logits)
        )
        unedited, edited, change = before.exp(), after.exp(), after - before
        total = (unedited * hazards).sum(-1)
        target = unedited * (1.0001 - hazards) ** K['sharp']
        target /= target.sum(-1, keepdim=True)
        is_quoted = (kinds == Kind.QUOTED_MARK).float()
        target *= 1 - is_quoted[:, None] / 2
        target[range(len(target)), torch.searchsorted(batch.columns, written)] += is_quoted / 2

        sampled = (after / K["temp"]).softmax(-1)
        left = (sampled * hazards).sum(-1, keepdim=True)
        fall = change - (target * change).sum(-1, keepdim=True)
        short = torch.sigmoid(fall + K["margin"] * hazards + 2 * unedited)
        short *= hazards ** K["hp"] * unedited.sqrt()
        penalties = K["left"] * sampled * (hazards - left)
        penalties += K["margin_w"] * (short - target * short.sum(-1, keepdim=True))
        weights = 1 - total * (1 - K["certain"]) + is_quoted * (K["quoted"] - 1)
        gradient = (edited - target + pressure * penalties) * weights[:, None] / len(logits)

        others, rest = unedited * ~is_whole, (edited * ~is_whole).sum(-1).clamp(min=1e-12)
        mass = others.sum(-1).clamp(min=1e-12)
        divergence = -(others * change).sum(-1) - mass * (mass / rest).log()
        if K['avoid']: left = 2 * (sampled * (hazards - left).clamp(min=0)).sum(-1, keepdim=True) + .1*left
        return gradient, left[:, 0].cpu(), divergence.cpu()

    def _new_factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        generator, factors = torch.Generator().manual_seed(0), {}
        for name, module in self._modules.items():
            inputs, outputs = linear_sizes(module)
            first = torch.randn(self._rank, inputs, generator=generator) / math.sqrt(inputs)
            factors[name] = first, torch.zeros(outputs, self._rank)
        return factors

    def _copied(self, factors: dict[str, tuple[Tensor, Tensor]]) -> dict[str, tuple[Tensor, Tensor]]:
        """Trainable copies, each on its layer's device."""

        def near(factor: Tensor, name: str) -> Tensor:
            device = next(self._modules[name].parameters()).device
            return factor.to(device, copy=True).requires_grad_()

        return {name: (near(a, name), near(b, name)) for name, (a, b) in factors.items()}

    def _rates(self, batch: Batch) -> dict[str, tuple[float, float]]:
        """Learning rates for A and B, such that a step changes the output alike in every layer.

        The scale of a layer's inputs and outputs differs a hundredfold between models.
        """
        lora, generator = Lora(self._copied(self._new_factors())), torch.Generator().manual_seed(0)
        with lora.applied(self._studied.loaded.model), torch.enable_grad():
            logits, _ = self._layers.forward(batch.snapshots, batch.columns)
            drawn = torch.multinomial(logits.softmax(-1).cpu(), 1, generator=generator)
            logits.log_softmax(-1).gather(1, drawn.to(logits.device)).sum().backward()
        rates = {}
        for name, (a, b) in lora.factors.items():
            effect = float(b.grad.norm()) * math.sqrt(len(b) / len(logits))
            rates[name] = K["rate_a"] / a.shape[1], K["rate"] * K["sens"] / effect if effect else 0.0
        return rates
