"""Replaying text that is already written through a model, to read its logits and neurons.

Two things make a replay cheaper than a plain forward pass. The tokens before the first position of
interest are read once, and kept as keys and values. And where only the top layers change, the
residual stream that enters them is kept, so that later passes skip the layers below.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model import progress
from emdash_guard.model.layout import Layout
from emdash_guard.model.mlps import Inputs, Mlp, alike
from emdash_guard.model.runner import ModelRunner, PromptStates
from emdash_guard.model.shape import MlpShape, Neuron
from emdash_guard.steering.edit import require_fired
from emdash_guard.steering.hooks import Reader

# A batch's logits are positions x vocabulary, and a gradient needs several copies of them.
# This size keeps them near 1 GB.
_TOKENS_PER_BATCH = 512
_CONTEXT_TOKENS = 12_288
ONE_COLUMN = torch.zeros(1, dtype=torch.long)
"""For a pass whose logits are not wanted."""


@dataclass(frozen=True)
class Excerpt:
    """Tokens, and the positions to read. Position t decides token t + 1."""

    tokens: Sequence[int]
    positions: Sequence[int]
    """In rising order."""


def positions_in(excerpts: Sequence[Excerpt]) -> int:
    return sum(len(excerpt.positions) for excerpt in excerpts)


def passage_excerpts(studied: StudiedModel, texts: Iterable[str], most: int) -> list[Excerpt]:
    """Every position of each text's first `most` tokens."""
    loaded = studied.loaded
    most = min(most, loaded.context or most)
    encoded = (loaded.tokenizer.encode(text, verbose=False)[:most] for text in texts)
    return [Excerpt(tokens, range(len(tokens) - 1)) for tokens in encoded]


class Replay:
    """A batch of excerpts, padded on the right, where padding cannot affect them.

    Layers below `top` run only in the first pass, so a later change to them has no effect.
    """

    def __init__(
        self,
        studied: StudiedModel,
        excerpts: dict[int, Excerpt],
        context: PromptStates | None,
        top: int,
    ) -> None:
        self._studied, self._context, self._top = studied, context, top
        self._stream: Any = None
        self.members = list(excerpts)
        """Each row's index among the excerpts given."""
        self.excerpts = list(excerpts.values())
        spans = [_span(excerpt, bool(context)) for excerpt in self.excerpts]
        self.tokens = torch.zeros(len(spans), max(map(len, spans)), dtype=torch.long)
        self.where = torch.zeros_like(self.tokens, dtype=torch.bool)
        for row, (excerpt, span) in enumerate(zip(self.excerpts, spans, strict=True)):
            self.tokens[row, : len(span)] = torch.tensor(excerpt.tokens[span.start : span.stop])
            self.where[row, [at - span.start for at in excerpt.positions]] = True

    @property
    def rows(self) -> Tensor:
        """The row of each chosen position."""
        return self.where.nonzero()[:, 0]

    @property
    def written(self) -> Tensor:
        """The token that each chosen position decided."""
        return torch.tensor([e.tokens[at + 1] for e in self.excerpts for at in e.positions])

    def among(self, kept: Tensor) -> Tensor:
        """`where`, with only the chosen positions that `kept` is true for."""
        return self.where.masked_scatter(self.where, kept)

    def logits(self, where: Tensor | None = None) -> Tensor:
        """The logits at the chosen positions, in float32."""
        return self.forward(where)[0]

    def hidden(self) -> Tensor:
        """The last hidden states at the chosen positions, without the cost of their logits."""
        return self.forward(columns=ONE_COLUMN)[1]

    def forward(
        self, where: Tensor | None = None, also: Tensor | None = None, columns: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the hidden states that they come from.

        `also` takes the hidden states of an earlier pass, and their logits are appended.
        `columns` limits the logits to those tokens.
        """
        model, kept = self._studied.loaded.model, []
        chosen, head = self.where if where is None else where, model.get_output_embeddings()

        def choose(_: Any, args: tuple[Tensor, ...]) -> Tensor:
            hidden = args[0][chosen.to(args[0].device)]
            kept.append(hidden.detach())
            return (hidden if also is None else torch.cat([hidden, also.to(hidden)]))[None]

        tokens = self.tokens.to(model.device)
        inputs = self._context.before(tokens) if self._context else {"use_cache": False}
        with ExitStack() as hooks:
            hooks.enter_context(head.register_forward_pre_hook(choose))
            hooks.enter_context(self._from_top())
            if columns is not None:
                hooks.enter_context(only_columns(head, columns))
            logits = model(input_ids=tokens, **inputs).logits
        return logits[0].float(), kept[0]

    @contextmanager
    def _from_top(self) -> Iterator[None]:
        below: Any = self._studied.layout.blocks[: self._top] if self._top else ()

        def keep(_: Any, __: Any, output: Any) -> None:
            self._stream = deepcopy(output)

        with ExitStack() as hooks:
            if self._stream is not None:
                stream = deepcopy(self._stream)
                for block in below:
                    hooks.enter_context(forwarding(block, lambda *_, **__: stream))
            elif below:
                hooks.enter_context(below[-1].register_forward_hook(keep))
                hooks.callback(self._forget_below)
            yield

    def _forget_below(self) -> None:
        self._context = self._context and self._context.without_layers_below(self._top)


@contextmanager
def forwarding(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Give one module another forward pass. A model on several GPUs has set one already."""
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own:
            vars(module)["forward"] = own


def only_columns(head: Any, columns: Tensor) -> AbstractContextManager[None]:
    """Make a model's output layer compute the logits of these tokens alone."""

    def forward(hidden: Tensor) -> Tensor:
        rows = columns.to(head.weight.device)
        bias = None if head.bias is None else head.bias[rows]
        return torch.nn.functional.linear(hidden.to(rows.device), head.weight[rows], bias)

    return forwarding(head, forward)


def replays(
    studied: StudiedModel,
    excerpts: Sequence[Excerpt],
    top: int = 0,
    batch_tokens: int = _TOKENS_PER_BATCH,
) -> Iterator[Replay]:
    """Group the excerpts into batches of similar length.

    The tokens before a batch's first position are read when the batch is made, under whatever edit
    is applied at that moment.
    """
    waiting = {index: excerpt for index, excerpt in enumerate(excerpts) if excerpt.positions}
    model = studied.loaded.model
    apart = ModelRunner(model).keeps_context and all(e.positions[0] for e in waiting.values())
    order = sorted(waiting, key=lambda index: -len(_span(waiting[index], apart)))
    longest = max((excerpt.positions[0] for excerpt in waiting.values()), default=1)
    size = max(1, _CONTEXT_TOKENS // longest if apart else len(order))
    for group in (order[at : at + size] for at in range(0, len(order), size)):
        context, done = None, 0
        if apart:
            before = [tuple(waiting[i].tokens[: waiting[i].positions[0]]) for i in group]
            context = ModelRunner(model).read_context(before)
        while done < len(group):
            count = max(1, batch_tokens // len(_span(waiting[group[done]], apart)))
            rows, done = slice(done, done + count), done + count
            batch = {index: waiting[index] for index in group[rows]}
            yield Replay(studied, batch, context and context.of_rows(rows), top)


@torch.no_grad()
def lowest_replayed(studied: StudiedModel, layer: int) -> int:
    """The layer at which replays can start: `layer` if that gives the right logits, or else 0.

    Some models pass more than the residual stream from one layer to the next.
    """
    tokens = torch.linspace(8, len(studied.vocabulary.spellings) / 2, 12).long().tolist()
    excerpts = [[Excerpt(tokens, range(start, 11))] for start in (0, 4)]
    try:
        tried = [replay for group in excerpts for replay in replays(studied, group, layer)]
        return layer if all(alike(replay.logits(), replay.logits()) for replay in tried) else 0
    except Exception:  # a model's own code can raise almost any type
        return 0


class Head:
    """Turns a model's last hidden states into logits, which are far too large to keep.

    They pass through the model itself, so they get whatever it does after its output layer, such
    as scaling. Its other layers are skipped if the model allows that. Use it with no edit applied.
    """

    @torch.no_grad()
    def __init__(self, studied: StudiedModel) -> None:
        layers = studied.layout.shape.layers if studied.has_layout else 0
        top = layers and lowest_replayed(studied, layers)
        self._skipped: Any = studied.layout.blocks if top else torch.nn.Module()
        [self._replay] = replays(studied, [Excerpt([8, 8], [0])], top)
        self._replay.hidden()

    @torch.no_grad()
    def logits(self, hidden: Tensor, columns: Tensor | None = None) -> Tensor:
        return self._replay.forward(also=hidden, columns=columns)[0][1:]

    def drop_layers(self) -> None:
        """Free the weights that the head does not need. The model cannot run after this."""
        for weight in self._skipped.parameters():
            weight.data = weight.new_empty(0)


@torch.no_grad()
def read_neurons(
    studied: StudiedModel, neurons: Sequence[Neuron], batches: Iterable[Replay]
) -> Tensor:
    """A few neurons' activations, [positions, neurons], in the order of the excerpts."""
    found: dict[int, Tensor] = {}
    with Reader(studied.layout, neurons) as reader:
        for replay in batches:
            replay.hidden()
            rows = zip(replay.members, reader.activations().cpu(), replay.where, strict=True)
            found |= {index: activations[where] for index, activations, where in rows}
    return torch.cat([torch.empty(0, len(neurons)), *(found[index] for index in sorted(found))])


def _span(excerpt: Excerpt, apart: bool) -> range:
    """The tokens that a pass reads. With `apart`, those before the first position are cached."""
    return range(excerpt.positions[0] if apart else 0, excerpt.positions[-1] + 1)


# Recording every neuron's activation and attribution in one forward pass.


@dataclass(frozen=True)
class MlpValues:
    """A value per neuron of one MLP at each recorded position, on that MLP's device.

    Only routed experts are held; every other neuron's value is 0. A dense MLP is one expert.
    """

    mlp: MlpShape
    experts: Tensor
    """[positions, routed]. Positions come in the order of `where.nonzero()`."""
    values: Tensor
    """[positions, routed, neurons], in float32."""

    def total(self) -> Tensor:
        """The sum over positions, for the neurons in `mlp.span`."""
        return self.totals(torch.zeros_like(self.experts[:, 0]), 1)[0]

    def totals(self, groups: Tensor, count: int) -> Tensor:
        """Sums within groups, [count, neurons in `mlp.span`]. `groups` numbers each position.

        For sums per sequence, pass `where.nonzero()[:, 0]`.
        """
        experts = self.mlp.experts or 1
        rows = groups.to(self.experts)[:, None] * experts + self.experts
        sums = self.values.new_zeros(count * experts, self.mlp.width)
        sums.index_add_(0, rows.flatten(), self.values.flatten(0, 1))
        return sums.view(count, -1)


class Recording:
    """What `record` kept of a forward pass."""

    def __init__(self, layout: Layout, where: Tensor, gradients: bool, lowest: int) -> None:
        self._where, self._gradients = where.bool(), gradients
        shapes = zip(layout.mlps, layout.shape.mlps(), strict=True)
        self.mlps = {mlp: shape for mlp, shape in shapes if mlp.layer >= lowest}
        self._inputs: dict[Mlp, Inputs] = {}
        self._watched: dict[Mlp, Tensor] = {}

    def activations(self) -> Iterator[MlpValues]:
        """An expert's activation includes its routing weight."""
        require_fired([mlp.layer for mlp in self.mlps if mlp not in self._inputs])
        for mlp, shape in self.mlps.items():
            yield MlpValues(shape, *mlp.activations(self._inputs[mlp]))

    def attributions(self, scalar: Tensor, keep_graph: bool = False) -> Iterator[MlpValues]:
        """Activation x gradient of `scalar`: to first order, what muting there would take off it.

        Sequences do not affect each other, so sum their scalars and group the result by sequence.
        `keep_graph` allows another call. Ignore the values of neurons that are being steered.
        """
        require_fired([mlp.layer for mlp in self.mlps if mlp not in self._watched])
        watched = [self._watched[mlp] for mlp in self.mlps]
        return self._products(torch.autograd.grad(scalar, watched, retain_graph=keep_graph))

    def begin(self, batch: torch.Size) -> None:
        if self._inputs or batch != self._where.shape:
            raise SteeringError("A recording takes one forward pass, with the shape of `where`.")

    def keep(self, mlp: Mlp, inputs: Inputs, watched: Tensor) -> None:
        self._inputs[mlp] = tuple(self._chosen(tensor.detach()) for tensor in inputs)
        if self._gradients:
            # Starts the graph here when the weights are frozen.
            self._watched[mlp] = watched if watched.requires_grad else watched.requires_grad_()

    def _products(self, gradients: tuple[Tensor, ...]) -> Iterator[MlpValues]:
        for mlp, found, gradient in zip(self.mlps, self.activations(), gradients, strict=True):
            by_neuron = mlp.gradients(self._inputs[mlp], self._chosen(mlp.terms(gradient)[0]))
            yield replace(found, values=found.values * by_neuron)

    def _chosen(self, tensor: Tensor) -> Tensor:
        return tensor[self._where.flatten().to(tensor.device)]


@contextmanager
def record(
    layout: Layout, where: Tensor, gradients: bool = False, lowest: int = 0
) -> Iterator[Recording]:
    """Record the one forward pass made in the block, at the true positions of `where`.

    `where` is [batch, positions]. With `gradients`, compute the scalar inside the block too.
    Layers below `lowest` are left out.
    """
    recording = Recording(layout, where, gradients, lowest)
    with ExitStack() as hooks, torch.set_grad_enabled(gradients):
        hooks.enter_context(layout.on_pass(recording.begin))
        for mlp in recording.mlps:
            hooks.enter_context(mlp.watch(partial(recording.keep, mlp)))
        yield recording


# What each neuron does in a replay. A tensor with a value for every neuron of the model is in the
# order of `ModelShape.position`.


def mean_activations(studied: StudiedModel, excerpts: Sequence[Excerpt]) -> Tensor:
    total = torch.zeros(studied.layout.shape.size)
    for replay in replays(studied, excerpts):
        with record(studied.layout, replay.where) as recording:
            replay.hidden()
        for part in recording.activations():
            total[part.mlp.span] += part.total().cpu()
    return total / sum(len(excerpt.positions) for excerpt in excerpts)


def effects(
    studied: StudiedModel, habits: Iterable[tuple[Replay, Callable[[], Tensor]]], lowest: int = 0
) -> Tensor:
    """How much of a habit each neuron carries, to first order. Those below `lowest` get 0.

    `habits` pairs each replay with a function that runs it and returns the size of the habit there.
    Each effect is shrunk by one standard error, because among so many neurons some look good by
    chance.
    """
    total, squares = (torch.zeros(studied.layout.shape.size) for _ in range(2))
    rows = 0
    for replay, habit in habits:
        with record(studied.layout, replay.where, gradients=True, lowest=lowest) as recording:
            scalar = habit()
        progress.update(f"Replaying answer {rows + 1}")
        rows += len(replay.members)
        for part in recording.attributions(scalar):
            per_excerpt = part.totals(replay.rows, len(replay.members))
            total[part.mlp.span] += per_excerpt.sum(0).cpu()
            squares[part.mlp.span] += per_excerpt.square().sum(0).cpu()
    error = (squares - total.square() / rows).clamp(min=0).sqrt()
    return total.sign() * (total.abs() - error).clamp(min=0)


class ScaleGradients:
    """The gradient of a figure with respect to some neurons' scales, position by position.

    It is right whether or not an edit is applied, even for a neuron that the edit mutes.
    """

    def __init__(self, studied: StudiedModel, neurons: Sequence[Neuron]) -> None:
        self._reader = Reader(studied.layout, neurons)
        groups = studied.layout.by_mlp(neurons)
        self._directions = {
            mlp: mlp.directions()[[n.expert or 0 for n in group], [n.index for n in group]].float()
            for mlp, group in groups.items()
        }
        place = {n: at for at, n in enumerate(n for group in groups.values() for n in group)}
        self._order = [place[neuron] for neuron in neurons]

    def of(self, figure: Callable[[], Tensor], where: Tensor) -> Tensor:
        """[positions, neurons]. `figure` makes one forward pass, in the shape of `where`."""
        outputs: dict[Mlp, Tensor] = {}

        def keep(mlp: Mlp) -> Callable[[Any, Any, Tensor], None]:
            return lambda _, __, output: outputs.update({mlp: output.requires_grad_()})

        with ExitStack() as hooks, self._reader, torch.enable_grad():
            for mlp in self._directions:
                hooks.enter_context(mlp.module.register_forward_hook(keep(mlp)))
            scalar = figure()
        gradients = torch.autograd.grad(scalar, [outputs[mlp] for mlp in self._directions])
        chosen = where.flatten()
        by_activation = [
            (mlp.terms(gradient)[0][chosen.to(gradient.device)].float() @ directions.T).cpu()
            for (mlp, directions), gradient in zip(self._directions.items(), gradients, strict=True)
        ]
        return self._reader.activations().cpu()[where] * torch.cat(by_activation, 1)[:, self._order]


def damage_probe(
    studied: StudiedModel, logits: Tensor, written: Tensor, generator: torch.Generator
) -> Tensor:
    """A random figure whose squared gradient averages to the damage's curvature at these logits.

    So one backward pass estimates what a change to each neuron would cost. Half of the estimate is
    the Fisher information, which comes from giving every token a random sign. The other half comes
    from the loss of the written tokens, so that rare tokens weigh as much as they do in perplexity.
    """
    with torch.no_grad():
        chances = logits.softmax(-1)
        chances[:, studied.all_mark_tokens] = 0
        rest = chances.sum(-1, keepdim=True).clamp(min=1e-12)
        # Each row's signs are the last one's, moved along by one, which saves drawing millions.
        signs = torch.randint(2, (sum(chances.shape) - 1,), generator=generator) * 2 - 1
        weights = chances.sqrt().mul_(signs.to(chances).unfold(0, chances.shape[1], 1))
        is_other = ~torch.isin(written, written.new_tensor(studied.all_mark_tokens))
        weights[range(len(weights)), written] += is_other.to(weights)
        weights.addcmul_(chances, -weights.sum(-1, keepdim=True) / rest)
    return logits.flatten().dot(weights.flatten()) / math.sqrt(2)


def best(scores: Tensor, count: int) -> list[int]:
    """The positions of the highest scores, the highest first."""
    positions: list[int] = scores.topk(min(count, len(scores))).indices.tolist()
    return positions
