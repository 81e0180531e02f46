"""Running the guard over a batch of logits, without waiting for the device."""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from emdash_guard.errors import SteeringError
from emdash_guard.markers.reasoning import Harmony, left_open, token_tags
from emdash_guard.steering.guard import automaton
from emdash_guard.steering.guard.automaton import ANSWER_START, OFF, Aside, Place, Retry
from emdash_guard.steering.guard.modes import MODES
from emdash_guard.steering.guard.tables import State, build_redirects, build_tables
from emdash_guard.steering.vocabulary import Vocabulary

_PROMPT_TAIL = 40
"""Tokens enough for the longest tag of reasoning, spelled a byte at a time."""
# Finite, so that a row whose other tokens are all masked by someone else can still be sampled.
# It underflows to probability 0, and fits float16.
PENALTY = 30_000.0


class Guard:
    """The guard's tables on a device.

    A row's whole state is one integer, its mode included, so a batch may mix modes.

    `width` is the number of logits, which may go beyond the tokenizer's last id. An em dash
    that is spelled in several byte tokens is left for a `Draft` to take back whole. A `bare` guard
    has no draft behind it, so it bans the last of those bytes.
    """

    def __init__(
        self, vocabulary: Vocabulary, width: int, device: torch.device | str, *, bare: bool = False
    ) -> None:
        # Ids past the logits cannot be written, but a prompt may hold them.
        padding = (b"",) * (width - len(vocabulary.spellings))
        vocabulary = Vocabulary(vocabulary.spellings + padding, vocabulary.tags)
        self._tables = tables = build_tables(vocabulary)
        self.spelling = vocabulary.spelling
        self._tag_of = {token: tag.encode() for tag, token in vocabulary.tags.items()}
        self._numbers = {state: number for number, state in enumerate(tables.states)}
        self._is_answer = [automaton.is_answer(state.place) for state in tables.states]
        self._count = count = len(tables.states)
        self.off = self._number(OFF)
        """The state of a row to leave alone, such as one with structured output."""
        self._turn_starts = _turn_starts(vocabulary)

        applies = np.array(
            [bare if s.pending else s.place != automaton.RANGE for s in tables.states]
        )
        distinct, mask_number = np.unique(
            tables.banned & applies[:, None], axis=0, return_inverse=True
        )
        masks = distinct[:, tables.token_class[:width]]
        if not masks.any():
            raise SteeringError("The guard found no token to ban in this vocabulary.")
        redirects = build_redirects(vocabulary.spellings[:width], tables)
        only_itself = np.broadcast_to(redirects.to_comma[self.off], redirects.to_comma.shape)
        to_comma = [redirects.to_comma if mode == "redirect" else only_itself for mode in MODES]

        def put(values: object) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(values)).to(device)

        # The vLLM plugin's kernel reads these tables too.
        self.token_class = put(tables.token_class)
        self.next_state = put(
            np.concatenate(
                [tables.next_state.astype(np.int32) + count * n for n in range(len(MODES))]
            )
        )
        self.masks = put(masks)
        self.mask_number = put(np.tile(mask_number.ravel(), len(MODES)))
        self.pooled = put(redirects.tokens)
        self.log_shares = put(np.concatenate(to_comma)).float().log()
        self._comma = redirects.tokens[0]

    def start(self, mode: str, prompt: Sequence[int], written: Sequence[int] = ()) -> int:
        """A row's state after its prompt, and after any of its response already `written`."""
        return self._walk(self._after_prompt(prompt), written) + self.offset(mode)

    def offset(self, mode: str) -> int:
        """What to add to a state of the first mode, to get the same state in this mode."""
        return self._count * MODES.index(mode)

    def retrying(self, state: int) -> int:
        """The state to `apply` in place of this one, where a dash has been taken back."""
        own = state % self._count
        after_a_word = self.place(own) == automaton.Prose(automaton.Tail.WORD)
        return state - own + self._number(Retry(after_a_word))

    def after(self, state: int, token: int) -> int:
        """The state after a token. This and the next four methods are for the first mode."""
        return self._tables.next_state.item(state, self._tables.token_class.item(token))

    def bans(self, state: int, token: int) -> bool:
        return self._tables.banned.item(state, self._tables.token_class.item(token))

    def place(self, state: int) -> Place:
        return self._tables.states[state].place

    def is_answer(self, state: int) -> bool:
        return self._is_answer[state]

    def is_open(self, state: int) -> bool:
        return automaton.is_open(self.place(state))

    def apply(self, logits: Tensor, states: Tensor, *, redirects: bool = True) -> Tensor:
        """Change `logits`, [rows, width], in place, ahead of temperature and truncation.

        Pass `redirects=False` to skip that work when no row is in the redirect mode.
        """
        if redirects:
            pooled = logits.index_select(1, self.pooled) + self.log_shares[states]
            # One kernel, where logsumexp launches several.
            logits[:, self._comma] = pooled.logcumsumexp(-1)[:, -1]
        return logits.add_(self.banned(states), alpha=-PENALTY)

    def banned(self, states: Tensor) -> Tensor:
        """Which tokens each row may not write next, [rows, width]."""
        return self.masks.index_select(0, self.mask_number[states])

    def _after_prompt(self, prompt: Sequence[int]) -> int:
        """A prompt decides only whether the response begins in reasoning, a tool call or a header.

        The gate counts the response by itself, so a fence that the user left open changes nothing.
        """
        start = self._number(ANSWER_START)
        turn = next(
            (i for i in reversed(range(len(prompt))) if prompt[i] in self._turn_starts), None
        )
        if turn is not None and not self.is_answer(self.after(start, prompt[turn])):
            state = self._walk(start, prompt[turn:])
            return start if self.is_answer(state) else state
        tail = b"".join(self._tag_of.get(t) or self.spelling(t) for t in prompt[-_PROMPT_TAIL:])
        form = left_open(tail.decode(errors="replace"))
        return self._number(Aside(form.closes)) if form else start

    def _number(self, place: Place) -> int:
        return self._numbers[State(place)]

    def _walk(self, state: int, tokens: Sequence[int]) -> int:
        return reduce(self.after, tokens, state)


def _turn_starts(vocabulary: Vocabulary) -> set[int]:
    """The tokens that can begin a turn. Nothing before the last of them affects the guard."""
    if token_tags(vocabulary.tags) == Harmony.TAGS:
        return {vocabulary.tags[Harmony.START]}
    return set(vocabulary.tags.values())
