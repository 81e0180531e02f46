"""The byte automaton compiled for one vocabulary, into tables of state x token class."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from emdash_guard.markers.reasoning import Harmony, token_tags
from emdash_guard.steering.guard import automaton
from emdash_guard.steering.guard.automaton import TOOL_CALL_TAGS, State
from emdash_guard.steering.vocabulary import Vocabulary

_Effect = NDArray[np.int16]
"""For each state, twice the number of the next state, plus one if a ban was broken on the way."""


@dataclass(frozen=True)
class Tables:
    states: Sequence[State]
    token_class: NDArray[np.int64]
    """[token]. Tokens that act alike in every state share a class. Class 0 writes nothing."""
    next_state: NDArray[np.int64]
    """[state, class]."""
    banned: NDArray[np.bool_]
    """[state, class]."""


def build_tables(vocabulary: Vocabulary) -> Tables:
    states, byte_effects = _byte_automaton()
    effects = _Effects(byte_effects)
    classes = [effects.of(spelling) for spelling in vocabulary.spellings]
    tags = token_tags(vocabulary.tags)
    for tag in tags if tags == Harmony.TAGS else tags + TOOL_CALL_TAGS:
        if (token := vocabulary.tags.get(tag)) is not None:
            classes[token] = effects.number(_tag_effect(states, tag, effects.all[classes[token]]))
    used, token_class = np.unique([0, *classes], return_inverse=True)
    table = np.stack([effects.all[number] for number in used], axis=1).astype(np.int64)
    return Tables(states, token_class[1:], table >> 1, table % 2 == 1)


class _Effects:
    """Few tokens differ in effect, so remembering each effect-then-byte makes a token a few
    look-ups, however many states there are."""

    def __init__(self, byte_effects: _Effect) -> None:
        self._byte_effects = byte_effects
        self.all: list[_Effect] = []
        self._numbers: dict[bytes, int] = {}
        self._then: list[dict[int, int]] = []
        self.number(2 * np.arange(byte_effects.shape[1], dtype=np.int16))

    def of(self, spelling: bytes) -> int:
        number = 0
        for byte in spelling:
            then = self._then[number]
            if byte not in then:
                effect = self.all[number]
                then[byte] = self.number(self._byte_effects[byte][effect >> 1] | (effect & 1))
            number = then[byte]
        return number

    def number(self, effect: _Effect) -> int:
        number = self._numbers.setdefault(effect.tobytes(), len(self.all))
        if number == len(self.all):
            self.all.append(effect)
            self._then.append({})
        return number


@cache
def _byte_automaton() -> tuple[list[State], _Effect]:
    """Every reachable state, and each byte's effect."""
    states = list(automaton.ENTRY_STATES)
    numbers = {state: number for number, state in enumerate(states)}
    rows = []
    for state in states:  # grows as new states are met
        row = []
        for byte in range(256):
            allowed = automaton.step(state, byte)
            after = allowed or automaton.after_ban(state)
            number = numbers.setdefault(after, len(states))
            if number == len(states):
                states.append(after)
            row.append(2 * number + (allowed is None))
        rows.append(row)
    return states, np.array(rows, dtype=np.int16).T.copy()


def _tag_effect(states: list[State], tag: str, as_text: _Effect) -> _Effect:
    effect = as_text.copy()
    for number, state in enumerate(states):
        if (after := automaton.on_tag(state, tag)) is not None:
            effect[number] = 2 * states.index(after)
    return effect
