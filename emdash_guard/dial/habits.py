"""A habit's probability at each token of an answer, for any kind of marker.

It is the sum of two parts:

- The probability that the next token makes a mark. The marker is asked about the answer so far,
  with each of the likeliest tokens added in turn.
- Where the answer has a mark of several tokens, the probability of the rest of that mark. So
  "tapestry" shows at " tap", where a model can still avoid it, and not only at "estry".

A mark of several tokens that was not written is seen only at its last token.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from emdash_guard.dial.inspection import HabitReading, Token
from emdash_guard.dial.readings import as_probability
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.steering.vocabulary import Vocabulary

CANDIDATES = 20
_CONTEXT = 600
"""How many characters before a token the marker is shown, so that a long text stays quick."""
_LATEST_TOKENS = 12
"""How far past a mark's end its marker may need to read, as for the comma after "Moreover"."""
# A model commits to these marks at their opening sign, but their markers need what follows it.
_CLOSINGS = {
    "bold": "a**",
    "bold_label": "a**:",
    **dict.fromkeys(("bullet", "heading", "numbered"), " a"),
    **dict.fromkeys(("double_hyphen", "spaced_hyphen", "any_dash"), " a"),
}


@dataclass(frozen=True)
class NextTokens:
    """As much of one model's distribution at one position as the habits need."""

    likeliest: dict[int, float]
    unlisted_marks: dict[str, float]
    """By habit, the probability of the other tokens that are a mark by themselves."""

    @classmethod
    def of(cls, probabilities: Tensor, written: int, marks: Mapping[str, Tensor]) -> "NextTokens":
        """`marks` has, for each habit, the tokens that are a mark by themselves."""
        listed = [*probabilities.topk(CANDIDATES).indices.tolist(), written]
        rest = probabilities.clone()
        rest[listed] = 0
        return cls(
            dict(zip(listed, probabilities[listed].tolist(), strict=True)),
            {name: rest[tokens].sum().item() for name, tokens in marks.items()},
        )


def habit_readings(
    markers: Sequence[Marker],
    vocabulary: Vocabulary,
    tokens: Sequence[Token],
    base: Sequence[NextTokens],
    adapter: Sequence[NextTokens],
) -> Iterator[dict[str, HabitReading]]:
    """Each token's readings by habit, in order. A token outside the answer has none."""
    answer = _Answer(vocabulary, tokens)
    marks = {marker.name: answer.written_marks(marker) for marker in markers}
    for at, token in enumerate(tokens):
        if not answer.is_open(at):
            yield {}
            continue
        others = (base[at].likeliest.keys() | adapter[at].likeliest.keys()) - {token.id}
        found = answer.tokens_that_make_a_mark(at, others, markers)
        readings = {}
        for name, written in marks.items():
            # The written token is judged by the whole answer: " vital" is no mark in "vitality".
            last = written.decided_by.get(at, at - 1)
            p_base, p_adapter = (
                _direct(model[at], name, found[name]) + _written(model, tokens, range(at, last + 1))
                for model in (base, adapter)
            )
            readings[name] = HabitReading(
                base=as_probability(p_base),
                adapter=as_probability(p_adapter),
                marks=written.starts.count(at),
                in_mark=at in written.covered,
            )
        yield readings


def _direct(model: NextTokens, habit: str, making_a_mark: Collection[int]) -> float:
    listed = sum(model.likeliest.get(token, 0.0) for token in making_a_mark)
    return listed + model.unlisted_marks[habit]


def _written(model: Sequence[NextTokens], tokens: Sequence[Token], rest: range) -> float:
    """The probability of the rest of a written mark, or 0 where there is none."""
    probability = float(bool(rest))
    for at in rest:
        probability *= model[at].likeliest[tokens[at].id]
    return probability


@dataclass
class _WrittenMarks:
    starts: list[int]
    """The position of each mark's first token."""
    covered: set[int]
    decided_by: dict[int, int]
    """For each position on the way to a mark, that of the token which makes it a mark."""


class _Answer:
    """An answer's text, and what its markers would make of another token at each position."""

    def __init__(self, vocabulary: Vocabulary, tokens: Sequence[Token]) -> None:
        self._vocabulary, self._tokens = vocabulary, tokens
        pieces = [token.text if token.phase == "answer" else "" for token in tokens]
        self._offsets = [0, *accumulate(map(len, pieces))]
        self._whole = Document("".join(pieces))

    def is_open(self, at: int) -> bool:
        """Whether the answer could go on here, as it could in place of the token that ends it."""
        return any(token.phase == "answer" for token in self._tokens[max(at - 1, 0) : at + 1])

    def written_marks(self, marker: Marker) -> _WrittenMarks:
        marks = _WrittenMarks([], set(), {})
        for start, end in self._whole.spans(marker):
            first, last = (bisect_right(self._offsets, at) - 1 for at in (start, end - 1))
            first = self._character_start(first)
            following = range(first, min(last + _LATEST_TOKENS, len(self._tokens)))
            deciding = next((at for at in following if self._makes_a_mark(at, marker)), last)
            marks.starts.append(first)
            marks.covered.update(range(first, last + 1))
            marks.decided_by = (
                dict.fromkeys(range(first, deciding + 1), deciding) | marks.decided_by
            )
        return marks

    def tokens_that_make_a_mark(
        self, at: int, candidates: Collection[int], markers: Sequence[Marker]
    ) -> dict[str, list[int]]:
        """By habit, the candidates that would add a mark if the answer ended with them."""
        spelling, before = self._vocabulary.spelling, self._text_before(at)
        begun = b"".join(spelling(t.id) for t in self._tokens[self._character_start(at) : at])
        so_far = _counts(before, markers)
        found: dict[str, list[int]] = {marker.name: [] for marker in markers}
        for token in candidates:
            if added := (begun + spelling(token)).decode(errors="ignore"):
                for name, count in _counts(before + added, markers).items():
                    if count > so_far[name]:
                        found[name].append(token)
        return found

    def _makes_a_mark(self, at: int, marker: Marker) -> bool:
        return bool(self.tokens_that_make_a_mark(at, [self._tokens[at].id], [marker])[marker.name])

    def _character_start(self, at: int) -> int:
        """Go back over the tokens that hold only the first bytes of a character."""
        while at and (earlier := self._tokens[at - 1]).phase == "answer" and not earlier.text:
            at -= 1
        return at

    def _text_before(self, at: int) -> str:
        text, end = self._whole.text, self._offsets[at]
        start = max(0, end - _CONTEXT)
        while start and text[start - 1] == "`":
            start -= 1
        open_fence = "```\n" * (text.count("```", 0, start) % 2)
        return open_fence + text[start:end]


def _counts(text: str, markers: Sequence[Marker]) -> dict[str, int]:
    closings = [_CLOSINGS.get(one.name, "") * (one.phrasing is None) for one in markers]
    documents = {closing: Document(text + closing) for closing in closings}
    return {
        marker.name: documents[closing].count(marker)
        for marker, closing in zip(markers, closings, strict=True)
    }
