"""Which banned dashes hand their probability to a comma, in each state."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from emdash_guard.errors import SteeringError
from emdash_guard.markers.dashes import EM_DASHES, EN_DASHES, HORIZONTAL_BAR
from emdash_guard.steering.guard.automaton import Prose, Retry, Tail
from emdash_guard.steering.guard.tables import State, Tables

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
    inherits: NDArray[np.bool_]
    """[state, token]: whether the token's probability counts as the comma's."""


def build_redirects(spellings: Sequence[bytes], tables: Tables) -> Redirects:
    commas = [token for token, spelling in enumerate(spellings) if spelling == b","]
    if not commas:
        raise SteeringError("The guard needs a token for ',', and there is none.")
    # SentencePiece lists its fallback bytes ahead of the ordinary pieces.
    tokens = [commas[-1], *(token for token, text in enumerate(spellings) if _BREAK.match(text))]
    inherits = tables.banned[:, tables.token_class[tokens]]
    inherits[[state not in _AFTER_A_WORD for state in tables.states]] = False
    inherits[:, 0] = True
    return Redirects(tokens, inherits)
