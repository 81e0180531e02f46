"""The responses and the reference, called the two sides, as tokens that are grouped by prompt."""

import hashlib
import random
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from wordfreq import zipf_frequency

from emdash_guard.errors import InputError
from emdash_guard.markers.document import Document
from emdash_guard.markers.language import ENGLISH, language_of, main_language
from emdash_guard.markers.marker import Marker, ending_start, opening_end
from emdash_guard.markers.words import UNSPACED, fold, letter

# Turning text into token ids. Words are split where a word-list marker would split them.

Ints = NDArray[np.int64]
Phrase = tuple[int, ...]

MAX_TOKENS = 1_000_000
"""The limit on distinct tokens. A word that is first seen after so many is too rare for a habit."""
TOPIC_ZIPF = 5.0
"""A word that is rarer than this in English, on the Zipf scale, may belong to a topic."""

_RARE = 2.5
_LONGEST_WORD = 40
_TOKEN = re.compile(
    rf"""
      (?P<CLITIC> (?<={letter()}['’ʼ]) (?i:s|t|d|m|re|ve|ll) (?!{letter()}) )
    | (?P<JOINER> (?<={letter()}) (?: [-‐‑'’ʼ] (?={letter()}) | ,\Z ) )
    | (?P<WORD> (?:(?!ʼ){letter()})++ )
    | (?P<GLYPH> [^\W_] | [\u0e00-\u0eff\u1780-\u17ff] )
    | (?P<MARK> (.) \6*+ )
    """,
    re.VERBOSE,
)
_ENDINGS = re.compile(r"(?<=...)(?:ing|ie[sd]|e[sd]|[sey])\Z")
# Capitals in a heading or at a line's start are no sign of a name.
_LINE_START = re.compile(r"\n(?:#.*|\*\*.*\*\*|[-*\d. ]*+\w)")
_UNSPACED = re.compile(f"[{UNSPACED}]")
_DETERMINERS = {"a", "an", "the", "my", "your", "his", "her", "its", "our", "their", "some", "each"}
_AFTER_A_NOUN = (
    *("and", "or", "but", "of", "in", "on", "at", "to", "for", "with", "from", "by", "into", "as"),
    *("that", "which", "is", "are", "was", "were", "has", "have", "had", "will", "can", "if", "so"),
    *("when", "until", "before", "after", "over", "you", "it", "i", "he", "she", "we", "they"),
)
_NOUN_SHARE = 0.2
_NOUN_ENDING = re.compile(r"(?:[ts]ion|ity|ment|ness|ism|[ae]nce|[^suiy]s)\Z")


class Kind(IntEnum):
    GAP = 0
    """Ends a phrase, and is not itself counted: a number, removed code, the end of an answer."""
    MARK = 1
    """A run of one punctuation mark or symbol. It ends a phrase too."""
    JOINER = 2
    """An apostrophe or hyphen inside a word, or a comma after one."""
    CLITIC = 3
    """The end of a contraction, such as the "ll" of "we'll"."""
    WORD = 4
    GLYPH = 5
    """One character of a script that puts no spaces between words."""


class Lexicon:
    """Gives an id to each distinct spelling of a token."""

    def __init__(self) -> None:
        self.texts = [""]
        self.kinds = [Kind.GAP]
        self.folded = [0]
        """For each token, its plain lower-case form."""
        self.marks = [0]
        """For each token, the punctuation mark that it counts as, or 0."""
        self._ids: dict[tuple[Kind, str], int] = {}
        # Most words have been seen before, so caching them saves most runs of the pattern.
        self._encode_run = lru_cache(maxsize=200_000)(self._tokens_of)

    def encode(self, text: str) -> bytes:
        """The text's token ids as 32-bit integers, with a gap at the end."""
        text = _LINE_START.sub(lambda start: start[0].lower(), f"\n{text}")
        return b"".join([*map(self._encode_run, text.split()), bytes(4)])

    def _tokens_of(self, run: str) -> bytes:
        ids = array("i")
        for match in _TOKEN.finditer(run):
            kind, text = Kind[str(match.lastgroup)], match[0]
            is_gap = (
                unicodedata.category(text[0])[0] in ("C" if kind is Kind.GLYPH else "CMN")
                or len(text) > _LONGEST_WORD
                or (text == "-" and kind is Kind.MARK and run != "-")
            )
            ids.append(0 if is_gap else self._id(kind, text))
        # Phrases in unspaced scripts are written without spaces, so none may cross one.
        if _UNSPACED.match(run):
            ids.insert(0, 0)
        if _UNSPACED.match(run[-1]):
            ids.append(0)
        return ids.tobytes()

    def _id(self, kind: Kind, text: str) -> int:
        if (kind, text) not in self._ids:
            if len(self.texts) >= MAX_TOKENS:
                return 0
            plain = text if kind is Kind.MARK else fold(text)
            folded = None if plain == text else self._id(kind, plain)
            mark = self._id(Kind.MARK, text) if kind is Kind.JOINER and text != "-" else 0
            token = self._ids[kind, text] = len(self.texts)
            self.folded.append(folded or token)
            self.marks.append(token if kind is Kind.MARK else mark)
            self.texts.append(text)
            self.kinds.append(kind)
        return self._ids[kind, text]

    def spell(self, phrase: Phrase) -> str:
        text, last = "", Kind.GAP
        for token in phrase:
            kind, word = self.kinds[token], self.texts[token]
            spaced = text.endswith(",") or (kind is Kind.WORD and last in (kind, Kind.CLITIC))
            text += " " * spaced + ("I" if word == "i" else word)
            last = kind
        return text

    def english_frequency(self, phrase: Phrase) -> float:
        """The frequency in ordinary English of its rarest word. A contraction is one word."""
        zipfs = []
        for at, token in enumerate(phrase):
            text = self.texts[token]
            if self.kinds[token] >= Kind.WORD:  # "don" may be the start of "don't"
                zipfs.append(max(english_zipf(text), english_zipf(f"{text}'t") * (text[-1] == "n")))
            elif self.kinds[token] is Kind.CLITIC:
                zipfs[-1] = english_zipf(f"{self.texts[phrase[at - 2]]}'{text}")
        return float(10.0 ** (min(zipfs, default=9.0) - 9))

    def stems(self) -> Ints:
        """For each token, a number that its inflections share."""
        numbers: dict[str, int] = {}
        stems = (_ENDINGS.sub("", self.texts[token])[:6] for token in self.folded)
        return np.array([numbers.setdefault(stem, len(numbers)) for stem in stems])

    def names(self, tokens: Ints) -> set[int]:
        """The proper names: words that mostly have a capital, even in the middle of a sentence."""
        folded, kinds = np.array(self.folded), np.array(self.kinds)
        words, capital = folded[tokens], folded[tokens] != tokens
        inside = np.roll(kinds[tokens], 1) >= Kind.JOINER

        def mostly(where: NDArray[np.bool_]) -> list[int]:
            lead = np.bincount(words[where], np.where(capital[where], 1, -1))
            return [int(word) for word in np.flatnonzero(lead > 0)]

        is_word = kinds[tokens] == Kind.WORD
        rare = (word for word in mostly(is_word) if english_zipf(self.texts[word]) < _RARE)
        return {word for word in (*mostly(is_word & inside), *rare) if self.texts[word] != "i"}

    def nouns(self, tokens: Ints) -> set[int]:
        """The words that end as nouns do, or are often used as "oven" is in "a hot oven and"."""
        words, kinds = np.array(self.folded)[tokens], np.array(self.kinds)[tokens]
        is_article = np.array([text in _DETERMINERS for text in self.texts])[words]
        is_content = (kinds == Kind.WORD) & ~np.isin(words, self._ids_of(_AFTER_A_NOUN))
        is_content &= ~is_article
        follows_article = np.roll(is_article, 1) | (np.roll(is_article, 2) & np.roll(is_content, 1))
        # An adjective has its noun after it, perhaps behind a comma or a hyphen.
        is_joined = np.roll(kinds, -1) == Kind.JOINER
        goes_on = np.roll(is_content, -1) | (is_joined & np.roll(is_content, -2))
        as_noun = (follows_article & ~goes_on)[is_content]
        lead = np.bincount(words[is_content], as_noun - _NOUN_SHARE)
        return set(np.flatnonzero(lead > 0).tolist()) | {
            word
            for word in np.unique(words[is_content]).tolist()
            if _NOUN_ENDING.search(self.texts[word]) and english_zipf(self.texts[word]) < TOPIC_ZIPF
        }

    def _ids_of(self, words: Iterable[str]) -> list[int]:
        return [self._ids.get((Kind.WORD, word), -1) for word in words]


def as_ids(encoded: Iterable[bytes]) -> Ints:
    return np.frombuffer(b"".join(encoded), np.int32).astype(np.int64)


@lru_cache(maxsize=100_000)
def english_zipf(word: str) -> float:
    """The Zipf value in ordinary English: 3 is once in a million words, and 6 in a thousand."""
    return max(float(zipf_frequency(word, "en")), 1.0)


# The answers of both sides, grouped by prompt.

Place = Literal["anywhere", "opening", "ending"]
PromptAndAnswer = tuple[str | None, str, bool]
"""The prompt if it is known, the answer, and whether it was cut short."""

PLACES: tuple[Place, ...] = ("anywhere", "opening", "ending")

SAMPLE = 2_000
"""Candidate phrases are taken from this many answers of each side, and then counted in all."""
SAMPLE_CHARS = 12_000_000
LONG_TEXT_CHARS = 20_000
"""A reference text that is longer, and answers no prompt, is cut into passages."""

_LANGUAGE_SAMPLE = 100
_REST_OF_WORD = re.compile(r"[A-Za-z]*")


@dataclass(slots=True)
class EncodedAnswer:
    side: int
    """0 for the responses, and 1 for the reference."""
    prompt: bytes
    """A hash of the prompt. If that is unknown it is of the answer, so that copies count once."""
    words: int
    tokens: dict[Place, bytes]
    """A place that the answer lacks, like the ending of one that was cut short, is left out."""
    marks: bytes
    """The count of each of the corpus's markers, as 32-bit integers."""
    group: int = -1


@dataclass
class AnswerSet:
    answers: list[EncodedAnswer] = field(default_factory=list)
    sample: list[tuple[EncodedAnswer, str]] = field(default_factory=list)
    """Some of the answers with their text, in random order."""
    unanswered: int = 0
    truncated: int = 0
    foreign: Counter[str] = field(default_factory=Counter)
    """Answers that are not in English, by language. With no reference, they are left out."""
    unmatched: int = 0
    """Answers that are left out because the other side lacks their prompt."""
    long_texts: int = 0
    """Reference texts that were cut into passages."""

    @property
    def words(self) -> int:
        return sum(answer.words for answer in self.answers)

    @property
    def foreign_languages(self) -> str:
        return " or ".join(language for language, _ in self.foreign.most_common(3))

    @property
    def prompts(self) -> set[bytes]:
        return {answer.prompt for answer in self.answers}


class Corpus:
    """The answers of both sides, in groups that each count once as evidence.

    A group is normally one prompt that both sides answered. Where the sides answered different
    prompts, a group is some prompts of each side, put together at random.
    """

    def __init__(
        self,
        responses: Iterable[PromptAndAnswer],
        reference: Iterable[PromptAndAnswer] | None,
        markers: Sequence[Marker] = (),
    ) -> None:
        """`markers` are counted in every answer as it is read."""
        self.markers = markers
        self.lexicon = Lexicon()
        self.prompt_tokens: dict[bytes, bytes] = {}
        self.has_reference = reference is not None
        self.sides: list[AnswerSet] = []
        self.paired = 0
        self._read(responses)
        if reference is None:
            groups = {prompt: n for n, prompt in enumerate(sorted(self.sides[0].prompts))}
        else:
            self._read(reference)
            _require_one_language(self.sides)
            groups = self._pair()
        self.groups = len(set(groups.values()))
        self.stems = self.lexicon.stems()
        for side in self.sides:
            for answer in side.answers:
                answer.group = groups.get(answer.prompt, -1)
            kept = [answer for answer in side.answers if answer.group >= 0]
            side.unmatched, side.answers = len(side.answers) - len(kept), kept
            side.sample = _within_budget([pair for pair in side.sample if pair[0].group >= 0])

    def _pair(self) -> dict[bytes, int]:
        ours, theirs = (side.prompts for side in self.sides)
        shared = sorted(ours & theirs)
        self.paired = len(shared)
        groups = {prompt: number for number, prompt in enumerate(shared)}
        rest = sorted(ours - theirs), sorted(theirs - ours)
        more = min(map(len, rest))
        # Unshared prompts bring differences of topic, so use them only if they add many groups.
        if more * 4 > len(shared):
            for prompts in rest:
                groups |= {prompt: len(shared) + n % more for n, prompt in enumerate(prompts)}
        return groups

    def _read(self, answers: Iterable[PromptAndAnswer]) -> None:
        side, chance = AnswerSet(), random.Random(0)
        self.sides.append(side)
        for prompt, document, places in self._documents(answers, side):
            tokens = {place: self.lexicon.encode(_text_at(document, place)) for place in places}
            digest = _digest(prompt or document.text)
            if prompt and digest not in self.prompt_tokens:
                self.prompt_tokens[digest] = self.lexicon.encode(prompt)
            marks = array("i", map(document.count, self.markers)).tobytes()
            words = document.size("words")
            answer = EncodedAnswer(len(self.sides) - 1, digest, words, tokens, marks)
            side.answers.append(answer)
            slot = chance.randrange(len(side.answers))  # Vitter's (1985) reservoir
            if len(side.sample) < SAMPLE:
                side.sample.insert(slot, (answer, document.text))
            elif slot < SAMPLE:
                side.sample[slot] = answer, document.text

    def _documents(
        self, answers: Iterable[PromptAndAnswer], side: AnswerSet
    ) -> Iterator[tuple[str | None, Document, tuple[Place, ...]]]:
        ours = self.sides[0]
        for prompt, text, truncated in (
            answers if self.has_reference else _in_english(answers, side)
        ):
            document = Document(text)
            if not document.has_words:
                side.unanswered += 1
            elif side is not ours and not prompt and len(text) > LONG_TEXT_CHARS and ours.sample:
                side.long_texts += 1
                size = max(sum(len(text) for _, text in ours.sample) // len(ours.sample), 200)
                for passage in re.findall(rf"(?s).{{1,{size}}}\S{{0,40}}", document.prose.text):
                    yield None, Document(passage), PLACES[:1]
            else:
                side.truncated += truncated
                yield prompt, document, PLACES[: 3 - truncated]


def _text_at(document: Document, place: Place) -> str:
    text = document.prose.text
    if place == "opening":
        rest = _REST_OF_WORD.match(text, opening_end(text))
        return text[: rest.end() if rest else None]
    return text[ending_start(text) :] if place == "ending" else text


def _in_english(answers: Iterable[PromptAndAnswer], side: AnswerSet) -> Iterator[PromptAndAnswer]:
    """Answers that are too short to tell come last, and only if most others are English."""
    languages, too_short = Counter[str](), []
    for answer in answers:
        document = Document(answer[1])
        if language := language_of(document.prose.text):
            languages[language] += 1
        elif document.has_words:
            too_short.append(answer)
            continue
        if language in (ENGLISH, None):
            yield answer
    main = main_language(languages.elements())
    languages[main] += len(too_short)
    del languages[ENGLISH]
    side.foreign = languages
    yield from too_short if main == ENGLISH else ()


def _require_one_language(sides: list[AnswerSet]) -> None:
    """If the reference were in another language, every common word would look like a habit."""
    ours, theirs = (
        [language_of(Document(text).prose.text) for _, text in side.sample[:_LANGUAGE_SAMPLE]]
        for side in sides
    )
    first, second = main_language(ours), main_language(theirs)
    # Close languages are mistaken for each other, so one answer in common is enough.
    if any(ours) and any(theirs) and first not in theirs and second not in ours:
        raise InputError(
            f"the responses are in {first}, and the reference is in {second}. "
            "Give a reference in the same language."
        )


def _digest(text: str) -> bytes:
    plain = " ".join(text.split()).encode(errors="surrogatepass")
    return hashlib.blake2b(plain, digest_size=12).digest()


def _within_budget(sample: list[tuple[EncodedAnswer, str]]) -> list[tuple[EncodedAnswer, str]]:
    chars = 0
    for number, (_, text) in enumerate(sample):
        if chars > SAMPLE_CHARS:
            return sample[:number]
        chars += len(text)
    return sample
