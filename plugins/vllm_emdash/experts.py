"""Muting expert neurons token by token.

A fused kernel offers no place between activation and down projection. So the few neurons are
computed again beside it, and what they wrote is taken back out of the layer's output.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.model.shape import Neuron
from vllm_emdash.expert_rows import ExpertRows

# vLLM's kernels fix these, whatever the configuration says.
_SWIGLU_ALPHA, _SWIGLU_LIMIT = 1.702, 7.0


class ExpertMute(nn.Module):
    weights: Tensor
    biases: Tensor
    directions: Tensor
    clamps: Tensor
    experts: Tensor
    strengths: Tensor

    def __init__(
        self, clamps: Mapping[Neuron, float], rows: ExpertRows, config: Any, strengths: Tensor
    ) -> None:
        super().__init__()
        self.is_gpt_oss = config.model_type == "gpt_oss"
        self._routed = config.num_experts_per_tok
        self._renormalised = self.is_gpt_oss or config.norm_topk_prob
        weights, biases, directions = zip(*map(rows.of, clamps), strict=True)
        for name, values in {
            "weights": torch.cat(weights).to(strengths),
            "biases": torch.cat(biases).to(strengths),
            "directions": torch.stack(directions).to(strengths),
            "clamps": torch.tensor(list(clamps.values()), device=strengths.device),
            "experts": torch.tensor([neuron.expert for neuron in clamps], device=strengths.device),
            "strengths": strengths,
        }.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, hidden: Tensor, router_logits: Tensor, output: Tensor) -> Tensor:
        both = nn.functional.linear(hidden, self.weights, self.biases).float()
        shortfall = self.clamps - self._activation(both[:, 0::2], both[:, 1::2])
        shares = self.strengths[: hidden.shape[0], None] * self._routing(router_logits.float())
        return torch.addmm(output, (shares * shortfall).to(output.dtype), self.directions)

    def _activation(self, gate: Tensor, up: Tensor) -> Tensor:
        if not self.is_gpt_oss:
            return nn.functional.silu(gate) * up
        gate, up = gate.clamp(max=_SWIGLU_LIMIT), up.clamp(-_SWIGLU_LIMIT, _SWIGLU_LIMIT)
        return gate * torch.sigmoid(_SWIGLU_ALPHA * gate) * (up + 1)

    def _routing(self, logits: Tensor) -> Tensor:
        """The routing weight of each neuron's expert. A tie goes to the earlier expert."""
        order = torch.arange(logits.shape[1], device=logits.device)
        own, other = logits[:, :, None], logits[:, None, :]
        ahead = (other > own) | ((other == own) & (order < order[:, None]))
        weights: Tensor = logits.softmax(-1) * (ahead.sum(-1) < self._routed)
        if self._renormalised:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights[:, self.experts]


def mute_experts(
    mlp: Any, clamps: Mapping[Neuron, float], rows: ExpertRows, config: Any, strengths: Tensor
) -> list[Neuron]:
    """Attach a mute to one of vLLM's expert blocks. Every rank corrects the summed output."""
    mute = ExpertMute(clamps, rows, config, strengths)
    if type(mlp).__name__ not in ("MLPBlock", "Qwen3MoeSparseMoeBlock"):
        raise SteeringError(
            f"Experts in {type(mlp).__name__} cannot be muted per request. Use vLLM's own "
            "implementation of the model, or --always-on."
        )
    mlp.emdash_mute = mute
    mlp.register_forward_hook(_run_mute)
    return list(clamps)


def _run_mute(mlp: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Any:
    [hidden] = inputs
    router_logits = mlp.router(hidden) if mlp.emdash_mute.is_gpt_oss else mlp.gate(hidden)[0]
    return mlp.emdash_mute(hidden, router_logits, output)
