"""The guard's tables on a device, run over a batch of rows without synchronising."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.markers.reasoning import Harmony, token_tags
from emdash_guard.steering.guard.automaton import OFF, Aside, Call, Header
from emdash_guard.steering.guard.exemptions import CONTEXT_BYTES, exemptions
from emdash_guard.steering.guard.modes import MODES
from emdash_guard.steering.guard.prose import ANSWER_START, InProse, Tail
from emdash_guard.steering.guard.redirects import build_redirects
from emdash_guard.steering.guard.tables import build_tables
from emdash_guard.steering.vocabulary import Vocabulary

# Finite, so that a row whose other tokens are all masked by someone else can still be sampled.
# It underflows to probability 0, and fits float16.
PENALTY = 30_000.0


class Guard:
    """A row's whole state is one integer, its mode included, so a batch may mix modes.

    `width` is that of the logits, which models pad beyond their tokenizer's last id.
    """

    def __init__(self, vocabulary: Vocabulary, width: int, device: torch.device | str) -> None:
        # Ids past the logits cannot be written, but a prompt may hold them.
        padding = (b"",) * (width - len(vocabulary.spellings))
        vocabulary = Vocabulary(vocabulary.spellings + padding, vocabulary.tags)
        self._tables = tables = build_tables(vocabulary)
        self.spelling = vocabulary.spelling
        self.pieces = [spelling or b"\n" for spelling in vocabulary.spellings]
        """The text that exemptions are matched in, where a control token ends a line."""
        self._is_prose = [isinstance(s, InProse) and s.tail is not Tail.URL for s in tables.states]
        self._count = count = len(tables.states)
        self._start = tables.states.index(ANSWER_START)
        self.off = tables.states.index(OFF)
        """The state of a row to leave alone, such as one with structured output."""
        self._turn_starts = _turn_starts(vocabulary)

        distinct, mask_number = np.unique(tables.banned, axis=0, return_inverse=True)
        masks = distinct[:, tables.token_class[:width]]
        if not masks.any():
            raise SteeringError("The guard found no token to ban in this vocabulary.")
        redirects = build_redirects(Vocabulary(vocabulary.spellings[:width], {}), tables)
        only_itself = np.broadcast_to(redirects.inherits[self.off], redirects.inherits.shape)
        inherits = [redirects.inherits if mode == "redirect" else only_itself for mode in MODES]

        def put(values: object) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(values)).to(device)

        # The vLLM plugin's kernel reads these tables too.
        self.token_class = put(tables.token_class)
        self.next_state = put(
            np.concatenate([tables.next_state + count * n for n in range(len(MODES))])
        )
        self.masks = put(masks)
        self.mask_number = put(np.tile(mask_number.ravel(), len(MODES)))
        self.heirs, self.pooled = put(redirects.heirs), put(redirects.tokens)
        self.log_shares = put(np.concatenate(inherits)).float().log()

    def start(self, mode: str, prompt: Sequence[int], written: Sequence[int] = ()) -> int:
        """A row's state after its prompt, and after any of its response already `written`.

        The prompt decides only whether the response begins inside reasoning, a tool call or a
        header. A fence left open by the user must not switch the guard off.
        """
        turn = next((i for i in reversed(range(len(prompt))) if prompt[i] in self._turn_starts), 0)
        state = self._walk(self._start, prompt[turn:])
        if not isinstance(self._tables.states[state], Aside | Call | Header):
            state = self._start
        return self._walk(state, written) + self.offset(mode)

    def offset(self, mode: str) -> int:
        """From a state in the first mode to the same state in this one."""
        return self._count * MODES.index(mode)

    def exemptions(self, prompt: Sequence[int]) -> tuple[bytes, ...]:
        return exemptions(b"".join(map(self.pieces.__getitem__, prompt)))

    def context(self, tokens: Sequence[int]) -> bytes:
        """The bytes written last. No ban holds where they end with one of a row's exemptions."""
        return b"".join(self.pieces[token] for token in tokens[-CONTEXT_BYTES:])[-CONTEXT_BYTES:]

    def lifted(
        self, states: Tensor, exempt: Sequence[tuple[bytes, ...]], latest: Sequence[Sequence[int]]
    ) -> Tensor:
        """The states to `apply`, given each row's exemptions and its latest tokens."""
        pairs = zip(exempt, latest, strict=True)
        lifts = [bool(own) and self.context(tokens).endswith(own) for own, tokens in pairs]
        return states.masked_fill(states.new_tensor(lifts) > 0, self.off) if any(lifts) else states

    def after(self, state: int, token: int) -> int:
        """`advance` for one row in the first mode, with no device."""
        return self._tables.next_state.item(state, self._tables.token_class.item(token))

    def is_prose(self, state: int) -> bool:
        return self._is_prose[state]

    def advance(self, states: Tensor, tokens: Tensor) -> Tensor:
        """Each row's state after its token. Both are integer tensors of shape [rows]."""
        return self.next_state[states, self.token_class[tokens]]

    def apply(self, logits: Tensor, states: Tensor, *, redirects: bool = True) -> Tensor:
        """Change `logits`, [rows, width], in place, ahead of temperature and truncation.

        Pass `redirects=False` to skip that work when no row is in the redirect mode.
        """
        if redirects:
            pooled = logits.index_select(1, self.pooled)[:, None] + self.log_shares[states]
            # One kernel, where logsumexp launches several.
            totals = pooled.logcumsumexp(-1)[..., -1]
            logits.index_copy_(1, self.heirs, totals.to(logits.dtype))
        return logits.add_(self.banned(states), alpha=-PENALTY)

    def banned(self, states: Tensor) -> Tensor:
        """Which tokens each row may not write next, [rows, width]."""
        return self.masks.index_select(0, self.mask_number[states])

    def _walk(self, state: int, tokens: Sequence[int]) -> int:
        return reduce(self.after, tokens, state)


def _turn_starts(vocabulary: Vocabulary) -> set[int]:
    """Tokens such that nothing before the last of them bears on the response."""
    if token_tags(vocabulary.tags) == Harmony.TAGS:
        return {vocabulary.tags[Harmony.START]}
    return set(vocabulary.tags.values())
