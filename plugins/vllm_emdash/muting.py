"""One worker's part of a circuit: written into the weights as they load, or attached after."""

from contextlib import suppress
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Experts, Mlp, linear_sizes
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.export import WeightEdits, quantisation
from vllm_emdash.dense import DenseMute, mute_dense
from vllm_emdash.expert_rows import ExpertRows
from vllm_emdash.experts import ExpertMute, mute_experts, require_plain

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
                self._edits = WeightEdits(circuit, config)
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
