"""The answers of both sides as tokens, in the groups that each get one vote."""

import hashlib
import random
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from emdash_guard.analysis.discover.tokens import Lexicon
from emdash_guard.errors import InputError
from emdash_guard.markers.document import Document
from emdash_guard.markers.edges import ending_start, opening_end
from emdash_guard.markers.language import ENGLISH, language_of, main_language

Place = Literal["anywhere", "opening", "ending"]
Answered = tuple[str | None, str, bool]
"""The prompt if it is known, the answer, and whether it was cut short."""

PLACES: tuple[Place, ...] = ("anywhere", "opening", "ending")

SAMPLE = 2_000
"""The most answers of a side that are searched for phrases to count in all of them."""
SAMPLE_CHARS = 12_000_000
BOOK_CHARS = 20_000
"""A reference text that is longer, and answers no prompt, is cut into passages."""

_LANGUAGE_SAMPLE = 100
_REST_OF_WORD = re.compile(r"[A-Za-z]*")


@dataclass(slots=True)
class EncodedAnswer:
    side: int
    """0 for the responses, and 1 for the reference."""
    prompt: bytes
    """A digest. An answer with no prompt is its own prompt, so that copies count once."""
    words: int
    tokens: dict[Place, bytes]
    """A place that the answer lacks, like the ending of one that was cut short, is left out."""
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
    books: int = 0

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
    """A group is a prompt that both sides answered. Where they answered different prompts, it is
    some of each side's, put together at random."""

    def __init__(self, responses: Iterable[Answered], reference: Iterable[Answered] | None) -> None:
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
        # A few more groups are not worth letting differences of subject in.
        if more * 4 > len(shared):
            for prompts in rest:
                groups |= {prompt: len(shared) + n % more for n, prompt in enumerate(prompts)}
        return groups

    def _read(self, answers: Iterable[Answered]) -> None:
        side, chance = AnswerSet(), random.Random(0)
        self.sides.append(side)
        for prompt, document, places in self._documents(answers, side):
            tokens = {place: self.lexicon.encode(_text_at(document, place)) for place in places}
            digest = _digest(prompt or document.text)
            if prompt and digest not in self.prompt_tokens:
                self.prompt_tokens[digest] = self.lexicon.encode(prompt)
            answer = EncodedAnswer(len(self.sides) - 1, digest, document.size("words"), tokens)
            side.answers.append(answer)
            slot = chance.randrange(len(side.answers))  # Vitter's (1985) reservoir
            if len(side.sample) < SAMPLE:
                side.sample.insert(slot, (answer, document.text))
            elif slot < SAMPLE:
                side.sample[slot] = answer, document.text

    def _documents(
        self, answers: Iterable[Answered], side: AnswerSet
    ) -> Iterator[tuple[str | None, Document, tuple[Place, ...]]]:
        ours = self.sides[0]
        for prompt, text, truncated in (
            answers if self.has_reference else _in_english(answers, side)
        ):
            document = Document(text)
            if not document.has_words:
                side.unanswered += 1
            elif side is not ours and not prompt and len(text) > BOOK_CHARS and ours.sample:
                side.books += 1
                size = max(sum(len(text) for _, text in ours.sample) // len(ours.sample), 200)
                for passage in re.findall(rf"(?s).{{1,{size}}}\S{{0,40}}", document.prose.text):
                    yield None, Document(passage), PLACES[:1]
            else:
                side.truncated += truncated
                yield prompt, document, PLACES[: 3 - truncated if self.has_reference else 1]


def _text_at(document: Document, place: Place) -> str:
    text = document.prose.text
    if place == "opening":
        rest = _REST_OF_WORD.match(text, opening_end(text))
        return text[: rest.end() if rest else None]
    return text[ending_start(text) :] if place == "ending" else text


def _in_english(answers: Iterable[Answered], side: AnswerSet) -> Iterator[Answered]:
    """Answers that are too short to tell come last, and only if most others are English."""
    told, untold = Counter[str](), []
    for answer in answers:
        document = Document(answer[1])
        if language := language_of(document.prose.text):
            told[language] += 1
        elif document.has_words:
            untold.append(answer)
            continue
        if language in (ENGLISH, None):
            yield answer
    main = main_language(told.elements())
    told[main] += len(untold)
    del told[ENGLISH]
    side.foreign = told
    yield from untold if main == ENGLISH else ()


def _require_one_language(sides: list[AnswerSet]) -> None:
    """Against another language, every common word would pass for a habit."""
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
