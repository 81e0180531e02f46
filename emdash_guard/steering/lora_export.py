"""Writing an adapter, a circuit or both as one LoRA: for PEFT, or in GGUF for llama.cpp.

Multiplying neuron i by s adds (s - 1) times column i to its down projection. That is a change of
rank 1, in which A picks the neuron and B is the column.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from emdash_guard.errors import InputError, SteeringError
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.layout import Layout
from emdash_guard.model.loading import read_config
from emdash_guard.model.mlps import Experts, Mlp, by_output
from emdash_guard.model.saving import StoredNames, tensor_readers
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.edit import Edit
from emdash_guard.steering.lora import RANKS, Lora, padded, saved_rank, targets, write_adapter

Factors = tuple[Tensor, Tensor]

_CHECKPOINT = "Use --format checkpoint instead."
# vLLM passes over an expert's tensors without a word if it knows the layer by another name, so a
# family is listed only if its names are known. These store each expert apart: the values are the
# names of the MLP, and of an expert's gate, up and down projections.
_EXPERTS_APART = {
    **dict.fromkeys(
        ("qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe"),
        ("mlp", "gate_proj", "up_proj", "down_proj"),
    ),
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
}
_EXPERTS_STACKED = ("gpt_oss", "granitemoe")
GGUF_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{name: name for name in ("gemma", "gemma2", "gemma3", "gpt2", "granite", "granitemoe")},
    **{name: name for name in ("olmo2", "olmoe", "phi3", "qwen2", "qwen3", "smollm3")},
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
}
"""llama.cpp's name for each `model_type` whose layers are known to map to its own."""
# For these, llama.cpp's rotary embedding turns neighbouring pairs, where transformers pairs the
# two halves of a head. So it reorders the rows of the queries and keys.
_REORDERED = ("llama", "granite", "granitemoe", "smollm3")


class ExportedLora:
    """The checkpoint's adapter, if it has one, and an edit to its neurons, as one LoRA.

    Only the weights of the edited layers are read, so the model need not fit in memory.
    """

    def __init__(self, checkpoint: Checkpoint, edit: Edit) -> None:
        config = read_config(checkpoint)
        self.family: str = config.model_type
        self._layout = layout = Layout.from_config(config)
        self._linear = Lora.read(checkpoint.adapter) if checkpoint.adapter else Lora({})
        try:
            self._linear.modules_in(layout.model)
        except SteeringError as error:
            raise SteeringError(f"{error} {_CHECKPOINT}") from error
        self._experts: dict[Experts, list[Factors]] = {}
        """For the down projection of each expert in a layer."""
        groups = layout.by_mlp(edit.neurons)
        _require_low_rank(edit, groups, checkpoint.quantisation)
        columns = dict(_columns(checkpoint, layout, groups))
        if missing := [neuron for neuron in edit.neurons if neuron not in columns]:
            raise SteeringError(
                f"Neuron {missing[0]} was not steered: the checkpoint has no tensor that loads "
                "plainly as its down projection."
            )
        for mlp, neurons in groups.items():
            self._add(mlp, {neuron: columns[neuron] for neuron in neurons}, edit)
        ranks = [len(a) for factors in self._experts.values() for a, _ in factors]
        self.rank = saved_rank(max([self._linear.rank, *ranks]))

    @property
    def stacks_experts(self) -> bool:
        """Whether the PEFT adapter has one pair of tensors for all the experts of a layer."""
        return bool(self._experts) and self.family in _EXPERTS_STACKED

    def _add(self, mlp: Mlp, columns: Mapping[Neuron, Tensor], edit: Edit) -> None:
        name = self._layout.names[mlp.module]

        def factors(expert: int | None) -> Factors:
            own = [neuron for neuron in columns if neuron.expert == expert]
            a = torch.zeros(len(own), mlp.width)
            b = torch.zeros(self._layout.shape.hidden, len(own))
            for at, neuron in enumerate(own):
                column = columns[neuron]
                if adapter := self._linear.factors.get(name):
                    column = column + adapter[1] @ adapter[0][:, neuron.index]
                a[at, neuron.index] = 1
                b[:, at] = (edit.scale_and_offset(neuron)[0] - 1) * column
            return a, b

        if isinstance(mlp, Experts):
            self._experts[mlp] = [factors(expert) for expert in range(mlp.experts)]
        else:
            self._linear += Lora({name: factors(None)})

    def _stacked(self, mlp: Experts) -> Factors:
        """A as [experts, rank, neurons], and B as [experts, hidden, rank]."""
        a, b = zip(*(padded(*pair, self.rank) for pair in self._experts[mlp]), strict=True)
        return torch.stack(a), torch.stack(b)

    def _zeros(self, inputs: int, outputs: int, experts: int = 1) -> Factors:
        return torch.zeros(experts * self.rank, inputs), torch.zeros(outputs, experts * self.rank)

    def _require_servable(self) -> None:
        if self.rank > RANKS[-1]:
            raise SteeringError(
                f"This edit needs a LoRA of rank {self.rank}, and vLLM serves at most {RANKS[-1]}. "
                + _CHECKPOINT
            )
        if self._experts and self.family not in (*_EXPERTS_APART, *_EXPERTS_STACKED):
            raise SteeringError(
                f"The experts of a '{self.family}' model cannot be written as a LoRA, because it "
                f"is not known how each runtime names them. {_CHECKPOINT}"
            )
        if self.family == "phi3" and any(n.endswith("qkv_proj") for n in self._linear.factors):
            raise SteeringError(
                "The adapter changes qkv_proj, which vLLM leaves unchanged in a 'phi3' model. Use "
                "--format checkpoint or --format gguf instead."
            )

    def save(self, folder: Path, base: str, revision: str | None) -> None:
        """Write a PEFT adapter. The runtimes want a gate and an up beside each expert's down."""
        self._require_servable()
        linear = self._linear.completed(self._layout.model).factors
        pairs = {name: padded(a, b, self.rank) for name, (a, b) in linear.items()}
        # Among experts, PEFT would take the short name `down_proj` to mean theirs too.
        has_experts = self._layout.shape.experts
        settings = {"target_modules": sorted(linear)} if has_experts else targets(linear)
        for mlp in self._experts:
            name, hidden = self._layout.names[mlp.module], mlp.hidden
            if self.stacks_experts:
                a, b = self._stacked(mlp)
                pairs[name] = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
                pairs[f"{name}.base_layer"] = self._zeros(hidden, 2 * mlp.width, mlp.experts)
                parameters = settings.setdefault("target_parameters", [])
                parameters += [f"{name}.gate_up_proj", f"{name}.down_proj"]
                continue
            owner, gate, up, down = _EXPERTS_APART[self.family]
            settings["target_modules"] += [f"{name}.{part}" for part in (gate, up, down)]
            for expert, pair in enumerate(self._experts[mlp]):
                stored = f"{name.replace('.mlp.', f'.{owner}.')}.{expert}"
                pairs[f"{stored}.{down}"] = padded(*pair, self.rank)
                pairs |= {f"{stored}.{part}": self._zeros(hidden, mlp.width) for part in (gate, up)}
        write_adapter(folder, pairs, self.rank, settings, base, revision)

    def save_gguf(self, path: Path, base: str) -> None:
        import gguf

        if (architecture := GGUF_ARCHITECTURES.get(self.family)) is None:
            raise SteeringError(
                f"A '{self.family}' model's LoRA cannot be written as GGUF, because it is not "
                "known how llama.cpp stores its layers. Use --format checkpoint, and convert the "
                "result with llama.cpp's convert_hf_to_gguf.py."
            )
        pairs = dict(self._gguf_layers(architecture))
        pairs |= {f"blk.{mlp.layer}.ffn_down_exps": self._stacked(mlp) for mlp in self._experts}
        if not pairs:
            raise InputError("The adapter changes nothing, so there is nothing to write.")
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, self.rank)
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, base)
        for name, pair in pairs.items():
            for side, factor in zip("ab", pair, strict=True):
                writer.add_tensor(f"{name}.weight.lora_{side}", factor.contiguous().numpy())
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()

    def _gguf_layers(self, architecture: str) -> Iterator[tuple[str, Factors]]:
        import gguf

        [kind] = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
        names, config = (
            gguf.get_tensor_name_map(kind, len(self._layout.blocks)),
            self._layout.config,
        )
        for name, (a, b) in self._linear.factors.items():
            own = names.get_name(name.replace("model.language_model.", "model."))
            if not (own and own.startswith("blk.")):
                raise SteeringError(
                    f"The adapter changes {name}, which a GGUF LoRA cannot hold. {_CHECKPOINT}"
                )
            if architecture in _REORDERED and own.endswith((".attn_q", ".attn_k")):
                is_key = own.endswith("k")
                heads = config.num_key_value_heads if is_key else config.num_attention_heads
                b = torch.unflatten(b, 0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
            yield own, padded(a, b, self.rank)


def _require_low_rank(edit: Edit, groups: Mapping[Mlp, Any], quantisation: str | None) -> None:
    for neuron, clamp in edit.clamps.items():
        if clamp:
            raise SteeringError(
                f"Neuron {neuron} is clamped to {clamp:g}. That needs a bias, and a LoRA has none. "
                "Use --format checkpoint if the model's MLP has a bias, or else "
                "`emdash-guard serve`."
            )
    is_readable = quantisation == "mxfp4" and all(isinstance(mlp, Experts) for mlp in groups)
    if groups and quantisation and not is_readable:
        raise SteeringError(
            f"A circuit's LoRA is made from the model's weights, and these are quantised with "
            f"{quantisation}. Export from the unquantised checkpoint. The LoRA can then be served "
            "on the quantised one."
        )


def _columns(
    checkpoint: Checkpoint, layout: Layout, groups: Mapping[Mlp, list[Neuron]]
) -> Iterator[tuple[Neuron, Tensor]]:
    """What each neuron writes per unit of activation, in the base model."""
    names = StoredNames(layout.model)
    by_parameter = {
        f"{layout.names[mlp.module]}.{'down_proj' if mlp.experts else 'weight'}": mlp
        for mlp in groups
    }
    for name, read in _tensor_readers(checkpoint):
        stored = names.find(name)
        if stored is None or (mlp := by_parameter.get(stored.parameter)) is None:
            continue
        tensor = read()
        for neuron in groups[mlp]:
            if (own := stored.of_expert(tensor, neuron.expert)) is not None:
                rows = (
                    mlp.by_neuron(own) if isinstance(mlp, Experts) else by_output(mlp.module, own).T
                )
                yield neuron, rows[neuron.index].to(torch.float32, copy=True)


def _tensor_readers(checkpoint: Checkpoint) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Each tensor's name, and a function that reads it. MXFP4 tensors are unpacked."""
    readers = tensor_readers(checkpoint.base)
    for name, read in readers.items():
        plain = name.removesuffix("_blocks")
        if scales := readers.get(f"{plain}_scales"):
            yield plain, partial(_unpacked, read, scales)
        else:
            yield name, read


def _unpacked(blocks: Callable[[], Tensor], scales: Callable[[], Tensor]) -> Tensor:
    # bfloat16 holds every MXFP4 value exactly.
    unpacked: Tensor = convert_moe_packed_tensors(blocks(), scales(), dtype=torch.bfloat16)
    return unpacked.cpu()
