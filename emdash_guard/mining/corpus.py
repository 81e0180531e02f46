"""The prompts, ordinary text and minimal pairs that mining uses, each dealt into three parts."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from emdash_guard import shipped
from emdash_guard.errors import InputError
from emdash_guard.files.prompts import Prompt, read_prompts
from emdash_guard.files.records import RECORD_SUFFIXES, read_records
from emdash_guard.files.responses import read_responses

FEWEST = 9
MOST_PROMPTS = 400
MOST_PASSAGES = 200
"""Of each part. Past these, a larger file only makes the choice more varied."""

_SHIPPED = shipped.FIXTURES / "mining"
T = TypeVar("T")


@dataclass(frozen=True)
class Parts(Generic[T]):
    """Disjoint, and the same on every run, so that `evaluate` sees nothing that `mine` chose on."""

    mining: list[T]
    choosing: list[T]
    final: list[T]


@dataclass(frozen=True)
class Pair:
    """One sentence, written with the mark and with its contrast."""

    mark: str
    contrast: str


def prompt_parts(path: Path | None = None) -> Parts[Prompt]:
    path = path or _SHIPPED / "prompts.yaml"
    prompts = read_prompts(path)
    return _deal(((p.category or "", p.text, p) for p in prompts), path, "prompts", MOST_PROMPTS)


def text_parts(path: Path | None = None) -> Parts[str]:
    """Records with a `text` (and a `kind`, to balance by), or the paragraphs of a text file."""
    path = path or _SHIPPED / "ordinary.jsonl"
    whole_records = path.suffix.casefold() in RECORD_SUFFIXES
    passages = [
        (str(row.record.get("kind", "")), passage, passage)
        for row in read_responses(path)
        for passage in ([row.answer] if whole_records else re.split(r"\n\s*\n", row.answer))
        if len(passage.split()) > 1 or len(passage.strip()) > 20
    ]
    return _deal(passages, path, "passages", MOST_PASSAGES)


def pair_parts(path: Path | None = None) -> Parts[Pair]:
    path = path or _SHIPPED / "pairs.jsonl"
    pairs = []
    for record in read_records(path, ("mark", "contrast")):
        mark, contrast = record.require("mark"), record.require("contrast")
        if not (isinstance(mark, str) and isinstance(contrast, str)) or mark == contrast:
            raise record.error("`mark` and `contrast` must be two different sentences.")
        pairs.append((str(record.get("lang", "")), mark, Pair(mark, contrast)))
    return _deal(pairs, path, "pairs", MOST_PROMPTS)


def _deal(items: Iterable[tuple[str, str, T]], path: Path, noun: str, most: int) -> Parts[T]:
    """Deal (kind, text, item) like cards, kind by kind, so that every part has the same mix."""
    distinct = {text: (kind, _lot(text), item) for kind, text, item in items}
    if len(distinct) < FEWEST:
        raise InputError(
            f"{path} has {len(distinct)} different {noun}. They are split in three, for mining, "
            f"choosing and the final figures, so give at least {FEWEST}; hundreds are better."
        )
    deck = sorted(distinct.values(), key=lambda card: card[:2])
    hands = (sorted(deck[start::3], key=lambda card: card[1])[:most] for start in range(3))
    return Parts(*([item for *_, item in hand] for hand in hands))


def _lot(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
