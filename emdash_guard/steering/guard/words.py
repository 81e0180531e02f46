"""The guard for words and phrases: let the model write, and go back when it writes a listed one.

The token at which the word began is then avoided, at that position alone. So no stub is left, and
no other word that begins alike is lost.
"""

import codecs
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from emdash_guard.markers.deciding import deciding_offset
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.prose import REMOVED
from emdash_guard.markers.words import WordList
from emdash_guard.steering.guard.modes import DEFAULT_MODE
from emdash_guard.steering.guard.runner import Guard

MOST_AVOIDED = 32
"""At one position. A model that insists for longer has its answer ended there."""


class WordGuard:
    """`guard` tells prose from code, addresses, reasoning and tool calls, which are left alone."""

    def __init__(self, markers: Sequence[Marker], guard: Guard) -> None:
        lists = [marker.phrasing.word_list for marker in markers if marker.phrasing]
        self.words = WordList([form for one in lists for form in one.forms])
        self.guard = guard

    def follow(self, prompt: Sequence[int]) -> "Draft":
        return Draft(self, self.guard.start(DEFAULT_MODE, prompt))


class _Step(NamedTuple):
    token: int
    text: str
    unfinished: bytes
    """The first bytes of a split character."""
    state: int


class Draft:
    """One response, whose last few tokens may still be taken back."""

    def __init__(self, owner: WordGuard, state: int) -> None:
        self.settled = 0
        """How many tokens are final, and can be shown."""
        self._words, self._guard = owner.words, owner.guard
        self._before = _Step(0, " ", b"", state)
        self._held: list[_Step] = []
        self._avoided: dict[int, list[int]] = {}

    def __len__(self) -> int:
        return self.settled + len(self._held)

    @property
    def avoided(self) -> list[int]:
        """The tokens that must not come next."""
        return self._avoided.get(len(self), [])

    @property
    def is_stuck(self) -> bool:
        return len(self.avoided) > MOST_AVOIDED

    def add(self, token: int, *, is_last: bool = False) -> bool:
        """False if this showed a listed word. The draft then ends just before that word."""
        self._held.append(self._read(token))
        text = self._text(len(self._held))
        for start, end in self._words.find(text, 1):
            if end < len(text) or is_last:  # or else "vital" may yet become "vitality"
                self._go_back(self._step_at(deciding_offset(text, start, end)))
                return False
        count = len(self._held)
        # Going back may revive an earlier start: "del" + " vital" can become "del" + "ve".
        while count and not is_last:
            if (start := self._step_at(self._words.unfinished(text, 1))) >= count:
                break
            count, text = start, self._text(start)
        if count:
            self._before = self._held[count - 1]._replace(text=text[-1])
            self.settled += count
            del self._held[:count]
        return True

    def _text(self, count: int) -> str:
        """Of the first held tokens, after the character before them."""
        return self._before.text + "".join([step.text for step in self._held[:count]])

    def _read(self, token: int) -> _Step:
        guard, last = self._guard, self._held[-1] if self._held else self._before
        data, state = last.unfinished + guard.spelling(token), guard.after(last.state, token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        if not guard.is_prose(state):
            text = text * guard.is_prose(last.state) + REMOVED
        return _Step(token, text, data[used:], state)

    def _step_at(self, offset: int) -> int:
        """The held token with which this character begins."""
        at = bisect_right(list(accumulate(len(step.text) for step in self._held)), offset - 1)
        while at and self._held[at - 1].unfinished:
            at -= 1
        return at

    def _go_back(self, at: int) -> None:
        token = self._held[at].token
        del self._held[at:]
        self._avoided = {p: v for p, v in self._avoided.items() if self.settled <= p <= len(self)}
        self._avoided.setdefault(len(self), []).append(token)
