"""Steering the neurons of a mixture-of-experts layer, with a strength for each token.

vLLM runs the experts in one fused kernel, which leaves no place to edit an activation. So the
circuit's few neurons are computed a second time outside the kernel, and the difference that the
edit makes is added to the layer's output.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Experts
from emdash_guard.model.saving import StoredNames
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import CircuitNeuron

_MXFP4_BLOCK = 32
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class ExpertWeights:
    """Keeps a copy of the weights of the circuit's expert neurons while the checkpoint loads.

    They cannot be read later, because vLLM's kernels repack and shard the weights after loading.
    """

    def __init__(self, neurons: Iterable[Neuron], layout: Layout) -> None:
        self._layout, self._stored = layout, StoredNames(layout.model)
        self._groups = {
            layout.names[mlp.module]: (mlp, group)
            for mlp, group in layout.by_mlp(neurons).items()
            if isinstance(mlp, Experts)
        }
        self._kept: dict[tuple[Neuron, str, int | None], Tensor] = {}

    def collect(self, name: str, tensor: Tensor) -> None:
        if not self._groups or not (stored := self._stored.find(name)):
            return
        module, _, parameter = stored.parameter.rpartition(".")
        if module not in self._groups:
            return
        mlp, neurons = self._groups[module]
        for neuron in neurons:
            if (own := stored.of_expert(tensor, neuron.expert)) is not None:
                rows = (
                    own[neuron.index]
                    if stored.part is not None
                    else _rows(mlp, parameter, own, neuron.index)
                )
                self._kept[neuron, parameter, stored.part] = rows.to("cpu", copy=True)

    def of(self, neuron: Neuron) -> tuple[Tensor, Tensor, Tensor]:
        """The gate and up weights [2, hidden], their biases [2], and the down weights [hidden]."""
        mlp = self._layout.mlp_of(neuron)
        assert isinstance(mlp, Experts)

        def kept(parameter: str, part: int | None = None) -> Tensor:
            if (neuron, parameter, part) not in self._kept:
                raise SteeringError(
                    f"Neuron {neuron} was not steered: the checkpoint has no tensor that loads "
                    f"directly as {self._layout.names[mlp.module]}.{parameter}."
                )
            return self._kept[neuron, parameter, part]

        if (neuron, "gate_up_proj_blocks", None) in self._kept:
            weights = _unpack(kept("gate_up_proj_blocks"), kept("gate_up_proj_scales")).flatten(1)
            block = _unpack(kept("down_proj_blocks"), kept("down_proj_scales"))
            direction = block[:, neuron.index % _MXFP4_BLOCK]
        elif (neuron, "gate_up_proj", 0) in self._kept:
            weights = torch.stack([kept("gate_up_proj", 0), kept("gate_up_proj", 1)])
            direction = kept("down_proj")
        else:
            weights, direction = kept("gate_up_proj"), kept("down_proj")
        biases = kept("gate_up_proj_bias") if mlp.has_bias else torch.zeros(2)
        return weights.float(), biases.float(), direction.float()


def _rows(mlp: Experts, parameter: str, tensor: Tensor, index: int) -> Tensor:
    """The part of one expert's tensor that belongs to the neuron at `index`."""
    match parameter:
        case "down_proj":
            return mlp.by_neuron(tensor)[index]
        case "down_proj_blocks" | "down_proj_scales":
            return tensor[:, index // _MXFP4_BLOCK]
        case "gate_up_proj" | "gate_up_proj_bias" | "gate_up_proj_blocks" | "gate_up_proj_scales":
            return mlp.up_rows(parameter, tensor)[index]
    return tensor[:0]


def _unpack(blocks: Tensor, scales: Tensor) -> Tensor:
    """Decode MXFP4. A byte holds two numbers, low half first, and a block shares one exponent."""
    magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32)
    codes = torch.stack([blocks & 0xF, blocks >> 4], -1).flatten(-2).long()
    return torch.cat([magnitudes, -magnitudes])[codes] * (scales[..., None].float() - 127).exp2()


# vLLM's kernels always use these values, whatever the model's configuration says.
_SWIGLU_ALPHA, _SWIGLU_LIMIT = 1.702, 7.0


def _swigluoai(gate: Tensor, up: Tensor) -> Tensor:
    gate, up = gate.clamp(max=_SWIGLU_LIMIT), up.clamp(-_SWIGLU_LIMIT, _SWIGLU_LIMIT)
    return gate * torch.sigmoid(_SWIGLU_ALPHA * gate) * (up + 1)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate) * up


_ACTIVATIONS = {"silu": _swiglu, "swigluoai": _swigluoai}
_TOP_K_ROUTERS = ("FusedTopKRouter", "AiterSharedRoutedFusedMoERouter", "CPURouter")


class ExpertMute(nn.Module):
    """Computes the correction to a layer's output, for experts routed by softmax and top-k."""

    weights: Tensor
    biases: Tensor
    directions: Tensor
    clamps: Tensor
    slopes: Tensor
    experts: Tensor
    strengths: Tensor
    readings: Tensor | None
    tokens_seen: Tensor

    def __init__(
        self,
        entries: Sequence[CircuitNeuron],
        rows: ExpertWeights,
        strengths: Tensor,
        activation: str,
        routed: int,
        renormalised: bool,
    ) -> None:
        super().__init__()
        self.neurons = [entry.neuron for entry in entries]
        self._activation = _ACTIVATIONS[activation]
        self._routed, self._renormalised = routed, renormalised
        weights, biases, directions = zip(*(rows.of(e.neuron) for e in entries), strict=True)
        device = strengths.device
        for name, values in {
            "weights": torch.cat(weights).to(strengths),
            "biases": torch.cat(biases).to(strengths),
            "directions": torch.stack(directions).to(strengths),
            "clamps": torch.tensor([entry.clamp for entry in entries], device=device),
            "slopes": torch.tensor([(entry.scale or 0.0) - 1 for entry in entries], device=device),
            "experts": torch.tensor([entry.expert for entry in entries], device=device),
            "strengths": strengths,
            "readings": None,
            "tokens_seen": torch.zeros(1, dtype=torch.long, device=device),
        }.items():
            self.register_buffer(name, values, persistent=False)

    def forward(
        self, hidden: Tensor, router_logits: Tensor, chunk: int = 0, chunks: int = 1
    ) -> Tensor:
        """Under sequence parallelism, `hidden` is one of a step's equal `chunks` of tokens."""
        self.tokens_seen.fill_(chunks * hidden.shape[0])
        both = nn.functional.linear(hidden, self.weights, self.biases).float()
        values = self._activation(both[:, 0::2], both[:, 1::2])
        routing = self._routing(router_logits.float())
        if self.readings is not None:
            self.readings[: hidden.shape[0]] = values * routing
        tokens = torch.arange(hidden.shape[0], device=hidden.device) + chunk * hidden.shape[0]
        strengths = self.strengths[tokens.clamp(max=len(self.strengths) - 1), None]
        change = self.clamps + self.slopes * values
        return (strengths * routing * change).to(hidden.dtype) @ self.directions

    def _routing(self, logits: Tensor) -> Tensor:
        """The routing weight of each neuron's expert. A tie goes to the earlier expert."""
        order = torch.arange(logits.shape[1], device=logits.device)
        own, other = logits[:, :, None], logits[:, None, :]
        ahead = (other > own) | ((other == own) & (order < order[:, None]))
        weights: Tensor = logits.softmax(-1) * (ahead.sum(-1) < self._routed)
        if self._renormalised:
            weights = weights / weights.sum(-1, keepdim=True)
        return weights[:, self.experts]


def require_supported(runner: Any) -> None:
    """Raise unless `ExpertMute` can reproduce what this `MoERunner` of vLLM's computes."""
    experts = runner.routed_experts
    unsupported = {
        "a custom router": experts.custom_routing_function is not None,
        "grouped, biased or sigmoid routing": experts.use_grouped_topk
        or experts.e_score_correction_bias is not None
        or experts.scoring_func != "softmax",
        "routing weights on their inputs": experts.apply_router_weight_on_input,
        "scaled or projected outputs": runner.routed_output_transform is not None
        or {runner.routed_scaling_factor, experts.routed_scaling_factor} != {1},
        "outputs that are summed later": runner.moe_config.skip_final_all_reduce,
        "an unsupported activation": experts.activation.value not in _ACTIVATIONS
        or any((experts.swiglu_limit, experts.swiglu_alpha, experts.swiglu_beta)),
        "hashed or simulated routing": type(runner.router).__name__ not in _TOP_K_ROUTERS,
        "a custom runner": type(runner).__name__ != "MoERunner",
    }
    for feature, present in unsupported.items():
        if present:
            raise SteeringError(f"Experts with {feature} cannot be steered per request.")


def mute_experts(
    runner: Any, entries: Sequence[CircuitNeuron], rows: ExpertWeights, strengths: Tensor
) -> ExpertMute:
    """Attach a mute to one of vLLM's `MoERunner`s. Every rank corrects the summed output."""
    from vllm.distributed import get_tp_group

    experts = runner.routed_experts
    runner.emdash_mute = mute = ExpertMute(
        entries, rows, strengths, experts.activation.value, experts.top_k, experts.renormalize
    )
    group = get_tp_group()
    is_split = runner.moe_config.is_sequence_parallel
    part = (group.rank_in_group, group.world_size) if is_split else (0, 1)
    runner.forward = partial(_run_muted, runner, part)
    return mute


def _run_muted(
    runner: Any,
    part: tuple[int, int],
    hidden_states: Tensor,
    router_logits: Tensor,
    *rest: Any,
    **named: Any,
) -> Any:
    logits = router_logits if runner.gate is None else runner.gate(hidden_states)[0]
    # This comes first, because the kernel may overwrite its input.
    change = runner.emdash_mute(hidden_states, logits, *part)
    output = type(runner).forward(runner, hidden_states, router_logits, *rest, **named)
    return output[:, : change.shape[1]] + change
