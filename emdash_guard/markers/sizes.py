"""The size of prose in characters, words and Japanese morphemes."""

import re
import shlex
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError
from emdash_guard.markers.dashes import EM_DASHES, EN_DASHES, HORIZONTAL_BAR
from emdash_guard.markers.prose import REMOVED, RULE

_HAN_AND_KANA = "\u3041-\u3096\u30a1-\u30fa\u30fc\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_ENDS_A_WORD = rf"\s|{EM_DASHES}{EN_DASHES}{HORIZONTAL_BAR}"
WORD = re.compile(rf"[^\W_](?:(?<=[{_HAN_AND_KANA}])|[^{_ENDS_A_WORD}{_HAN_AND_KANA}]*+)")

_FEWEST_BLANKS, _FEWEST_SIGNS = 5, 25
_BLANK = "[\\s\0\xad\u200b-\u200f\u2060\u2800\ufeff]"
_BLANKS = re.compile(f"{_BLANK}{{{_FEWEST_BLANKS},}}")
_SIGNS = re.compile(rf"[\W_]{{{_FEWEST_BLANKS},}}")
_REPEATED_TAG = re.compile(r"([<\[][^\s<>\[\]]{1,30}(?: /)?[>\]])(?:\s*+\1){2,}+")


def _ascii(pattern: str) -> bytes:
    return bytes(code for code in range(128) if re.match(pattern, chr(code)))


def _to_spaces(characters: bytes) -> bytes:
    return bytes.maketrans(characters, b" " * len(characters))


# Translating bytes is many times faster than a pattern, and is enough for most English text.
_ASCII, _ASCII_SIGNS = _ascii("(?s)."), _ascii(rf"(?![{_ENDS_A_WORD}])[\W_]")
_SPLIT_WORDS = _to_spaces(_ascii(f"[{_ENDS_A_WORD}]"))
_MAY_BE_PADDING = (
    (_to_spaces(_ascii(rf"{_BLANK}|\?")), b" " * _FEWEST_BLANKS),
    (_to_spaces(_ascii(r"[\W_]")), b" " * _FEWEST_SIGNS),
)
_MOST_OTHER_SIGNS = 16


def without_padding(text: str) -> str:
    """Shorten long runs of spaces, symbols or a tag such as `<pad>`, which would lower a rate."""
    if "<" in text or "[" in text:
        text = _REPEATED_TAG.sub(" " * _FEWEST_BLANKS, text)
    rough = text.encode("ascii", "replace")
    if any(run in rough.translate(table) for table, run in _MAY_BE_PADDING):
        return _SIGNS.sub(_shortened, text)
    return text


def count_chars(text: str) -> int:
    """Zero when only whitespace is left."""
    text = text.replace(REMOVED, "").replace(RULE, "")
    return len(text) if text.strip() else 0


def count_words(text: str) -> int:
    text = text.replace("--", " ")
    others = set(text.encode(errors="replace").translate(None, _ASCII).decode())
    if len(others) > _MOST_OTHER_SIGNS or any(map(str.isalnum, others)):
        return len(WORD.findall(text))
    for sign in re.findall(f"[{_ENDS_A_WORD}]", "".join(others)):
        text = text.replace(sign, " ")
    return len(text.encode("ascii", "ignore").translate(_SPLIT_WORDS, _ASCII_SIGNS).split())


def _shortened(run: re.Match[str]) -> str:
    signs = _BLANKS.sub(" ", run[0])
    if len(signs) >= _FEWEST_SIGNS:
        signs = f"{signs[0]} "
    elif signs == run[0]:
        return signs
    signs = signs.lstrip() if run.start() == 0 else signs
    return signs.rstrip() if run.end() == len(run.string) else signs


# Japanese morphemes, counted by MeCab with the unidic-lite dictionary.

# MeCab fails on very long input. Cut at a sentence's end where there is one.
_CHUNK = re.compile(r".{1,2000}(?:\Z|[\n。])|.{1,2000}", re.DOTALL)
_NOT_FOR_MECAB = re.compile("[\0\ud800-\udfff\ufdd0-\ufdef]")


@cache
def _tagger() -> Any:
    try:
        import fugashi
        import unidic_lite
    except ImportError:
        raise InputError(
            "counting morphemes needs a Japanese analyser: pip install 'emdash-guard[ja]'"
        ) from None
    folder = Path(unidic_lite.DICDIR)
    return fugashi.GenericTagger(
        shlex.join(["-Owakati", "-d", str(folder), "-r", str(folder / "mecabrc")])
    )


def require_analyser() -> str:
    """The analyser's and dictionary's names. Raises InputError if they are not installed."""
    _tagger()
    return f"MeCab (fugashi {version('fugashi')}) with unidic-lite {version('unidic-lite')}"


def count_morphemes(text: str) -> int:
    """Punctuation counts, and whitespace does not."""
    tagger = _tagger()
    chunks = _CHUNK.findall(_NOT_FOR_MECAB.sub(" ", text))
    return sum(len(tagger.parse(chunk).split()) for chunk in chunks)
