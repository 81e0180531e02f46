"""Which tokens of a response decide its marks. It needs neither the model nor torch."""

from typing import Literal

from emdash_guard.dial.inspection import DIGITS, Setup, Token
from emdash_guard.markers.built_in import ANY_TOKEN, token_marker
from emdash_guard.markers.deciding import deciding_tokens
from emdash_guard.steering.vocabulary import is_whole_word


class MarkFinder:
    """Follows the tokens of one response, in their order."""

    def __init__(self, setup: Setup) -> None:
        self._marker = setup.followed
        self._contrasts = (
            () if setup.contrast == ANY_TOKEN else token_marker(setup.contrast).spellings
        )
        self._answer: list[tuple[Token, float]] = []
        """Each token of the answer, and the probability there of the tokens that are marks."""

    def add(self, *tokens: Token) -> None:
        """A word or a construction shows only when it is complete, so earlier tokens may change."""
        for token in tokens:
            token.wrote = self._wrote(token.text)
        self._answer += [(token, token.p_mark) for token in tokens if token.phase == "answer"]
        if self._marker.spellings:
            return
        deciding = set(deciding_tokens(self._marker, [token.text for token, _ in self._answer]))
        for at, (token, p_whole) in enumerate(self._answer):
            is_own = at in deciding and not is_whole_word(self._marker, token.label)
            token.wrote = "mark" if at in deciding else self._wrote(token.text)
            token.p_mark = min(1.0, round(p_whole + token.probability * is_own, DIGITS))

    def _wrote(self, text: str) -> Literal["mark", "contrast"] | None:
        sides = (self._marker.spellings, self._contrasts)
        mark, contrast = (any(sign in text for sign in signs) for signs in sides)
        return "mark" if mark else "contrast" if contrast else None
