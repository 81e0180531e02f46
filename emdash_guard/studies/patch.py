"""`patch`: where an instruction takes effect, and which components drive a circuit.

Both use activation patching: copy activations from one forward pass into another, and measure how
the output changes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel
from scipy.special import expit
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache

from emdash_guard.errors import InputError
from emdash_guard.measuring.contrast import LIKELY, MarkChoice
from emdash_guard.measuring.replay import Excerpt
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript
from emdash_guard.model.loading import require_room
from emdash_guard.model.request import Request
from emdash_guard.model.sequence import render
from emdash_guard.records.prompts import with_last_user_turn
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.means import pooled_mean
from emdash_guard.stats.verdicts import ERROR_RATE
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.edit import require_fired
from emdash_guard.steering.hooks import Reader, dial_reading
from emdash_guard.studies.prefix_cache import logits_after, read_prefix
from emdash_guard.studies.probe import read_dial


@dataclass(frozen=True)
class PromptPair:
    """The tokens of one half-written answer, after a prompt without and with the instruction.

    Both stop just before a mark. Their lengths differ, so they are aligned at their ends.
    """

    plain: Sequence[int]
    instructed: Sequence[int]
    shared: int
    """How many final tokens the two share: the end of the chat template, and the answer."""


def prompt_pairs(
    choice: MarkChoice, written: Sequence[Transcript], instruction: str
) -> list[PromptPair]:
    """One pair for each prompt, cut just before the first mark that the model found likely."""
    studied = choice.studied
    found: dict[str, PromptPair] = {}
    for transcript in written:
        positions, request = choice.for_mark(transcript).positions, transcript.request
        if request.prompt in found or not positions:
            continue
        plain = _tokens(studied, request, request.prompt)
        # The instruction is added just as a suite's compliance test adds it.
        instructed = _tokens(studied, request, f"{request.prompt}\n\n{instruction}")
        # If the prompt and the instruction both end in a full stop, it would pass for part of the
        # template. Two prompts with other endings show where the template really begins.
        others = [_tokens(studied, request, text) for text in "a1"]
        template = _common_ending(plain, instructed, *others)
        answer = list(transcript.tokens[len(plain) : positions[0] + 1])
        if shared := template + len(answer):
            found[request.prompt] = PromptPair(plain + answer, instructed + answer, shared)
    return list(found.values())


def _common_ending(*sequences: Sequence[int]) -> int:
    backwards = zip(*map(reversed, sequences), strict=False)
    return sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, backwards))


def _tokens(studied: StudiedModel, request: Request, prompt: str) -> list[int]:
    reworded = replace(request, messages=with_last_user_turn(request.messages, prompt))
    return list(render(studied.loaded.tokenizer, reworded, studied.loaded.context).tokens)


Kind = Literal["stream", "attention", "mlp"]
Site = tuple[Kind, int]
"""A place to patch in a layer: the residual stream after it, its heads, or its MLP's output."""
States = Mapping[Site, Tensor]
"""The activations at each site, as [positions, width], for the last positions of a sequence."""

# Each row of a batch has its own copy of the key-value cache: this is about 1 GB of it at 8B.
_TOKENS_A_BATCH = 8192


@dataclass(frozen=True)
class Part:
    kind: Kind
    layer: int
    head: int | None = None

    @property
    def site(self) -> Site:
        return self.kind, self.layer

    def __str__(self) -> str:
        what = {"mlp": "MLP"}.get(self.kind, self.kind)
        return f"L{self.layer} {what if self.head is None else f'head {self.head}'}"


class Patcher:
    """Copies activations out of one forward pass and into others."""

    def __init__(self, choice: MarkChoice) -> None:
        self._choice, studied = choice, choice.studied
        self._studied, self._model = studied, studied.loaded.model
        self._layout = studied.layout

    def parts(self, layer: int) -> list[Part]:
        """A layer's whole attention, each of its heads, and its MLP, where it has them."""
        heads = [None, *range(self._heads(layer))] if self._module(("attention", layer)) else []
        mlp = [Part("mlp", layer)] if self._module(("mlp", layer)) else []
        return [*(Part("attention", layer, head) for head in heads), *mlp]

    @torch.no_grad()
    def capture(
        self, tokens: Sequence[int], last: int, parts: Sequence[Part]
    ) -> tuple[States, Tensor]:
        """These parts' states at the `last` positions, and the mark's log-odds at the end."""
        require_room(self._studied.loaded, tokens)
        states = {}

        def keep(site: Site, values: Tensor) -> Tensor:
            states[site] = values[0, -last:].clone()
            return values

        with self._rewriting({part.site: partial(keep, part.site) for part in parts}):
            logits = self._run([tokens])
        return states, self._log_odds(logits)[0]

    @torch.no_grad()
    def patch_each(
        self, tokens: Sequence[int], parts: Sequence[Part], source: States
    ) -> Iterator[Tensor]:
        """Run once for each part, with it alone copied in, and yield batches of log-odds.

        A patch cannot change what comes before it, so that is computed once for all the runs.
        """
        start = len(tokens) - len(next(iter(source.values())))
        cache = read_prefix(self._model, tokens[:start])
        tokens_left = tokens if cache is None else tokens[start:]
        size = max(1, _TOKENS_A_BATCH // len(tokens))
        for first in range(0, len(parts), size):
            batch, copies = parts[first : first + size], deepcopy(cache)
            if copies is not None:
                copies.batch_repeat_interleave(len(batch))
            rows: dict[Site, dict[int, Part]] = defaultdict(dict)
            for row, part in enumerate(batch):
                rows[part.site][row] = part
            edits = {site: partial(self._copy, source[site], rows[site]) for site in rows}
            with self._rewriting(edits):
                logits = self._run([tokens_left] * len(batch), copies)
            yield self._log_odds(logits)

    def _copy(self, source: Tensor, rows: Mapping[int, Part], values: Tensor) -> Tensor:
        values = values.clone()
        for row, part in rows.items():
            target, copied = values[row, -len(source) :], source
            if part.head is not None:
                heads = self._heads(part.layer)
                target, copied = (x.chunk(heads, -1)[part.head] for x in (target, source))
            target.copy_(copied)
        return values

    def _run(self, rows: Sequence[Sequence[int]], cache: DynamicCache | None = None) -> Tensor:
        return logits_after(self._model, cache, torch.tensor(rows), logits_to_keep=1)

    def _log_odds(self, logits: Tensor) -> Tensor:
        return self._choice.log_odds(logits[:, -1].float()).cpu()

    @contextmanager
    def _rewriting(self, edits: Mapping[Site, Callable[[Tensor], Tensor]]) -> Iterator[None]:
        silent, batch = set(edits), [torch.Size()]

        def edit(site: Site, values: Tensor) -> Tensor:
            silent.discard(site)
            if values.ndim == 2:
                return edits[site](values.unflatten(0, batch[-1])).flatten(0, 1)
            if values.shape[:2] != batch[-1]:
                self._layout.refuse("its residual streams are not in a form that can be patched")
            return edits[site](values)

        def rewrite(site: Site, _: Any, *passed: Any) -> Any:
            # This is a pre-hook's inputs or a hook's output: a tensor, or a tuple with one first.
            values = passed[-1]
            if isinstance(values, Tensor):
                return edit(site, values)
            return (edit(site, values[0]), *values[1:])

        with ExitStack() as hooks:
            hooks.enter_context(self._layout.on_pass(batch.append))
            for site in edits:
                module: Any = self._module(site)
                before = site[0] == "attention"
                hook = module.register_forward_pre_hook if before else module.register_forward_hook
                hooks.enter_context(hook(partial(rewrite, site)))
            yield
        require_fired({layer for _, layer in silent})

    def _module(self, site: Site) -> nn.Module | None:
        kind, layer = site
        if kind == "stream":
            return self._layout.blocks[layer]
        return (
            self._layout.attention_output if kind == "attention" else self._layout.feed_forward
        )(layer)

    def _heads(self, layer: int) -> int:
        """The number of heads, or 0 if a recurrence or convolution replaces attention."""
        output = self._layout.attention_output(layer)
        # transformers' attention modules all say whether they are causal.
        if output is None or not hasattr(self._layout.parent(output), "is_causal"):
            return 0
        return int(self._layout.config.num_attention_heads)


# The results. `patch --json` prints them, so the names of their fields must not change.


class Shift(BaseModel):
    """A mean over the half-written answers, without the instruction and with it."""

    plain: float
    instructed: float
    change: Estimate


class LayerEffect(BaseModel):
    layer: int
    change: Estimate
    """The change in the mark's log-odds when this layer's output comes from the instructed run."""
    share: Estimate | None
    """That change as a share of the instruction's whole effect. None if the effect is unclear."""


class UpstreamEffect(BaseModel):
    component: str
    drop: Estimate
    """How far the dial falls when this component is given its mean output at the contrast."""


class Patching(BaseModel):
    model: str
    marker: str
    contrast: str
    instruction: str
    contexts: int
    log_odds: Shift
    probability: Shift
    dial: Shift | None
    layers: list[LayerEffect]
    halfway: int | None
    """The first layer at and after which the residual stream carries half of the effect."""
    circuit_layers: list[int]
    upstream: list[UpstreamEffect]
    """Every component before the circuit's last neuron, the largest effect first."""
    notes: list[str]


FEWEST_CONTEXTS = 5
Floats = NDArray[np.float64]


def patch(
    choice: MarkChoice,
    name: str,
    written: Sequence[Transcript],
    instruction: str,
    circuit: Circuit | None,
    limit: int,
    say: Callable[[str], None] = lambda _: None,
) -> Patching:
    """`written` holds responses without the instruction. At most `limit` of them are used."""
    pairs = prompt_pairs(choice, written, instruction)[:limit]
    if len(pairs) < FEWEST_CONTEXTS:
        raise InputError(
            f"Too few answers to patch. Of {len(written):,} answers, {len(pairs)} have a mark "
            f"({choice.marker.name}) that the model gave a probability of {LIKELY:.0%} or more, "
            f"and at least {FEWEST_CONTEXTS} are needed. Give --prompts that bring the habit out."
        )
    say(
        f"Patching {choice.studied.layout.shape.layers} layers in {len(pairs)} half-written answers"
    )
    plain, instructed, patched = patch_layers(choice, pairs)
    layers = layer_effects(plain, instructed, patched)
    notes, upstream = [], []
    if layers[0].share is None:
        notes.append("The instruction has no clear effect, so it cannot be divided among layers.")
    contrasts = _first_contrasts(choice, written)[:limit]
    if circuit and len(contrasts) >= FEWEST_CONTEXTS:
        say("Patching each component upstream of the circuit")
        upstream = upstream_effects(choice, circuit, [pair.plain for pair in pairs], contrasts)
    elif circuit:
        notes.append(
            f"The model wrote the contrast ({choice.contrast}) in too few answers to tell which "
            "components drive the circuit."
        )
    return Patching(
        model=name,
        marker=choice.marker.name,
        contrast=choice.contrast,
        instruction=instruction,
        contexts=len(pairs),
        log_odds=shift(plain, instructed),
        probability=shift(expit(plain), expit(instructed)),
        dial=_dial_shift(choice, circuit, pairs) if circuit else None,
        layers=layers,
        halfway=halfway(layers),
        circuit_layers=sorted({entry.layer for entry in circuit.neurons}) if circuit else [],
        upstream=upstream,
        notes=notes,
    )


def patch_layers(choice: MarkChoice, pairs: Sequence[PromptPair]) -> tuple[Floats, Floats, Floats]:
    """The mark's log-odds in the plain run, in the instructed run, and in each patched run.

    The third is [pairs, layers]. Activations are copied into the plain run, so that its later
    layers cannot attend to the instruction itself.
    """
    patcher = Patcher(choice)
    parts = [Part("stream", layer) for layer in range(choice.studied.layout.shape.layers)]
    rows = []
    for pair in pairs:
        plain = patcher.capture(pair.plain, pair.shared, [])[1]
        states, instructed = patcher.capture(pair.instructed, pair.shared, parts)
        patched = patcher.patch_each(pair.plain, parts, states)
        rows.append(torch.cat([plain[None], instructed[None], *patched]))
    table = torch.stack(rows).double().numpy()
    return table[:, 0], table[:, 1], table[:, 2:]


def shift(plain: ArrayLike, instructed: ArrayLike) -> Shift:
    before, after = np.asarray(plain), np.asarray(instructed)
    change = pooled_mean(after - before, np.ones(len(before)))
    return Shift(plain=before.mean(), instructed=after.mean(), change=change)


def layer_effects(plain: Floats, instructed: Floats, patched: Floats) -> list[LayerEffect]:
    whole = shift(plain, instructed).change
    clear, sign = whole.low > 0 or whole.high < 0, np.sign(whole.value)
    wholes = sign * (instructed - plain)
    return [
        LayerEffect(
            layer=layer,
            change=shift(plain, log_odds).change,
            share=pooled_mean(sign * (log_odds - plain), wholes) if clear else None,
        )
        for layer, log_odds in enumerate(patched.T)
    ]


def halfway(effects: Sequence[LayerEffect]) -> int | None:
    found = None
    for effect in reversed(effects):
        if effect.share is None or effect.share.value < 0.5:
            break
        found = effect.layer
    return found


def upstream_effects(
    choice: MarkChoice,
    circuit: Circuit,
    marks: Sequence[Sequence[int]],
    contrasts: Sequence[Sequence[int]],
) -> list[UpstreamEffect]:
    """How far the dial falls before a mark when one component acts as it does before a contrast.

    Each sequence ends just before its mark or contrast. Readers will look at the largest of
    hundreds of effects, so the intervals are widened to hold for all components at once.
    """
    patcher = Patcher(choice)
    parts = _upstream(circuit, patcher)
    source = _mean([patcher.capture(tokens, 1, parts)[0] for tokens in contrasts])
    drops = []
    with Reader(choice.studied.layout, circuit.addresses) as reader:

        def dial() -> torch.Tensor:
            return dial_reading(circuit, reader.activations()[:, -1]).cpu()

        for tokens in marks:
            patcher.capture(tokens, 1, [])
            untouched = dial()
            patched = [dial() for _ in patcher.patch_each(tokens, parts, source)]
            drops.append(untouched - torch.cat(patched))
    ones, alpha = np.ones(len(marks)), ERROR_RATE / len(parts)
    found = [
        UpstreamEffect(component=str(part), drop=pooled_mean(column, ones, alpha))
        for part, column in zip(parts, torch.stack(drops).T.numpy(), strict=True)
    ]
    return sorted(found, key=lambda effect: -abs(effect.drop.value))


def _upstream(circuit: Circuit, patcher: Patcher) -> list[Part]:
    last = max(entry.layer for entry in circuit.neurons if entry.gap)
    parts = [part for layer in range(last + 1) for part in patcher.parts(layer)]
    return [part for part in parts if part != Part("mlp", last)]


def _mean(states: Sequence[States]) -> States:
    return {
        site: torch.stack([state[site] for state in states]).float().mean(0) for site in states[0]
    }


def at_end(tokens: Sequence[int]) -> Excerpt:
    return Excerpt(tokens, [len(tokens) - 1])


def _dial_shift(choice: MarkChoice, circuit: Circuit, pairs: Sequence[PromptPair]) -> Shift:
    plain = read_dial(choice, circuit, [at_end(pair.plain) for pair in pairs])[0]
    return shift(plain, read_dial(choice, circuit, [at_end(pair.instructed) for pair in pairs])[0])


def _first_contrasts(choice: MarkChoice, transcripts: Sequence[Transcript]) -> list[Sequence[int]]:
    excerpts = [choice.for_contrast(transcript) for transcript in transcripts]
    return [e.tokens[: e.positions[0] + 1] for e in excerpts if e.positions]
