"""The guard's automaton, compiled for one vocabulary into tables of state by token class."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from emdash_guard.errors import SteeringError
from emdash_guard.markers.dashes import EM_DASHES, EN_DASHES, HORIZONTAL_BAR
from emdash_guard.markers.reasoning import TAG_PARTS, Harmony, token_tags
from emdash_guard.steering.guard import automaton
from emdash_guard.steering.guard.automaton import (
    OTHER_LETTER,
    OTHER_SIGN,
    READ_AS,
    TAGS,
    Place,
    Prose,
    Retry,
    Tail,
)
from emdash_guard.steering.vocabulary import Vocabulary

_LEADS = range(0xC0, 0x100)
"""The bytes that begin a character of several bytes in UTF-8."""

_Effect = NDArray[np.int16]
"""For each state, twice the number of the next state, plus one if a ban was broken on the way."""


class State(NamedTuple):
    place: Place
    pending: bytes = b""
    """The first bytes of a character that the rules may care about."""


@dataclass(frozen=True)
class Tables:
    states: Sequence[State]
    token_class: NDArray[np.int64]
    """[token]. Tokens that act alike in every state share a class. Class 0 writes nothing."""
    next_state: NDArray[np.int16]
    """[state, class]."""
    banned: NDArray[np.bool_]
    """[state, class]."""


def build_tables(vocabulary: Vocabulary) -> Tables:
    states, byte_effects = _byte_automaton()
    effects = _Effects(byte_effects)
    classes = [effects.of(spelling) for spelling in vocabulary.spellings]
    is_harmony = token_tags(vocabulary.tags) == Harmony.TAGS
    for tag, token in vocabulary.tags.items():
        if is_harmony and tag in Harmony.TAGS:
            classes[token] = effects.number(_harmony_effect(states, tag))
        elif tag in TAGS or tag in TAG_PARTS:
            classes[token] = effects.of(tag.encode())
    used, token_class = np.unique([0, *classes], return_inverse=True)
    table = np.stack([effects.all[number] for number in used], axis=1)
    return Tables(states, token_class[1:], table >> 1, table % 2 == 1)


class _Effects:
    """Works out what each token does to every state, and numbers the distinct results.

    Few tokens differ in effect. So it remembers what each effect becomes after one more byte, and
    a token then takes a few look-ups, however many states there are.
    """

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
    """Every state, and each byte's effect."""
    places, by_character = _character_automaton()
    states = [State(place) for place in places]
    unchanged = 2 * np.arange(len(places), dtype=np.int16)
    # A character that the rules do not know is read at its first byte. Those of two bytes are
    # mostly letters of scripts that use the Latin comma.
    by_byte = [by_character[chr(byte)] for byte in range(0x80)] + [unchanged] * 0x40
    by_byte += [by_character[OTHER_LETTER if 0xC3 <= b <= 0xD7 else OTHER_SIGN] for b in _LEADS]

    numbers = {(place, b""): place for place in range(len(places))}
    known: dict[tuple[int, int], int] = {}  # by state and byte, where they spell a known character
    if_unknown: list[int] = []  # the place that each waiting state stands for, after any other byte
    for character, alike in READ_AS.items():
        spelling, effect = character.encode(), by_character[alike]
        for place in np.flatnonzero(effect != by_byte[spelling[0]]).tolist():
            state = place
            for end, byte in enumerate(spelling[:-1], 1):
                after = numbers.setdefault((place, spelling[:end]), len(states))
                if after == len(states):
                    states.append(State(places[place], spelling[:end]))
                    if_unknown.append(by_byte[spelling[0]][place] >> 1)
                known[state, byte], state = 2 * after, after
            known[state, spelling[-1]] = effect[place]

    table = np.stack(by_byte)
    for (state, byte), after in known.items():
        if state < len(places):
            table[byte, state] = after
    table = np.concatenate([table, table[:, if_unknown]], axis=1)
    for (state, byte), after in known.items():
        table[byte, state] = after
    return states, table


def _character_automaton() -> tuple[list[Place], dict[str, _Effect]]:
    """Every reachable place, and each character's effect."""
    places = list(automaton.ENTRY_PLACES)
    numbers = {place: number for number, place in enumerate(places)}
    alphabet = dict.fromkeys([*map(chr, range(0x80)), *READ_AS.values(), OTHER_LETTER, OTHER_SIGN])
    rows = []
    for place in places:  # grows as new places are met
        row = []
        for character in alphabet:
            after, is_banned = automaton.step(place, character)
            number = numbers.setdefault(after, len(places))
            if number == len(places):
                places.append(after)
            row.append(2 * number + is_banned)
        rows.append(row)
    return places, dict(zip(alphabet, np.array(rows, dtype=np.int16).T, strict=True))


def _harmony_effect(states: list[State], tag: str) -> _Effect:
    places = (automaton.on_harmony_tag(state.place, tag) for state in states)
    return np.array([2 * automaton.ENTRY_PLACES.index(place) for place in places], dtype=np.int16)


# Which banned dashes hand their probability to a comma, in each state.

_LONG = "|".join(EM_DASHES + HORIZONTAL_BAR)
_EN = "|".join(EN_DASHES)
# Any other dash is only banned: a comma would turn a range or two joined names into a list.
_BREAK = re.compile(rf" ?(?:{_LONG})| (?:{_EN})| ?--\Z| -\Z".encode())
_AFTER_A_WORD = (State(Prose(Tail.WORD)), State(Retry(after_a_word=True)))
"""After anything else, a comma would double other punctuation."""


@dataclass(frozen=True)
class Redirects:
    tokens: list[int]
    """The comma, then every token that may hand its probability to it."""
    to_comma: NDArray[np.bool_]
    """[state, token]: whether the token's probability counts as the comma's."""


def build_redirects(spellings: Sequence[bytes], tables: Tables) -> Redirects:
    commas = [token for token, spelling in enumerate(spellings) if spelling == b","]
    if not commas:
        raise SteeringError("The guard needs a token for ',', and there is none.")
    # SentencePiece lists its fallback bytes ahead of the ordinary pieces.
    tokens = [commas[-1], *(token for token, text in enumerate(spellings) if _BREAK.match(text))]
    to_comma = tables.banned[:, tables.token_class[tokens]]
    to_comma[[state not in _AFTER_A_WORD for state in tables.states]] = False
    to_comma[:, 0] = True
    return Redirects(tokens, to_comma)
