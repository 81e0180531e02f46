"""What a steered model writes in place of its marks."""

import re
from collections import Counter
from collections.abc import Sequence

from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.mining.subject import Subject
from emdash_guard.mining.transcripts import Transcript

NEAR_FORMS = "near_forms"
_LISTED = 6
_WORD = re.compile(r"\w+")
_FIRST_WORD_OR_SIGN = re.compile(r"\w[\w'’]*|[^\w\s]+|\n")


def substitutes(marker: Marker, documents: Sequence[Document]) -> dict[str, int]:
    """The marker's own substitutes, and words that begin as a listed one does: "vibrantly"."""
    counts = {other.name: sum(d.count(other) for d in documents) for other in marker.substitutes}
    if marker.spellings or not (marker.phrasing and marker.phrasing.words):
        return counts
    listed = (word.casefold() for word in marker.phrasing.words if word.isalpha())
    stems = tuple({word[: max(5, len(word) - 2)] for word in listed if len(word) >= 5})
    words = Counter(word for d in documents for word in _WORD.findall(d.prose.text.casefold()))
    entry = marker.phrasing.word_list.entry
    near = sum(n for word, n in words.items() if word.startswith(stems) and not entry(word))
    return counts | {NEAR_FORMS: near}


def written_instead(
    subject: Subject, marker: Marker, before: Sequence[Transcript], after: Sequence[Transcript]
) -> dict[str, int]:
    """Both had the same random numbers, so most pairs of answers part at a mark."""
    found = Counter[str]()
    for plain, steered in zip(before, after, strict=True):
        pairs = enumerate(zip(plain.tokens, steered.tokens, strict=False))
        parting = next((at for at, (one, other) in pairs if one != other), 0)
        gone = parting - 1 not in steered.marks[marker.name].written
        if gone and parting - 1 in plain.marks[marker.name].written:
            spelt = b"".join(map(subject.vocabulary.spelling, steered.tokens[parting:][:6]))
            first = _FIRST_WORD_OR_SIGN.search(spelt.decode(errors="replace"))
            found[first[0] if first else "the end"] += 1
    return dict(found.most_common(_LISTED))
