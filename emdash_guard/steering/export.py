"""Writing a circuit into a checkpoint's weights, and exporting an edit in each format."""

import inspect
import json
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from emdash_guard.errors import InputError, SteeringError
from emdash_guard.files import check_destination
from emdash_guard.model.checkpoint import Checkpoint, find_checkpoint
from emdash_guard.model.layout import Layout
from emdash_guard.model.loading import read_config
from emdash_guard.model.mlps import DenseMlp, Experts, Mlp, by_output, linear_sizes
from emdash_guard.model.saving import (
    StoredNames,
    StoredTensor,
    new_folder,
    own_tokenizer,
    save_checkpoint,
)
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit, require_steerable, save_circuit
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.lora_export import ExportedLora

# A gate value that SiLU and GELU both return unchanged. Dividing by it is exact.
_OPEN_GATE = 32.0
# The largest value of an up projection that gpt-oss's kernels let through.
_EXPERT_UP = 7.0


@dataclass(frozen=True, eq=False)
class _Change:
    """Sets or multiplies a neuron's part of one parameter. `select` gets one expert's tensor."""

    module: nn.Module
    parameter: str
    select: Callable[[Tensor], Tensor]
    value: float = 0.0
    multiply: bool = False


class WeightEdits:
    """Writes an edit into a checkpoint's tensors, one tensor at a time and in any order.

    Pass every tensor through `apply`, then call `require_applied`.
    """

    def __init__(self, edit: Edit, config: Any) -> None:
        self._layout = layout = Layout.from_config(config)
        self._stored = StoredNames(layout.model)
        self._changes: dict[str, list[tuple[_Change, Neuron]]] = defaultdict(list)
        self._unapplied: dict[_Change, Neuron] = {}
        for neuron in edit.neurons:
            for change in _changes(layout, edit, neuron, quantisation(config)):
                self._unapplied[change] = neuron
                self._changes[self._name(change)].append((change, neuron))

    def touches(self, name: str) -> bool:
        return bool(self._changes_for(self._stored.find(name)))

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        """An edited copy of the tensor, or the tensor itself if the edit leaves it alone."""
        stored = self._stored.find(name)
        if stored is None or not (changes := self._changes_for(stored)):
            return tensor
        edited = tensor.clone()
        for change, neuron in changes:
            if (own := stored.of_expert(edited, neuron.expert)) is not None:
                part = change.select(own)
                part[...] = part * change.value if change.multiply else change.value
                self._unapplied.pop(change, None)
        return edited

    def require_applied(self, layers: range | None = None) -> None:
        """Raise if a change never met its tensor. A pipeline stage names its own `layers`."""
        for change, neuron in self._unapplied.items():
            if layers is None or neuron.layer in layers:
                raise SteeringError(
                    f"Neuron {neuron} was not steered: the checkpoint has no tensor that loads "
                    f"plainly as {self._name(change)}."
                )

    def _name(self, change: _Change) -> str:
        return f"{self._layout.names[change.module]}.{change.parameter}"

    def _changes_for(self, stored: StoredTensor | None) -> list[tuple[_Change, Neuron]]:
        if stored is None or stored.part is not None:
            return []
        changes = self._changes.get(stored.parameter, [])
        return [(change, n) for change, n in changes if stored.expert in (None, n.expert)]


def quantisation(config: Any) -> str | None:
    settings = getattr(config, "quantization_config", None)
    return dict(settings).get("quant_method", "an unnamed method") if settings else None


def _changes(layout: Layout, edit: Edit, neuron: Neuron, method: str | None) -> Iterator[_Change]:
    (scale, clamp), mlp = edit.scale_and_offset(neuron), layout.mlp_of(neuron)
    packed = method == "mxfp4" and isinstance(mlp, Experts) and mlp.has_bias
    if method and not packed:
        raise SteeringError(
            f"A circuit cannot be written into weights quantised with {method}. Export from the "
            "unquantised checkpoint, then quantise the result."
        )
    if scale and packed:
        raise SteeringError(
            f"Neuron {neuron} is scaled by {scale:g}, which MXFP4 weights cannot hold. "
            "Mine with --mute-only, or export with --format lora."
        )
    if scale:
        return iter([_direction(mlp, neuron)(scale, multiply=True)])
    if isinstance(mlp, Experts):
        return _expert_changes(mlp, neuron, clamp, packed)
    assert isinstance(mlp, DenseMlp)
    return _dense_changes(mlp, layout.parent(mlp.module), neuron, clamp)


def _direction(mlp: Mlp, neuron: Neuron) -> Callable[..., _Change]:
    """Makes changes to the neuron's weights in the down projection."""
    down, index = mlp.module, neuron.index
    if isinstance(mlp, Experts):
        return partial(_Change, down, "down_proj", lambda weight: mlp.by_neuron(weight)[index])
    return partial(_Change, down, "weight", lambda weight: by_output(down, weight)[:, index])


def _dense_changes(
    mlp: DenseMlp, owner: nn.Module, neuron: Neuron, clamp: float
) -> Iterator[_Change]:
    index, direction = neuron.index, _direction(mlp, neuron)
    if not clamp:
        # The activation stays as it was, so the dial can still be read.
        yield direction()
        return
    if any(getattr(up, "bias", None) is None for up in mlp.ups):
        _refuse_clamp(neuron, clamp, "this model has no MLP bias to hold a constant")
    biases = [_OPEN_GATE, clamp / _OPEN_GATE][: len(mlp.ups)]
    if not (constant := _constant(mlp, owner, biases)):
        _refuse_clamp(neuron, clamp, "this model's MLP cannot be made to hold a constant")
    for up, bias in zip(mlp.ups, biases, strict=True):
        yield _Change(up, "weight", partial(lambda up, weight: by_output(up, weight)[index], up))
        yield _Change(up, "bias", lambda values: values[index], bias)
    if not math.isclose(constant, clamp, rel_tol=1e-6):
        yield direction(clamp / constant, multiply=True)


def _constant(mlp: DenseMlp, owner: nn.Module, biases: list[float]) -> float | None:
    """The activation when the up projections output `biases`, if it depends on nothing else."""
    projections = {weight for part in (*mlp.ups, mlp.module) for weight in part.parameters()}
    arguments = inspect.signature(owner.forward).parameters.values()
    if (
        set(owner.parameters()) != projections
        or any(owner.buffers())
        or [linear_sizes(up)[1] for up in mlp.ups] != [mlp.width] * len(biases)
        or sum(argument.default is argument.empty for argument in arguments) != 1
    ):
        return None
    found = []

    def keep(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        found.append(args[0].flatten()[0].item())
        return args[0].to(mlp.module.weight)

    with ExitStack() as hooks:
        for up, bias in zip(mlp.ups, biases, strict=True):
            fill = partial(lambda bias, _, __, output: torch.full(output.shape, bias), bias)
            hooks.enter_context(up.register_forward_hook(fill))
        hooks.enter_context(mlp.module.register_forward_pre_hook(keep))
        owner.eval()(mlp.module.weight.new_zeros(1, 1, linear_sizes(mlp.module)[1]))
    return float(found[0])


def _expert_changes(mlp: Experts, neuron: Neuron, clamp: float, packed: bool) -> Iterator[_Change]:
    module, index = mlp.module, neuron.index
    if not (clamp or packed):
        yield _direction(mlp, neuron)()
        return
    if not mlp.has_bias:
        _refuse_clamp(neuron, clamp, "this model's experts have no bias to hold a constant")

    def row(parameter: str, which: int, value: float) -> _Change:
        return _Change(module, parameter, lambda t: mlp.up_rows(parameter, t)[index, which], value)

    # Whole rows are zeroed, which MXFP4 holds exactly. A gate of 0 is enough to mute.
    weights = f"{mlp.up_name}_blocks" if packed else mlp.up_name
    for which, bias in enumerate(_expert_biases(mlp, neuron, clamp) if clamp else (0.0,)):
        yield row(weights, which, 0)
        yield row(f"{mlp.up_name}_bias", which, bias)


def _expert_biases(mlp: Experts, neuron: Neuron, clamp: float) -> tuple[float, float]:
    """The gate and up values whose activation is `clamp`."""
    from scipy.optimize import brentq

    up = math.copysign(_EXPERT_UP, clamp)

    def activation(gate: float) -> float:
        return mlp.activation(torch.tensor([[[gate, up]]], dtype=torch.float64)).item()

    if abs(clamp) > abs(most := activation(_OPEN_GATE)):
        raise SteeringError(
            f"Neuron {neuron} is clamped to {clamp:g}, but its activation stops at {most:.3g} in "
            "this model."
        )
    return float(brentq(lambda gate: activation(gate) - clamp, 0, _OPEN_GATE)), up


def _refuse_clamp(neuron: Neuron, clamp: float, reason: str) -> NoReturn:
    raise SteeringError(
        f"Neuron {neuron} is clamped to {clamp:g}, but {reason}. Only a clamp of 0 can be written "
        "into its weights."
    )


# Writing an edit in each format, and the command that serves it.

CIRCUIT_COPY = "emdash-circuit.yaml"
_DEFAULT_VLLM_RANK = 16


def export(
    model: str,
    circuit: Circuit | None,
    out: Path,
    *,
    format: str = "checkpoint",
    other_weights: bool = False,
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> list[str]:
    """Write `model`, steered by `circuit`, to `out`. Returns the command that serves it.

    `out` is a new file for the format "gguf", and a new folder for "checkpoint" and "lora".
    `dtype` applies only to the tensors of a checkpoint that an adapter changes.
    """
    if format != "checkpoint" and dtype != "auto":
        raise InputError("--dtype is only for --format checkpoint, which merges an adapter.")
    if format == "gguf" and out.is_dir():
        raise InputError(f"{out} is a folder. With --format gguf, name a file, such as fix.gguf.")
    check_destination(out)
    checkpoint = find_checkpoint(model, trust_remote_code=trust_remote_code)
    if circuit:
        require_steerable(circuit, checkpoint, other_weights=other_weights)
    elif not checkpoint.adapter:
        raise InputError(
            f"{model} is not an adapter, so there is no edit to export. Add --circuit, or give "
            "--model the folder that `emdash-guard fix` wrote."
        )
    try:
        if format == "gguf":
            return _write_gguf(checkpoint, circuit, out)
        with new_folder(out) as folder:
            if format == "lora":
                command = _write_lora(checkpoint, circuit, folder, out)
            else:
                _write_checkpoint(checkpoint, circuit, folder, dtype)
                command = ["vllm", "serve", str(out)]
            if circuit:
                save_circuit(circuit, folder / CIRCUIT_COPY)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot export to {out}: {error}") from error
    return command + ["--trust-remote-code"] * trust_remote_code


def _write_checkpoint(
    checkpoint: Checkpoint, circuit: Circuit | None, folder: Path, dtype: str
) -> None:
    edits = WeightEdits(circuit.edit, read_config(checkpoint)) if circuit else None
    save_checkpoint(checkpoint, folder, dtype, edits)
    if edits:
        edits.require_applied()


def _write_lora(
    checkpoint: Checkpoint, circuit: Circuit | None, folder: Path, out: Path
) -> list[str]:
    lora = ExportedLora(checkpoint, circuit.edit if circuit else Edit())
    base, revision = checkpoint.lasting_base
    lora.save(folder, base, revision)
    command = ["vllm", "serve", base, *(["--revision", revision] if revision else [])]
    if tokenizer := own_tokenizer(checkpoint):
        for file in tokenizer:
            shutil.copyfile(file, folder / file.name)
        command += ["--tokenizer", str(out)]
    command += ["--enable-lora"]
    if lora.rank > _DEFAULT_VLLM_RANK:
        command += ["--max-lora-rank", str(lora.rank)]
    adapter: dict[str, Any] = {"name": out.resolve().name, "path": str(out)}
    # vLLM expects stacked experts only in a few families, unless it is told.
    if lora.stacks_experts and lora.family != "gpt_oss":
        command += ["--enable-mixed-moe-lora-format"]
        adapter["is_3d_lora_weight"] = True
    is_simple = len(adapter) == 2 and not set(",=") & set(str(out.resolve()))
    spec = "=".join(adapter.values()) if is_simple else json.dumps(adapter)
    return [*command, "--lora-modules", spec]


def _write_gguf(checkpoint: Checkpoint, circuit: Circuit | None, out: Path) -> list[str]:
    if own_tokenizer(checkpoint):
        raise SteeringError(
            f"{checkpoint.name} has a tokenizer or chat template of its own, which a GGUF LoRA "
            "cannot hold. Use --format checkpoint, and convert the result."
        )
    lora = ExportedLora(checkpoint, circuit.edit if circuit else Edit())
    base, _ = checkpoint.lasting_base
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=out.parent) as scratch:
        lora.save_gguf(Path(scratch) / "lora.gguf", base)
        (Path(scratch) / "lora.gguf").rename(out)
    return ["llama-server", "--model", f"{Path(base).name}.gguf", "--lora", str(out)]
