"""How far an edit moves a model's predictions, beside how far quantisation moves them."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from emdash_guard.errors import InputError
from emdash_guard.harm.outcome import (
    OWN_ANSWERS,
    Damage,
    Divergence,
    KindDamage,
    LostToken,
    Rounded,
    Status,
)
from emdash_guard.measuring.corpus import PASSAGE_TOKENS, TextSample
from emdash_guard.measuring.replay import (
    Excerpt,
    Head,
    Replay,
    passage_excerpts,
    positions_in,
    replays,
)
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript, inside_marks, meant_to_fall
from emdash_guard.model import progress
from emdash_guard.model.loading import require_room
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.means import pooled_mean
from emdash_guard.steering.edit import Edit

ROUNDINGS = (8, 6, 4)
BUDGET_BITS = 6
_FEWEST_TOKENS = 500
_TOKENS_LISTED = 5
_OWN_POSITIONS, _OWN_ANSWERS = 500, 14
_FAINT = 1 / 8
"""The strength at which to measure the KL that comes from computing in 16 bits.

An edit this faint has only a 64th of its own KL, but it still changes how the numbers are rounded.
"""
# A pass that makes no logits can be long. Logits are then made for a few positions at a time.
_TOKENS_PER_PASS, _LOGIT_ROWS = 1536, 128
_LEAST_LOG_PROBABILITY = -100.0
"""A banned token is taken to have this, so that the figures stay finite."""


@dataclass
class _Group:
    """Some excerpts, and what the unedited model made of them."""

    excerpts: list[Excerpt]
    kinds: list[str]
    hidden: Tensor
    """The last hidden state at each position, in the order of the excerpts."""
    marks: Sequence[int]
    """The tokens that the edit is meant to make less likely."""
    kept: list[Replay] | None
    """Replays that skip the unchanged layers. None where a prompt must be read again too."""
    rounded: dict[int, Tensor] = field(default_factory=dict)
    """What `DamageMeter._compare` gave for each rounding of the weights."""

    @property
    def written(self) -> Tensor:
        return torch.tensor([e.tokens[at + 1] for e in self.excerpts for at in e.positions])


class DamageMeter:
    """Remembers the unedited model's predictions of some text, to compare edits with them.

    The edits may change only layer `top` and those above it. The text is also read with the weights
    rounded to each number of `bits`.
    """

    def __init__(self, studied: StudiedModel, top: int = 0, bits: Sequence[int] = ()) -> None:
        self._studied, self._top = studied, top
        self._bits = bits if _matrices(studied.loaded.model) else ()
        self._groups: list[_Group] = []
        self.head = Head(studied)

    def __len__(self) -> int:
        """The number of passages."""
        return sum(kind != OWN_ANSWERS for group in self._groups for kind in group.kinds)

    def batches(
        self, passages: Sequence[TextSample], most: int
    ) -> Iterator[tuple[Replay, list[str]]]:
        """Replays of each passage's first `most` tokens, with the kind of text in each row."""
        for replay in replays(self._studied, self._excerpts(passages, most), self._top):
            yield replay, [passages[index].kind for index in replay.members]

    def remember(self, replay: Replay, hidden: Tensor, kinds: list[str]) -> None:
        """Keep a batch that the caller has already run through the unedited model."""
        replay.members = list(range(len(kinds)))
        marks = self._studied.all_mark_tokens
        self._groups.append(_Group(replay.excerpts, kinds, hidden, marks, [replay]))

    def add(self, passages: Sequence[TextSample], most: int = PASSAGE_TOKENS) -> None:
        """Run these passages through the model, which must be unedited at the time."""
        excerpts, kinds = self._excerpts(passages, most), [each.kind for each in passages]
        kept = list(replays(self._studied, excerpts, self._top, _TOKENS_PER_PASS))
        self._add(_Group(excerpts, kinds, _hidden(kept), self._studied.all_mark_tokens, kept))

    def add_answers(self, transcripts: Sequence[Transcript]) -> None:
        """Add the first few of the model's own responses, leaving out its marks.

        A token that began a mark in any of the answers is one that the edit is meant to change.
        """
        studied, excerpts = self._studied, list[Excerpt]()
        whole = set(studied.all_mark_tokens)
        for transcript in transcripts:
            tokens, marked = transcript.tokens, inside_marks(studied, transcript)
            every = transcript.whole_response().positions
            away = [at for at in every if at not in marked and tokens[at + 1] not in whole]
            if away and positions_in(excerpts) < _OWN_POSITIONS and len(excerpts) < _OWN_ANSWERS:
                excerpts.append(Excerpt(tokens, away))
        if excerpts:
            hidden, kinds = _read(studied, excerpts), [OWN_ANSWERS] * len(excerpts)
            self._add(_Group(excerpts, kinds, hidden, meant_to_fall(studied, transcripts), None))

    def rounded(self) -> list[Rounded]:
        found = ((bits, [group.rounded[bits] for group in self._groups]) for bits in self._bits)
        return [Rounded(bits=bits, damage=self._summary(figures)) for bits, figures in found]

    def damage(self, edit: Edit, other: StudiedModel | None = None) -> Damage:
        """The damage of an edit to this model, or to `other`, which has the same vocabulary."""
        figures = self._figures(edit, 1.0, other)
        is_low_precision = self._studied.loaded.model.dtype.itemsize < 4
        has_floor = is_low_precision and bool(edit) and other is None
        return self._summary(figures, self._figures(edit, _FAINT, None) if has_floor else None)

    def _excerpts(self, passages: Sequence[TextSample], most: int) -> list[Excerpt]:
        return passage_excerpts(self._studied, (each.text for each in passages), most)

    def _add(self, group: _Group) -> None:
        found = []
        for bits in self._bits:
            progress.update(f"Reading the text with the weights rounded to {bits} bits")
            with rounded_weights(self._studied.loaded.model, bits):
                found.append(_read(self._studied, group.excerpts))
        figures = self._compare(group, found, self.head) if found else []
        group.rounded = dict(zip(self._bits, figures, strict=True))
        self._groups.append(group)

    def _figures(self, edit: Edit, strength: float, other: StudiedModel | None) -> list[Tensor]:
        studied = other or self._studied
        head = Head(other) if other else self.head
        for excerpt in (e for group in self._groups for e in group.excerpts if other):
            require_room(studied.loaded, excerpt.tokens)
        with studied.edited(edit, strength):
            found = [
                _hidden(group.kept) if group.kept and not other else _read(studied, group.excerpts)
                for group in self._groups
            ]
        pairs = zip(self._groups, found, strict=True)
        return [self._compare(group, [hidden], head)[0] for group, hidden in pairs]

    @torch.no_grad()
    def _compare(self, group: _Group, changed: Sequence[Tensor], head: Head) -> list[Tensor]:
        """`compare_predictions` for each changed version of the group's hidden states."""
        parts: list[list[Tensor]] = [[] for _ in changed]
        written = group.written
        for start in range(0, len(written), _LOGIT_ROWS):
            rows = slice(start, start + _LOGIT_ROWS)
            before = self.head.logits(group.hidden[rows]).log_softmax(-1)
            for part, hidden in zip(parts, changed, strict=True):
                after = head.logits(hidden[rows]).to(before.device).log_softmax(-1)
                part.append(compare_predictions(before, after, written[rows], group.marks))
        return [torch.cat(part, 1) for part in parts]

    def _summary(self, figures: Sequence[Tensor], faint: Sequence[Tensor] | None = None) -> Damage:
        sizes = np.array([len(e.positions) for group in self._groups for e in group.excerpts])
        kinds = np.array([kind for group in self._groups for kind in group.kinds])
        rows, by_position = np.repeat(range(len(sizes)), sizes), torch.cat([*figures], 1).numpy()
        losses, divergences, agreed = (np.bincount(rows, x, len(sizes)) for x in by_position)
        floors: np.ndarray = np.zeros(len(sizes))
        if faint:
            floors = np.bincount(rows, torch.cat([*faint], 1)[1].numpy(), len(sizes))

        def of(kind: str, kept: np.ndarray) -> KindDamage:
            added, kl, same = (
                pooled_mean(totals[kept], sizes[kept])
                for totals in (losses, divergences - floors, agreed)
            )
            return KindDamage(
                kind=kind,
                perplexity=Estimate(*np.expm1([added.value, added.low, added.high]).tolist()),
                kl=replace(kl, value=max(kl.value, 0.0), low=max(kl.low, 0.0)),
                agreement=Estimate(same.value, max(same.low, 0.0), min(same.high, 1.0)),
                rounding_floor=floors[kept].sum() / sizes[kept].sum(),
            )

        is_text = (kinds != OWN_ANSWERS) & (sizes > 0)
        whole = of("", is_text)
        written = torch.cat([group.written for group in self._groups]).numpy()
        return Damage(
            perplexity=whole.perplexity,
            kl=whole.kl,
            agreement=whole.agreement,
            kinds=[of(str(k), is_text & (kinds == k)) for k in sorted(set(kinds[is_text]))],
            own_answers=of(OWN_ANSWERS, kinds == OWN_ANSWERS) if OWN_ANSWERS in kinds else None,
            lost=self._lost(written[is_text[rows]], by_position[0][is_text[rows]]),
            rounding_floor=whole.rounding_floor if faint else None,
            tokens=sizes[is_text].sum(),
        )

    def _lost(self, tokens: np.ndarray, losses: np.ndarray) -> list[LostToken]:
        """The tokens whose loss rose most."""
        lost, seen = defaultdict[int, float](float), Counter[int](tokens.tolist())
        for token, loss in zip(tokens.tolist(), losses.tolist(), strict=True):
            lost[token] += loss
        return [
            LostToken(token=self._studied.vocabulary.label(token), times=seen[token], nats=loss)
            for token, loss in sorted(lost.items(), key=lambda item: -item[1])[:_TOKENS_LISTED]
            if loss > 0
        ]


def _read(studied: StudiedModel, excerpts: Sequence[Excerpt]) -> Tensor:
    return _hidden(replays(studied, excerpts, 0, _TOKENS_PER_PASS))


@torch.no_grad()
def _hidden(batches: Iterable[Replay]) -> Tensor:
    """The last hidden states, in the order of the excerpts that the batches were made from."""
    found: dict[int, Tensor] = {}
    for replay in batches:
        progress.update(f"Reading text: {len(found)} passages done")
        rows = replay.hidden().split([len(each.positions) for each in replay.excerpts])
        found |= zip(replay.members, rows, strict=True)
    return torch.cat([found[index] for index in sorted(found)])


def compare_predictions(
    before: Tensor, after: Tensor, written: Tensor, marks: Sequence[int]
) -> Tensor:
    """Three rows: the added loss at each position, the KL, and whether the top token is the same.

    `before` and `after` are log-probabilities. An edit is meant to change whether a mark comes
    next, so that part is left out. By the chain rule, what remains is the KL among all the other
    tokens. Where the text itself has a mark, the model needs it, so nothing is left out.
    """
    # Models with one vocabulary may still differ in their added and unused tokens.
    width, least = max(before.shape[1], after.shape[1]), _LEAST_LOG_PROBABILITY
    before, after = (
        (x if x.shape[1] == width else pad(x, (0, width - x.shape[1]), value=least)).clamp(least)
        for x in (before, after)
    )
    written, columns = written.to(before.device), torch.tensor(marks).long().to(before.device)
    added = (before.gather(1, written[:, None]) - after.gather(1, written[:, None]))[:, 0]
    is_left_out = ~torch.isin(written, columns)[:, None]
    for side in (before, after):
        side[:, columns] = side[:, columns].masked_fill(is_left_out, least)
    is_same = after.gather(1, before.max(-1, keepdim=True).indices)[:, 0] >= after.amax(-1)
    chances = before.exp()
    rest = chances.sum(-1)
    kl = before.sub_(after).mul_(chances).sum(-1) - rest * (rest / after.exp_().sum(-1)).log()
    return torch.stack([added, kl, is_same.to(kl)]).cpu().double()


# Rounding the weights, as quantisation does.

_BLOCK = 32
_WEIGHTS_AT_ONCE = 2**18
_ROUTERS = ("router", "gate")


@contextmanager
def rounded_weights(model: Any, bits: int) -> Iterator[None]:
    """Run the model with the matrices of its layers rounded to `bits`, in blocks of 32 weights.

    A module is rounded only while it runs, so no second copy of the model is needed.
    """
    originals: dict[nn.Parameter, Tensor] = {}
    matrices = _matrices(model)

    def begin(module: nn.Module, _: Any) -> None:
        for weight in matrices[module]:
            originals[weight] = weight.data
            weight.data = round_to(weight.data, bits)

    def end(*_: Any) -> None:
        while originals:
            weight, data = originals.popitem()
            weight.data = data

    with ExitStack() as hooks:
        hooks.callback(end)
        for module in matrices:
            hooks.enter_context(module.register_forward_pre_hook(begin))
            hooks.enter_context(module.register_forward_hook(end))
        yield


def round_to(weights: Tensor, bits: int) -> Tensor:
    """Each block has one scale, which puts its largest weight on the lowest level."""
    levels, flat = 2 ** (bits - 1), weights.flatten()
    rounded = torch.empty_like(flat)
    step = _WEIGHTS_AT_ONCE if flat.is_cpu else _WEIGHTS_AT_ONCE * 256
    for source, target in zip(flat.split(step), rounded.split(step), strict=True):
        blocks = pad(source, (0, -len(source) % _BLOCK)).view(-1, _BLOCK).float()
        low, high = blocks.amin(1, keepdim=True), blocks.amax(1, keepdim=True)
        scale = torch.where(-low > high, low, high) / -levels
        steps = (blocks / scale.masked_fill(scale == 0, 1)).round_().clamp_(max=levels - 1)
        target.copy_(steps.mul_(scale).flatten()[: len(source)])
    return rounded.view_as(weights)


def _matrices(model: Any) -> dict[nn.Module, list[nn.Parameter]]:
    """The weights to round. As in most quantisers, embeddings, the head and routers are not."""
    found = {
        module: [
            weight
            for kind, weight in module.named_parameters(recurse=False)
            # Experts stack their biases in a matrix.
            if weight.ndim > 1 and weight.is_floating_point() and "bias" not in kind
        ]
        for name, module in model.named_modules()
        if not isinstance(module, nn.Embedding)
        and module is not model.get_output_embeddings()
        and not set(name.split(".")).intersection(_ROUTERS)
    }
    return {module: weights for module, weights in found.items() if weights}


# The verdict.


@dataclass(frozen=True)
class Budget:
    """The most damage that an edit may do to its worst kind of text."""

    limit: float
    bits: int | None = None
    """The rounding whose KL is the limit. With None, the limit is on `KindDamage.cost`."""

    @classmethod
    def of(cls, given: float | None, rounded: Sequence[Rounded]) -> "Budget":
        if given is not None:
            return cls(given)
        for each in rounded:
            if each.bits == BUDGET_BITS:
                return cls(each.damage.worst_by_kl.whole_kl, each.bits)
        raise InputError(
            "The unedited model's weights are packed, so they cannot be rounded to set the default "
            "budget. Compare with the unquantised model, or give --budget."
        )

    def worst(self, damage: Damage) -> KindDamage:
        return damage.worst_by_kl if self.bits else damage.worst

    def spent(self, damage: Damage) -> float:
        return damage.worst_by_kl.whole_kl if self.bits else damage.worst.cost

    def judge(self, damage: Damage, rounded: Sequence[Rounded]) -> Divergence:
        spent = self.spent(damage)
        # Written this way round, a figure that is not a number fails.
        is_within = spent <= self.limit and math.isfinite(damage.kl.value)
        status: Status = "pass" if is_within else "fail"
        reason = self._reason(self.worst(damage), is_within)
        if is_within and damage.tokens < _FEWEST_TOKENS:
            status = "not shown"
            reason += f" But {damage.tokens} tokens of text are too few to be sure."
        coarser = (
            each.bits
            for each in rounded
            if damage.whole_kl < each.damage.whole_kl
            and damage.worst_by_kl.whole_kl < each.damage.worst_by_kl.whole_kl
        )
        return Divergence(
            status=status,
            reason=reason,
            rounded=list(rounded),
            less_than_bits=max(coarser, default=None),
            budget=self.limit,
            budget_bits=self.bits,
            worst_kind=self.worst(damage).kind,
            spent=spent,
        )

    def _reason(self, worst: KindDamage, is_within: bool) -> str:
        kind = "its own answers" if worst.kind == OWN_ANSWERS else f"'{worst.kind}'"
        start = f"On the kind of text that it predicts most differently, {kind}, the edited model"
        side = "within" if is_within else "over"
        if self.bits:
            return (
                f"{start} has a KL divergence of {worst.whole_kl:.4f}. That is {side} the budget "
                f"of {self.limit:.4f}, which is the same figure for {self.bits}-bit quantisation."
            )
        return (
            f"{start} has a KL divergence of {worst.kl.value:.4f}, and its perplexity changes by "
            f"{worst.perplexity.value:+.2%}. That is {side} the budget of {self.limit:.2%}."
        )
