"""Counting Japanese morphemes, with the analyser and dictionary of the stylometry study."""

import re
import shlex
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from emdash_guard.errors import InputError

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
