"""Which punctuation inherits a banned dash's probability, in each state."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from emdash_guard.errors import SteeringError
from emdash_guard.markers.dashes import EM_DASHES, EN_DASHES, HORIZONTAL_BAR
from emdash_guard.steering.guard.prose import InProse, Tail
from emdash_guard.steering.guard.tables import Tables
from emdash_guard.steering.vocabulary import Vocabulary

_LONG = "|".join(EM_DASHES + HORIZONTAL_BAR)
_EN = "|".join(EN_DASHES)
# What was written last, how the banned token starts, and the heir. Any other dash is only banned:
# a comma would double other punctuation, and turn a range or two joined names into a list.
_RULES = (((Tail.WORD, Tail.NAME), rf" ?(?:{_LONG})| (?:{_EN})|--\Z", b","),)


@dataclass(frozen=True)
class Redirects:
    heirs: list[int]
    tokens: list[int]
    """The heirs, then every token that may hand its probability on."""
    inherits: NDArray[np.bool_]
    """[state, heir, token]: whether the token's probability counts as the heir's."""


def build_redirects(vocabulary: Vocabulary, tables: Tables) -> Redirects:
    states = tables.states
    marks = sorted({mark for _, _, mark in _RULES})
    heirs = [_token_of(vocabulary, mark) for mark in marks]
    givers = [_starting_with(vocabulary, pattern) for _, pattern, _ in _RULES]
    tokens = heirs + sorted(set().union(*givers))
    inherits = np.tile(np.eye(len(heirs), len(tokens), dtype=bool), (len(states), 1, 1))
    banned = tables.banned[:, tables.token_class[tokens]]
    for (tails, _, mark), giving in zip(_RULES, givers, strict=True):
        applies = [
            isinstance(state, InProse) and state.tail in tails and not state.pending
            for state in states
        ]
        inherits[:, marks.index(mark)] |= np.outer(applies, np.isin(tokens, giving)) & banned
    return Redirects(heirs, tokens, inherits)


def _starting_with(vocabulary: Vocabulary, pattern: str) -> list[int]:
    starts = re.compile(pattern.encode()).match
    return [token for token, spelling in enumerate(vocabulary.spellings) if starts(spelling)]


def _token_of(vocabulary: Vocabulary, mark: bytes) -> int:
    tokens = [token for token, spelling in enumerate(vocabulary.spellings) if spelling == mark]
    if not tokens:
        raise SteeringError(f"The guard needs a token for {mark.decode()!r}, and there is none.")
    return tokens[-1]  # SentencePiece lists its fallback bytes ahead of the ordinary pieces
