"""A model's choice between one mark and its contrast, such as an em dash or a comma.

The dial, the `push` and `gap` rankings and the studies each follow one such choice. Fitting and
measuring an edit need none, so they treat all markers alike.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from emdash_guard.errors import InputError, SteeringError
from emdash_guard.markers.built_in import usual_contrast
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.corpus import Pair
from emdash_guard.measuring.replay import Excerpt, mean_activations, positions_in
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Mlp, alike

LIKELY = 0.5
"""Written punctuation is a decision for the mark if the model gave it at least this probability."""
UNLIKELY = 0.01
"""A written contrast is a decision against the mark if the mark had at most this probability."""
FEWEST_MARKS = 8
_PLAIN_TEXT = "The rain had stopped by noon, and the two of them walked down to the harbour"


class Decisions(NamedTuple):
    """Where the model clearly chose the mark, and where it clearly chose the contrast."""

    marks: list[Excerpt]
    contrasts: list[Excerpt]

    @property
    def fewest(self) -> int:
        """The number of decisions of the rarer kind."""
        return min(map(positions_in, self))


class MarkChoice:
    """One of a studied model's markers, set against a contrast: by default, its usual one."""

    def __init__(self, studied: StudiedModel, marker: Marker, contrast: str | None = None) -> None:
        self.studied, self.marker = studied, marker
        self.contrast = contrast or usual_contrast(marker)
        self.mark_tokens = studied.tokens_of[marker.name]
        self.contrast_tokens = studied.vocabulary.contrast_tokens(self.contrast, self.mark_tokens)
        if not self.contrast_tokens:
            raise InputError(
                f"The marker '{marker.name}' cannot be its own contrast, '{self.contrast}'."
            )
        self._contrasts = frozenset(self.contrast_tokens)
        # A word is seldom the likeliest token, so far less is asked of it than of punctuation.
        self._likely = LIKELY if marker.spellings else UNLIKELY

    @cached_property
    def push(self) -> Tensor:
        """Every neuron's push (see `measure_push`). All are 0 if no token is a mark by itself."""
        return self.push_towards(self.mark_tokens)

    def push_towards(self, tokens: Sequence[int]) -> Tensor:
        layout = self.studied.layout
        if not tokens:
            return torch.zeros(layout.shape.size)
        text = self.studied.loaded.tokenizer.encode(_PLAIN_TEXT)
        return measure_push(layout, text, tokens, self.contrast_tokens)

    def gaps(self, decisions: Decisions) -> Tensor:
        """Every neuron's gap: its mean activation at the marks, minus that at the contrasts."""
        at_marks, at_contrasts = (mean_activations(self.studied, side) for side in decisions)
        return at_marks - at_contrasts

    def log_odds(self, logits: Tensor) -> Tensor:
        """The log-odds of the mark against every other token, at each position."""
        columns = torch.tensor(self.mark_tokens, dtype=torch.long, device=logits.device)
        others = logits.index_fill(-1, columns, torch.finfo(logits.dtype).min / 2)
        return logits[..., self.mark_tokens].logsumexp(-1) - others.logsumexp(-1)

    def written_contrasts(self, transcript: Transcript) -> list[int]:
        """The positions after which the model wrote the contrast."""
        tokens, marked = transcript.tokens, set(transcript.marks[self.marker.name].written)
        positions = (at for at in transcript.answer_positions if at not in marked)
        return [at for at in positions if tokens[at + 1] in self._contrasts]

    def for_mark(self, transcript: Transcript, threshold: float | None = None) -> Excerpt:
        """The marks that the model wrote with a probability of at least `threshold`."""
        marks = transcript.marks[self.marker.name]
        threshold = self._likely if threshold is None else threshold
        clear = [at for at in marks.written if marks.chances[at] >= threshold]
        return Excerpt(transcript.tokens, clear)

    def for_contrast(self, transcript: Transcript) -> Excerpt:
        """The contrasts that the model wrote where the mark was unlikely."""
        chances = transcript.marks[self.marker.name].chances
        clear = [at for at in self.written_contrasts(transcript) if chances[at] <= UNLIKELY]
        return Excerpt(transcript.tokens, clear)

    def threshold(self, transcripts: Sequence[Transcript]) -> float:
        """The probability from which a written mark counts as a decision in these answers.

        A mild habit has few likely marks, so the threshold comes down until enough of them count.
        """
        found = (transcript.marks[self.marker.name] for transcript in transcripts)
        chances = sorted(marks.chances[at] for marks in found for at in marks.written)
        return min([self._likely, *chances[-FEWEST_MARKS:]])

    def decisions(self, transcripts: Sequence[Transcript]) -> Decisions:
        """An excerpt of each kind for every transcript. An excerpt may have no positions."""
        threshold = self.threshold(transcripts)
        marks = [self.for_mark(transcript, threshold) for transcript in transcripts]
        return Decisions(marks, [self.for_contrast(transcript) for transcript in transcripts])

    def in_pairs(self, pairs: Sequence[Pair]) -> Decisions:
        """The first token at which the two sentences of each minimal pair differ.

        They are the same before that token, so the position that is read is the mark's own.
        """
        found = Decisions([], [])
        for pair in pairs:
            mark, contrast = map(self.studied.loaded.tokenizer.encode, (pair.mark, pair.contrast))
            both = enumerate(zip(mark, contrast, strict=False))
            at = next((at for at, (one, other) in both if one != other), 0)
            if at and mark[at] in self.mark_tokens and contrast[at] in self._contrasts:
                found.marks.append(Excerpt(mark, [at]))
                found.contrasts.append(Excerpt(contrast, [at]))
        if len(found.marks) < FEWEST_MARKS:
            raise InputError(
                f"Too few pairs to mine on. The pairs are split in three, and in one split only "
                f"{len(found.marks)} first differ by {self.marker.name} against {self.contrast}. "
                f"At least {FEWEST_MARKS} are needed."
            )
        return found


def measure_push(
    layout: Layout, text: Sequence[int], mark: Sequence[int], contrast: Sequence[int]
) -> Tensor:
    """Each neuron's push: its direct effect on the mark's logit, minus that on the contrast's.

    The arguments are token ids, and the result is in the order of `ModelShape.position`. Push is
    the gradient along the residual stream alone. It is taken through the model's own modules, so
    every norm, multiplier and logit scale on the way counts as the model applies it.

    A norm inside a block divides by what it divides by on `text`. The final norm's divisor is left
    out, because it is the same for every neuron.
    """
    if not mark or not contrast:
        raise SteeringError("Measuring push needs a token for the mark and one for its contrast.")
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
                hooks.enter_context(
                    module.register_forward_pre_hook(_detach_inputs, with_kwargs=True)
                )
            elif not matrices and not any(module.children()):
                hook = partial(_hold_divisor, module in in_blocks, layout.shape.hidden)
                hooks.enter_context(module.register_forward_hook(hook))
        for mlp in layout.mlps:
            hooks.enter_context(mlp.module.register_forward_hook(partial(nudge, mlp)))
        # Some models cap their logits softly. At logits of zero, the cap treats all tokens alike.
        head = model.get_output_embeddings()
        hooks.enter_context(head.register_forward_hook(lambda _, __, out: out - out.detach()))
        logits = model(input_ids=torch.tensor([text], device=model.device), use_cache=False).logits
        for_mark, for_contrast = (
            logits[..., list(tokens)].float().mean(-1) for tokens in (mark, contrast)
        )
        lead = for_mark - for_contrast
        if not lead.requires_grad:
            layout.refuse("its layers pass no gradient")
        gradients = torch.autograd.grad(
            lead.sum(), [nudges[mlp] for mlp in layout.mlps], materialize_grads=True
        )
    pushes = []
    for mlp, gradient in zip(layout.mlps, gradients, strict=True):
        readout = mlp.terms(gradient)[0].float().mean(0)
        if not (readout.any() and readout.isfinite().all()):
            layout.refuse(f"layer {mlp.layer} has no direct path to the logits to measure push on")
        # Take one expert at a time, since a float32 copy of a whole layer can take gigabytes.
        pushes += [(expert.float() @ readout).cpu() for expert in mlp.directions()]
    return torch.cat(pushes)


def _detach_inputs(_: nn.Module, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Stop the gradient here: a path through a later attention or MLP is not a direct effect."""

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
