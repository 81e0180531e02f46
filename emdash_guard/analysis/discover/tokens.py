"""Text as token ids, cut where a word-list marker would see the edge of a word."""

import re
import unicodedata
from array import array
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from wordfreq import zipf_frequency

from emdash_guard.markers.words import UNSPACED, fold, letter

Ints = NDArray[np.int64]
Phrase = tuple[int, ...]

MAX_TOKENS = 1_000_000
"""Distinct ones. Later words are ignored: one that is new by then is no habit."""
CONTENT = 5.0
"""Words less common than this in English, on the Zipf scale, can carry a subject."""

_RARE = 2.5
_LONGEST_WORD = 40
_TOKEN = re.compile(
    rf"""
      (?P<CLITIC> (?<={letter()}['’ʼ]) (?i:s|t|d|m|re|ve|ll) (?!{letter()}) )
    | (?P<JOINER> (?<={letter()}) (?: [-‐‑'’ʼ] (?={letter()}) | ,\Z ) )
    | (?P<WORD> (?:(?!ʼ){letter()})++ )
    | (?P<GLYPH> [^\W_] | [\u0e00-\u0eff\u1780-\u17ff] )
    | (?P<MARK> (.) \6*+ )
    """,
    re.VERBOSE,
)
_ENDINGS = re.compile(r"(?<=...)(?:ing|ie[sd]|e[sd]|[sey])\Z")
# Capitals in a heading or at a line's start are no sign of a name.
_LINE_START = re.compile(r"\n(?:#.*|\*\*.*\*\*|[-*\d. ]*+\w)")
_UNSPACED = re.compile(f"[{UNSPACED}]")


class Kind(IntEnum):
    GAP = 0
    """Ends a phrase, and is not itself counted: a number, removed code, the end of an answer."""
    MARK = 1
    """A run of one punctuation mark or symbol. It ends a phrase too."""
    JOINER = 2
    """An apostrophe or hyphen inside a word, or a comma after one."""
    CLITIC = 3
    WORD = 4
    GLYPH = 5
    """One character of a script that puts no spaces between words."""


class Lexicon:
    """Numbers tokens as they were spelled."""

    def __init__(self) -> None:
        self.texts = [""]
        self.kinds = [Kind.GAP]
        self.folded = [0]
        """For each token, its plain lower-case form."""
        self.marks = [0]
        """For each token, the punctuation mark that it counts as, or 0."""
        self._ids: dict[tuple[Kind, str], int] = {}
        # Most runs between spaces have been met before, so few need the pattern.
        self._encode_run = lru_cache(maxsize=200_000)(self._tokens_of)

    def encode(self, text: str) -> bytes:
        """The ids, ending in a gap."""
        text = _LINE_START.sub(lambda start: start[0].lower(), f"\n{text}")
        return b"".join([*map(self._encode_run, text.split()), bytes(4)])

    def _tokens_of(self, run: str) -> bytes:
        ids = array("i")
        for match in _TOKEN.finditer(run):
            kind, text = Kind[str(match.lastgroup)], match[0]
            is_gap = (
                unicodedata.category(text[0])[0] in ("C" if kind is Kind.GLYPH else "CMN")
                or len(text) > _LONGEST_WORD
                or (text == "-" and kind is Kind.MARK and run != "-")
            )
            ids.append(0 if is_gap else self._id(kind, text))
        # Phrases in unspaced scripts are written without spaces, so none may cross one.
        if _UNSPACED.match(run):
            ids.insert(0, 0)
        if _UNSPACED.match(run[-1]):
            ids.append(0)
        return ids.tobytes()

    def _id(self, kind: Kind, text: str) -> int:
        if (kind, text) not in self._ids:
            if len(self.texts) >= MAX_TOKENS:
                return 0
            plain = text if kind is Kind.MARK else fold(text)
            folded = None if plain == text else self._id(kind, plain)
            mark = self._id(Kind.MARK, text) if kind is Kind.JOINER and text != "-" else 0
            token = self._ids[kind, text] = len(self.texts)
            self.folded.append(folded or token)
            self.marks.append(token if kind is Kind.MARK else mark)
            self.texts.append(text)
            self.kinds.append(kind)
        return self._ids[kind, text]

    def spell(self, phrase: Phrase) -> str:
        text, last = "", Kind.GAP
        for token in phrase:
            kind, word = self.kinds[token], self.texts[token]
            spaced = text.endswith(",") or (kind is Kind.WORD and last in (kind, Kind.CLITIC))
            text += " " * spaced + ("I" if word == "i" else word)
            last = kind
        return text

    def words(self, phrase: Phrase) -> list[tuple[float, int]]:
        """Each word's commonness and token. A contraction is one word."""
        words = []
        for at, token in enumerate(phrase):
            if self.kinds[token] >= Kind.WORD:
                words.append((commonness(self.texts[token]), token))
            elif self.kinds[token] is Kind.CLITIC:
                stem = phrase[at - 2]
                words[-1] = commonness(f"{self.texts[stem]}'{self.texts[token]}"), stem
        return words

    def stems(self) -> Ints:
        """For each token, a number that its inflections share."""
        numbers: dict[str, int] = {}
        stems = (_ENDINGS.sub("", self.texts[token])[:6] for token in self.folded)
        return np.array([numbers.setdefault(stem, len(numbers)) for stem in stems])

    def names(self, tokens: Ints) -> set[int]:
        """The words that these tokens mostly capitalise where a sentence does not ask for it."""
        folded, kinds = np.array(self.folded), np.array(self.kinds)
        words, capital = folded[tokens], folded[tokens] != tokens
        inside = np.roll(kinds[tokens], 1) >= Kind.JOINER

        def mostly(where: NDArray[np.bool_]) -> list[int]:
            lead = np.bincount(words[where], np.where(capital[where], 1, -1))
            return [int(word) for word in np.flatnonzero(lead > 0)]

        is_word = kinds[tokens] == Kind.WORD
        rare = (word for word in mostly(is_word) if commonness(self.texts[word]) < _RARE)
        return {word for word in (*mostly(is_word & inside), *rare) if self.texts[word] != "i"}


def as_ids(encoded: Iterable[bytes]) -> Ints:
    return np.frombuffer(b"".join(encoded), np.int32).astype(np.int64)


@lru_cache(maxsize=100_000)
def commonness(word: str) -> float:
    """The Zipf value in ordinary English: 3 is once in a million words, and 6 in a thousand."""
    return max(float(zipf_frequency(word, "en")), 1.0)
