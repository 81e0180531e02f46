"""The bytes that each token writes, and the tokens that spell a mark."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from emdash_guard.errors import SteeringError, did_you_mean
from emdash_guard.markers.dashes import EM_DASHES, EN_DASHES, HORIZONTAL_BAR

SPELLINGS: dict[str, tuple[str, ...]] = {
    "em_dash": tuple(EM_DASHES),
    "en_dash": tuple(EN_DASHES),
    "dash": tuple(EM_DASHES + EN_DASHES),
    "horizontal_bar": (HORIZONTAL_BAR,),
    "double_hyphen": ("--",),
    "colon": (":", "："),
    "semicolon": (";", "；"),
    "comma": (",", "，", "、"),
}
_PROBE = "a—b c"
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write a printable byte as itself, and number the others from U+0100.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_UNPRINTABLE = dict(enumerate(sorted(set(range(256)) - _PRINTABLE), start=0x100))


@dataclass(frozen=True)
class Vocabulary:
    spellings: tuple[bytes, ...]
    """By token id. Special tokens and unused ids write nothing."""
    tags: dict[str, int]
    """Added tokens such as `<think>`, special or not."""

    def marker_tokens(self, marker: str, *, bare: bool = False) -> list[int]:
        """The tokens that hold a whole mark: a name in SPELLINGS, or the punctuation itself.

        `bare` keeps only those with nothing else but spaces, so `—` and ` —` but not `—and`.
        """
        marks = [mark.encode() for mark in _marks(marker)]
        holds_mark = re.compile(b"|".join(map(re.escape, marks))).search
        tokens = [
            token
            for token, spelling in enumerate(self.spellings)
            if (spelling.strip(b" ") in marks if bare else holds_mark(spelling))
        ]
        if not tokens:
            raise SteeringError(f"No single token of this tokenizer spells '{marker}'.")
        return tokens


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
    tags = {entry.content: token for token, entry in added.items() if entry.content[0] in "<["}
    return Vocabulary(tuple(spellings), tags)


def _marks(marker: str) -> tuple[str, ...]:
    if marker in SPELLINGS:
        return SPELLINGS[marker]
    if marker and all(unicodedata.category(character)[0] in "PS" for character in marker):
        return (marker,)
    raise SteeringError(
        f"'{marker}' is not a punctuation mark that tokens spell. {did_you_mean(marker, SPELLINGS)}"
    )


def _byte_level_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_UNPRINTABLE).encode("latin-1")
    except UnicodeEncodeError:  # an added token, which is written as it stands
        return piece.encode()


def _sentencepiece_bytes(piece: str) -> bytes:
    if fallback := _FALLBACK_BYTE.fullmatch(piece):
        return bytes.fromhex(fallback[1])
    return piece.replace("▁", " ").encode()
