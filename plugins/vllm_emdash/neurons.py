"""Applying a circuit to vLLM's model, and reading its neurons."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Experts, Mlp, linear_sizes
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit, CircuitNeuron
from emdash_guard.steering.export import WeightEdits, quantisation
from vllm_emdash.experts import ExpertMute, ExpertRows, mute_experts, require_plain

# Each token's strength, in one buffer that compiled code and CUDA graphs keep reading.


class Strengths:
    def __init__(self, slots: int, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self.per_token = torch.zeros(tokens, dtype=dtype, device=device)
        self._per_slot = np.zeros(slots, dtype=np.float32)
        self._uploaded = self._per_slot[:0]

    def admit(self, slot: int, strength: float) -> None:
        self._per_slot[slot] = strength

    def lay_out(self, slots: NDArray[np.integer], token_counts: NDArray[np.integer]) -> None:
        """Fill the buffer for one step. Most decode steps repeat the last, and cost no copy."""
        wanted = np.repeat(self._per_slot[slots], token_counts)
        if not np.array_equal(wanted, self._uploaded[: len(wanted)]):
            upload(torch.from_numpy(wanted), self.per_token[: len(wanted)])
            self._uploaded = wanted


def upload(values: Tensor, target: Tensor) -> None:
    """Copy to the device without waiting. Earlier steps may still be running there."""
    values = values.to(target.dtype)
    target.copy_(values.pin_memory() if target.is_cuda else values, non_blocking=True)


# Steering a dense layer's neurons token by token, on the way into its down projection.


class DenseMute(nn.Module):
    """Elementwise over the whole width, so torch.compile folds it into the activation's kernel."""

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


def shard_of(neurons: int, rank: int, ranks: int) -> range:
    """The neurons that one tensor-parallel rank computes."""
    width = neurons // ranks
    return range(rank * width, (rank + 1) * width)


def mute_dense(
    down: Any, width: int, entries: Sequence[CircuitNeuron], strengths: Tensor
) -> DenseMute:
    """Attach a mute to vLLM's down projection. Its `neurons` are those that this rank holds."""
    # A projection that splits its own input gets every neuron.
    split = getattr(down, "input_is_parallel", False)
    shard = shard_of(width, *((down.tp_rank, down.tp_size) if split else (0, 1)))
    # Otherwise FP8 and NVFP4 models quantise the neurons as they compute them, ahead of the mute.
    down.requires_unquantized_input = True
    return attach(down, DenseMute(entries, shard, strengths))


def attach(down: nn.Module, mute: DenseMute) -> DenseMute:
    down.emdash_mute = mute
    down.register_forward_pre_hook(_run_mute)
    return mute


def _run_mute(down: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not isinstance(inputs[0], Tensor):
        raise SteeringError(
            "This model's MLP quantises its neurons before they can be muted. Run `emdash-guard "
            "export` on the unquantised checkpoint, then quantise the result."
        )
    return (down.emdash_mute(inputs[0]), *inputs[1:])


# One worker's part of a circuit: written into the weights as they load, or attached after.

_USE_ALWAYS_ON = (
    "Run `emdash-guard serve` with --always-on and without --dial, which writes the circuit into "
    "the weights."
)


class NeuronEdit:
    """Call `locate`, pass every tensor through `edit`, then call `finish`.

    `layers` are this pipeline stage's.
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
                # Weights that cannot hold the circuit get the per-token mute, at full strength.
                self.remedy = str(error)
        self.mutes: list[DenseMute | ExpertMute] = []
        self._rows = ExpertRows(self._entries, self._layout)
        self._places: dict[Mlp, tuple[nn.Module, nn.Module]] = {}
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
        """Find the circuit's MLPs in vLLM's model, so that a refusal comes before a long load."""
        try:
            for mlp in () if self.in_weights else self._layout.by_mlp(self._entries):
                self._places[mlp] = self._counterpart(model, mlp)
        except SteeringError as error:
            raise SteeringError(f"{error} {self.remedy}") from None

    def edit(self, name: str, tensor: Tensor) -> Tensor:
        if self._edits is not None:
            return self._edits.apply(name, tensor)
        self._rows.see(name, tensor)
        return tensor

    def finish(self, strengths: Tensor) -> list[Neuron]:
        """The neurons that this worker steers. Raises if any of its own was left out."""
        if self._edits is not None:
            self._edits.require_applied(self._layers)
            return list(self._entries)
        for mlp, neurons in self._layout.by_mlp(self._entries).items():
            entries = [self._entries[neuron] for neuron in neurons]
            owner, module = self._places[mlp]
            if isinstance(mlp, Experts):
                self.mutes.append(mute_experts(module, entries, self._rows, strengths))
            else:
                self.mutes.append(mute_dense(module, mlp.width, entries, strengths))
            self._require_reached(owner, module, strengths.new_zeros(1, self._layout.shape.hidden))
        return [neuron for mute in self.mutes for neuron in mute.neurons]

    def _counterpart(self, model: nn.Module, mlp: Mlp) -> tuple[nn.Module, nn.Module]:
        """The module of this layer and these sizes whose name ends most as transformers' does."""
        wanted = self._layout.names[mlp.module].split(".")
        in_layer = {
            name: module
            for name, module in model.named_modules()
            if next(filter(str.isdigit, name.split(".")), None) == str(mlp.layer)
        }
        runners: dict[str, Any] = {
            n: m for n, m in in_layer.items() if hasattr(m, "routed_experts")
        }
        sizes = (mlp.width, self._layout.shape.hidden)
        found = runners if mlp.experts else [n for n, m in in_layer.items() if _sizes(m) == sizes]
        likeness = {name: _common_ending(name.split("."), wanted) for name in found}
        best = [name for name in found if likeness[name] == max([1, *likeness.values()])]
        if len(best) != 1:
            raise SteeringError(f"vLLM's model has {len(best)} modules like {'.'.join(wanted)}.")
        if mlp.experts:
            require_plain(in_layer[best[0]])
        elif any(runner.moe_config.is_sequence_parallel for runner in runners.values()):
            raise SteeringError("Sequence parallelism moves the tokens of a shared expert.")
        return model.get_submodule(best[0].rpartition(".")[0]), in_layer[best[0]]

    def _require_reached(self, owner: nn.Module, module: Any, hidden: Tensor) -> None:
        """Run the MLP up to its mute, since vLLM's code may use a module's weights without it."""

        def stop(*_: Any) -> None:
            raise _Reached

        # A TypeError is from an MLP that is no module of its own, and so cannot be run alone.
        # vLLM's own MLPs take rows of tokens. Those that it borrows from transformers take a batch.
        with module.emdash_mute.register_forward_pre_hook(stop), suppress(_Reached):
            for tokens in (hidden, hidden[None]):
                with suppress(TypeError, IndexError, ValueError):
                    owner(tokens)
            raise SteeringError(
                f"{type(owner).__name__} bypasses the mute, or cannot be shown to run it. "
                f"{self.remedy}"
            )


class _Reached(Exception):
    pass


def _sizes(module: Any) -> tuple[int, int]:
    """Before any sharding."""
    if hasattr(module, "input_size") and hasattr(module, "output_size"):
        return module.input_size, module.output_size
    return linear_sizes(module)


def _common_ending(first: list[str], second: list[str]) -> int:
    backwards = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], backwards))


# Proving that the engine's own forward passes run every mute, on all of a step's tokens.
#
# vLLM's models have many fast paths that read a projection's weight directly, or give a layer only
# some of the tokens. They depend on the family, the GPU and the size of the batch, so no list of
# options covers them. Instead each mute notes on the device how many tokens it was given, which
# works in compiled code and in CUDA graphs too.


class BypassCheck:
    """Reading the counts waits for the device, so each kind of step is checked only once."""

    def __init__(self, mutes: Sequence[DenseMute | ExpertMute], remedy: str) -> None:
        self._mutes, self._remedy = [mute for mute in mutes if mute.neurons], remedy
        self._checked: set[Hashable] = set()
        self._waiting: tuple[Hashable, int] | None = None

    def before_step(self, kind: Hashable, tokens: int) -> None:
        """Steps of one `kind` run the same code. Each mute must be given at least `tokens`."""
        self.after_step()  # a pipeline stage that does not sample has no earlier chance
        if self._mutes and kind not in self._checked:
            self._waiting = kind, tokens
            for mute in self._mutes:
                mute.tokens_seen.zero_()

    def after_step(self) -> None:
        if self._waiting is None:
            return
        kind, tokens = self._waiting
        counts = torch.stack([mute.tokens_seen for mute in self._mutes]).flatten().tolist()
        for mute, count in zip(self._mutes, counts, strict=True):
            if count < tokens:
                raise SteeringError(
                    f"vLLM bypassed the mute on layer {mute.neurons[0].layer}, which got {count} "
                    f"of a step's {tokens} tokens, so answers would not be steered. {self._remedy}"
                )
        self._checked.add(kind)
        self._waiting = None

    def before_capture(self) -> None:
        """A CUDA graph may take another path than the same step took before it was captured."""
        self.after_step()
        self._checked.clear()


# The dial on the device: each mute copies its neurons to a buffer, and a step gathers its rows.


class DialRows:
    """`add_ranks` sums a tensor over the tensor-parallel workers."""

    def __init__(
        self,
        circuit: Circuit,
        mutes: Sequence[DenseMute | ExpertMute],
        strengths: Tensor,
        add_ranks: Callable[[Tensor], Tensor] = lambda own: own,
    ) -> None:
        self._add_ranks, device = add_ranks, strengths.device
        # Fixed, so that compiled code and CUDA graphs go on writing to them.
        self._buffers = [torch.zeros(len(strengths), len(m.neurons), device=device) for m in mutes]
        for mute, buffer in zip(mutes, self._buffers, strict=True):
            mute.readings = buffer if mute.neurons else None
        own = [circuit.addresses.index(neuron) for mute in mutes for neuron in mute.neurons]
        self._places = torch.tensor(own, dtype=torch.long, device=device)
        self._origins, self._weights = torch.tensor(circuit.dial_terms, device=device).T
        # Some neurons are held by one rank, and an expert's are held by all.
        held = torch.zeros(1, len(self._weights), device=device).index_fill_(1, self._places, 1)
        self._holders = add_ranks(held)

    def read(self, positions: Tensor) -> Tensor:
        """For these tokens of the latest step: the dial, then each neuron's activation."""
        own = torch.cat([buffer.index_select(0, positions) for buffer in self._buffers], 1)
        activations = own.new_zeros(len(own), len(self._weights)).index_copy_(1, self._places, own)
        activations = self._add_ranks(activations) / self._holders
        dial = ((activations - self._origins) * self._weights).sum(1, keepdim=True)
        return torch.cat([dial, activations], 1)
