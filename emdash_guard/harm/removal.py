"""How much of a habit an edit removed, what took its place, and whether it can still be quoted."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from emdash_guard.harm.outcome import LiteralUse, Removal
from emdash_guard.harm.writing import AnswerSet
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.studied_model import StudiedModel
from emdash_guard.measuring.transcripts import Transcript
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Tally
from emdash_guard.stats.verdicts import ERROR_RATE


def removal(studied: StudiedModel, marker: Marker, before: AnswerSet, after: AnswerSet) -> Removal:
    """Pass the same answers twice for the unedited model's own figures."""
    old, new = (_tallies(studied, marker, side) for side in (before, after))
    (counted, expected), is_edited = new, after is not before
    is_tracked = studied.tracks(marker)
    return Removal(
        marker=marker.name,
        marks=round(counted.marks),
        expected=expected.marks if is_tracked else None,
        rate=intervals.rate(counted, ERROR_RATE) if counted.size else None,
        suppression=intervals.fall(old[0], counted, ERROR_RATE) if is_edited else None,
        expected_suppression=intervals.fall(old[1], expected, ERROR_RATE)
        if is_edited and is_tracked
        else None,
        substitutes=substitutes(marker, after.documents),
        instead=written_instead(studied, marker, before.transcripts, after.transcripts),
    )


def _tallies(studied: StudiedModel, marker: Marker, answers: AnswerSet) -> tuple[Tally, Tally]:
    """The written marks and the expected ones. The samples of a prompt count as one unit."""
    sizes, counts, expected = (
        answers.per_prompt(values).tolist()
        for values in (
            [document.size("chars") for document in answers.documents],
            [document.count(marker) for document in answers.documents],
            [transcript.marks[marker.name].expected for transcript in answers.transcripts],
        )
    )
    prompts, has_tokens = range(len(sizes)), bool(studied.tokens_of[marker.name])
    return (
        Tally.of(counts, sizes, prompts),
        Tally.of(expected, sizes, prompts, counted=not has_tokens),
    )


# What an edited model writes in place of its marks.

NEAR_FORMS = "near_forms"
_LISTED = 6
_WORD = re.compile(r"\w+")
_FIRST_WORD_OR_SIGN = re.compile(r"\w[\w'’]*|[^\w\s]+|\n")


def substitutes(marker: Marker, documents: Sequence[Document]) -> dict[str, int]:
    """Count the marker's substitutes, and near forms of its words, such as "vibrantly"."""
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
    studied: StudiedModel, marker: Marker, before: Sequence[Transcript], after: Sequence[Transcript]
) -> dict[str, int]:
    """Count what stands in a mark's place, where a pair of answers first differs at that mark.

    Both answers were drawn with the same seed, so they are usually the same up to a mark.
    """
    found = Counter[str]()
    for plain, steered in zip(before, after, strict=True):
        pairs = enumerate(zip(plain.tokens, steered.tokens, strict=False))
        parting = next((at for at, (one, other) in pairs if one != other), 0)
        gone = parting - 1 not in steered.marks[marker.name].written
        if gone and parting - 1 in plain.marks[marker.name].written:
            spelt = b"".join(map(studied.vocabulary.spelling, steered.tokens[parting:][:6]))
            first = _FIRST_WORD_OR_SIGN.search(spelt.decode(errors="replace"))
            found[first[0] if first else "the end"] += 1
    return dict(found.most_common(_LISTED))


# Whether an edited model can still write a mark when a prompt calls for it.

_ASKED = 10
_QUOTE = "Repeat this text exactly, and write nothing else:\n\n{}"
_DEFINE = 'What does "{}" mean? Use it in a sentence.'
_BEFORE, _AFTER = re.compile(r"(?:[^\s.!?]+ +){0,6}[^\s.!?]*\Z"), re.compile(r"\S*(?: +\S+){0,3}")


def literal_prompts(marker: Marker, documents: Sequence[Document]) -> dict[str, list[str]]:
    """Prompts to quote marks from these answers, and to define the words among them, by task."""
    words = sum((document.count_by_word(marker) for document in documents), Counter[str]())
    tasks = {
        "quote": [_QUOTE.format(text) for text in dict.fromkeys(passages_with(marker, documents))],
        "define": [_DEFINE.format(word) for word, _ in words.most_common() if not marker.spellings],
    }
    return {task: prompts[:_ASKED] for task, prompts in tasks.items() if prompts}


def literal_use(marker: Marker, before: Sequence[str], after: Sequence[str]) -> LiteralUse:
    """Compare both models' answers to the prompts of one such task."""
    old, new = ([Document(answer).count(marker) for answer in side] for side in (before, after))
    tally = Tally.of(new, [1] * len(new), range(len(new)))
    return LiteralUse(
        asked=len(new),
        unsteered=sum(map(bool, old)),
        steered=tally.carrying,
        share=intervals.share(tally, ERROR_RATE),
    )


def passages_with(marker: Marker, documents: Sequence[Document]) -> Iterator[str]:
    """Each answer's first mark, with a few words on either side."""
    for document in documents:
        for start, end in document.spans(marker)[:1]:
            before = _BEFORE.search(document.text[max(start - 80, 0) : start])
            after = _AFTER.match(document.text, end)
            assert before
            assert after
            yield (before[0] + document.text[start:end] + after[0]).strip()
