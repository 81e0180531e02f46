"""Where a transformers model keeps its neurons. The structure tells, and a forward pass checks it.

The blocks are the text decoder's outermost list of modules that holds MLPs. Within a block, a
module that takes a mask, a cache or positions mixes tokens. Of the projections outside those, the
widest that leads back to the hidden size is the dense MLP's down projection. A module with a stack
of down projections holds the routed experts.
"""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from emdash_guard.errors import SteeringError
from emdash_guard.model.mlps import (
    DenseMlp,
    Experts,
    Inputs,
    InputWeightedExperts,
    Mlp,
    linear_sizes,
)
from emdash_guard.model.shape import ModelShape, Neuron

_MIXING_ARGUMENT = re.compile("attention_mask|cache|past|position")
# Queries, keys and values can have the output's sizes, so here only the name tells.
_OUTPUT_NAME = re.compile(r"\.(o_proj|out_proj|c_proj|dense)$")
_PROOF_BATCH = (2, 5)


class Layout:
    """A model's blocks and MLPs. Finding them changes nothing in the model.

    Pass `prove=False` to skip the forward pass that checks them, for a model with no weights.
    """

    def __init__(self, model: nn.Module, *, prove: bool = True) -> None:
        # An adapter or torch.compile wraps the model proper.
        self.model: Any = next((m for m in model.modules() if isinstance(m, PreTrainedModel)), None)
        if self.model is None:
            raise SteeringError(f"{type(model).__name__} is not a transformers model.")
        self.config = self.model.config.get_text_config(decoder=True)
        self._hidden: int = getattr(self.config, "hidden_size", 0)
        self.names: dict[nn.Module, str] = {m: name for name, m in self.model.named_modules()}
        self.blocks, self.mlps = self._find_blocks()
        self.decoder = self.parent(self.blocks)
        self.shape = self._shape()
        self._batch_axis = 0
        self._require_own_weights()
        if prove:
            self._prove()

    @classmethod
    def from_config(cls, config: Any) -> "Layout":
        """The layout of a model whose weights are not loaded."""
        return cls(empty_model(config), prove=False)

    def mlp_of(self, neuron: Neuron) -> Mlp:
        """Raises unless the model has this neuron."""
        shape = self.shape.mlp_of(neuron)
        return next(m for m in self.mlps if (m.layer, m.experts) == (shape.layer, shape.experts))

    def by_mlp(self, neurons: Iterable[Neuron]) -> dict[Mlp, list[Neuron]]:
        groups: dict[Mlp, list[Neuron]] = {}
        for neuron in neurons:
            groups.setdefault(self.mlp_of(neuron), []).append(neuron)
        return groups

    def parent(self, module: nn.Module) -> nn.Module:
        found: nn.Module = self.model.get_submodule(self.names[module].rpartition(".")[0])
        return found

    def mixers(self, layer: int) -> list[nn.Module]:
        """The parts of a block that look at other positions, such as attention."""
        return list(filter(_mixes_tokens, self.blocks[layer].children()))

    def attention_output(self, layer: int) -> nn.Module | None:
        """The projection that a layer's attention, or what stands in for it, writes through."""
        mixer = next(iter(self.mixers(layer)), nn.Module())
        outputs = [part for part in mixer.modules() if linear_sizes(part)[1] == self._hidden]
        named = [part for part in outputs if _OUTPUT_NAME.search(self.names[part])]
        return named[-1] if named else None

    def feed_forward(self, layer: int) -> nn.Module | None:
        """The part of a block that holds its first MLP, with any experts that share a router."""
        first: Any = next((mlp.module for mlp in self.mlps if mlp.layer == layer), None)
        return next(
            (part for part in self.blocks[layer].children() if first in part.modules()), None
        )

    def on_pass(self, begun: Callable[[torch.Size], None]) -> RemovableHandle:
        """Call `begun` with [batch, positions] as each forward pass reaches the first block."""
        return self._on_stream(lambda stream: begun(stream.shape[self._batch_axis :][:2]))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turn dropout off, and put back each module's training mode afterwards."""
        training = [module for module in self.model.modules() if module.training]
        self.model.eval()
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def refuse(self, reason: str) -> NoReturn:
        raise SteeringError(
            f"Neurons cannot be addressed in this '{self.config.model_type}' model: {reason}."
        )

    def _find_blocks(self) -> tuple[nn.ModuleList, list[Mlp]]:
        lists = defaultdict(list)
        decoder = self.model.get_decoder()
        # transformers gives the head instead, where that is named `decoder`.
        for name, module in (decoder if any(decoder.children()) else self.model).named_modules():
            if isinstance(module, nn.ModuleList):
                lists[name.count(".")].append(module)
        for depth in sorted(lists):
            stacks = [
                (blocks, [mlp for at, block in enumerate(blocks) for mlp in self._mlps(at, block)])
                for blocks in lists[depth]
            ]
            if len(found := [stack for stack in stacks if stack[1]]) > 1:
                self.refuse("it has several stacks of layers, so a layer's number is ambiguous")
            if found:
                break
        else:
            self.refuse("no layer has an MLP of two projections, or experts in a known form")
        return found[0]

    def _mlps(self, layer: int, block: nn.Module) -> Iterator[Mlp]:
        mixers = [type(child).__name__ for child in block.children() if _mixes_tokens(child)]
        if mixers and all("CrossAttention" in name for name in mixers):
            return  # such a block runs only on images
        parts = list(_positionwise(block))
        linears = [(part, *linear_sizes(part)) for part in parts if all(linear_sizes(part))]
        widened = {outputs for _, inputs, outputs in linears if inputs == self._hidden}
        downs = [
            (part, inputs)
            for part, inputs, outputs in linears
            if outputs == self._hidden and widened & {inputs, 2 * inputs}
        ]
        if downs:
            width = max(inputs for _, inputs in downs)
            *rivals, down = (part for part, inputs in downs if inputs == width)
            if rivals and width != self._hidden:
                self.refuse(f"layer {layer} has {len(rivals) + 1} MLPs, each a module of its own")
            sizes = {(self._hidden, width), (self._hidden, 2 * width)}
            ups = [part for part, *own in linears if tuple(own) in sizes and part is not down]
            siblings = [up for up in ups if self.parent(up) is self.parent(down)]
            if ups:
                yield DenseMlp(layer, down, siblings or ups)
        experts = [part for part in parts if "expert" in type(part).__name__.casefold()]
        stacks = [part for part in experts if _has_stacked_weights(part)]
        if len(stacks) > 1:
            self.refuse(f"layer {layer} has {len(stacks)} sets of experts")
        for stack in stacks:
            yield self._experts(layer, stack)

    def _experts(self, layer: int, module: Any) -> Experts:
        name = type(module).__name__
        if "mxfp4" in name.casefold():
            self.refuse(
                "its experts are packed as MXFP4, which bypasses every hook. Load it with "
                "quantization_config=Mxfp4Config(dequantize=True), or mute it with "
                "`emdash-guard export`, which keeps it packed"
            )
        if getattr(module, "has_post_expert_norm", False):
            self.refuse(f"{name} has a norm after each expert, so their outputs do not add up")
        if not isinstance(getattr(module, "down_proj", None), Tensor):
            self.refuse(f"its experts, {name}, are in an unknown form")
        kind = Experts if hasattr(module, "is_transposed") else InputWeightedExperts
        experts = kind(layer, module)
        if experts.hidden != self._hidden:
            self.refuse("its experts do not write to the residual stream directly")
        return experts

    def _shape(self) -> ModelShape:
        counts = {mlp.experts for mlp in self.mlps if mlp.experts}
        if len(counts) > 1:
            self.refuse("its layers have different numbers of experts")
        found = {(mlp.layer, bool(mlp.experts)): mlp.width for mlp in self.mlps}
        widths = [
            (found.get((layer, False), 0), found.get((layer, True), 0))
            for layer in range(len(self.blocks))
        ]
        return ModelShape.of(
            self.config.model_type, self._hidden, max(counts, default=None), widths
        )

    def _require_own_weights(self) -> None:
        uses = Counter(id(p) for _, p in self.model.named_parameters(remove_duplicate=False))
        for mlp in self.mlps:
            if any(uses[id(weight)] > 1 for weight in mlp.module.parameters()):
                self.refuse(f"layer {mlp.layer} shares its MLP's weights with another")

    def _on_stream(self, see: Callable[[Tensor], None]) -> RemovableHandle:
        def hook(_: nn.Module, args: Inputs, named: dict[str, Any]) -> None:
            see(args[0] if args else next(iter(named.values())))

        return self.blocks[0].register_forward_pre_hook(hook, with_kwargs=True)

    def _prove(self) -> None:
        """Check that each MLP runs once on every token, and writes what its weights imply."""
        calls: list[nn.Module] = []
        streams: list[torch.Size] = []

        def check(mlp: Mlp, _: nn.Module, args: Inputs, output: Tensor) -> None:
            if mlp.terms(output).shape[1] != tokens.numel():
                self.refuse(f"{self.names[mlp.module]} does not run once for each token")
            if not mlp.explains(args, output):
                self.refuse(f"{self.names[mlp.module]} does not compute what its weights imply")

        vocabulary = self.config.vocab_size
        tokens = torch.linspace(vocabulary / 8, vocabulary / 2, torch.Size(_PROOF_BATCH).numel())
        with ExitStack() as hooks, self.evaluating(), torch.no_grad():
            hooks.enter_context(self._on_stream(lambda stream: streams.append(stream.shape)))
            for mlp in self.mlps:
                hook = mlp.module.register_forward_hook(partial(check, mlp), prepend=True)
                hooks.enter_context(hook)
            for module in [self.decoder, *(m for mlp in self.mlps for m in _modules(mlp))]:
                hooks.enter_context(module.register_forward_hook(lambda m, *_: calls.append(m)))
            try:
                batch = tokens.long().view(_PROOF_BATCH).to(self.model.device)
                self.model(input_ids=batch, use_cache=False)
            except (SteeringError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # a model's own code can raise almost any type
                raise SteeringError(
                    f"This '{self.config.model_type}' model fails a forward pass with its MLPs "
                    f"watched, so its neurons cannot be addressed: {error}"
                ) from error
        self._require_order(calls)
        axes = [at for at in range(len(streams[0])) if streams[0][at : at + 2] == _PROOF_BATCH]
        if not axes:
            self.refuse("its layers do not take a batch of sequences")
        self._batch_axis = axes[0]

    def _require_order(self, calls: Sequence[nn.Module]) -> None:
        counts, turns = Counter(calls), {module: turn for turn, module in enumerate(calls)}
        for module in [*(mlp.module for mlp in self.mlps), self.decoder]:
            if counts[module] != 1:
                self.refuse(f"{self.names[module]} runs {counts[module]} times in a pass over text")
        for mlp in self.mlps:
            if any(turns.get(module, -1) > turns[mlp.module] for module in _modules(mlp)):
                self.refuse(f"{self.names[mlp.module]} is not the last projection of its MLP")


def empty_model(config: Any) -> Any:
    """A model with its layers and their sizes, but no weights."""
    # A configuration of the model's own making has been trusted already.
    trusted = type(config).__module__.startswith("transformers_modules")
    try:
        with torch.device("meta"):
            return auto_class(config).from_config(deepcopy(config), trust_remote_code=trusted)
    except Exception as error:  # a model's constructor can raise almost any type
        cause = str(error).strip().partition("\n")[0]
        raise SteeringError(
            f"transformers cannot build this '{config.model_type}' model as a text generator, "
            f"so its neurons cannot be found: {cause}"
        ) from error


def shape_of(config: Any) -> ModelShape:
    return Layout.from_config(config).shape


def auto_class(config: Any) -> Any:
    """The auto class that builds this model. A multimodal one may have no causal-LM class."""
    remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    wrapper = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if wrapper and not remote and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _mixes_tokens(module: nn.Module) -> bool:
    """Whether this is attention, or a recurrence or convolution that stands in for it."""
    return any(map(_MIXING_ARGUMENT.search, inspect.signature(type(module).forward).parameters))


def _positionwise(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if not _mixes_tokens(child):
            yield child
            if not all(linear_sizes(child)):
                yield from _positionwise(child)


def _has_stacked_weights(module: nn.Module) -> bool:
    return any(weight.ndim > 2 for weight in module.parameters(recurse=False))


def _modules(mlp: Mlp) -> list[nn.Module]:
    return [*(mlp.ups if isinstance(mlp, DenseMlp) else ()), mlp.module]
