"""Running a model over text that is already written, and reading chosen positions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from emdash_guard.mining.subject import Subject
from emdash_guard.model.shape import Neuron
from emdash_guard.steering.hooks import Reader

# Logits are positions x vocabulary, and their gradient as much again: this keeps both near 1 GB.
_TOKENS_A_BATCH = 1024


@dataclass(frozen=True)
class Excerpt:
    """Tokens, and the positions to read. Position t decides token t + 1."""

    tokens: Sequence[int]
    positions: Sequence[int]
    """In rising order."""


@dataclass(frozen=True)
class Replay:
    """A batch of excerpts, padded on the right, where padding cannot affect them."""

    members: list[int]
    """Each row's index among the excerpts given."""
    tokens: Tensor
    where: Tensor

    @property
    def rows(self) -> Tensor:
        """The row of each chosen position."""
        return self.where.nonzero()[:, 0]

    def logits(self, model: Any) -> Tensor:
        """At the chosen positions, in float32."""
        return self.forward(model)[0]

    def forward(self, model: Any, also: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits, and the hidden states that they come from.

        Hidden states from another pass, given as `also`, have their logits appended. They are far
        smaller to keep than logits, and this way get whatever the model does after its head.
        """
        kept: list[Tensor] = []

        def choose(_: Any, args: tuple[Tensor, ...]) -> Tensor:
            hidden = args[0][self.where.to(args[0].device)]
            kept.append(hidden.detach())
            return (hidden if also is None else torch.cat([hidden, also.to(hidden)]))[None]

        with model.get_output_embeddings().register_forward_pre_hook(choose):
            logits = model(input_ids=self.tokens.to(model.device), use_cache=False).logits
        return logits[0].float(), kept[0]


def replays(excerpts: Sequence[Excerpt]) -> Iterator[Replay]:
    """Batches of like length. Tokens after an excerpt's last position are left off."""
    lengths = {
        i: excerpt.positions[-1] + 1 for i, excerpt in enumerate(excerpts) if excerpt.positions
    }
    waiting = sorted(lengths, key=lambda index: -lengths[index])
    while waiting:
        width = lengths[waiting[0]]
        count = max(1, _TOKENS_A_BATCH // width)
        members, waiting = waiting[:count], waiting[count:]
        tokens = torch.zeros(len(members), width, dtype=torch.long)
        where = torch.zeros_like(tokens, dtype=torch.bool)
        for row, index in enumerate(members):
            tokens[row, : lengths[index]] = torch.tensor(excerpts[index].tokens[: lengths[index]])
            where[row, list(excerpts[index].positions)] = True
        yield Replay(members, tokens, where)


@torch.no_grad()
def read_neurons(
    subject: Subject, neurons: Sequence[Neuron], excerpts: Sequence[Excerpt]
) -> Tensor:
    """A few neurons' activations, [positions, neurons], in the order of the excerpts."""
    found: dict[int, Tensor] = {}
    with Reader(subject.layout, neurons) as reader:
        for replay in replays(excerpts):
            replay.logits(subject.loaded.model)
            rows = zip(replay.members, reader.activations().cpu(), replay.where, strict=True)
            found |= {index: activations[where] for index, activations, where in rows}
    return torch.cat([torch.empty(0, len(neurons)), *(found[index] for index in sorted(found))])
