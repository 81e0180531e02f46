"""Training a low-rank adapter that lowers the hazards and changes little else.

At each position, the target is the unedited distribution, with each token made less likely by its
hazard. The loss is the KL divergence from that target, plus two penalties on what is left of the
hazards. Their weight, the *pressure*, rises and falls so that the change to the model's own answers
stays within the budget.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.fitting.examples import Batch, Batches, Kind
from emdash_guard.harm.divergence import compare_predictions
from emdash_guard.measuring.snapshots import TopLayers
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model import progress
from emdash_guard.model.mlps import DenseMlp, linear_sizes
from emdash_guard.model.request import DEFAULT_SAMPLING
from emdash_guard.steering.lora import Lora

_ROWS = 256
"""The positions in one step."""
_RATES = (1.5, 0.025)
"""The learning rates of A and B, before `Trainer._rates` scales them to each layer."""
_WARM_UP_STEPS, _DECAY = 4, 1.6

# How often a position is drawn, where a position of an answer that has no hazard counts 1.
_USUAL = {Kind.SHORT_TASK: 4.0, Kind.QUOTED_MARK: 5.0, Kind.MADE_UP: 0.2}
_FOR_HAZARD, _FOR_LEFT, _FOR_MADE_UP, _FOR_TEXT = 6.0, 16.0, 1.5, 1.5
_MOST_FOR_RARITY, _FOR_OPENING = 3.0, 2.0

# The loss.
_SHARPNESS = 2.5
"""The target multiplies each token's probability by 1 minus its hazard, to this power."""
_LEFT_WEIGHT = 1.5
_MARGIN, _MARGIN_WEIGHT = 4.0, 0.035
"""A mark's own token should fall by this many nats, so that it stays out in other contexts too."""
_CERTAIN_WEIGHT, _QUOTED_WEIGHT = 0.3, 2.5
"""The weights of a position at which a mark can no longer be avoided, and of a quoted mark."""
_DRIFT_WEIGHT = 0.2

_BUDGET_SHARE = 0.7
"""The KL to aim at. The rest is a margin, since the verdict reads other text."""
_PRESSURES, _PRESSURE_RATE = (0.02, 12.0), 0.04


@dataclass
class AdapterState:
    """All that training carries from one round to the next."""

    factors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    pressure: float = 2.0
    is_at_budget: bool = False


def adapted_layers(studied: StudiedModel, layers: TopLayers, top: int) -> list[nn.Module]:
    """Attention's output and the dense MLPs. Few runtimes can serve an adapter on experts."""
    dense = [m for m in studied.layout.mlps if isinstance(m, DenseMlp) and m.layer >= top]
    dense = [] if studied.layout.shape.experts else dense
    found = [*layers.attention_outputs, *(part for m in dense for part in (*m.ups, m.module))]
    if not found:
        raise SteeringError("The top layers of this model have no linear layer to adapt.")
    return found


class _Sampler:
    """Draws the positions of each step, favouring those at which a mark is still likely."""

    def __init__(self, batches: Batches) -> None:
        kinds = batches.kinds
        totals = torch.tensor([each.total for each in batches.labels])
        markers = torch.tensor([each.marker for each in batches.labels])
        self._generator = torch.Generator().manual_seed(len(kinds))
        self._usual = torch.tensor([_USUAL.get(kind, 1.0) for kind in Kind])[kinds]
        self._hazard = _FOR_HAZARD * totals.clamp(max=0.5).sqrt()
        # A rare habit's positions count more, so that a common one does not crowd it out.
        is_own = (kinds == Kind.ANSWER) | (kinds == Kind.MARK)
        sizes = torch.bincount(markers, totals * is_own).clamp(min=1e-3)
        self._interest = (sizes.max() / sizes).sqrt().clamp(max=_MOST_FOR_RARITY)[markers]
        self._interest[kinds == Kind.MADE_UP] *= _FOR_MADE_UP
        self._interest[kinds == Kind.TEXT] = _FOR_TEXT
        # An answer has only one first token, and several habits turn on it.
        is_opening = torch.tensor([each.is_opening for each in batches.labels])
        self._interest[is_opening & (kinds != Kind.MADE_UP)] *= _FOR_OPENING
        self.left = totals * (kinds != Kind.TEXT) / 4
        """At each position, the hazard that was left when it was last drawn."""

    def draw(self) -> tuple[Tensor, Tensor]:
        """Some positions, and the weight with which each one was drawn."""
        weights = self._usual + self._interest * (self._hazard + _FOR_LEFT * self.left.sqrt())
        positions = torch.multinomial(weights, min(_ROWS, len(weights)), generator=self._generator)
        return positions, weights[positions]


@torch.no_grad()
def _divergence(batch: Batch, logits: Tensor, meant: Tensor) -> tuple[Tensor, Tensor]:
    """Each position's KL as the harm verdict measures it, and the chance that it would count there.

    The verdict reads the unedited model's answers, and skips their marks. So a position counts only
    as far as that model would have written no mark. Otherwise each mark that the edited model
    avoids would look like harm, and later rounds would undo the earlier ones.
    """
    before, after = batch.unedited.log_softmax(-1), logits.log_softmax(-1)
    unmarked = 1 - (before.exp() * batch.hazards).sum(-1)
    counted = (batch.kinds == Kind.ANSWER) | ((batch.kinds == Kind.MARK) & batch.is_labelled)
    is_meant = torch.isin(batch.columns, meant)
    written = torch.searchsorted(batch.columns, batch.snapshots.written.contiguous())
    written[batch.kinds.cpu() == Kind.MARK] = is_meant.int().argmin()  # any token but a mark's
    marks = is_meant.nonzero()[:, 0].tolist()
    divergence = compare_predictions(before, after, written, marks)[1].float()
    return divergence, (unmarked * counted).cpu()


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
        """Go on from `state`. `schedule` gives the share that is done, and `kl` is the budget."""
        sampler, model = _Sampler(batches), self._studied.loaded.model
        rates = self._rates(batches.of(sampler.draw()[0]))
        lora = Lora(self._copied(state.factors or self._new_factors()))
        groups = [
            {"params": [factor], "rate": rate}
            for name, pair in lora.factors.items()
            for factor, rate in zip(pair, rates[name], strict=True)
        ]
        optimiser = torch.optim.Adam(groups, betas=(0.8, 0.97), eps=1e-12)
        pressure, recent = state.pressure, torch.zeros(2)
        for step, done in enumerate(schedule):
            progress.update(f"Training the adapter: {done:.0%} done")
            positions, drawn = sampler.draw()
            batch = batches.of(positions)
            with lora.applied(model), torch.enable_grad():
                logits, _ = self._layers.forward(batch.snapshots, batch.columns)
            gradient, sampler.left[positions] = self._gradient(batch, logits, pressure)
            divergence, counted = _divergence(batch, logits, batches.meant)
            logits.backward(gradient)
            for group in optimiser.param_groups:
                pace = min((step + 1) / _WARM_UP_STEPS, 1, _DECAY * (1 - done))
                group["lr"] = group["rate"] * pace
            optimiser.step()
            optimiser.zero_grad()
            weights = counted / drawn
            recent = 0.9 * recent + torch.stack([weights @ divergence, weights.sum()])
            spent = float(recent[0] / recent[1].clamp(min=1e-9)) / max(_BUDGET_SHARE * kl, 1e-9)
            if step > 2 * _WARM_UP_STEPS:
                pressure *= math.exp(_PRESSURE_RATE * max(1 - spent, -1))
                pressure = min(max(pressure, _PRESSURES[0]), _PRESSURES[1])
        factors = {name: (a.detach(), b.detach()) for name, (a, b) in lora.factors.items()}
        if not all(b.isfinite().all() for _, b in factors.values()):
            raise SteeringError("Training gave numbers that are not finite. Try --dtype float32.")
        return AdapterState(factors, pressure, is_at_budget=pressure < 0.9 * _PRESSURES[1])

    @torch.no_grad()
    def _gradient(self, batch: Batch, logits: Tensor, pressure: float) -> tuple[Tensor, Tensor]:
        """The loss's gradient, and at each position the hazard that is left."""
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

        target = unedited * (1.0001 - hazards) ** _SHARPNESS
        target /= target.sum(-1, keepdim=True)
        is_quoted = (kinds == Kind.QUOTED_MARK).float()
        target *= 1 - is_quoted[:, None] / 2
        target[range(len(target)), torch.searchsorted(batch.columns, written)] += is_quoted / 2

        sampled = (after / DEFAULT_SAMPLING.temperature).softmax(-1)
        left = (sampled * hazards).sum(-1, keepdim=True)
        fall = change - (target * change).sum(-1, keepdim=True)
        short = (
            torch.sigmoid(fall + _MARGIN * hazards + 2 * unedited) * hazards**3 * unedited.sqrt()
        )
        penalties = _LEFT_WEIGHT * sampled * (hazards - left)
        penalties += _MARGIN_WEIGHT * (short - target * short.sum(-1, keepdim=True))
        weights = 1 - (unedited * hazards).sum(-1) * (1 - _CERTAIN_WEIGHT)
        weights += is_quoted * (_QUOTED_WEIGHT - 1)
        gradient = (edited - target + pressure * penalties) * weights[:, None]

        # A position's own KL holds only its few likely tokens, so the others are held here.
        common = unedited.mean(0).sqrt() * ~is_whole * (hazards.amax(0) < 0.3)
        common /= common.sum().clamp(min=1e-12)
        drift = logits - batch.unedited
        gradient += _DRIFT_WEIGHT * common * (drift - (drift @ common)[:, None])
        return gradient / len(logits), left[:, 0].cpu()

    def _new_factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        generator, factors = torch.Generator().manual_seed(0), {}
        for name, module in self._modules.items():
            inputs, outputs = linear_sizes(module)
            first = torch.randn(self._rank, inputs, generator=generator) / math.sqrt(inputs)
            factors[name] = first, torch.zeros(outputs, self._rank)
        return factors

    def _copied(
        self, factors: dict[str, tuple[Tensor, Tensor]]
    ) -> dict[str, tuple[Tensor, Tensor]]:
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
            assert b.grad is not None
            effect = float(b.grad.norm()) * math.sqrt(len(b) / len(logits))
            rates[name] = _RATES[0] / a.shape[1], _RATES[1] / effect if effect else 0.0
        return rates
