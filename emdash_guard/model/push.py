"""Each neuron's push: its direct effect on the mark's logit less the contrast's.

It is the gradient along the residual stream alone, taken through the model's own modules, so any
norm, multiplier or logit scale on the way counts as the model applies it.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Mlp, alike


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
