"""Which language a prompt is in, as far as its record or its script says."""

import re
from collections import defaultdict
from collections.abc import Iterable

import regex

from emdash_guard.files.record import Record
from emdash_guard.files.selecting import field_label

UNKNOWN = "unknown"
UNSPACED = ("ja", "zh", "thai")
"""Scripts in which whitespace does not mark off words."""

_SPACED = ("latin", "cyrillic", "arabic", "devanagari", "greek", "hebrew", "bengali", "tamil")
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
# A word of a spaced script weighs as much as one character of the others.
_PIECES = {
    "zh": regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]"),
    "ko": regex.compile(r"\p{Hangul}"),
    "thai": regex.compile(r"\p{Thai}"),
    **{
        name: regex.compile(rf"\p{{Script={name}}}[\p{{Script={name}}}\p{{M}}]*")
        for name in _SPACED
    },
}
_CODE = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_CHARS_READ = 2000


def declared_language(record: Record) -> str | None:
    value = record.get("lang") or record.get("language")
    return (field_label(value).casefold() or None) if value else None


def script(text: str) -> str:
    """`ja`, `zh`, `ko`, or the name of the alphabet that most of the text is in."""
    text = _CODE.sub(" ", text)[:_CHARS_READ]
    if text.isascii():
        return "latin" if any(map(str.isalpha, text)) else UNKNOWN
    weights = {name: len(piece.findall(text)) for name, piece in _PIECES.items()}
    most = max(weights, key=weights.__getitem__)
    if not weights[most]:
        return UNKNOWN
    return "ja" if most == "zh" and _KANA.search(text) else most


def script_names(seen: Iterable[tuple[str, str | None]]) -> dict[str, str]:
    """What to call each script, from (script, declared language) pairs.

    A script that is declared as one language only takes its name, so that a file that says `en`
    meets a file that does not say. Records that show no script join the only language there is.
    """
    declared: dict[str, set[str]] = defaultdict(set)
    for written_in, language in seen:
        declared[written_in].update([language] if language else [])
    names = {key: min(found) if len(found) == 1 else key for key, found in declared.items()}
    known = set(names.values()).union(*declared.values()) - {UNKNOWN}
    return names | {UNKNOWN: min(known) if len(known) == 1 else UNKNOWN}
