"""Applying a circuit to vLLM's model, in one of two ways.

A circuit that is always on is written into the weights as they load. Otherwise each of its layers
gets a *mute*: a small module that clamps or scales the circuit's neurons, with a separate strength
for each token, so that one batch can mix steered and unsteered requests. This file has the mute for
dense layers, and `experts` has the one for mixture-of-experts layers.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Experts, Mlp, linear_sizes
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit, CircuitNeuron
from emdash_guard.steering.export import WeightEdits, quantisation
from vllm_emdash.experts import ExpertMute, ExpertWeights, mute_experts, require_supported


class DenseMute(nn.Module):
    """Edits a dense layer's activations on their way into the down projection.

    It works elementwise over the whole layer, so torch.compile fuses it into the activation's
    kernel. `buffers` explains `strengths`, `readings` and `tokens_seen`.
    """

    chosen: Tensor
    clamps: Tensor
    scales: Tensor
    strengths: Tensor
    indices: Tensor
    readings: Tensor | None
    tokens_seen: Tensor

    def __init__(self, entries: Sequence[CircuitNeuron], shard: range, strengths: Tensor) -> None:
        super().__init__()
        own = [entry for entry in entries if entry.index in shard]
        self.neurons = [entry.neuron for entry in own]
        table = torch.zeros(3, len(shard))
        for entry in own:
            table[:, entry.index - shard.start] = torch.tensor([1, entry.clamp, entry.scale or 0])
        for name, values in zip(("chosen", "clamps", "scales"), table, strict=True):
            self.register_buffer(name, values.to(strengths, copy=True), persistent=False)
        self.register_buffer("strengths", strengths, persistent=False)
        indices = torch.tensor([entry.index - shard.start for entry in own]).long()
        self.register_buffer("indices", indices.to(strengths.device), persistent=False)
        self.register_buffer("readings", None, persistent=False)
        self.register_buffer("tokens_seen", self.indices.new_zeros(1), persistent=False)

    def forward(self, activations: Tensor) -> Tensor:
        """`activations` are [tokens, width], or [1, tokens, width]."""
        tokens = activations.shape[-2]
        self.tokens_seen.fill_(tokens)
        if self.readings is not None:
            self.readings[:tokens] = activations.index_select(-1, self.indices).flatten(0, -2)
        shares = self.strengths[:tokens, None] * self.chosen
        return torch.lerp(activations, self.clamps + self.scales * activations, shares)


Mute = DenseMute | ExpertMute


def shard_of(neurons: int, rank: int, ranks: int) -> range:
    """The neurons that one tensor-parallel rank computes."""
    width = neurons // ranks
    return range(rank * width, (rank + 1) * width)


def mute_dense(
    down: Any, width: int, entries: Sequence[CircuitNeuron], strengths: Tensor
) -> DenseMute:
    """Attach a mute to vLLM's down projection. Its `neurons` are those that this rank holds."""
    # If the input is not already split among the ranks, every rank sees all the neurons.
    split = getattr(down, "input_is_parallel", False)
    shard = shard_of(width, *((down.tp_rank, down.tp_size) if split else (0, 1)))
    # Without this, FP8 and NVFP4 models would quantise the activations before the mute sees them.
    down.requires_unquantized_input = True
    return attach(down, DenseMute(entries, shard, strengths))


def attach(down: Any, mute: DenseMute) -> DenseMute:
    down.emdash_mute = mute
    down.emdash_hook = down.register_forward_pre_hook(_run_mute)
    return mute


def move_mutes_to_lora_layers(model: nn.Module) -> None:
    """vLLM wraps each projection in a LoRA layer after loading, and may never call the original.

    The adapter must be given the edited neurons too, so the mute goes in front of both.
    """
    for wrapper in list(model.modules()):
        down: Any = getattr(wrapper, "base_layer", None)
        if isinstance(mute := getattr(down, "emdash_mute", None), DenseMute):
            down.emdash_hook.remove()
            del down.emdash_mute
            attach(wrapper, mute)


def _run_mute(down: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not isinstance(inputs[0], Tensor):
        raise SteeringError(
            "This model's MLP quantises its neurons before they can be muted. Run `emdash-guard "
            "export` on the unquantised checkpoint, then quantise the result."
        )
    return (down.emdash_mute(inputs[0]), *inputs[1:])


_USE_ALWAYS_ON = (
    "Run `emdash-guard serve` with --always-on and without --dial or --adapter, which writes the "
    "circuit into the weights."
)


class CircuitInstaller:
    """Applies the part of a circuit that lies in one worker's `layers`.

    Call `locate` first, pass every tensor of the checkpoint through `edit`, and then call `finish`.
    """

    def __init__(self, circuit: Circuit, config: Any, layers: range, *, always_on: bool) -> None:
        self._layout, self._layers = Layout.from_config(config), layers
        self._entries = {e.neuron: e for e in circuit.neurons if e.layer in layers}
        self._edits: WeightEdits | None = None
        self.remedy = _USE_ALWAYS_ON
        """What the user can do if the mutes cannot run."""
        if always_on:
            try:
                self._edits = WeightEdits(circuit.edit, config)
            except SteeringError as error:
                # These weights cannot hold the circuit, so mutes apply it at full strength.
                self.remedy = str(error)
        self.mutes: list[Mute] = []
        self._expert_weights = ExpertWeights(self._entries, self._layout)
        self._modules: dict[Mlp, tuple[nn.Module, nn.Module]] = {}
        method = quantisation(config)
        if method not in (None, "mxfp4") and any(n.expert is not None for n in self._entries):
            raise SteeringError(
                f"Experts quantised with {method} cannot be muted. Run `emdash-guard export` on "
                "the unquantised checkpoint, then quantise the result."
            )

    @property
    def in_weights(self) -> bool:
        return self._edits is not None

    def locate(self, model: nn.Module) -> None:
        """Find the circuit's MLPs in vLLM's model, so that any error comes before a long load."""
        try:
            for mlp in () if self.in_weights else self._layout.by_mlp(self._entries):
                self._modules[mlp] = self._find_in_vllm(model, mlp)
        except SteeringError as error:
            raise SteeringError(f"{error} {self.remedy}") from None

    def edit(self, name: str, tensor: Tensor) -> Tensor:
        if self._edits is not None:
            return self._edits.apply(name, tensor)
        self._expert_weights.collect(name, tensor)
        return tensor

    def finish(self, strengths: Tensor) -> list[Neuron]:
        """Attach the mutes, and return the neurons that this worker steers. None may be missed."""
        if self._edits is not None:
            self._edits.require_applied(self._layers)
            return list(self._entries)
        for mlp, neurons in self._layout.by_mlp(self._entries).items():
            entries = [self._entries[neuron] for neuron in neurons]
            owner, module = self._modules[mlp]
            if isinstance(mlp, Experts):
                self.mutes.append(mute_experts(module, entries, self._expert_weights, strengths))
            else:
                self.mutes.append(mute_dense(module, mlp.width, entries, strengths))
            self._require_reached(owner, module, strengths.new_zeros(1, self._layout.shape.hidden))
        return [neuron for mute in self.mutes for neuron in mute.neurons]

    def _find_in_vllm(self, model: nn.Module, mlp: Mlp) -> tuple[nn.Module, nn.Module]:
        """vLLM's MLP for this one, and the module in it that the mute attaches to.

        vLLM's names differ from those in transformers. Among the modules of the right layer and
        size, this picks the one whose name has the longest ending in common with the name in
        transformers.
        """
        wanted = self._layout.names[mlp.module].split(".")
        in_layer = {
            name: module for name, module in model.named_modules() if layer_of(name) == mlp.layer
        }
        runners: dict[str, Any] = {
            n: m for n, m in in_layer.items() if hasattr(m, "routed_experts")
        }
        sizes = (mlp.width, self._layout.shape.hidden)
        found = runners if mlp.experts else [n for n, m in in_layer.items() if _sizes(m) == sizes]
        likeness = {name: _common_ending(name.split("."), wanted) for name in found}
        best = [name for name in found if likeness[name] == max([1, *likeness.values()])]
        if len(best) != 1:
            raise SteeringError(
                f"The circuit needs exactly one module like {'.'.join(wanted)}, and vLLM's "
                f"model has {len(best)}."
            )
        if mlp.experts:
            require_supported(in_layer[best[0]])
        elif any(runner.moe_config.is_sequence_parallel for runner in runners.values()):
            raise SteeringError(
                "A shared expert cannot be steered per request under sequence parallelism."
            )
        return model.get_submodule(best[0].rpartition(".")[0]), in_layer[best[0]]

    def _require_reached(self, owner: nn.Module, module: Any, hidden: Tensor) -> None:
        """Check that running the MLP reaches the mute. vLLM may use the weights directly."""

        def stop(*_: Any) -> None:
            raise _Reached

        # vLLM's own MLPs take [tokens, hidden], and those from transformers take a batch of those.
        # A TypeError means that the MLP is not a separate module, so it cannot be run alone.
        with module.emdash_mute.register_forward_pre_hook(stop), suppress(_Reached):
            for tokens in (hidden, hidden[None]):
                with suppress(TypeError, IndexError, ValueError):
                    owner(tokens)
            raise SteeringError(
                f"vLLM's {type(owner).__name__} bypasses the circuit, or cannot be checked for "
                f"that. {self.remedy}"
            )


def layer_of(name: str) -> int | None:
    """The number of the layer that a module or a tensor is in, by its name."""
    return next((int(part) for part in name.split(".") if part.isdigit()), None)


class _Reached(Exception):
    pass


def _sizes(module: Any) -> tuple[int, int]:
    """A linear layer's input and output sizes, before it is split among ranks."""
    if hasattr(module, "input_size") and hasattr(module, "output_size"):
        return module.input_size, module.output_size
    return linear_sizes(module)


def _common_ending(first: list[str], second: list[str]) -> int:
    backwards = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], backwards))
