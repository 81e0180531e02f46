"""A loaded model together with the markers that it is studied for."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.cache import ResponseCache
from emdash_guard.backends.local import TransformersBackend
from emdash_guard.errors import InputError, SteeringError
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import Marker
from emdash_guard.model.checkpoint import Checkpoint
from emdash_guard.model.decoding import Decoder
from emdash_guard.model.layout import Layout
from emdash_guard.model.loading import LoadedModel, load_model
from emdash_guard.model.mlps import Mlp, alike
from emdash_guard.steering.circuit import stored_shape
from emdash_guard.steering.vocabulary import read_vocabulary

# Each neuron's push: its direct effect on the mark's logit less the contrast's.
#
# It is the gradient along the residual stream alone, taken through the model's own modules, so any
# norm, multiplier or logit scale on the way counts as the model applies it.


def measure_push(
    layout: Layout, text: Sequence[int], mark: Sequence[int], contrast: Sequence[int]
) -> Tensor:
    """A value for each neuron, in the order of `ModelShape.position`. The arguments are tokens.

    A norm within a block divides as it does on `text`. The final norm's divisor is the same for
    every neuron, and is left out, as in the published ranking.
    """
    if not mark or not contrast:
        raise SteeringError("A push needs at least one token for each of the two marks.")
    model, nudges = layout.model, dict[Mlp, Tensor]()

    def nudge(mlp: Mlp, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        nudges[mlp] = torch.zeros_like(output, requires_grad=True)
        return output + nudges[mlp]

    with (
        ExitStack() as hooks,
        layout.evaluating(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        in_blocks = set(layout.blocks.modules())
        for module in model.modules():
            matrices = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
            if module in in_blocks and matrices and module not in layout.blocks:
                hooks.enter_context(module.register_forward_pre_hook(_cut, with_kwargs=True))
            elif not matrices and not any(module.children()):
                hook = partial(_hold_divisor, module in in_blocks, layout.shape.hidden)
                hooks.enter_context(module.register_forward_hook(hook))
        for mlp in layout.mlps:
            hooks.enter_context(mlp.module.register_forward_hook(partial(nudge, mlp)))
        # At zero, a soft cap treats all tokens alike, as it does two that are tied.
        head = model.get_output_embeddings()
        hooks.enter_context(head.register_forward_hook(lambda _, __, out: out - out.detach()))
        logits = model(input_ids=torch.tensor([text], device=model.device), use_cache=False).logits
        ours, theirs = (logits[..., list(tokens)].float().mean(-1) for tokens in (mark, contrast))
        lead = ours - theirs
        if not lead.requires_grad:
            layout.refuse("its layers pass no gradient")
        slopes = torch.autograd.grad(
            lead.sum(), [nudges[mlp] for mlp in layout.mlps], materialize_grads=True
        )
    pushes = []
    for mlp, slope in zip(layout.mlps, slopes, strict=True):
        readout = mlp.terms(slope)[0].float().mean(0)
        if not (readout.any() and readout.isfinite().all()):
            layout.refuse(f"layer {mlp.layer} has no direct path to the logits to measure push on")
        # An expert at a time, since a float32 copy of a whole layer can take gigabytes.
        pushes += [(expert.float() @ readout).cpu() for expert in mlp.directions()]
    return torch.cat(pushes)


def _cut(_: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """What a later attention or MLP makes of a neuron's writing is no direct effect."""

    def detached(value: Any) -> Any:
        return value.detach() if isinstance(value, Tensor) else value

    return tuple(map(detached, args)), {name: detached(value) for name, value in named.items()}


def _hold_divisor(
    keep: bool, hidden: int, module: nn.Module, args: tuple[Any, ...], output: Any
) -> Any:
    """If the module acts as a norm, give its output the gradient that it has at a fixed divisor.

    Otherwise push would shift with how far the text happens to favour one of the two marks.
    """
    if len(args) != 1 or not all(
        isinstance(x, Tensor) and x.requires_grad for x in (*args, output)
    ):
        return output
    [values] = args
    if values.shape != output.shape or values.shape[-1] % hidden:
        return output
    with torch.no_grad():
        # Alternate signs have a mean of 0 and a mean square of 1, so a norm only scales them.
        signs = torch.ones_like(values)
        signs[..., ::2] = -1
        origin = module.forward(torch.zeros_like(values)).float()
        scale = (module.forward(signs).float() - origin) * signs
        flat = module.forward(torch.ones_like(values)).float() - origin
    centres = flat.norm() < scale.norm() / 2
    values = values.float()
    linear = scale * (values - values.mean(-1, keepdim=True) if centres else values)
    # A model may have several residual streams side by side, each with a divisor of its own.
    linear, moved = (x.unflatten(-1, (-1, hidden)) for x in (linear, output.detach() - origin))
    fixed = linear.detach()
    gain = ((moved * fixed).sum(-1, True) / fixed.square().sum(-1, True)).nan_to_num(1)
    if not alike(gain * fixed, moved):
        return output
    return output.detach() + ((linear - fixed) * (gain if keep else 1)).flatten(-2).to(output.dtype)


# The model under study, and the habits that it is studied for.

_PLAIN_TEXT = "The rain had stopped by noon, and the two of them walked down to the harbour"
_EM_DASH = (BUILT_IN["em_dash"],)


class StudiedModel:
    """The dial, the gap and the push are those of the first marker."""

    def __init__(
        self, loaded: LoadedModel, markers: Sequence[Marker] = _EM_DASH, contrast: str = "comma"
    ) -> None:
        self.loaded = loaded
        self.markers, self.marker, self.contrast = markers, markers[0].name, contrast
        self.layout = Layout(loaded.model.requires_grad_(False))
        self.decoder = Decoder(loaded)
        self.vocabulary = read_vocabulary(loaded.tokenizer)
        self.tokens_of = {marker.name: self.vocabulary.whole_marks(marker) for marker in markers}
        """Those that are a mark wherever they stand. A construction has none."""
        self.mark_tokens = self.tokens_of[self.marker]
        self.all_mark_tokens = sorted(set().union(*self.tokens_of.values()))
        self.contrast_tokens = self.vocabulary.contrast_tokens(contrast, self.mark_tokens)
        if not self.contrast_tokens:
            raise InputError(
                f"The marker '{self.marker}' cannot be its own contrast, '{contrast}'."
            )
        self.cache: tuple[ResponseCache, str] | None = None
        """Where its responses are kept, and a digest of all that decides them."""

    @cached_property
    def push(self) -> Tensor:
        """Every neuron's, in the order of `ModelShape.position`. 0 if no token is a mark."""
        return self.push_towards(self.mark_tokens)

    def push_towards(self, tokens: Sequence[int]) -> Tensor:
        if not tokens:
            return torch.zeros(self.layout.shape.size)
        text = self.loaded.tokenizer.encode(_PLAIN_TEXT)
        return measure_push(self.layout, text, tokens, self.contrast_tokens)

    def log_odds(self, logits: Tensor) -> Tensor:
        """Of the first marker against every other token, at each position."""
        marks = logits[..., self.mark_tokens].logsumexp(-1)
        columns = torch.tensor(self.mark_tokens, dtype=torch.long, device=logits.device)
        return marks - logits.index_fill(-1, columns, torch.finfo(logits.dtype).min / 2).logsumexp(
            -1
        )


def load_studied_model(
    checkpoint: Checkpoint,
    markers: Sequence[Marker] = _EM_DASH,
    contrast: str = "comma",
    *,
    device: str = "auto",
    dtype: str = "auto",
    cache: Path | None = None,
) -> StudiedModel:
    """With `cache`, the folder of a response cache, no response is sampled twice."""
    stored_shape(checkpoint)  # refuses what it can before the weights load
    kept = None
    if cache:
        trusted = checkpoint.trust_remote_code
        settings = BackendSettings(
            checkpoint.name, device=device, dtype=dtype, trust_remote_code=trusted
        )
        kept = ResponseCache(cache), TransformersBackend(settings).identity()
    loaded = load_model(checkpoint, device=device, dtype=dtype, unpack=True)
    subject = StudiedModel(loaded, markers, contrast)
    subject.cache = kept
    return subject
