"""Running a model over text that is already written, and reading chosen positions.

Two things make a replay cheaper than a plain pass. What comes before the first chosen position is
read once, and kept as keys and values. And where only the top layers change, the stream that
enters them is kept, so later passes skip the layers below.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from emdash_guard.mining.subject import Subject
from emdash_guard.model.mlps import alike
from emdash_guard.model.runner import ModelRunner, PromptStates
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.hooks import Reader

# Logits are positions x vocabulary, with several copies for a gradient: this keeps them near 1 GB.
_TOKENS_A_BATCH = 512
_CONTEXT_TOKENS = 12_288


@dataclass(frozen=True)
class Excerpt:
    """Tokens, and the positions to read. Position t decides token t + 1."""

    tokens: Sequence[int]
    positions: Sequence[int]
    """In rising order."""


class Replay:
    """A batch of excerpts, padded on the right, where padding cannot affect them.

    After its first pass, a change to a layer below `top` has no effect.
    """

    def __init__(
        self, subject: Subject, excerpts: dict[int, Excerpt], context: PromptStates | None, top: int
    ) -> None:
        self._subject, self._context, self._top = subject, context, top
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
        """At the chosen positions, in float32."""
        return self.forward(where)[0]

    def hidden(self) -> Tensor:
        """What the head is given at the chosen positions. It is not run on them."""
        return self.forward(head=False)[1]

    def forward(
        self, where: Tensor | None = None, also: Tensor | None = None, *, head: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the hidden states that they come from.

        Hidden states from another pass, given as `also`, have their logits appended. They are far
        smaller to keep than logits, and this way get whatever the model does after its head.
        """
        model, kept = self._subject.loaded.model, []
        chosen = self.where if where is None else where

        def choose(_: Any, args: tuple[Tensor, ...]) -> Tensor:
            hidden = args[0][chosen.to(args[0].device)]
            kept.append(hidden.detach())
            hidden = hidden if head else hidden[:1]
            return (hidden if also is None else torch.cat([hidden, also.to(hidden)]))[None]

        tokens = self.tokens.to(model.device)
        with model.get_output_embeddings().register_forward_pre_hook(choose), self._from_top():
            inputs = self._context.before(tokens) if self._context else {"use_cache": False}
            logits = model(input_ids=tokens, **inputs).logits
        return logits[0].float(), kept[0]

    @contextmanager
    def _from_top(self) -> Iterator[None]:
        below = self._subject.layout.blocks[: self._top]

        def keep(_: Any, __: Any, output: Any) -> None:
            self._stream = deepcopy(output)

        with ExitStack() as hooks:
            if self._stream is not None:
                stream = deepcopy(self._stream)
                for block in below:
                    hooks.enter_context(patch.object(block, "forward", lambda *_, **__: stream))
            elif below:
                hooks.enter_context(below[-1].register_forward_hook(keep))
                hooks.callback(self._forget_below)
            yield

    def _forget_below(self) -> None:
        self._context = self._context and self._context.without_layers_below(self._top)


def replays(subject: Subject, excerpts: Sequence[Excerpt], top: int = 0) -> Iterator[Replay]:
    """Batches of like length. Each one's context is read under the steering of that moment."""
    waiting = {index: excerpt for index, excerpt in enumerate(excerpts) if excerpt.positions}
    model = subject.loaded.model
    apart = ModelRunner(model).keeps_context and all(e.positions[0] for e in waiting.values())
    order = sorted(waiting, key=lambda index: -len(_span(waiting[index], apart)))
    longest = max((excerpt.positions[0] for excerpt in waiting.values()), default=0)
    size = max(1, _CONTEXT_TOKENS // longest if apart else len(order))
    for group in (order[at : at + size] for at in range(0, len(order), size)):
        context, done = None, 0
        if apart:
            before = [tuple(waiting[i].tokens[: waiting[i].positions[0]]) for i in group]
            context = ModelRunner(model).read_context(before)
        while done < len(group):
            count = max(1, _TOKENS_A_BATCH // len(_span(waiting[group[done]], apart)))
            rows, done = slice(done, done + count), done + count
            batch = {index: waiting[index] for index in group[rows]}
            yield Replay(subject, batch, context and context.of_rows(rows), top)


@torch.no_grad()
def lowest_replayed(subject: Subject, layer: int) -> int:
    """`layer` if a pass from there gives what a whole one does, or else 0.

    Some models hand more than the stream from one layer to the next.
    """
    tokens = torch.linspace(8, len(subject.vocabulary.spellings) / 2, 12).long().tolist()
    excerpts = [[Excerpt(tokens, range(start, 11))] for start in (0, 4)]
    try:
        tried = [replay for group in excerpts for replay in replays(subject, group, layer)]
        return layer if all(alike(replay.logits(), replay.logits()) for replay in tried) else 0
    except Exception:  # a model's own code can raise almost any type
        return 0


@torch.no_grad()
def read_neurons(subject: Subject, neurons: Sequence[Neuron], batches: Iterable[Replay]) -> Tensor:
    """A few neurons' activations, [positions, neurons], in the order of the excerpts."""
    found: dict[int, Tensor] = {}
    with Reader(subject.layout, neurons) as reader:
        for replay in batches:
            replay.hidden()
            rows = zip(replay.members, reader.activations().cpu(), replay.where, strict=True)
            found |= {index: activations[where] for index, activations, where in rows}
    return torch.cat([torch.empty(0, len(neurons)), *(found[index] for index in sorted(found))])


def _span(excerpt: Excerpt, apart: bool) -> range:
    """The tokens that a pass reads. None after the last chosen position is needed."""
    return range(excerpt.positions[0] if apart else 0, excerpt.positions[-1] + 1)
