"""Finding the words and phrases of a list, in a time that hardly grows with the list."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import groupby
from os.path import commonprefix

from emdash_guard.markers.prose import Span

# Thai, Lao, Khmer, Hangul, kana and Han put no space between words, or attach particles to them.
UNSPACED = (
    "\u0e00-\u0eff\u1100-\u11ff\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7ff\uf900-\ufaff"
    "\uff66-\uffdc\U00020000-\U0003ffff"
)
_ALIKE = {"’": "'", "ʼ": "'", "‐": "-", "‑": "-", "ς": "σ"}
_WHITESPACE = re.compile(r"\s+")
_SHORT_VOWEL = re.compile(r"(?:[^aeiou]|qu)[aeiou][^aeiouwxy]\Z")
_ONE_SYLLABLE = re.compile(r"(?:[^aeiouy]|qu|\Ay)*[aeiou][^aeiou]")


class WordList:
    """Whole words and phrases, in any letter case. With `inflect`, their English forms too."""

    def __init__(self, words: Sequence[str], *, inflect: bool = False) -> None:
        self._words = words
        self._inflect = inflect

    def find(self, text: str, start: int = 0) -> Iterator[Span]:
        """Where entries overlap, the first wins, and then the longest."""
        # The space gives the first word a character before it, and shifts every offset by one.
        folded, at = " " + fold(text), start
        while match := self.pattern.search(folded, at):
            begin, end = match.span(1)
            if begin > at and _edge().match(folded, begin):
                yield begin - 1, end - 1
                at = end - 1
            else:
                at = max(begin, at + 1)

    def entry(self, found: str) -> str | None:
        """The entry, as it is listed, that this text is a form of."""
        return self._entries.get(_key(found))

    def unfinished(self, text: str, start: int = 0) -> int:
        """The first offset from which more text could complete an entry, or else the end."""
        folded, forms = fold(text), self.forms
        for edge in _edge().finditer(folded, start):
            begun = _WHITESPACE.sub(" ", folded[edge.start() :])
            at = bisect_left(forms, begun)
            if at < len(forms) and forms[at].startswith(begun):
                return edge.start()
        return len(text)

    @cached_property
    def forms(self) -> list[str]:
        """Every form of every entry, in lower case and sorted."""
        return sorted(self._entries)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        forms = self.forms
        # `re` searches fastest for a pattern that starts with a character class. This one is only
        # approximate, so `find` checks the word boundary again.
        whole_words = all(re.match(letter(), first) for first in {form[0] for form in forms})
        before = "[^a-z0-9]" if whole_words else "(?s:.)"
        return re.compile(f"{before}({_trie(forms)}){_edge().pattern}")

    @cached_property
    def _entries(self) -> dict[str, str]:
        listed = {_key(word): word.strip() for word in reversed(self._words)}
        if not self._inflect:
            return listed
        return {form: word for key, word in listed.items() for form in _phrase_forms(key)} | listed


@lru_cache(maxsize=1)  # several markers fold the same answer in turn
def fold(text: str) -> str:
    """The text in lower case, with plain apostrophes and hyphens. Its offsets do not change."""
    text = text.replace("İ", "i").lower()
    for variant, plain in _ALIKE.items():
        text = text.replace(variant, plain)
    return text


def _key(phrase: str) -> str:
    return " ".join(fold(phrase).split())


@cache
def letter() -> str:
    """A pattern for one letter of a word. Unlike `re`'s, it takes accents and vowel signs."""
    codes = (*range(0x300, 0xE00), *range(0xF00, 0x1100), *range(0x1AB0, 0x1E00))
    marks = "".join(c for c in map(chr, codes) if unicodedata.category(c)[0] == "M")
    return rf"(?:[^\W_{UNSPACED}]|[{marks}\u200c\u200d])"


@cache
def _edge() -> re.Pattern[str]:
    return re.compile(f"(?:(?<!{letter()})|(?!{letter()}))")


def _trie(forms: Sequence[str]) -> str:
    """A pattern in which sorted forms share their beginnings, so each letter is read once."""
    branches = []
    for _, group in groupby(filter(None, forms), key=lambda form: form[0]):
        alike = list(group)
        shared = commonprefix(alike)  # noqa: RUF071 (these are no paths)
        spelt = r"\s++".join(map(re.escape, shared.split(" ")))
        branches.append(spelt + _trie([form[len(shared) :] for form in alike]))
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)}{'' if forms[0] else '|'})"


def _phrase_forms(phrase: str) -> Iterator[str]:
    """A phrase is inflected at its first word (delves into) or at its last (game changers)."""
    pieces = re.split("([ -])", phrase)
    for at in {0, len(pieces) - 1}:
        for form in _word_forms(pieces[at]):
            yield "".join([*pieces[:at], form, *pieces[at + 1 :]])


def _word_forms(word: str) -> list[str]:
    """The regular forms in -s, -ed and -ing. Some are no words, and so never match."""
    if not re.fullmatch("[a-z]{3,}", word):
        return []
    if re.search(r"[^aeiou]y\Z", word):
        return [f"{word[:-1]}ies", f"{word[:-1]}ied", f"{word}ing"]
    if word.endswith("e"):
        stem = f"{word[:-2]}y" if word.endswith("ie") else word[:-1]
        return [f"{word}s", f"{word}d", f"{word if word[-2] in 'eo' else stem}ing"]
    stems = [word]
    if _SHORT_VOWEL.search(word):  # "hop" gives only "hopped", but "travel" gives both forms
        stems = [word + word[-1]] + ([] if _ONE_SYLLABLE.fullmatch(word) else stems)
    plurals = ["s", "es"] if word.endswith(("s", "x", "z", "ch", "sh", "o")) else ["s"]
    return [word + ending for ending in plurals] + [s + e for s in stems for e in ("ed", "ing")]
