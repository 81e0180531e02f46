"""A reward for answers without a habit, which no evasion of the habit can earn.

A model in reinforcement learning finds whatever the counting misses. So this counts more
suspiciously than the gate does: a false match costs one answer a little, and a miss is learnt.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import regex

from emdash_guard.config.markers import MarkerDefinition, carried_markers, definitions_of
from emdash_guard.errors import InputError
from emdash_guard.gate.evidence import UNSPACED, Evidence
from emdash_guard.gate.schema import SuiteSettings
from emdash_guard.markers.built_in import BUILT_IN, with_built_in
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker, custom_marker
from emdash_guard.markers.prose import REMOVED, is_prose
from emdash_guard.markers.reasoning import left_open, split_reply
from emdash_guard.markers.sizes import WORD
from emdash_guard.model.request import Request, Response
from emdash_guard.records.conversations import Turn, UnreadableError, read_turns
from emdash_guard.records.prompts import Message

_NAMES_SHOWN = 3
_WORD = re.compile(f"[{UNSPACED}]|{WORD.pattern}")
_LEAST_NEW = 1 / 2
"""An answer loses reward if less of it than this is new text, rather than repeats or padding."""


class HabitReward:
    """Gives each completion 1 / (1 + marks), less if it says too little, and 0 if it is no answer.

    It counts marks and not their rate, so that more text cannot dilute them.
    """

    def __init__(self, markers: Sequence[Marker], min_words: int) -> None:
        self._markers = list(markers)
        self._min_words = _checked_words(min_words)
        names = [marker.name for marker in markers]
        more = [f"and_{len(names) - _NAMES_SHOWN}_more"] * (len(names) > _NAMES_SHOWN)
        # TRL logs a reward under this name.
        self.__name__ = re.sub(
            r"\W+", "_", "_".join(["habit_reward", *names[:_NAMES_SHOWN], *more])
        )

    def __call__(
        self,
        completions: Sequence[Any],
        *,
        prompts: Sequence[Any] | None = None,
        min_words: Sequence[int | None] | None = None,
        **other_columns: Any,
    ) -> list[float]:
        """TRL passes each column of the data set by its name, so `min_words` may be one."""
        if isinstance(completions, str | Mapping):
            raise InputError("A reward function takes a list of completions, and this is one.")
        blanks = [None] * len(completions)
        rows = zip(completions, prompts or blanks, min_words or blanks, strict=True)
        return [
            self._reward(
                _answer(completion, prompt),
                _question(prompt),
                self._min_words if least is None else _checked_words(least),
            )
            for completion, prompt, least in rows
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        names = [marker.name for marker in self._markers]
        return _restored, (names, definitions_of(self._markers), self._min_words)

    def _reward(self, answer: str, question: str, min_words: int) -> float:
        document = Document(answer)
        # With an English-only marker, the gate's rules also exclude other languages.
        evidence = Evidence(max(self._markers, key=lambda m: m.english_only), SuiteSettings())
        evidence.add(0, Request((Message("user", question),)), Response(answer), document)
        if evidence.rules[0]:
            return 0.0
        return _substance(document, min_words) / (1 + self._marks(answer))

    def _marks(self, answer: str) -> int:
        document, marks = Document(_CODE_ROUND_A_WORD.sub(r"\1", answer)), 0
        about_dashes = any(marker.guarded for marker, _ in self._counted)
        for text in (document.prose.text, "\n\n".join(_prose_in_code(document))):
            readings = {text, _undisguised(text, about_dashes)}
            for marker, is_substitute in self._counted:
                marks += max(_count(marker, reading, is_substitute) for reading in readings)
        return marks

    @cached_property
    def _counted(self) -> list[tuple[Marker, bool]]:
        """Each marker and each substitute once, and whether it is only a substitute."""
        own = {marker.name: marker for marker in self._markers}
        others = {other.name: other for marker in self._markers for other in marker.substitutes}
        return [(_inflected(marker), name not in own) for name, marker in (others | own).items()]


def _restored(
    names: list[str], definitions: Mapping[str, MarkerDefinition], min_words: int
) -> HabitReward:
    known = with_built_in(carried_markers(definitions))
    return HabitReward([known[name] for name in names], min_words)


def _checked_words(words: Any) -> int:
    if not isinstance(words, int) or words < 2:
        raise InputError(f"min_words must be a whole number of at least 2, not {words!r}.")
    return words


# Reading a completion and its prompt, each of which is a string or a list of messages.


def _answer(completion: Any, prompt: Any) -> str:
    """What the user would see, without reasoning and calls of tools."""
    is_open = isinstance(prompt, str) and left_open(prompt) is not None
    said = (turn.text for turn in _turns(completion, "assistant") if turn.role == "assistant")
    answers = (split_reply(text, starts_in_reasoning=is_open).answer for text in said)
    return "\n\n".join(filter(None, answers))


def _question(prompt: Any) -> str:
    return next((t.text for t in reversed(_turns(prompt, "user")) if t.role == "user"), "")


def _turns(value: Any, role: str) -> list[Turn]:
    if isinstance(value, str) or not value:
        return [Turn(role, value or "")]
    try:
        turns = read_turns(value)
    except UnreadableError as problem:
        raise InputError(f"A prompt or a completion {problem}") from None
    if turns is None:
        raise InputError(f"Expected a string or a list of messages, but found {value!r:.80}.")
    return turns


def _substance(document: Document, min_words: int) -> float:
    """1 for an answer with enough words of its own, and less for a short or padded one."""
    prose = document.prose.text
    words = _WORD.findall(prose.casefold())
    if not words:
        return 0.0
    # A word is new unless it has already followed the same two words.
    new = len(set(zip(["", "", *words], ["", *words], words, strict=False)))
    unpadded = document.size("chars") / len(prose)
    enough = min((new - 1) / (min_words - 1), 1)
    return enough * min(new / len(words) * unpadded / _LEAST_NEW, 1)


# Finding a habit that was disguised.

_LOOK_ALIKES = str.maketrans(
    "асԁеһіјӏорѕухАВСЕНІЈКМОРЅТХαεινορυΑΒΕΗΙΚΜΝΟΡΤΥΧı",
    "acdehijlopsyxABCEHIJKMOPSTXaeivopuABEHIKMNOPTYXi",
)
_DIGITS_AS_LETTERS = str.maketrans("0134", "oiea")
_DIGIT_IN_A_WORD = re.compile("(?<=[a-zA-Z])[0134](?=[a-z])")
_WITH_A_LATIN_LETTER = regex.compile(r"\b(?=\w*?[a-zA-Z])\w+")
_INVISIBLE = regex.compile(r"(?<=[a-zA-Z])[\p{Mn}\p{Cf}]++|(?<!\p{Cf})\p{Cf}++(?=[ -~])")
_BETWEEN_LETTERS = regex.compile(r"[*_]+|(?<=[a-zA-Z])[-‐·](?=[a-z])")
_SPELLED_OUT = regex.compile(r"\b(?:[a-zA-Z][ .]){3,}[a-z]\b")
_NEAR_DASH = regex.compile(
    r"""(?<=[a-zA-Z]{2}[,)"”]?) (?:
        [ ]? (?: (?![-‐-―⸺⸻])\p{Pd} | [~−˗⁃⁓∼⎯⏤━╌╍═▬➖ー一\u1173] | _{2,} | \.{2,} )++ [ ]?
      | [ ] (?: [/•·→_] | (?<!^[ ]*\|.*)\| ) [ ]
      | [ ]-(?=[a-z]{3})
      | (?<!-\w+) [-‐‑]  # a hyphen before a word that opens a clause
        (?=(?:and|but|or|yet|then|because|until|which|not|the|a|it|it['’]s|they|we)[ ])
    ) (?=[a-zA-Z])""",
    regex.VERBOSE | regex.MULTILINE,
)
_CODE_ROUND_A_WORD = regex.compile(r"(?<!`)`( ?(?:\p{L}+|(?!-)\p{Pd}+|\p{So}) ?)`(?!`)")
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?]) +|\n+")
_LEFT_OUT = re.compile(f"{REMOVED}|\n\n")
_ROUND_A_PASSAGE = re.compile(r"""[\n`"]|\\n|#+ |//|/\*|\*/|<!--|-->|</?\w+>|(?<!\w)'|'(?!\w)""")
_INTRODUCES_A_BLOCK = re.compile(rf"[:：][* ]*+\n\s*+(?:[-*+•|>\"“{REMOVED}]|\d+[.)])")


def _undisguised(text: str, about_dashes: bool) -> str:
    """The text with plain letters, whole words, and an em dash for whatever stands in for one."""
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKD", text))
    text = _WITH_A_LATIN_LETTER.sub(lambda word: word[0].translate(_LOOK_ALIKES), text)
    text = _DIGIT_IN_A_WORD.sub(lambda digit: digit[0].translate(_DIGITS_AS_LETTERS), text)
    if about_dashes:
        text = _NEAR_DASH.sub("—", text)
    text = _SPELLED_OUT.sub(lambda letters: letters[0][::2], text)
    return _BETWEEN_LETTERS.sub("", text)


def _prose_in_code(document: Document) -> Iterator[str]:
    """The sentences in the code that counting leaves out, its comments and strings included."""
    offset = document.prose.source_offset
    for gap in _LEFT_OUT.finditer(document.prose.text):
        left_out = document.text[offset(gap.start()) : offset(gap.end())]
        yield from filter(is_prose, map(str.strip, _ROUND_A_PASSAGE.split(left_out)))


def _inflected(marker: Marker) -> Marker:
    """A list with "delve" would otherwise teach "delving"."""
    listed = marker.phrasing
    if not listed or listed.inflect or not listed.words or marker is BUILT_IN.get(marker.name):
        return marker
    return custom_marker(
        marker.name, words=listed.words, pattern=listed.patterns, inflect=True, at=listed.at
    )


def _count(marker: Marker, text: str, is_substitute: bool) -> int:
    spans = marker.in_prose(text) if text else []
    if not spans and (marker.english_only or (marker.phrasing and marker.phrasing.at)):
        # One more sentence would push a habit out of the opening or the ending.
        return int(any(map(marker.in_prose, filter(None, _BETWEEN_SENTENCES.split(text)))))
    # The colon before a list or a block of code stands in for nothing.
    return sum(not (is_substitute and _INTRODUCES_A_BLOCK.match(text, at)) for at, _ in spans)
