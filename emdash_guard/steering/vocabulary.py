"""The bytes that each token writes, and the tokens that spell a mark."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from emdash_guard.errors import SteeringError
from emdash_guard.markers.built_in import ANY_TOKEN, token_marker
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.reasoning import FORMAT_OF

_PROBE = "a—b c"
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_UNPRINTABLE = dict(enumerate(sorted(set(range(256)) - _PRINTABLE), start=0x100))


@dataclass(frozen=True)
class Vocabulary:
    spellings: tuple[bytes, ...]
    """The bytes that each token writes, by its id. Special tokens and unused ids write nothing."""
    tags: dict[str, int]
    """Added tokens such as `<think>`, special or not."""

    def spelling(self, token: int) -> bytes:
        """Empty for an id past the tokenizer's last, since a model's head may have more rows."""
        return self.spellings[token] if token < len(self.spellings) else b""

    def label(self, token: int) -> str:
        """A token's text, with the bytes of a split character as escapes."""
        return self.spelling(token).decode(errors="backslashreplace")

    def whole_marks(self, marker: Marker) -> list[int]:
        """The tokens that are a mark wherever they stand: punctuation, or a whole listed word."""
        if marker.spellings:
            marks = [mark.encode() for mark in marker.spellings]
            return [at for at, text in enumerate(self.spellings) if any(m in text for m in marks)]
        if not (marker.phrasing and marker.phrasing.words):
            return []
        return [at for at in range(len(self.spellings)) if is_whole_word(marker, self.label(at))]

    def contrast_tokens(self, contrast: str, marks: Collection[int]) -> list[int]:
        """The tokens that spell a contrast, such as `comma`, without those among `marks`."""
        if contrast == ANY_TOKEN:
            tokens = [token for token, text in enumerate(self.spellings) if text]
        else:
            tokens = self.marker_tokens(contrast)
        return sorted(set(tokens).difference(marks))

    def marker_tokens(self, marker: str, *, bare: bool = False) -> list[int]:
        """The tokens that hold a whole mark. `marker` is a name that `token_marker` knows.

        `bare` keeps only those with nothing else but spaces, so `—` and ` —` but not `—and`.
        """
        marks = [mark.encode() for mark in token_marker(marker).spellings]
        holds_mark = re.compile(b"|".join(map(re.escape, marks))).search
        tokens = [
            token
            for token, spelling in enumerate(self.spellings)
            if (spelling.strip(b" ") in marks if bare else holds_mark(spelling))
        ]
        if not tokens:
            raise SteeringError(f"No single token of this tokenizer spells '{marker}'.")
        return tokens


def is_whole_word(marker: Marker, token: str) -> bool:
    """Whether the token is one of the marker's words.

    It must begin with a space or a capital, or else it is more often the end of another word.
    """
    if not (phrasing := marker.phrasing) or phrasing.at or token[:1].islower():
        return False
    return phrasing.word_list.entry(token) is not None


def read_vocabulary(tokenizer: Any) -> Vocabulary:
    """Read a byte-level or a SentencePiece tokenizer. Any other kind is refused."""
    pieces: dict[str, int] = tokenizer.get_vocab()
    spell = _sentencepiece_bytes if "▁" in pieces else _byte_level_bytes
    spellings = [b""] * (max(pieces.values()) + 1)
    for piece, token in pieces.items():
        spellings[token] = spell(piece)
    added = tokenizer.added_tokens_decoder
    for token, entry in added.items():
        if entry.special:
            spellings[token] = b""
    probe = tokenizer.encode(_PROBE, add_special_tokens=False)
    if b"".join(spellings[token] for token in probe).strip() != _PROBE.encode():
        raise SteeringError(
            f"Cannot tell which tokens spell a dash: {type(tokenizer).__name__} does not keep "
            f"{_PROBE!r}, or is neither byte-level nor SentencePiece."
        )
    contents = {entry.content: token for token, entry in added.items()}
    tags = {text: token for text, token in contents.items() if text[0] in "<[" or text in FORMAT_OF}
    return Vocabulary(tuple(spellings), tags)


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_UNPRINTABLE).encode("latin-1")
    except UnicodeEncodeError:  # an added token, which is written as it stands
        return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    if fallback := _FALLBACK_BYTE.fullmatch(piece):
        return bytes.fromhex(fallback[1])
    return piece.replace("▁", " ").encode()
