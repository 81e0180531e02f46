"""Running a model's top layers on single positions, taken from many different texts.

A snapshot of a position holds the residual stream that enters the top layers, and what each of
their attentions found there. With attention held at those values, a position no longer depends on
any other. So a batch can be made of just the positions that matter, and needs neither their prompts
nor the layers below. That ignores how an edit changes what attention finds, which is slight in the
top layers. Every verdict runs the whole model.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from emdash_guard.errors import SteeringError
from emdash_guard.measuring.replay import (
    ONE_COLUMN,
    Excerpt,
    Head,
    forwarding,
    only_columns,
    replays,
)
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.model import progress
from emdash_guard.model.decoding import Observer
from emdash_guard.model.mlps import alike
from emdash_guard.model.sequence import DecodingSequence

_LIKELIEST, _LOGIT_ROWS = 20, 128


@dataclass(frozen=True)
class Snapshots:
    """One row for each position. They are kept on the CPU, where there is most room."""

    states: Tensor
    """The stream and then each attention's result, side by side, in bfloat16."""
    tokens: Tensor
    """The token at the position, and the one that was written next."""
    likeliest: Tensor
    """The tokens that were likeliest to come next."""

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: Any) -> "Snapshots":
        return Snapshots(self.states[rows], self.tokens[rows], self.likeliest[rows])

    @property
    def written(self) -> Tensor:
        return self.tokens[:, 1]

    @classmethod
    def joined(cls, parts: Sequence["Snapshots"]) -> "Snapshots":
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(*(torch.cat(column) for column in columns))


class TopLayers:
    """Takes snapshots at layer `top`, and runs the model on from them.

    Make it with no edit applied. It raises if that does not give the model's own logits.
    """

    def __init__(self, studied: StudiedModel, top: int) -> None:
        self._studied, self._top, layout = studied, top, studied.layout
        self._blocks: Any = layout.blocks
        self.head = Head(studied)
        self._latest: dict[nn.Module, Tensor] = {}
        self._widths: list[int] = []
        self._extras: dict[nn.Module, int | None] = {}
        """How many values each part returns after the first. None if it returns only a tensor."""
        layers = range(top, layout.shape.layers)
        mixers: dict[nn.Module, nn.Module | None]
        mixers = {mixer: None for layer in layers for mixer in layout.mixers(layer)}
        outputs = {m: layout.attention_output(at) for at in layers for m in layout.mixers(at)[:1]}
        # Where attention does more after its output projection, its own result is held instead.
        for self._mixers in (mixers | outputs, mixers):
            with suppress(Exception):  # a model's own code can raise almost any type
                if self._is_faithful():
                    return
        raise SteeringError(
            f"The layers of this '{layout.config.model_type}' model cannot be run one position at "
            "a time, so an adapter cannot be fitted to it. `emdash-guard mine` may work."
        )

    @property
    def attention_outputs(self) -> list[nn.Module]:
        """The output projections that still run, and so can be adapted."""
        return [projection for projection in self._mixers.values() if projection is not None]

    @torch.no_grad()
    def read(self, excerpts: Sequence[Excerpt]) -> list[Snapshots]:
        """The snapshots of text that is already written."""
        found: dict[int, Snapshots] = {}
        for replay in replays(self._studied, excerpts):
            progress.update(f"Reading text: {len(found)} of {len(excerpts)} passages done")
            with self._watching():
                hidden = replay.hidden()
            states = self._states(replay.where)
            likeliest = [_likeliest(self.head.logits(rows)) for rows in hidden.split(_LOGIT_ROWS)]
            tokens = torch.stack([replay.tokens[replay.where], replay.written], 1)
            whole = Snapshots(states, tokens, torch.cat(likeliest))
            found |= {index: whole[replay.rows == row] for row, index in enumerate(replay.members)}
        return [found[index] for index in range(len(excerpts))]

    @contextmanager
    def recording(self) -> Iterator["Recorder"]:
        """Take snapshots while the model writes, which saves reading its responses again."""
        with self._watching(last_only=True):
            yield Recorder(partial(self._states, (slice(None), -1)))

    def forward(self, snapshots: Snapshots, columns: Tensor = ONE_COLUMN) -> tuple[Tensor, Tensor]:
        """The logits of the tokens in `columns` under the edit that is applied, and their input."""
        model, kept = self._studied.loaded.model, []
        head = model.get_output_embeddings()
        states = snapshots.states.to(model.device, model.dtype)[:, None]
        stream, *found = states.split(self._widths, -1)

        def enter(_: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
            own = stream.to(_stream_of(args, named))
            return ((own, *args[1:]), named) if args else ((), named | {next(iter(named)): own})

        def skip(block: nn.Module, *args: Any, **named: Any) -> Any:
            return self._as_result(block, _stream_of(args, named))

        def attend(mixer: nn.Module, result: Tensor, *_: Any, **__: Any) -> Any:
            result = result.to(next(mixer.parameters()).device)
            projection = self._mixers[mixer]
            return self._as_result(mixer, result if projection is None else projection(result))

        with ExitStack() as hooks:
            for block in self._blocks[: self._top]:
                hooks.enter_context(forwarding(block, partial(skip, block)))
            for mixer, result in zip(self._mixers, found, strict=True):
                hooks.enter_context(forwarding(mixer, partial(attend, mixer, result)))
            first = self._blocks[self._top]
            hooks.enter_context(first.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(head.register_forward_pre_hook(lambda _, x: kept.append(x[0])))
            hooks.enter_context(only_columns(head, columns))
            tokens = snapshots.tokens[:, :1].to(model.device)
            logits = model(input_ids=tokens, use_cache=False).logits
        return logits[:, 0].float(), kept[0][:, 0].detach()

    @contextmanager
    def _watching(self, *, last_only: bool = False) -> Iterator[None]:
        """Keep what the latest forward pass fed to the top layers, and what attention found."""

        def keep(part: nn.Module, tensor: Tensor) -> None:
            self._latest[part] = (tensor[:, -1:] if last_only else tensor).to(torch.bfloat16)

        def keep_input(part: nn.Module, _: Any, args: Any, named: Any) -> None:
            keep(part, _stream_of(args, named))

        def keep_output(part: nn.Module, _: Any, output: Any) -> None:
            keep(part, output if isinstance(output, Tensor) else output[0])

        first = self._blocks[self._top]
        with ExitStack() as hooks:
            hooks.callback(self._latest.clear if last_only else lambda: None)
            for part, module in {first: first, **self._mixers}.items():
                hooks.enter_context(
                    part.register_forward_hook(keep_output)
                    if module is None
                    else module.register_forward_pre_hook(
                        partial(keep_input, part), with_kwargs=True
                    )
                )
            yield

    def _states(self, where: Any) -> Tensor:
        parts = [self._latest[part].cpu() for part in (self._blocks[self._top], *self._mixers)]
        self._widths = [part.shape[-1] for part in parts]
        return torch.cat([part[where] for part in parts], -1)

    def _as_result(self, part: nn.Module, tensor: Tensor) -> Any:
        extras = self._extras[part]
        return tensor if extras is None else (tensor, *[None] * extras)

    @torch.no_grad()
    def _is_faithful(self) -> bool:
        def note(part: nn.Module, _: Any, output: Any) -> None:
            self._extras[part] = None if isinstance(output, Tensor) else len(output) - 1

        tokens = torch.linspace(8, len(self._studied.vocabulary.spellings) / 2, 12).long()
        excerpt = Excerpt(tokens.tolist(), range(11))
        with ExitStack() as hooks:
            for part in (*self._blocks, *self._mixers):
                hooks.enter_context(part.register_forward_hook(note))
            [replay] = replays(self._studied, [excerpt])
            logits = replay.logits()
        [snapshots] = self.read([excerpt])
        columns = snapshots.likeliest.unique()
        return alike(self.forward(snapshots, columns)[0], logits[:, columns])


class Recorder:
    """Collects a snapshot at each step of each response. Pass `observer` to `respond`."""

    def __init__(self, latest: Callable[[], Tensor]) -> None:
        self._latest = latest
        self._steps: dict[DecodingSequence, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def observer(self) -> Observer:
        return _Recording(self._latest, self._steps)

    def snapshots(self) -> dict[tuple[int, ...], Snapshots]:
        """Those of each finished response, by its tokens, the prompt's included."""
        found = {}
        while self._steps:
            sequence, steps = self._steps.popitem()
            if sequence.finished:
                states, likeliest = (torch.stack(column) for column in zip(*steps, strict=True))
                tokens = torch.tensor(sequence.known[-len(steps) - 1 :]).unfold(0, 2, 1)
                found[sequence.known] = Snapshots(states, tokens, likeliest)
        return found


class _Recording(Observer):
    def __init__(
        self,
        latest: Callable[[], Tensor],
        steps: dict[DecodingSequence, list[tuple[Tensor, Tensor]]],
    ) -> None:
        self._latest, self._steps = latest, steps
        self._rows: Sequence[int] | None = None

    def reorder(self, sources: Sequence[int]) -> None:
        # Sequences share rows only in the first pass. Later passes run after the reordering.
        self._rows = sources if self._rows is None else ()

    def rewrite(self, logits: Tensor, sequences: Sequence[DecodingSequence]) -> Tensor:
        states = self._latest()[list(self._rows)] if self._rows else self._latest()
        for sequence, *step in zip(sequences, states, _likeliest(logits), strict=True):
            self._steps[sequence].append((step[0], step[1]))
        self._rows = ()
        return logits


def _likeliest(logits: Tensor) -> Tensor:
    return logits.topk(_LIKELIEST).indices.cpu()


def _stream_of(args: Sequence[Any], named: dict[str, Any]) -> Tensor:
    stream: Tensor = args[0] if args else next(iter(named.values()))
    return stream
