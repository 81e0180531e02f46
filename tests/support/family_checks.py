"""What a family must pass: hooks against the exported checkpoint, and push against differences."""

import re
from collections import Counter
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
from transformers import AutoConfig

from emdash_guard.errors import SteeringError
from emdash_guard.measuring.contrast import measure_push
from emdash_guard.measuring.replay import record
from emdash_guard.model.decoding import Decoder
from emdash_guard.model.layout import auto_class
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.export import export
from tests.support.asking import ask

TOKENS = torch.randint(30, 250, (2, 12), generator=torch.Generator().manual_seed(0))
EXPORT_TOLERANCE, PUSH_TOLERANCE, LEAST_COSINE = 1e-3, 0.02, 0.8
MARK, CONTRAST = [11, 12], [13]
_TEXT = TOKENS[0, :8].tolist()
_NEURONS, _STEP = 12, 0.01


def load(folder):
    model = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    return model.float().eval().requires_grad_(False)


def logits(model, tokens=TOKENS):
    return model(input_ids=tokens, use_cache=False).logits


def busiest_neurons(layout):
    """One of each MLP, so that every one is checked, and no expert that is never routed to."""
    with record(layout, torch.ones_like(TOKENS)) as recording:
        logits(layout.model)
    parts = recording.activations()
    squared = [replace(part, values=part.values.square()) for part in parts]
    return [layout.shape.neuron_at(p.mlp.start + int(p.total().argmax())) for p in squared]


def export_error(layout, source, out, clamp=0.0):
    """The export's distance from the hooked model, as a share of what steering changes."""
    neurons = [vars(neuron) | {"clamp": clamp} for neuron in busiest_neurons(layout)]
    circuit = Circuit(model=str(source), neurons=neurons, shape=layout.shape)
    export(str(source), circuit, out)
    with circuit.edit.applied(layout):
        hooked = logits(layout.model)
    return float((logits(load(out)) - hooked).norm() / (logits(layout.model) - hooked).norm())


def clamp_error(layout, source, out):
    """The same for a clamp other than 0, or None where the weights cannot hold one."""
    try:
        return export_error(layout, source, out, 1.5)
    except SteeringError as error:
        if "Only a clamp of 0" in str(error):
            return None
        raise


def decoding_error(loaded):
    """How far below `generate`'s best logit the decode loop's greedy tokens lie, in one batch."""
    prompts = {"The rain in the night is well-known, and so is the sun.": 3, "Hi": 6, "The sun": 5}
    requests = [ask(text, format="raw", max_tokens=most) for text, most in prompts.items()]
    gaps = []
    for row in list(Decoder(loaded).generate(requests)):
        for token, alone in zip(row.tokens, _generated_logits(loaded.model, row), strict=False):
            gaps.append(float((alone.max() - alone[0, token]) / alone.std()))
    return max(gaps)


def _generated_logits(model, row):
    prompt = torch.tensor([row.prompt.tokens])
    return model.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=len(row.tokens),
        prefix_allowed_tokens_fn=lambda _, so_far: [row.tokens[len(so_far) - prompt.shape[1]]],
        forced_eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    ).logits


def push_errors(layout):
    """Push against central differences: the worst relative error, and an angle's cosine.

    The first is over every MLP, with later layers' writing and each norm's divisor held still.
    The second is for the last MLP with nothing held, so it assumes nothing about the model.
    """
    push, errors = measure_push(layout, _TEXT, MARK, CONTRAST), []
    for mlp in layout.mlps:
        expert = mlp.experts and mlp.experts - 1
        neurons = [Neuron(mlp.layer, index, expert) for index in range(_NEURONS)]
        own = push[[layout.shape.position(neuron) for neuron in neurons]]
        held = _differences(layout, mlp, neurons, hold=True)
        errors.append(float((own - held).norm() / held.norm()))
    free = _differences(layout, mlp, neurons, hold=False)
    return float(torch.tensor(errors).max()), float(torch.cosine_similarity(own, free, 0))


def _differences(layout, mlp, neurons, hold):
    """Each row of a batch has one neuron's activation moved up or down, at every position."""
    steps = torch.eye(mlp.width)[[neuron.index for neuron in neurons]] * _STEP
    steps = torch.cat([steps, -steps]).repeat_interleave(len(_TEXT), 0)
    tokens = torch.tensor([_TEXT] * 2 * len(neurons))

    def move_input(_, args):
        return args[0] + steps.view_as(args[0])

    def move_output(_, __, output):
        # An expert's activation is not a tensor of its own. The export checks its direction.
        moved = output.clone()
        mlp.terms(moved)[0] += steps @ mlp.directions()[neurons[0].expert]
        return moved

    with ExitStack() as hooks:
        if hold:
            _hold_the_rest(layout, mlp, hooks)
            logits(layout.model, tokens)
        if mlp.experts:
            hooks.enter_context(mlp.module.register_forward_hook(move_output))
        else:
            hooks.enter_context(mlp.module.register_forward_pre_hook(move_input))
        moved = logits(layout.model, tokens)
    up, down = (moved[..., MARK].mean(-1) - moved[..., CONTRAST].mean(-1)).mean(1).chunk(2)
    return (up - down) / (2 * _STEP)


def _hold_the_rest(layout, mlp, hooks):
    """After a first pass, weighted modules repeat their outputs, and norms their divisors."""
    first, calls, in_blocks = {}, Counter(), set(layout.blocks.modules())
    hooks.enter_context(layout.model.register_forward_pre_hook(lambda *_: calls.clear()))

    def as_at_first(module, value):
        calls[module] += 1
        return deepcopy(first.setdefault((module, calls[module]), deepcopy(value)))

    def repeat(module, _, output):
        return as_at_first(module, output)

    def divide_as_before(inner, norm, args, output):
        values = args[0]
        if values.shape != getattr(output, "shape", None):
            return output
        bias = norm.forward(torch.zeros_like(values))
        if torch.allclose(norm.forward(values + 1), output, atol=1e-3):
            values = values - values.mean(-1, keepdim=True)
        groups = values.unflatten(-1, (-1, getattr(norm, "group_size", None) or values.shape[-1]))
        divisor = groups.square().mean(-1, keepdim=True).sqrt().expand_as(groups).flatten(-2)
        undivided = (output - bias) * divisor
        was_divisor, was_undivided, was = as_at_first(norm, (divisor, undivided, output))
        return was + (undivided - was_undivided) / (was_divisor.clamp(min=1e-9) if inner else 1)

    for module in layout.model.modules():
        weighted = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
        if module in in_blocks and module not in layout.blocks and weighted:
            if mlp.module not in module.modules():
                hooks.enter_context(module.register_forward_hook(repeat))
        elif re.search("Norm(?!Gated)", type(module).__name__) and not any(module.children()):
            hook = partial(divide_as_before, module in in_blocks)
            hooks.enter_context(module.register_forward_hook(hook))
